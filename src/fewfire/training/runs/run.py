"""A trained model with its recipe: loading, testing and using it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fewfire import data, engine, nn
from fewfire.data import Batch, Samples, natural
from fewfire.training.recipes.capacity import explaining_memory
from fewfire.training.recipes.models import build_model, device_of, to_device, within_memory
from fewfire.training.recipes.recipe import PathLike, Recipe, saved_recipe
from fewfire.training.runs import folders, storage
from fewfire.training.runs.memory import Memory

_LEAST_BATCH = 64  # Without gradients, a larger batch than training's costs little memory.
_Z_95 = 1.959964  # A normal variable lies within this many deviations of its mean 95% of the time.


@dataclass(frozen=True)
class Evaluation:
    """`confusion[i][j]` counts the samples of class i that were taken for class j.

    `groups` has the `"accuracy"` and the number of `"samples"` of each group, if `data.group` is set.
    """

    accuracy: float
    loss: float
    samples: int
    classes: tuple[str, ...]
    confusion: list[list[int]]
    groups: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the accuracy, which unlike the normal one holds near 0 and 100%."""
        p, k = self.accuracy, _Z_95**2 / self.samples
        reach = math.sqrt(k * p * (1 - p) + k**2 / 4)
        return max((p + k / 2 - reach) / (1 + k), 0.0), min((p + k / 2 + reach) / (1 + k), 1.0)


@dataclass(frozen=True, eq=False)
class Run:
    """What `train`, `teach` and `load_run` return. `model` is in evaluation mode."""

    folder: Path
    recipe: Recipe
    model: nn.Sequential

    @property
    def classes(self) -> tuple[str, ...]:
        return self.recipe.data.classes

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`, which a finished run has."""
        return json.loads((self.folder / folders.METRICS).read_text(encoding="utf-8"))

    def samples(self, split: str = "test", path: PathLike | None = None) -> Samples:
        """The "train", "validation" or "test" split of the run's data, or of that at `path`, or "all"."""
        if split == "all" and path and self.recipe.data.source in ("audio", "events"):
            return self._examples(path)
        settings, memory = self.recipe.data, Memory.load(self.folder, self.recipe.data)
        if memory:
            settings = dataclasses.replace(settings, classes=memory.first_classes)
        wanted = ("train", "validation", "test") if split == "all" else (split,)
        splits = data.load(settings, path or self.recipe.path or None, only=wanted)
        parts = [getattr(splits, name) for name in wanted]
        if memory:  # Of the classes taught later, only the test samples are kept.
            parts.append(memory.test if "test" in wanted else memory.test.subset(()))
        return data.concat(parts) if len(parts) > 1 else parts[0]

    def _examples(self, path: PathLike) -> Samples:
        """New recordings need not cover every class."""
        examples = data.load_examples(path, self.recipe.data)
        if unknown := [name for name in examples.classes if name not in self.classes]:
            raise ValueError(f"{path} has the class {unknown[0]!r}, which the run does not know")
        return data.concat([dataclasses.replace(examples.subset(()), classes=self.classes), examples])

    def evaluate(self, samples: Samples | None = None) -> Evaluation:
        """On `samples`, or by default on the test set."""
        samples = self.samples() if samples is None else samples
        if samples.classes != self.classes:
            raise ValueError(f"expected samples of the classes {self.classes}, got {samples.classes}")
        return evaluate(self.model, self.recipe, samples)

    def predict(self, files: Iterable[PathLike]) -> Tensor:
        """`[files, classes]` probabilities. Each file is encoded as the training data was."""
        files = [files] if isinstance(files, str | os.PathLike) else files
        read: list[PathLike] = []

        def batches() -> Iterator[Batch]:
            for file in files:
                read.append(file)
                yield data.collate([(data.encode(file, self.recipe.data), 0)])

        try:
            scores = outputs(self.model, self.recipe, batches())
        except MemoryError as error:
            raise MemoryError(f"out of memory on {read[-1] if read else 'no file'}; cut it up") from error
        return torch.cat(scores).softmax(1) if scores else torch.empty(0, len(self.classes))


def load_run(folder: PathLike, *, device: str = "cpu", backend: str = "auto") -> Run:
    """Loads the best model so far of the run in `folder`. It needs only `model.safetensors`."""
    path = Path(folder).expanduser()
    file = path if path.is_file() and path.suffix == ".safetensors" else path / folders.MODEL
    if not file.is_file():
        hint = "; no epoch has finished, so train with --resume" if (path / folders.STATE).exists() else ""
        raise FileNotFoundError(
            f"found no trained run in {folder}: expected a folder with {folders.MODEL}{hint}"
        )
    weights, info = storage.load(file, "model")
    recipe = saved_recipe(info["recipe"]).replace({"device": device, "backend": backend})
    with torch.random.fork_rng(devices=[]):
        model = build_model(recipe)
    model.load_state_dict(weights)
    return Run(file.parent, recipe, model.to(device_of(recipe)).eval())


def save_model(folder: Path, recipe: Recipe, weights: storage.Tensors) -> None:
    storage.save(folder / folders.MODEL, "model", weights, {"recipe": recipe.to_dict()})


@contextlib.contextmanager
def running(recipe: Recipe) -> Iterator[None]:
    """Selects the recipe's backend, and leaves torch's generator as it was."""
    device = device_of(recipe)
    devices = [] if device.type == "cpu" else [device]
    with (
        explaining_memory(recipe),
        torch.random.fork_rng(devices, device_type=device.type),
        engine.backend(recipe.train.backend),
    ):
        yield


def in_batches(samples: Samples, recipe: Recipe) -> Iterator[Batch]:
    size = recipe.train.batch_size if recipe.train.memory else max(recipe.train.batch_size, _LEAST_BATCH)
    for start in range(0, len(samples), size):
        yield samples.batch(range(start, min(start + size, len(samples))))


@torch.no_grad()
def outputs(model: nn.Sequential, recipe: Recipe, batches: Iterable[Batch]) -> list[Tensor]:
    network = within_memory(model, recipe).eval()
    with running(recipe):
        moved = (to_device(batch, recipe) for batch in batches)
        return [network(batch.x, lengths=batch.lengths)[0].cpu() for batch in moved]


def evaluate(model: nn.Sequential, recipe: Recipe, samples: Samples) -> Evaluation:
    if len(samples) == 0:
        raise ValueError("there are no samples to evaluate; see data.test and data.validation in the recipe")
    with explaining_memory(recipe, samples):
        logits, labels = torch.cat(outputs(model, recipe, in_batches(samples, recipe))), samples.labels
    classes, chosen = len(samples.classes), logits.argmax(1)
    confusion = torch.bincount(labels * classes + chosen, minlength=classes**2).view(classes, -1)
    accuracy, loss = int(confusion.trace()) / len(samples), cross_entropy(logits, labels).item()
    groups = _by_group(samples.groups, (chosen == labels).tolist())
    return Evaluation(accuracy, loss, len(samples), samples.classes, confusion.tolist(), groups)


def _by_group(groups: list[str], correct: list[bool]) -> dict[str, dict[str, float]]:
    sizes = Counter(filter(None, groups))
    hits = Counter(group for group, right in zip(groups, correct, strict=True) if right)
    return {g: {"accuracy": hits[g] / sizes[g], "samples": sizes[g]} for g in sorted(sizes, key=natural)}
