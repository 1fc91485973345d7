"""What every task has in common: which targets count, and how pieces of a loss add up."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from fewfire import _schema

Tally = Mapping[str, Tensor]


class Figure(NamedTuple):
    """How to show one of a task's metrics, and which way is better."""

    name: str  # Its key in `Task.metrics`. A run reports it as test_NAME and validation_NAME.
    title: str
    format: str = "{:.4g}"
    higher: bool = True  # Whether more is better.
    headline: bool = True  # Whether each epoch's line and the learning curves have it.

    def show(self, value: float | None) -> str:
        return "-" if value is None else self.format.format(value)


class Setup(NamedTuple):
    """What a task is told of its data."""

    names: tuple[str, ...] = ()  # Of the classes, or of the columns of numbers.
    per_step: bool = False
    mean: tuple[float, ...] = ()  # A number in the data's units is mean + deviation * target.
    deviation: tuple[float, ...] = ()
    training: bool = False
    smoothing: float = 0.0  # The share of each label that is spread over all classes.
    dt: float = 0.0  # Seconds in a step.


@dataclass(frozen=True)
class Score:
    """Sums, so that the scores of spans, ranks and batches add up with `+` to the score of the whole."""

    loss: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))
    weight: float = 0.0
    tally: Tally = field(default_factory=dict)

    @property
    def mean(self) -> Tensor:
        """The loss to minimise. It is zero, with a gradient of zero, where nothing counted."""
        return (self.loss / (self.weight or 1)).to(torch.get_default_dtype())

    def __add__(self, other: "Score") -> "Score":
        shared = {name: self.tally[name] + other.tally[name] for name in self.tally if name in other.tally}
        return Score(
            self.loss + other.loss, self.weight + other.weight, {**self.tally, **other.tally, **shared}
        )

    def detach(self) -> "Score":
        return Score(self.loss.detach(), self.weight, self.tally)


@dataclass(frozen=True)
class Task:
    """Subclass this, or a built-in task, and pass an instance to `fewfire.training.train`.

    Only `loss` is required. It, `weight` and `tally` are given rows: one for each sample, or one for each
    step of each sample. `outputs` is `[rows, self.outputs]`, and `targets` is `[rows]` class indices or
    `[rows, columns]` standardised numbers. Padding, the warm-up and rows without a target are gone by then,
    and there is at least one row. The rows may be any part of a batch, so each must be judged by itself.
    """

    kind: ClassVar[str]  # Its name in a recipe; by default that of the class.
    reads: ClassVar[str] = (
        "class"  # The targets that it needs: "class", "step-classes", "numbers" or "words".
    )
    figures: ClassVar[tuple[Figure, ...]] = ()
    setup: ClassVar[Setup] = Setup()  # `on` sets it for a copy.

    warmup_steps: int = _schema.key(0, "steps at the start of each sample that are not scored", (0, 10**9))

    def __init_subclass__(cls) -> None:
        cls.kind = vars(cls).get("kind", cls.__name__)

    def __post_init__(self) -> None:
        _schema.check(self, "task.")

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over the rows, as torch's losses give it."""
        raise NotImplementedError(f"{type(self).__name__} needs a method loss(outputs, targets)")

    def weight(self, targets: Tensor) -> float:
        """What `loss` divided by, which is how much its mean counts beside that of other rows."""
        return len(targets)

    def tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        """Sums over the rows, from which `metrics` follows. They are added up by name."""
        return {}

    def tally_sequence(self, outputs: Tensor, targets: Tensor) -> Tally:
        """More sums, which need every step of one sample in order. Only evaluation adds them."""
        return {}

    def metrics(self, tally: Tally) -> dict[str, float | None]:
        """The figures of a whole split or epoch; None for one that its data leaves undefined."""
        return {}

    def details(self, tally: Tally) -> dict[str, Any]:
        """More for `metrics.json`, such as a confusion matrix."""
        return {}

    def decode(self, outputs: Tensor) -> Tensor:
        """A prediction for each of `setup.names`, in the last axis: a probability, or a number."""
        if self.reads == "numbers":
            return self.in_units(outputs[..., : len(self.setup.names)])
        return outputs[..., : len(self.setup.names)].softmax(-1)

    def fitted(self, targets: Tensor) -> Self:
        """This task, with any of its keys filled in from the training targets. The run stores them."""
        return self

    def tuned(self, metrics: Mapping[str, float | None]) -> Self:
        """This task, with any of its keys filled in from the validation figures of the epoch that is kept."""
        return self

    @property
    def outputs(self) -> int:
        """The width of the model's readout."""
        return len(self.setup.names)

    def on(self, setup: Setup) -> Self:
        """A copy for data of this kind. `train` calls it; so does a loop of your own."""
        if self.warmup_steps and not setup.per_step:
            raise ValueError(
                "task.warmup_steps needs a target for each step, and this data has one for each recording"
            )
        return self.replace(setup=setup)

    def replace(self, **changes: Any) -> Self:
        # dataclasses.replace would call __init__, whose arguments a subclass is free to choose.
        task = copy.copy(self)
        vars(task).update(changes)
        task.__post_init__()
        return task

    def in_units(self, standardised: Tensor) -> Tensor:
        """Targets or outputs in the data's own units. Double precision keeps the digits of a large mean."""
        values = standardised.cpu().double()
        if not self.setup.deviation:
            return values
        return values * values.new_tensor(self.setup.deviation) + values.new_tensor(self.setup.mean)

    def present(self, targets: Tensor) -> Tensor:
        """Which rows have a target. A missing class is negative, and a missing number is NaN."""
        return ~targets.isnan().any(-1) if targets.is_floating_point() else targets >= 0

    def counted(self, targets: Tensor, start: int = 0) -> Tensor:
        """Which samples `[B]`, or which steps `[T, B]` from step `start` on, are scored."""
        counted = self.present(targets)
        if self.warmup_steps > start:
            counted[: self.warmup_steps - start] = False
        return counted

    def weight_of(self, targets: Tensor) -> float:
        """The weight that `score` will give these targets, which is known before the model runs."""
        rows = targets[self.counted(targets)]
        return float(self.weight(rows)) if len(rows) else 0.0

    def score(self, outputs: Tensor, targets: Tensor, start: int = 0) -> Score:
        """Scores `[B, N]` outputs, or `[T, B, N]` outputs for the span of steps that begins at `start`.

        `targets` are the `labels` of a `fewfire.data.Batch`, in which the padding is missing.
        """
        counted = self.counted(targets, start)
        if counted.shape != outputs.shape[:-1]:
            raise ValueError(
                f"expected an output for each of the {list(counted.shape)} targets, got "
                f'{list(outputs.shape)}; targets for each step need Readout(reduce="none")'
            )
        if counted.all():  # The same rows, without a copy.
            outputs, targets = outputs.flatten(0, -2), targets.flatten(0, counted.dim() - 1)
        else:
            outputs, targets = outputs[counted], targets[counted]
        if len(targets) == 0:  # The empty sum keeps the graph, as every rank must join the backward pass.
            return Score(outputs.sum().cpu().double())
        mean, weight = self.loss(outputs, targets), float(self.weight(targets))
        if mean.dim():
            raise ValueError(
                f"expected {type(self).__name__}.loss to give one number, got {list(mean.shape)}"
            )
        with torch.no_grad():
            tally = {name: _wide(part) for name, part in self.tally(outputs.detach(), targets).items()}
        # In double precision, the product with the weight and the later division by it cancel exactly.
        return Score(mean.cpu().double() * weight, weight, tally)

    def shown(self, metrics: Mapping[str, float | None]) -> list[Figure]:
        """The figures to print: those declared, and then any other that `metrics` holds."""
        declared = {figure.name for figure in self.figures}
        others = [Figure(name, name, headline=not declared) for name in metrics if name not in declared]
        return [figure for figure in (*self.figures, *others) if figure.name in metrics]


def _wide(total: Tensor | float) -> Tensor:
    """On the CPU, and in a type that millions of additions neither round nor overflow."""
    total = torch.as_tensor(total).cpu()
    return total.double() if total.is_floating_point() else total.long()
