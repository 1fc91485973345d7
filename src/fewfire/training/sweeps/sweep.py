"""Trains a grid of settings, and ranks them."""

import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fewfire._atomic import write_atomically
from fewfire._words import counted
from fewfire.tasks import Task
from fewfire.training._train import recipe_of
from fewfire.training.loop.watchers import Log
from fewfire.training.recipes.recipe import PathLike, Recipe, with_full_keys
from fewfire.training.runs import code, folders, storage
from fewfire.training.runs.progress import flat
from fewfire.training.sweeps import outputs, summary, workers
from fewfire.training.sweeps.grid import Trial, trials
from fewfire.training.sweeps.summary import Sweep

_PLAN = "plan.json"
_MAY_CHANGE = ("data.path", "train.device", "train.backend")  # Runs stay comparable across these.


def sweep(
    recipe: Recipe | PathLike,
    grid: Mapping[str, Sequence[Any]],
    out: PathLike,
    *,
    seeds: int = 1,
    folds: int = 0,
    changes: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    task: Task | None = None,
    log: Log | None = None,
) -> Sweep:
    """Trains each combination of a grid's values into a folder of its own, and ranks them by validation.

    Called again, it keeps the runs that finished, resumes or repeats the others, and adds any that are new.
    It starts processes, so a script calls it under `if __name__ == "__main__":`.

    Args:
        recipe: A `Recipe`, the name of a built-in one, or a TOML file.
        grid: Values by recipe key, such as `{"model.cell": ["lif", "adlif"], "hidden": [[64], [64, 64]]}`.
        out: The folder for all the runs and their summary.
        seeds: How many values of `train.seed` each setting gets, counting up from the recipe's.
        folds: Divides the groups of `data.group` into so many parts, and tests on each in turn.
        changes: Changes to the recipe, for every run.
        jobs: The runs at a time, each in a process of its own. The default is one for each of torch's
            threads, or one in all on a GPU.
        task: As for `train`. The workers must be able to import its class.
        log: A function that is given a line as each run ends.

    Returns:
        The `Sweep`.

    Example:
        >>> result = ff.training.sweep("digits", {"cell": ["lif", "alif"]}, "sweeps/cells", seeds=3)
    """
    named = with_full_keys(changes)
    recipe, home = recipe_of(recipe, task), folders.named(out)
    of_model = {key: value for key, value in named.items() if key.startswith("model.")}
    with warnings.catch_warnings():  # Each setting will say which keys it has no use for.
        warnings.filterwarnings("ignore", ".* has no use for model")
        recipe = recipe.replace(named)
    planned, figure = trials(recipe, grid, seeds, folds, of_model), summary.figure_of(recipe)
    if jobs is not None and jobs < 1:
        raise ValueError(f"expected at least 1 job, got {jobs}")
    folders.check_free(home, resumable=False)
    with folders.claimed(home):
        _record_plan(home, planned)
        due = [trial for trial in planned if not (home / trial.name / folders.REPORT).exists()]
        for trial in planned:
            if code.hashes(trial.recipe) and (home / trial.name / folders.REPORT).exists():
                saved = storage.load(home / trial.name / folders.MODEL, "model")[1].get("code", {})
                code.warn_of_changes(saved, trial.recipe, home / trial.name)
        cores = torch.get_num_threads()
        # It is of the whole sweep, and not of what is left, so that a resumed run keeps its threads.
        jobs = min(
            jobs or (max(cores // recipe.parallel.workers, 1) if recipe.train.device == "cpu" else 1),
            len(planned),
        )
        if log:
            runs = counted(len(planned), "run")
            log(f"sweep: {runs} in {home}, {len(due):,} still to train, {jobs} at a time")
        failed, told = {}, set[str]()
        ends = workers.train_all(due, home, jobs, threads=max(cores // jobs, 1))
        for count, (trial, outcome) in enumerate(ends, len(planned) - len(due) + 1):
            for text in (text for text in outcome.warnings if text not in told):
                warnings.warn(f"{trial.name}: {text}", stacklevel=2)
            told.update(outcome.warnings)
            if outcome.error:
                failed[trial.name] = outcome.error
                line = f"failed: {outcome.error}"
            else:
                value = _metrics(home, trial).get(f"validation_{figure.name}")
                line = f"validation {figure.title} {figure.show(value)}"
            if log:
                log(f"[{count}/{len(planned)}] {trial.name}  {line}")
        finished = {trial.name: _metrics(home, trial) for trial in planned if trial.name not in failed}
        result = Sweep(home, figure, summary.ranked(planned, finished, figure), failed)
        outputs.write(result, recipe, planned, finished)
    if finished and not any(row.validation for row in result.rows):
        warnings.warn("there is no validation data, so the settings are not ranked", stacklevel=2)
    return result


def _metrics(home: Path, trial: Trial) -> dict[str, Any]:
    return json.loads((home / trial.name / folders.METRICS).read_text(encoding="utf-8"))


def _record_plan(home: Path, planned: list[Trial]) -> None:
    """Refuses to count a run that an earlier call began with other settings as one of these."""
    file, runs = home / _PLAN, {}
    if file.exists():
        try:
            plan = json.loads(file.read_text(encoding="utf-8"))
            version, runs = plan["version"], dict(plan["runs"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"{file} is damaged, or not a sweep's; choose another folder with --out"
            ) from None
        if version != outputs.VERSION:
            raise ValueError(
                f"{file} has version {version!r}, and this fewfire reads {outputs.VERSION}; upgrade it"
            )
    elif taken := [name for name in (outputs.RESULTS, outputs.RUNS, outputs.PAGE) if (home / name).exists()]:
        raise FileExistsError(f"{home} already holds {taken[0]}; choose another folder with --out")
    for trial in planned:
        values = json.loads(json.dumps(flat(trial.recipe)))
        has_begun = any((home / trial.name / name).exists() for name in (folders.STATE, folders.METRICS))
        for key, before in runs.get(trial.name, {}).items() if has_begun else ():
            if values.get(key, before) != before and key not in _MAY_CHANGE:
                raise ValueError(
                    f"{home / trial.name} was trained with {key} = {before!r}, not {values[key]!r}; "
                    "choose another folder with --out"
                )
        runs[trial.name] = values
    write_atomically(file, json.dumps({"version": outputs.VERSION, "runs": runs}))
