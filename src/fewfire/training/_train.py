"""Trains a recipe into a run, in this process or on several."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fewfire.training import parallel
from fewfire.training.loop.fit import fit
from fewfire.training.loop.trainer import Log, Trainer
from fewfire.training.recipes.recipe import PathLike, Recipe, with_full_keys
from fewfire.training.runs import folders
from fewfire.training.runs.run import Run


def train(
    recipe: Recipe | PathLike,
    out: PathLike | None = None,
    *,
    changes: Mapping[str, Any] | None = None,
    resume: bool = False,
    log: Log | None = None,
) -> Run:
    """Trains, keeps the epoch that does best on the validation data, and only then tests it.

    Args:
        recipe: a `Recipe`, the name of a built-in one, or a TOML file.
        out: the run's folder; by default a new one under `runs/`. An existing run is never replaced.
        changes: to the recipe, such as `{"data.path": "clips", "train.epochs": 5}`.
        resume: continue from the last save in `out`, if there is one.
        log: is given each line of progress, as `print` could be.
    """
    name = recipe.data.source if isinstance(recipe, Recipe) else Path(recipe).stem
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.read(recipe)
    folder = folders.numbered(Path("runs", name), latest=resume) if out is None else folders.named(out)
    named = with_full_keys(changes)
    spread = parallel.settings_of(recipe, named, folder, resume)
    if spread.workers > 1 or spread.mode == "pipeline":
        return parallel.train(recipe, named, folder, resume, log, spread)
    run = fit(recipe, named, folder, resume, log, Trainer)
    assert run is not None
    return run
