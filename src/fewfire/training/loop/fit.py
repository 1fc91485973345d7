"""One process's way through a run: the data, the first model, the epochs and their saves."""

import contextlib
import copy
import dataclasses
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewfire import data, nn
from fewfire._words import counted
from fewfire.data import Splits
from fewfire.events import Events
from fewfire.training.loop import delays, health, watchers
from fewfire.training.loop.saving import Saver, copied
from fewfire.training.loop.trainer import Trainer, run_epoch
from fewfire.training.loop.transfer import Origin
from fewfire.training.loop.watchers import Log, Watchers
from fewfire.training.recipes.capacity import check_fits, explaining_memory
from fewfire.training.recipes.cells import SPIKING
from fewfire.training.recipes.models import build_model, check_combines, device_of, to_device
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.recipes.wiring import outline
from fewfire.training.report import results
from fewfire.training.runs import code, folders, storage
from fewfire.training.runs.evaluation import evaluate, running
from fewfire.training.runs.progress import Progress, fingerprint
from fewfire.training.runs.run import Run, load_weights, save_model

_PROBE_SAMPLES = 32  # More would steady the firing rates, and slow calibration and each epoch's check.
_MOST_GROUPS_NAMED = 4


def fit(
    recipe: Recipe, changes: dict[str, Any], folder: Path, resume: bool, told: Watchers, kind: type[Trainer]
) -> Run | None:
    """The part of `train` that every process runs. Only the leader writes, and gets the run back."""
    leads = kind.leads()
    log = told.log if leads else None
    with contextlib.ExitStack() as stack:
        progress = None
        if resume and (folder / folders.STATE).exists():
            stack.enter_context(folders.claimed(folder) if leads else contextlib.nullcontext())
            progress = Progress.load(folder, recipe.task)
            code.warn_of_changes(progress.code, progress.recipe, folder)
            progress = progress.resumed(recipe, changes)
        elif leads:
            folders.check_free(folder)
        recipe = progress.recipe if progress else recipe.replace(changes)
        device_of(recipe)  # Refuses a wrong device before the data is read.
        check_combines(recipe)
        if recipe.train.tensorboard:
            watchers.check_tensorboard()
        origin = None if progress else Origin.of(recipe)
        if origin:
            recipe = origin.scaled_alike(recipe)
        splits = _load(recipe, progress, log)
        recipe = _fitted(recipe, splits)
        check_fits(recipe)
        stack.enter_context(running(recipe))
        stack.enter_context(explaining_memory(recipe, splits.train, splits.validation, splits.test))
        model = initial_model(recipe, splits, progress.weights if progress else None, fresh=not origin)
        if origin:
            head = "its" if origin.load_into(model, recipe) else "a new"
            if log:
                log(f"starting from {origin.folder}, with {head} head")
        trainer = kind(recipe, model)
        if progress:
            trainer.load_state(progress.trainer)
        else:
            progress = Progress(recipe, changes, fingerprint(splits), weights=copied(model.state_dict()))
            trainer.check_same_data(progress.fingerprint)
            if leads:
                stack.enter_context(folders.claimed(folder))
                folders.check_free(folder)  # Another run may have taken it while the data was read.
        if leads:
            progress.save(folder)  # First, since it marks the folder as a run that can be resumed.
            recipe.write(folder / folders.RECIPE)
        if log:
            size = sum(parameter.numel() for parameter in model.parameters())
            start = f"resuming after epoch {len(progress.history)}" if progress.history else "training"
            log(f"model: {outline(recipe, trainer.task.outputs)}, {size:,} parameters; {start} in {folder}")
        listeners = [told.callback] if told.callback and leads else []
        if recipe.train.tensorboard and leads:
            listeners.insert(0, stack.enter_context(watchers.tensorboard_log(folder, progress)))
        _epochs(trainer, splits, progress, Saver(folder, log), listeners, bar=log is not None)
        if log and len(progress.history) < recipe.train.epochs:
            log(f"stopped early, and kept epoch {progress.best_epoch}")
        if not leads:
            return None
        model.load_state_dict(progress.best)
        save_model(folder, progress.best_recipe, progress.best)
        run = Run(folder, progress.best_recipe, model.eval())
        results.write(run, splits, progress.history, progress.best_epoch)
        return run


def initial_model(
    recipe: Recipe, splits: Splits, weights: storage.Tensors | None = None, fresh: bool = True
) -> nn.Sequential:
    """The recipe's model on its device, with `weights`, or else drawn from the seed.

    It is calibrated if it is `fresh`, and not about to be given another run's weights.
    """
    torch.manual_seed(recipe.train.seed)
    model = build_model(recipe).to(device_of(recipe))
    if weights is not None:
        load_weights(model, weights)
    elif fresh and SPIKING in recipe.model.cases and recipe.train.calibrate:
        probe = _probe(recipe, splits)
        calibrate(model, recipe, probe.x, probe.lengths)
    return model


def calibrate(model: nn.Sequential, recipe: Recipe, x: Events | Tensor, lengths: Tensor | None) -> None:
    try:
        with health.probing(model):
            nn.calibrate(model, x, recipe.train.calibrate, lengths=lengths)
    except ValueError as error:
        raise ValueError(
            f"train.calibrate = {recipe.train.calibrate:g} failed: {error}. The batch has {len(x):,} steps "
            f"of data.dt = {recipe.data.dt:g}, and model.threshold is {recipe.model.threshold:g}; change one "
            "of these, or set train.calibrate = 0"
        ) from error


def _load(recipe: Recipe, progress: Progress | None, log: Log | None) -> Splits:
    splits = data.load(recipe.data, recipe.path or None)
    where = recipe.path or recipe.data.source
    _check_trainable(recipe, splits, where)
    if progress and progress.fingerprint != fingerprint(splits):
        raise ValueError(f"cannot resume: the recordings in {where} are not those that the run began with")
    if log:
        sizes = (_size(getattr(splits, name), name) for name in ("train", "validation", "test"))
        classes, targets = len(splits.classes), len(splits.settings.targets)
        what = f"{classes:,} class{'es' * (classes > 1)}" if classes else counted(targets, "target")
        edition = f" ({splits.edition})" if splits.edition else ""
        log(f"data: {recipe.data.source}{edition}, {what}; {', '.join(sizes)}")
    if len(splits.validation) == 0:
        idle = ", and train.patience cannot stop it" * bool(recipe.train.patience)
        warnings.warn(f"there is no validation data, so the run keeps its last epoch{idle}", stacklevel=4)
    elif (
        recipe.data.group
        and not recipe.data.validation_groups
        and len(set(splits.validation.groups) - {""}) == 1
    ):
        warnings.warn(
            f"validation is the one group {splits.validation.groups[0]!r}, and others may do much worse or "
            "better; data.validation or data.validation_groups can add more",
            stacklevel=4,
        )
    return splits


def _check_trainable(recipe: Recipe, splits: Splits, where: str) -> None:
    if recipe.task.reads not in ("numbers", "words") and (len(splits.classes) < 2 or len(splits.train) == 0):
        raise ValueError(
            f"expected training samples of two classes or more in {where}, "
            f"got {len(splits.train)} of {list(splits.classes)}"
        )
    if splits.settings.per_step and (longest := int(splits.train.lengths.max())) <= recipe.task.warmup_steps:
        raise ValueError(
            f"task.warmup_steps = {recipe.task.warmup_steps:,} leaves nothing of samples of {longest:,} "
            "steps; lower it, or raise data.window_steps"
        )


def _fitted(recipe: Recipe, splits: Splits) -> Recipe:
    """With what was learnt from the training data, which the run stores."""
    recipe = dataclasses.replace(recipe, data=splits.settings)
    task = recipe.task_for().fitted(splits.train.labels)
    return dataclasses.replace(recipe, task=task)


def _size(samples: data.Samples, name: str) -> str:
    groups = sorted(set(filter(None, samples.groups)), key=data.natural)
    named = ", ".join(groups) if len(groups) <= _MOST_GROUPS_NAMED else f"{len(groups):,} groups"
    return f"{len(samples):,} {name}" + (f" ({named})" if groups else "")


def _epochs(
    trainer: Trainer,
    splits: Splits,
    progress: Progress,
    saver: Saver,
    listeners: list[Callable[[dict[str, Any]], Any]],
    bar: bool,
) -> None:
    recipe, model = trainer.recipe, trainer.model
    watch = health.Watch(model, recipe, _probe(recipe, splits))
    if trainer.leads():
        watch.check()
    stop = watchers.out_of_patience(progress)
    for epoch in range(len(progress.history), recipe.train.epochs):
        if trainer.agree(stop):
            break
        start = time.perf_counter()
        if recipe.model.has_delays:
            trainer.delay_pace = delays.begin_epoch(model, recipe.train, epoch)
        try:
            entry = run_epoch(trainer, splits.train, epoch, bar, saver.poll)
            progress.trainer = trainer.state()
            if not trainer.leads():
                continue
            entry |= _validate(trainer, splits)
        except FloatingPointError as error:
            raise FloatingPointError(
                f"stopped in epoch {epoch + 1} because {error}. The last save is intact; "
                "try a lower train.learning_rate"
            ) from None
        finally:
            saver.finish()
        entry = {**entry, "firing_rates": watch.check(), "seconds": time.perf_counter() - start}
        if recipe.model.has_delays and not delays.are_final(recipe.train, epoch):
            entry["delays_unsettled"] = True
        progress.weights = copied(model.state_dict())
        improved = progress.record(entry)
        saver.start(progress, improved, results.epoch_line(entry, recipe) + " *" * improved)
        stop = watchers.out_of_patience(progress)
        if listeners:
            saver.finish()  # A callback may raise, or load the run, and must find this epoch on disk.
        for listen in listeners:
            stop |= bool(listen(copy.deepcopy(entry)))
    saver.finish()


def _validate(trainer: Trainer, splits: Splits) -> dict[str, float | None]:
    if len(splits.validation) == 0:
        return {}
    result = evaluate(trainer.model, trainer.recipe, splits.validation)
    if not math.isfinite(result.loss):
        cause = health.blame(trainer.model, _probe(trainer.recipe, splits))
        raise FloatingPointError(f"the validation loss is not finite: {cause}")
    return {f"validation_{name}": value for name, value in {"loss": result.loss, **result.metrics}.items()}


def _probe(recipe: Recipe, splits: Splits) -> data.Batch:
    """A fixed batch, on which to set and to watch firing rates."""
    chosen = results.spread(splits.train, _PROBE_SAMPLES)
    return to_device(results.cropped(chosen.batch(range(len(chosen)))), recipe)
