"""Trains a recipe into a run, in this process or on several."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fewfire.tasks import Task
from fewfire.training import parallel
from fewfire.training.loop.fit import fit
from fewfire.training.loop.trainer import Trainer
from fewfire.training.loop.watchers import Callback, Log, Watchers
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
    task: Task | None = None,
    callback: Callback | None = None,
) -> Run:
    """Trains a recipe, keeps the epoch that does best on the validation data, and only then tests it.

    Args:
        recipe: A `Recipe`, the name of a built-in one, or a TOML file.
        out: The run's folder. The default is a new one under `runs/`. An existing run is never replaced.
        changes: Changes to the recipe, such as `{"data.path": "clips", "train.epochs": 5}`.
        resume: Whether to continue from the last save in `out`, if there is one.
        log: A function that is given each line of progress, such as `print`.
        task: A `fewfire.tasks.Task` that takes the place of the recipe's.
        callback: A function that is given each epoch's entry of the history, once that epoch is saved. If it
            returns true, training stops and the run is tested as usual. What it raises passes through.

    Returns:
        The finished `Run`.

    Example:
        >>> small = {"classes": ["0", "1", "2"], "hidden": [16], "epochs": 1}
        >>> run = ff.training.train("digits", "runs/digits", changes=small)
        >>> run.classes
        ('0', '1', '2')
    """
    name = recipe.data.source if isinstance(recipe, Recipe) else Path(recipe).stem
    recipe = recipe_of(recipe, task)
    folder = folders.numbered(Path("runs", name), latest=resume) if out is None else folders.named(out)
    named, told = with_full_keys(changes), Watchers(log, callback)
    spread = parallel.settings_of(recipe, named, folder, resume)
    if spread.workers > 1 or spread.mode == "pipeline":
        return parallel.train(recipe, named, folder, resume, told, spread)
    run = fit(recipe, named, folder, resume, told, Trainer)
    assert run is not None
    return run


def recipe_of(recipe: Recipe | PathLike, task: Task | None) -> Recipe:
    if not isinstance(task, Task | None):
        raise TypeError(f"expected task to be an instance of a subclass of fewfire.tasks.Task, got {task!r}")
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.read(recipe, task)
    return recipe if task is None else recipe.with_task(task)
