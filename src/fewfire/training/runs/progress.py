"""How far a run has come: what is saved after each epoch, and read back to resume."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fewfire.data import FITTED, Splits, spells
from fewfire.tasks import Task
from fewfire.training.recipes import task_settings
from fewfire.training.recipes.recipe import Recipe, saved_recipe
from fewfire.training.runs import folders, storage
from fewfire.training.runs.code import record
from fewfire.training.runs.storage import Tensors

# Settings that a resumed run may change, since the updates made so far do not depend on them.
_MAY_CHANGE = {"data.path", "train.epochs", "train.device", "train.backend", "train.memory"}
_MAY_CHANGE |= {"parallel.workers", "parallel.timeout", "train.patience", "train.tensorboard"}
_MAY_CHANGE |= {"data.background", "data.other"}  # They may move, as the data may.
# Settings that the run learnt from its data, where the recipe that it began with left them empty.
_FITTED = {f"data.{name}" for name in FITTED} | {"task.class_weights"}


@dataclass
class Progress:
    recipe: Recipe
    changes: dict[str, Any]  # What the caller changed in the recipe, so that a resume need not repeat it.
    fingerprint: str
    threads: int = field(default_factory=torch.get_num_threads)
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    weights: Tensors = field(default_factory=dict)
    best: Tensors = field(default_factory=dict)
    trainer: Tensors = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)  # The hashes that were loaded. A save takes new ones.

    def save(self, folder: Path) -> None:
        """One file holds it all, so that its parts cannot be from different epochs."""
        changed = {".".join(key.split(".")[:2]) for key in self.changes}  # The layers are saved as a whole.
        changes = {key: value for key, value in flat(self.recipe).items() if key in changed}
        info = {"recipe": self.recipe.to_dict(), "changes": changes, **record(self.recipe)}
        info |= {name: getattr(self, name) for name in ("fingerprint", "threads", "history", "best_epoch")}
        tensors = storage.pack(weights=self.weights, best=self.best, trainer=self.trainer)
        storage.save(folder / folders.STATE, "resume", tensors, info)

    @staticmethod
    def load(folder: Path, task: Task | None = None) -> Progress:
        tensors, info = storage.load(folder / folders.STATE, "resume")
        info |= {group: storage.unpack(tensors, group) for group in ("weights", "best", "trainer")}
        return Progress(saved_recipe(info.pop("recipe"), task), **info)

    def resumed(self, recipe: Recipe, changes: Mapping[str, Any]) -> Progress:
        """This progress under `recipe` with `changes`, which must describe the same training."""
        changes = self.changes | dict(changes)
        saved, wanted = flat(self.recipe), flat(recipe.replace(changes))
        for key, value in wanted.items():
            if key in ("data.signals", "data.targets") and spells(value, saved.get(key, ())):
                continue
            if key not in _MAY_CHANGE and value != saved.get(key) and (value or key not in _FITTED):
                raise ValueError(
                    f"cannot resume with {key} = {value!r}: the run has {saved.get(key)!r}. "
                    f"Only {', '.join(sorted(_MAY_CHANGE))} can change"
                )
        if wanted["train.epochs"] < len(self.history):
            raise ValueError(
                f"cannot resume to {wanted['train.epochs']} epochs: the run has {len(self.history)}"
            )
        if (threads := torch.get_num_threads()) != self.threads:
            warnings.warn(
                f"the run had {self.threads} threads and resumes with {threads}, so rounding may differ; "
                f"set OMP_NUM_THREADS={self.threads} to repeat a straight run exactly",
                stacklevel=3,
            )
        recipe = self.recipe.replace({key: wanted[key] for key in _MAY_CHANGE & wanted.keys()})
        return dataclasses.replace(self, recipe=recipe, changes=changes, threads=threads)

    def record(self, entry: dict[str, Any]) -> bool:
        """Adds an epoch, and says whether it is the best so far. Without validation data, the last is.

        One whose delays are yet to be sharpened or rounded always gives way to the next.
        """
        self.history.append(entry)
        has_rival = self.best_epoch > 0 and "validation_loss" in entry
        has_rival = has_rival and not self.history[self.best_epoch - 1].get("delays_unsettled")
        if has_rival and self._merit(entry) <= self._merit(self.history[self.best_epoch - 1]):
            return False
        self.best_epoch, self.best = len(self.history), self.weights
        return True

    @property
    def best_recipe(self) -> Recipe:
        """The one to save with the best weights: its task is tuned on that epoch's validation figures."""
        entry = self.history[self.best_epoch - 1]
        figures = {k.removeprefix("validation_"): v for k, v in entry.items() if k.startswith("validation_")}
        return dataclasses.replace(self.recipe, task=self.recipe.task.tuned(figures))

    def _merit(self, entry: Mapping[str, Any]) -> tuple[float, float]:
        """The figure that `train.keep` names, with the loss to break a tie."""
        kept = [figure for figure in self.recipe.task.figures if figure.name == self.recipe.train.keep]
        if not kept or (value := entry[f"validation_{kept[0].name}"]) is None:
            return -math.inf, -entry["validation_loss"]
        return value if kept[0].higher else -value, -entry["validation_loss"]


def fingerprint(splits: Splits) -> str:
    """Of the names and labels of the samples that decide the weights."""
    parts = (splits.train, splits.validation)
    if not splits.settings.per_step:
        return hashlib.sha256(ascii([(p.names, p.labels.tolist()) for p in parts]).encode()).hexdigest()
    digest = hashlib.sha256(ascii([part.names for part in parts]).encode())
    for part in parts:  # As text, the targets of every step would take many times their own memory.
        digest.update(part.labels.nan_to_num(math.inf).numpy().data)
    return digest.hexdigest()


def flat(recipe: Recipe) -> dict[str, Any]:
    """Every setting by its full key."""
    values = recipe.to_dict() | {"parallel": dataclasses.asdict(recipe.parallel)}
    values["task"] = task_settings.to_values(recipe.task)
    sections = ("data", "task", "model", "train", "parallel")
    return {f"{name}.{key}": v for name in sections for key, v in values[name].items()}
