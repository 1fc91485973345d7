"""Teaches a saved run new classes, into a new run."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fewfire import data
from fewfire.data import Samples, Splits, choose_groups, identity
from fewfire.training.incremental.icarl import DEFAULT_BUDGET, ICaRL, check_teachable
from fewfire.training.loop.watchers import Log
from fewfire.training.recipes.recipe import PathLike, Recipe, with_full_keys
from fewfire.training.report import results
from fewfire.training.runs import folders
from fewfire.training.runs.evaluation import running
from fewfire.training.runs.memory import Memory
from fewfire.training.runs.run import Run, load_run, save_model

DEFAULT_EPOCHS = 10
_PENALTIES = ("train.rate_penalty", "train.delta_penalty")  # The layers were built with or without them.


def teach(
    run: Run | PathLike,
    examples: PathLike | None = None,
    out: PathLike | None = None,
    *,
    classes: Sequence[str] = (),
    budget: int | None = None,
    changes: Mapping[str, Any] | None = None,
    log: Log | None = None,
) -> Run:
    """Adds classes to a trained run, without training on all of its old data. The old run is only read.

    Args:
        run: A trained or taught `Run`, or its folder.
        examples: A folder with a folder for each class, or a CSV of paths and labels.
        out: The new run's folder. The default is one beside the old.
        classes: In the place of `examples`, classes to take from the run's own data set, with their splits.
        budget: The most samples to keep of all classes together. The default is the run's, or 2,000.
        changes: Changes to the recipe's `[train]` section, or to `data.path`.
        log: A function that is given each line of progress.

    Returns:
        A new `Run` that also knows the new classes.

    Example:
        >>> run = ff.training.teach("runs/words", "new-words", budget=600, log=print)
    """
    run = run if isinstance(run, Run) else load_run(run)
    check_teachable(run.recipe)
    run = dataclasses.replace(run, recipe=teaching_recipe(run.recipe, changes or {}))
    beside = run.folder.resolve()
    name = beside.name.split("-taught")[0] + "-taught"
    folder = folders.numbered(beside.with_name(name)) if out is None else folders.named(out)
    folders.check_free(folder, resumable=False)
    new, new_test = _lesson(run, examples, classes)
    memory = Memory.load(run.folder, run.recipe.data)
    if budget is None:
        budget = memory.budget if memory else DEFAULT_BUDGET
    learner = ICaRL(run.recipe, run.model, budget)
    trained = memory.exemplars if memory else run.samples("train")
    if memory:
        learner.exemplars = memory.exemplars
        learner.model[-1].load_state_dict(memory.readout)
    else:
        learner.remember(trained)
    assert learner.exemplars is not None
    old_test = _old_test(run, memory)
    if new_test is None:
        new, new_test = _divided(new, _held_groups(new, run.recipe.data, trained, old_test))
    lesson = data.concat([learner.exemplars, new])
    if log:
        counts = f"{len(new):,} examples, with {len(learner.exemplars):,} exemplars of the old classes"
        log(f"teaching {', '.join(new.classes)} from {counts}")
    history = learner.learn(new, log)

    taught, nothing = Run(folder, learner.recipe, learner.classifier()), lesson.subset(())
    kept_test = data.concat([nothing, *([memory.test] if memory else []), new_test])
    first_classes = memory.first_classes if memory else run.classes
    readout = learner.model[-1].state_dict()
    with folders.claimed(folder), running(taught.recipe):
        folders.check_free(folder, resumable=False)
        Memory(budget, first_classes, readout, learner.exemplars, kept_test).save(folder)
        save_model(folder, taught.recipe, taught.model.state_dict())
        taught.recipe.write(folder / folders.RECIPE)
        splits = Splits(lesson, nothing, data.concat([nothing, old_test, new_test]), taught.recipe.data)
        new_classes = taught.classes[len(run.classes) :]
        results.write(
            taught, splits, history, len(history), new_classes=new_classes, exemplars=len(learner.exemplars)
        )
    return taught


def teaching_recipe(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    named = with_full_keys(changes)
    for key in named:
        if key in _PENALTIES or not (key.startswith("train.") or key == "data.path"):
            raise ValueError(f"{key} is fixed once a run is trained, so teaching cannot change it")
    changed = recipe.replace({"train.epochs": DEFAULT_EPOCHS, **named})
    if "train.learning_rate" in named:
        return changed
    # The noise in the updates stays the same if SGD's rate follows the batch size, and AdamW's its root.
    ratio = changed.train.batch_size / recipe.train.batch_size
    scale = ratio if changed.train.optimizer == "sgd" else math.sqrt(ratio)
    return changed.replace({"train.learning_rate": recipe.train.learning_rate * scale})


def _lesson(run: Run, examples: PathLike | None, classes: Sequence[str]) -> tuple[Samples, Samples | None]:
    """The new samples to train on and to test on, or all and None if their groups are to decide."""
    settings = run.recipe.data
    if classes:
        classes = (classes,) if isinstance(classes, str) else tuple(classes)
        if known := [name for name in classes if name in run.classes]:
            raise ValueError(f"the run already knows the class {known[0]!r}")
        settings = dataclasses.replace(settings, classes=classes)
        splits = data.load(settings, examples or run.recipe.path or None, only=("train", "test"))
        return splits.train, splits.test
    if examples is None:
        raise ValueError("expected a folder of examples, or the names of more classes in the run's data set")
    samples = data.load_examples(examples, settings)
    if all(samples.groups):
        return samples, None
    if settings.group:
        warnings.warn(
            f"group = '{settings.group}' does not find the groups in {examples}, so the test accuracy of the "
            "new classes may flatter the model",
            stacklevel=3,
        )
    random, held = np.random.default_rng(settings.seed), set()
    for label in range(len(samples.classes)):
        members = random.permutation(np.flatnonzero(samples.labels.numpy() == label))
        held.update(members[: int(len(members) * settings.test)].tolist())
    return _divided(samples, held)


def _held_groups(samples: Samples, settings: data.Settings, trained: Samples, tested: Samples) -> set[int]:
    """A group stays on the side that it has in the run. If none is on the test side, new ones are chosen."""
    groups, known = list(map(identity, samples.groups)), set(map(identity, trained.groups))
    held = set(groups) & (set(map(identity, tested.groups)) - known)
    if not held and settings.test:
        members = list(zip(groups, map(str, samples.labels.tolist()), strict=True))
        held = choose_groups(members, settings.test, settings.seed, last=known) - known
    return {index for index, group in enumerate(groups) if group in held}


def _divided(samples: Samples, held: set[int]) -> tuple[Samples, Samples]:
    for label, name in enumerate(samples.classes):
        members = np.flatnonzero(samples.labels.numpy() == label).tolist()
        if held.issuperset(members):
            raise ValueError(
                f"every example of {name!r} is of a group that the run is tested on, such as "
                f"{samples.groups[members[0]]!r}; add examples of another group"
            )
        if held.isdisjoint(members):
            warnings.warn(
                f"none of the {len(members)} examples of {name!r} is held out, so the test accuracy says "
                "nothing about that class",
                stacklevel=4,
            )
    return samples.subset(k for k in range(len(samples)) if k not in held), samples.subset(sorted(held))


def _old_test(run: Run, memory: Memory | None) -> Samples:
    try:
        return run.samples("test")
    except FileNotFoundError as error:
        if memory is None:
            raise
        warnings.warn(f"the first classes will not be tested: {error}", stacklevel=3)
        return memory.test
