"""Trains a recipe on several processes: decides how they start, and which trainer each one runs."""

import contextlib
import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fewfire import distributed
from fewfire.training.loop.fit import fit
from fewfire.training.loop.parallel_trainers import DataTrainer, PipelineTrainer, ShardTrainer
from fewfire.training.loop.watchers import Watchers
from fewfire.training.recipes.imports import Registrations
from fewfire.training.recipes.models import check_combines
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.recipes.settings import ParallelSettings
from fewfire.training.runs import folders, nodes
from fewfire.training.runs.progress import Progress
from fewfire.training.runs.run import Run, load_run

_TRAINERS = {"data": DataTrainer, "pipeline": PipelineTrainer, "shard": ShardTrainer}
_START_METHOD = "spawn"  # A fork would inherit the locks of torch's threads.


def settings_of(recipe: Recipe, changes: dict[str, Any], folder: Path, resume: bool) -> ParallelSettings:
    """The [parallel] section that a run will have. Under torchrun, the workers are its processes."""
    if resume and (folder / folders.STATE).exists():
        saved = Progress.load(folder, recipe.task).changes
        if _torchrun_size() > 1:
            saved.pop("parallel.workers", None)
        changes = saved | changes
    own = {name.removeprefix("parallel."): v for name, v in changes.items() if name.startswith("parallel.")}
    settings = dataclasses.replace(recipe.parallel, **own)
    if (size := _torchrun_size()) == 1:
        return settings
    if settings.workers not in (1, size):
        raise ValueError(f"torchrun started {size} processes, but parallel.workers is {settings.workers}")
    return dataclasses.replace(settings, workers=size)


def train(
    recipe: Recipe,
    changes: dict[str, Any],
    folder: Path,
    resume: bool,
    told: Watchers,
    settings: ParallelSettings,
) -> Run:
    changes = changes | {"parallel.workers": settings.workers}
    if settings.mode == "pipeline" and (settings.simulate or settings.workers == 1):
        if _torchrun_size() > 1:
            raise ValueError("parallel.simulate runs in one process; start it without torchrun")
        fit(recipe, changes, folder, resume, told, _Simulated)
    elif dist.is_initialized() or _torchrun_size() > 1:
        with contextlib.nullcontext() if dist.is_initialized() else distributed.join(settings.timeout):
            if (size := dist.get_world_size()) != settings.workers:
                raise ValueError(
                    f"the process group has {size} ranks, but parallel.workers is {settings.workers}"
                )
            return _as_rank(recipe, changes, folder, resume, told)
    else:
        if told.callback is not None:
            raise ValueError(
                "a callback cannot reach the processes that parallel.workers starts; start the script with "
                "torchrun, where rank 0 calls it, or stop early with train.patience"
            )
        log = told.log
        if not resume:
            with warnings.catch_warnings(action="ignore"):  # The leader will give them.
                check_combines(recipe.replace(changes))  # Starting the workers takes seconds.
        arguments = (Registrations(), recipe, changes, folder, resume, log is not None, settings.mode)

        def listen(message: str | Warning) -> None:
            if isinstance(message, Warning):
                warnings.warn(message, stacklevel=2)
            elif log is not None:
                log(message)

        distributed.supervise(_work, settings.workers, arguments, settings.timeout, _START_METHOD, listen)
    return load_run(folder, task=recipe.task)


def _as_rank(recipe: Recipe, changes: dict[str, Any], folder: Path, resume: bool, told: Watchers) -> Run:
    """One process of a job that others started, perhaps on several machines."""
    peers = distributed.Peers()
    with nodes.working_folder(folder, peers) as working:
        if resume:
            nodes.share_latest_save(folder, working, peers)
        mode = settings_of(recipe, changes, working, resume).mode  # The save may only just have come.
        fit(recipe, changes, working, resume, told, _TRAINERS[mode])
        nodes.share_model(working, peers)
        run = load_run(working, task=recipe.task)
    # Ranks that looked for a free name at different moments may have found different ones.
    return dataclasses.replace(run, folder=Path(peers.broadcast(str(folder), source=0)))


class _Simulated(PipelineTrainer):
    simulate = True

    @staticmethod
    def leads() -> bool:
        return True


def _work(
    _registrations: None,
    recipe: Recipe,
    changes: dict[str, Any],
    folder: Path,
    resume: bool,
    logs: bool,
    mode: str,
) -> None:
    """A local worker. The leader's lines and warnings come out in the process that started it."""
    kind = _TRAINERS[mode]

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if kind.leads():
            distributed.tell(message if isinstance(message, Warning) else UserWarning(message))

    warnings.showwarning = show
    fit(recipe, changes, folder, resume, Watchers(distributed.tell if logs else None), kind)


def _torchrun_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if dist.is_torchelastic_launched() else 1
