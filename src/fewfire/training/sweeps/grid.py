"""The runs of a sweep: each setting of the grid, with each seed, on each fold."""

import contextlib
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fewfire import data
from fewfire.training.recipes.recipe import Recipe, with_full_keys

MOST_RUNS = 10_000
_LONGEST_NAME = 80  # File systems allow 255 bytes, and people read fewer.


class Trial(NamedTuple):
    name: str  # Its folder within the sweep's. It stays the same when the grid grows.
    setting: dict[str, Any]  # The grid's part of its recipe.
    seed: int
    fold: int | None
    recipe: Recipe


def trials(
    recipe: Recipe,
    grid: Mapping[str, Sequence[Any]],
    seeds: int,
    folds: int,
    changes: Mapping[str, Any] | None = None,
) -> list[Trial]:
    """Every recipe is made now, so that a mistake in the last setting shows before the first is trained.

    `changes` are made together with each setting, since only some of the grid's cells may have their keys.
    """
    for key, values in grid.items():  # An unknown cell is named before its keys are taken for misspellings.
        for value in values if key.endswith(("cell", "connection")) and isinstance(values, list) else ():
            with _blaming({key if "." in key else f"model.{key}": value}):
                with_full_keys({key: value})
    grid = _checked(grid, seeds, folds)
    settings = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    recipes = [_with_setting(recipe, setting, changes or {}) for setting in settings]
    held = _folds(recipe, folds) if folds else [{}]
    found = []
    # Seeds and folds are the outer loops, so that a sweep which is cut short has tried every setting.
    for count, (fold, groups) in itertools.product(range(seeds), enumerate(held, 1)):
        for setting, own in zip(settings, recipes, strict=True):
            seed = own.train.seed + count
            name = f"{_name(setting)}/seed-{seed}" + f"-fold-{fold}" * bool(folds)
            found.append(
                Trial(
                    name, setting, seed, fold if folds else None, own.replace({"train.seed": seed, **groups})
                )
            )
    return found


def describe(setting: Mapping[str, Any]) -> str:
    """As it would be typed after --set."""
    return " ".join(f"{key.partition('.')[2]}={spelt(value)}" for key, value in setting.items())


def spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _checked(grid: Mapping[str, Sequence[Any]], seeds: int, folds: int) -> dict[str, list[Any]]:
    named = with_full_keys(grid)
    if len(named) < len(grid):
        raise ValueError(f"expected each key of the grid once, got {list(grid)}")
    for key, values in named.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise ValueError(f"expected a list of values for {key}, got {values!r}")
        # As JSON has them, which is how the sweep's own file will.
        named[key] = json.loads(
            json.dumps(list(values), default=lambda each: getattr(each, "tolist", each.__str__)())
        )
        if len(set(map(spelt, named[key]))) < len(values):
            raise ValueError(f"expected each value of {key} once, got {named[key]}")
    if seeds < 1 or folds < 0 or folds == 1:
        raise ValueError(f"expected at least 1 seed, and no folds or at least 2, got {seeds} and {folds}")
    if "train.seed" in named and seeds > 1:
        raise ValueError("train.seed is in the grid, so leave out --seeds, which would count up from each")
    if folds and (
        fixed := named.keys() & {"data.group", "data.path", "data.test_groups", "data.validation_groups"}
    ):
        raise ValueError(f"--folds decides who is held out, so {min(fixed)} cannot be in the grid")
    if (runs := math.prod(map(len, named.values())) * seeds * max(folds, 1)) > MOST_RUNS:
        raise ValueError(f"the sweep has {runs:,} runs, and the limit is {MOST_RUNS:,}")
    return named


def _with_setting(recipe: Recipe, setting: dict[str, Any], changes: Mapping[str, Any]) -> Recipe:
    with _blaming(setting):
        return recipe.replace({k: v for k, v in changes.items() if k not in setting} | setting)


@contextlib.contextmanager
def _blaming(setting: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"with {describe(setting)}: {error}") from None


def _name(setting: Mapping[str, Any]) -> str:
    """Readable where the values allow it. Otherwise a hash keeps apart what the safe spelling merges."""
    text = describe(setting).replace(" ", ",") or "recipe"
    safe = re.sub(r"[^a-z0-9=,._+-]+", "_", text.replace("[", "").replace("]", "").lower())[:_LONGEST_NAME]
    if safe == re.sub(r"[][]", "", text) and "[[" not in text:
        return safe
    return f"{safe}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def _folds(recipe: Recipe, folds: int) -> list[dict[str, list[str]]]:
    """Each group is tested in one fold. The groups that follow a fold's own are its validation."""
    if not recipe.data.group:
        raise ValueError(
            '--folds divides groups, such as subjects; name them with --set data.group="subject"'
        )
    groups = data.groups_in(recipe.data, recipe.path or None)
    groups.sort(key=lambda group: data.lot(recipe.data.seed, group))
    if len(groups) < folds or len(groups) - math.ceil(len(groups) / folds) < 2:
        raise ValueError(
            f"data.group = {recipe.data.group!r} gives {len(groups)} groups: too few for {folds} folds, "
            "each of which tests on one or more, validates on another, and trains on the rest"
        )
    held = []
    for fold in range(folds):
        start, stop = (k * len(groups) // folds for k in (fold, fold + 1))
        rest = groups[stop:] + groups[:start]
        validated = min(max(round(recipe.data.validation * len(rest)), 1), len(rest) - 1)
        held.append({"data.test_groups": groups[start:stop], "data.validation_groups": rest[:validated]})
    return held
