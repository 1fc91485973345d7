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
    """How to show one of a task's metrics, and which way is better.

    Args:
        name: Its key in `Task.metrics`. A run reports it as `test_NAME` and `validation_NAME`.
        title: What people read.
        format: A pattern for `str.format`.
        higher: Whether more is better.
        headline: Whether each epoch's line and the learning curves have it.

    Example:
        >>> ff.tasks.Figure("mae", "mean error", "{:.2f} m", higher=False).show(0.256)
        '0.26 m'
    """

    name: str
    title: str
    format: str = "{:.4g}"
    higher: bool = True
    headline: bool = True

    def show(self, value: float | None) -> str:
        """Formats a value of this metric.

        Args:
            value: The value, or None if it is undefined.

        Returns:
            The text, which is a dash for None.
        """
        return "-" if value is None else self.format.format(value)


class Setup(NamedTuple):
    """What a task is told of its data.

    Args:
        names: The names of the classes, or of the columns of numbers.
        per_step: Whether each step has a target.
        mean: The mean of each column. A number in the data's units is `mean + deviation * target`.
        deviation: The standard deviation of each column.
        training: Whether the task scores batches for training.
        smoothing: The share of each label that is spread over all classes.
        dt: The seconds in a step.

    Example:
        >>> task = ff.tasks.Regress().on(ff.tasks.Setup(("speed",), mean=(10.0,), deviation=(2.0,)))
        >>> task.decode(torch.tensor([[1.5]])).item()
        13.0
    """

    names: tuple[str, ...] = ()
    per_step: bool = False
    mean: tuple[float, ...] = ()
    deviation: tuple[float, ...] = ()
    training: bool = False
    smoothing: float = 0.0
    dt: float = 0.0


@dataclass(frozen=True)
class Score:
    """Sums, so that the scores of spans, ranks and batches add up with `+` to the score of the whole.

    Attributes:
        loss: The loss times its weight, as a float64 scalar.
        weight: How much was scored, such as the number of rows.
        tally: The sums from which `Task.metrics` follows.

    Example:
        >>> total = ff.tasks.Score(torch.tensor(3.0), 1) + ff.tasks.Score(torch.tensor(5.0), 3)
        >>> total.detach().mean
        tensor(2.)
    """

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
        """Cuts the loss off from autograd, so that a running total keeps no graph.

        Returns:
            A score of the same values.
        """
        return Score(self.loss.detach(), self.weight, self.tally)


@dataclass(frozen=True)
class Task:
    """What a model is to predict. Subclass this or a built-in task, and pass one to `train`.

    Only `loss` is required. It, `weight` and `tally` are given rows, one for each sample or one for each step
    of each sample. Padding, the warm-up and rows without a target are gone by then, and there is at least one
    row. The rows may be any part of a batch, so each must be judged by itself.

    Args:
        warmup_steps: With a target for each step, the first steps of each sample, which are not scored.

    Attributes:
        kind: Its name in a recipe. The default is that of the class.
        reads: The targets that it needs, which are "class", "step-classes", "numbers" or "words".
        figures: A `Figure` for each of its metrics.
        setup: What `on` told it of its data.

    Example:
        >>> class Absolute(ff.tasks.Task):
        ...     reads = "numbers"
        ...
        ...     def loss(self, outputs, targets):
        ...         return (outputs - targets).abs().mean()
        ...
        ...     def tally(self, outputs, targets):
        ...         errors = self.decode(outputs) - self.in_units(targets)
        ...         return {"error": errors.abs().sum(), "count": errors.numel()}
        ...
        ...     def metrics(self, tally):
        ...         return {"mae": float(tally["error"] / tally["count"])}
        >>> task = Absolute().on(ff.tasks.Setup(("speed",), mean=(10.0,), deviation=(2.0,)))
        >>> score = task.score(torch.zeros(4, 1), torch.ones(4, 1))
        >>> score.mean, task.metrics(score.tally)
        (tensor(1.), {'mae': 2.0})
    """

    kind: ClassVar[str]
    reads: ClassVar[str] = "class"
    figures: ClassVar[tuple[Figure, ...]] = ()
    setup: ClassVar[Setup] = Setup()  # `on` sets it for a copy.

    warmup_steps: int = _schema.key(0, "steps at the start of each sample that are not scored", (0, 10**9))
    """With a target for each step, the first steps of each sample, which are run but not scored."""

    def __init_subclass__(cls) -> None:
        cls.kind = vars(cls).get("kind", cls.__name__)

    def __post_init__(self) -> None:
        _schema.check(self, "task.")

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Gives the loss of some rows.

        Args:
            outputs: The model's outputs, `[rows, self.outputs]`.
            targets: `[rows]` indices of classes, or `[rows, columns]` standardised numbers.

        Returns:
            The mean over the rows, as torch's losses give it.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method loss(outputs, targets)")

    def weight(self, targets: Tensor) -> float:
        """Says how much the mean loss of some rows counts beside that of other rows.

        Args:
            targets: Their targets, as in `loss`.

        Returns:
            What `loss` divided by. The default is the number of rows.

        Example:
            >>> ff.tasks.Classify(class_weights=(1.0, 3.0)).weight(torch.tensor([0, 1, 1]))
            7.0
        """
        return len(targets)

    def tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        """Counts what the metrics need.

        Args:
            outputs: The model's outputs, as in `loss`, without history.
            targets: Their targets.

        Returns:
            Sums over the rows. They are added up by name over a whole split.
        """
        return {}

    def tally_sequence(self, outputs: Tensor, targets: Tensor) -> Tally:
        """Counts what needs every step of one sample in order. Only evaluation adds these sums to the tally.

        Args:
            outputs: The model's outputs for that sample, `[T, self.outputs]`.
            targets: Its targets, with a row for each step.

        Returns:
            Sums by name.

        Example:
            >>> class Steady(ff.tasks.LabelSteps):
            ...     def tally_sequence(self, outputs, targets):
            ...         return {"switches": outputs.argmax(1).diff().count_nonzero()}
        """
        return {}

    def metrics(self, tally: Tally) -> dict[str, float | None]:
        """Works out the figures of a whole split or epoch.

        Args:
            tally: The sum of what `tally` gave for it.

        Returns:
            Each figure by name, with None for one that the data leaves undefined.
        """
        return {}

    def details(self, tally: Tally) -> dict[str, Any]:
        """Gives more for `metrics.json`, such as a confusion matrix.

        Args:
            tally: The sum of what `tally` gave for a split.

        Returns:
            Values that JSON can hold, by name.

        Example:
            >>> task = ff.tasks.Classify()
            >>> task.details(task.tally(torch.eye(2), torch.tensor([0, 0])))
            {'confusion': [[1, 1], [0, 0]]}
        """
        return {}

    def decode(self, outputs: Tensor) -> Tensor:
        """Turns the model's outputs into predictions.

        Args:
            outputs: A tensor of `[..., self.outputs]`.

        Returns:
            A probability or a number in its own units for each of `setup.names`, in the last axis.
        """
        if self.reads == "numbers":
            return self.in_units(outputs[..., : len(self.setup.names)])
        return outputs[..., : len(self.setup.names)].softmax(-1)

    def fitted(self, targets: Tensor) -> Self:
        """Fills in any of the task's keys from the training data. The run stores them.

        Args:
            targets: The `labels` of the training samples.

        Returns:
            The task, or a changed copy.

        Example:
            >>> task = ff.tasks.Classify(balance=True).on(ff.tasks.Setup(("no", "yes")))
            >>> task.fitted(torch.tensor([0, 0, 0, 0, 1])).class_weights
            (0.625, 2.5)
        """
        return self

    def tuned(self, metrics: Mapping[str, float | None]) -> Self:
        """Fills in any of the task's keys after training. The run stores them.

        Args:
            metrics: The validation figures of the epoch that is kept.

        Returns:
            The task, or a changed copy.

        Example:
            >>> ff.tasks.Spot().tuned({"threshold": 0.6}).threshold
            0.6
        """
        return self

    @property
    def outputs(self) -> int:
        """The width of the model's readout."""
        return len(self.setup.names)

    def on(self, setup: Setup) -> Self:
        """Sets the task up for some data. `train` calls it, and so does a loop of your own.

        Args:
            setup: What the task needs to know of the data.

        Returns:
            A copy that is ready to `score`.
        """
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
        """Undoes the standardisation of targets or outputs.

        Args:
            standardised: A tensor of `[..., columns]`.

        Returns:
            The numbers in the data's own units, on the CPU. Double precision keeps the digits of a large
            mean.
        """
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
        """Scores a batch, or a span of its steps.

        Args:
            outputs: The model's outputs, `[B, N]` or `[T, B, N]`.
            targets: The `labels` of a `fewfire.data.Batch`, in which the padding is missing.
            start: The step at which the span begins, so that the warm-up is left out only once.

        Returns:
            A `Score`, whose `mean` is the loss to minimise.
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
