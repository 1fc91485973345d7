"""A trained model with its recipe: loading, testing and using it."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fewfire import data, deploy, nn
from fewfire.data import Samples
from fewfire.sound import Report
from fewfire.tasks import Spot, Task
from fewfire.training.recipes.models import build_model, device_of
from fewfire.training.recipes.recipe import PathLike, Recipe, saved_recipe
from fewfire.training.runs import code, folders, listening, storage
from fewfire.training.runs.evaluation import Evaluation, evaluate
from fewfire.training.runs.memory import Memory
from fewfire.training.runs.prediction import Prediction, predict


@dataclass(frozen=True, eq=False)
class Run:
    """A trained model with its recipe, as `train`, `teach` and `load_run` return it.

    Attributes:
        folder: Where its files are.
        recipe: The `Recipe`, with all that was found in the data filled in.
        model: A `fewfire.nn.Sequential`, in evaluation mode.

    Example:
        >>> run = ff.training.load_run("runs/digits")
        >>> x, lengths, labels = run.samples("test").batch([0, 1])
        >>> logits, state = run.model(x, lengths=lengths)
        >>> run.evaluate().accuracy == run.metrics["test_accuracy"]
        True
    """

    folder: Path
    recipe: Recipe
    model: nn.Sequential

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes, in the order of the model's outputs."""
        return self.recipe.data.classes

    @property
    def task(self) -> Task:
        """The recipe's task, set up for its data. `task.decode(outputs)` gives predictions."""
        return self.recipe.task_for()

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`, which a finished run has."""
        return json.loads((self.folder / folders.METRICS).read_text(encoding="utf-8"))

    def samples(self, split: str = "test", path: PathLike | None = None, *, whole: bool = False) -> Samples:
        """Loads the run's data, encoded as in training.

        Args:
            split: "train", "validation", "test" or "all".
            path: Where the data is, if it is not where the recipe says. With "all", a run on your own data
                also takes a folder of new recordings.
            whole: Whether to leave recordings uncut by windows, so that the state is carried through each.

        Returns:
            The `fewfire.data.Samples` of that split.
        """
        settings, memory = self.recipe.data, Memory.load(self.folder, self.recipe.data)
        settings = dataclasses.replace(settings, window_steps=0, stride=0) if whole else settings
        if split == "all" and path and settings.source in data.OWN_SOURCES:
            return self._examples(path, settings)
        if memory:
            settings = dataclasses.replace(settings, classes=memory.first_classes)
        wanted = ("train", "validation", "test") if split == "all" else (split,)
        splits = data.load(settings, path or self.recipe.path or None, only=wanted)
        parts = [getattr(splits, name) for name in wanted]
        if memory:  # Of the classes taught later, only the test samples are kept.
            parts.append(memory.test if "test" in wanted else memory.test.subset(()))
        return data.concat(parts) if len(parts) > 1 else parts[0]

    def _examples(self, path: PathLike, settings: data.Settings) -> Samples:
        """New recordings need not cover every class."""
        examples = data.load_examples(path, settings)
        if unknown := [name for name in examples.classes if name not in self.classes]:
            raise ValueError(f"{path} has the class {unknown[0]!r}, which the run does not know")
        return data.concat([dataclasses.replace(examples.subset(()), classes=self.classes), examples])

    def evaluate(self, samples: Samples | None = None) -> Evaluation:
        """Scores the model.

        Args:
            samples: Samples of the run's classes. The default is its test set.

        Returns:
            An `Evaluation`.
        """
        samples = self.samples() if samples is None else samples
        if samples.classes != self.classes:
            raise ValueError(f"expected samples of the classes {self.classes}, got {samples.classes}")
        return evaluate(self.model, self.recipe, samples)

    def predict(self, files: Iterable[PathLike]) -> Any:
        """Predicts for new files, each of which is encoded as the training data was.

        Args:
            files: Their paths.

        Returns:
            A `[files, columns]` tensor with the probability of each class, or each number in its own units. A
            file of several windows gets their mean. A task with a target for each step gives a list instead,
            with a `[steps, columns]` tensor for each file.

        Example:
            >>> run = ff.training.load_run("runs/words")
            >>> word = run.classes[run.predict(["clip.wav"])[0].argmax()]
        """
        found = [
            self.prediction(file).values
            for file in ([files] if isinstance(files, str | os.PathLike) else files)
        ]
        if self.task.setup.per_step:
            return found
        return (
            torch.stack([each.mean(0) for each in found])
            if found
            else torch.empty(0, len(self.task.setup.names))
        )

    def prediction(self, file: PathLike) -> Prediction:
        """Predicts for one file, with a row for each step or for each window.

        Args:
            file: Its path.

        Returns:
            A named tuple. `values` is `[rows, columns]`, as in `predict`. `steps` is the step at which each
            row begins, and `times` is that step's time, or None if it is not known.

        Example:
            >>> values, steps, times = ff.training.load_run("runs/words").prediction("clip.wav")
        """
        try:
            return predict(self.model, self.recipe, file)
        except MemoryError as error:
            raise MemoryError(f"out of memory on {file}; cut it up") from error

    def listen(
        self, source: PathLike, *, rate: int | None = None, threshold: float | None = None
    ) -> Iterator[Report]:
        """Gives each of a spotter's reports as soon as it is heard, in constant memory.

        Args:
            source: An audio file of any length and rate, or a pipe of 16-bit samples, such as "-".
            rate: That of samples which come without a header, in Hz. By default it is the run's.
            threshold: The score that gives a report, in the place of the run's.

        Returns:
            Named tuples of the `time` in seconds, the class's `name` and its `score`.

        Example:
            >>> run = ff.training.load_run("runs/keywords")
            >>> heard = [(time, name) for time, name, score in run.listen("kitchen.flac")]
        """
        task, own_rate = self.task, self.recipe.data.sample_rate
        if not isinstance(task, Spot):
            raise ValueError(
                f"{self.folder} was trained to {task.kind}, and only a spotter can listen; train the recipe "
                "keywords, or the one that `fewfire recipe DATA --set task.kind=spot` writes"
            )
        if threshold is not None and not 0 < threshold <= 1:
            raise ValueError(f"expected a threshold above 0 and at most 1, got {threshold}")
        detector = task.replace(threshold=threshold or task.threshold).detector
        blocks = data.read_live(os.fspath(source), own_rate if rate is None else rate)
        return listening.reports(deploy.Stream(self), detector, blocks, own_rate)


def load_run(
    folder: PathLike, *, device: str = "cpu", backend: str = "auto", task: Task | None = None
) -> Run:
    """Loads the best model so far of a run, even while it trains.

    A registered cell must be registered again first. A warning says if its code has changed since the run.

    Args:
        folder: The run's folder, or its `model.safetensors`, which is the only file that is needed.
        device: The torch device to put the model on.
        backend: The backend on which the run evaluates and predicts. See `fewfire.backend`.
        task: The task, if the run was trained with one of your own. A run holds no code.

    Returns:
        The `Run`.

    Example:
        >>> run = ff.training.load_run("runs/digits")
        >>> run.recipe.data.source
        'digits'
    """
    home, weights, info = read_model(Path(folder).expanduser())
    recipe = saved_recipe(info["recipe"], task).replace({"device": device, "backend": backend})
    code.warn_of_changes(info.get("code", {}), recipe, home)
    with torch.random.fork_rng(devices=[]):
        model = build_model(recipe)
    load_weights(model, weights)
    return Run(home, recipe, model.to(device_of(recipe)).eval())


def read_model(path: Path) -> tuple[Path, storage.Tensors, dict[str, Any]]:
    """The run's folder, its weights, and its "recipe" as plain values with any "code"."""
    file = path if path.is_file() and path.suffix == ".safetensors" else path / folders.MODEL
    if not file.is_file():
        hint = "; no epoch has finished, so train with --resume" if (path / folders.STATE).exists() else ""
        raise FileNotFoundError(
            f"found no trained run in {path}: expected a folder with {folders.MODEL}{hint}"
        )
    weights, info = storage.load(file, "model")
    return file.parent, weights, info


def save_model(folder: Path, recipe: Recipe, weights: storage.Tensors) -> None:
    storage.save(
        folder / folders.MODEL, "model", weights, {"recipe": recipe.to_dict(), **code.record(recipe)}
    )


def load_weights(model: torch.nn.Module, weights: storage.Tensors) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:  # A registered factory may now make another layer.
        raise ValueError(f"the run's weights do not fit its model: {' '.join(str(error).split())}") from None
