"""The page of recipe keys, from the dataclasses that check them.

A key's entry is the string that follows its field in the source. Where there is none, it is the key's
`meaning`, which is the short comment that a recipe gets.
"""

import ast
import dataclasses
import functools
import inspect
import itertools
import math
import typing
from collections.abc import Iterable, Iterator
from typing import Any

from docs.tools.markdown import listing, literal, page, sentence, table
from fewfire import _schema, tasks
from fewfire.data import SOURCES, Settings
from fewfire.training.recipes.cells import CELLS, DELTA, SPIKING, cases_of
from fewfire.training.recipes.layer_tables import Conv, LayerTable, Pool
from fewfire.training.recipes.model_settings import ModelSettings
from fewfire.training.recipes.settings import DELAYED, ParallelSettings, TrainSettings

Field = dataclasses.Field[Any]

_CELLS = tuple(cell for cell in CELLS if cell in CELLS.built_in)
_HEADER = "Key", "Default", "Values", "Meaning"
_TYPES = {
    int: ("whole number", "whole numbers"),
    float: ("number", "numbers"),
    str: ("text", "names"),
    bool: ("true or false", ""),
}
_INTRODUCTION = """\
A [recipe](recipes.md) is a TOML file with these sections. Only `data.source` is required, and
`--set KEY=VALUE` changes any key for one run. A run's `recipe.toml` shows every value that it used. A key
applies to every source and cell unless its entry says otherwise."""
_DATA = """\
These are also the fields of `ff.data.Settings`, except for `path`. A source
[changes some of the defaults](#the-defaults-of-each-source). [Data sets and their encoding](data-sets.md) has
the equations."""
_LAYERS = """\
Each table is a layer, and together they take the place of `model.hidden`. A layer has `units` or `conv`, and
perhaps a `pool` after it, or it is a `pool` alone. It may also set any key of `[model]` for itself, except
for `hidden` and those of the readout. In the place of a `conv` or `pool` table, a number stands for its first
key, and 0 for no table. Each size is one number, or `[height, width]`."""
_FAMILIES = {"spiking cells": SPIKING, "Delta cells": DELTA}


def recipe_keys() -> str:
    path = "`path`", "", "text", "The data's folder, list or table, relative to the recipe."
    kind = (
        "`kind`",
        literal("classify"),
        listing(map(literal, tasks.KINDS), "or"),
        "What the model is to predict.",
    )
    data = list(_rows(Settings))
    families = [f"The {name} are {listing(_cells(trait))}." for name, trait in _FAMILIES.items()]
    layers = [*_rows(LayerTable), *_rows(Conv, "conv."), *_rows(Pool, "pool.")]
    return page(
        "Recipe keys",
        "the keys' declarations",
        _INTRODUCTION,
        *("## `[data]`", _DATA, table(_HEADER, [data[0], path, *data[1:]])),
        *("### The defaults of each source", table(("Source", "Kind", "Defaults"), map(_source, SOURCES))),
        *("## `[task]`", table(_HEADER, [kind, *_task_rows()])),
        *("## `[model]`", " ".join(families), table(_HEADER, _rows(ModelSettings))),
        *("## `[[model.layers]]`", _LAYERS, table(_HEADER, layers)),
        *("## `[train]`", table(_HEADER, _rows(TrainSettings))),
        *("## `[parallel]`", table(_HEADER, _rows(ParallelSettings))),
    )


def _rows(section: type, prefix: str = "") -> Iterator[tuple[str, ...]]:
    for field in _schema.keys(section):
        yield _row(section, field, _users(field.metadata["only"]), prefix)


def _task_rows() -> Iterator[tuple[str, ...]]:
    kinds: dict[Field, list[str]] = {}
    for name, task in tasks.KINDS.items():
        for field in _schema.keys(task):
            kinds.setdefault(field, []).append(name)
    for field, names in kinds.items():
        users = "" if len(names) == len(tasks.KINDS) else listing(f"`{name}`" for name in names)
        yield _row(tasks.KINDS[names[0]], field, users)


def _row(section: type, field: Field, users: str, prefix: str = "") -> tuple[str, ...]:
    meaning = _remarks(section).get(field.name) or sentence(field.metadata["meaning"])
    default = "" if field.name == "source" else literal(field.default)  # A recipe must give its source.
    values = _values(field.type, _CELLS if field.name == "cell" else field.metadata["valid"])
    return f"`{prefix}{field.name}`", default, values, meaning + f" *For {users}.*" * bool(users)


def _users(only: Iterable[str]) -> str:
    """The cells, the models or the kinds of data that a key applies to."""
    if cells := _cells(*only):
        families = [name for name, trait in _FAMILIES.items() if {*_cells(trait)} <= {*cells}]
        covered = _cells(*(_FAMILIES[name] for name in families))
        return listing([*families, *(cell for cell in cells if cell not in covered)])
    return listing("models with delays" if case == DELAYED else case for case in only) if only else ""


def _cells(*cases: str) -> list[str]:
    return [f"`{cell}`" for cell in _CELLS if cases_of([cell]) & {*cases}]


def _values(hint: Any, valid: tuple[Any, ...]) -> str:
    if hint is str and valid:
        return listing(map(literal, valid), "or")
    if typing.get_origin(hint) is tuple:
        item = typing.get_args(hint)[0]
        kind = f"list of {_TYPES.get(item, _TYPES[str])[1]}"
    else:
        kind = _TYPES[hint][0]
    return f"{kind}, {_bound(valid[0])} to {_bound(valid[1])}" if valid else kind


def _bound(number: float) -> str:
    for offset, tail in (0, ""), (1, " - 1"):
        if number > 10**6 and (power := round(math.log2(number))) and 2**power == number + offset:
            return f"2^{power}{tail}"
    if number >= 10**6 and 10 ** (power := round(math.log10(number))) == number:
        return f"10^{power}"
    return f"{number:,f}".rstrip("0").rstrip(".")


def _source(name: str) -> tuple[str, str, str]:
    settings = Settings.of(name)
    changed = [
        f"`{field.name} = {literal(value)[1:]}"
        for field in _schema.keys(Settings)[1:]
        if (value := getattr(settings, field.name)) != field.default
    ]
    return f"`{name}`", settings.kind, ", ".join(changed)


@functools.cache
def _remarks(section: type) -> dict[str, str]:
    """The string that follows each field in the source. Python keeps no trace of those."""
    found = {}
    for owner in reversed(section.__mro__[:-1]):
        for field, after in itertools.pairwise(ast.parse(inspect.getsource(owner)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = " ".join(ast.literal_eval(after.value).split())
    return found
