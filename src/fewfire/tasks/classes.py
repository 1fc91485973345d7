"""Tasks whose targets are classes: one for a recording, or one for each step."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fewfire._schema import key
from fewfire.tasks.task import Figure, Setup, Tally, Task

# Where accuracy and balanced accuracy differ by less, the other figures would only lengthen the line.
_TELLING_DIFFERENCE = 0.005


@dataclasses.dataclass(frozen=True)
class Classify(Task):
    """One class for each recording or window, by cross-entropy.

    Its figures are `accuracy`, `balanced_accuracy` and `f1`. Balanced accuracy is the mean recall of the
    classes that occur, and F1 is the mean F1 of the classes that occur or are predicted. Both are as
    scikit-learn defines them.

    Args:
        warmup_steps: Only for `LabelSteps`.
        balance: Whether to weight each class by the inverse of its share of the training data.
        class_weights: A weight for each class. If it is empty, `balance` fills it in.

    Example:
        >>> task = ff.tasks.Classify().on(ff.tasks.Setup(names=("no", "yes")))
        >>> score = task.score(torch.tensor([[2.0, 0.0], [2.0, 0.0]]), torch.tensor([0, 1]))
        >>> task.metrics(score.tally)["accuracy"]
        0.5
    """

    kind = "classify"
    figures = (
        Figure("accuracy", "accuracy", "{:.1%}"),
        Figure("balanced_accuracy", "balanced accuracy", "{:.1%}", headline=False),
        Figure("f1", "F1", "{:.1%}", headline=False),
    )

    balance: bool = key(False, "weight each class by the inverse of its share of the training data")
    class_weights: tuple[float, ...] = key((), "a weight for each class; balance fills it in if it is empty")
    """A weight for each class, in the order of `data.classes`. If it is empty, `balance` fills it in."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 < weight < torch.inf for weight in self.class_weights):
            raise ValueError(f"expected task.class_weights to be positive, got {list(self.class_weights)}")

    def on(self, setup: Setup) -> Self:
        if self.class_weights and len(self.class_weights) != len(setup.names):
            raise ValueError(
                f"expected task.class_weights to have a weight for each of {list(setup.names)}, "
                f"got {len(self.class_weights)} weights"
            )
        return super().on(setup)

    def fitted(self, targets: Tensor) -> Self:
        if self.class_weights or not self.balance:
            return self
        counts = targets[self.present(targets)].bincount(minlength=len(self.setup.names)).clamp(min=1)
        weights = counts.sum() / (len(counts) * counts.double())
        return self.replace(class_weights=tuple(float(f"{weight:.6g}") for weight in weights.tolist()))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        weights = outputs.new_tensor(self.class_weights) if self.class_weights else None
        return cross_entropy(outputs, targets, weights, label_smoothing=self.setup.smoothing)

    def weight(self, targets: Tensor) -> float:
        if not self.class_weights:
            return len(targets)
        return torch.tensor(self.class_weights, dtype=torch.float64)[targets.cpu()].sum().item()

    def tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        classes, chosen = outputs.shape[1], outputs.argmax(1)
        counted = {"true": targets, "chosen": chosen, "right": targets[chosen == targets]}
        tally = {name: labels.bincount(minlength=classes) for name, labels in counted.items()}
        if not self.setup.training:  # The matrix grows with the square, which would slow each update.
            tally["confusion"] = (targets * classes + chosen).bincount(minlength=classes**2).view(classes, -1)
        return tally

    def metrics(self, tally: Tally) -> dict[str, float | None]:
        true, chosen, right = (tally[name].double() for name in ("true", "chosen", "right"))
        return {
            "accuracy": (right.sum() / true.sum()).item(),
            "balanced_accuracy": (right / true).nanmean().item(),
            "f1": (2 * right / (true + chosen)).nanmean().item(),
        }

    def details(self, tally: Tally) -> dict[str, Any]:
        return {"confusion": tally["confusion"].tolist()} if "confusion" in tally else {}

    def shown(self, metrics: Mapping[str, float | None]) -> list[Figure]:
        figures = super().shown(metrics)
        difference = abs((metrics.get("accuracy") or 0) - (metrics.get("balanced_accuracy") or 0))
        if self.class_weights or self.setup.per_step or difference >= _TELLING_DIFFERENCE:
            return figures
        return [figure for figure in figures if figure not in Classify.figures[1:]]


class LabelSteps(Classify):
    """A class for each step. The loss and the figures are those of `Classify`, with steps for samples.

    Args:
        warmup_steps: The steps at the start of each sample that are run but not scored.
        balance: Whether to weight each class by the inverse of its share of the training data.
        class_weights: A weight for each class. If it is empty, `balance` fills it in.

    Example:
        >>> task = ff.tasks.LabelSteps(warmup_steps=2).on(ff.tasks.Setup(("sit", "walk"), per_step=True))
        >>> task.score(torch.zeros(5, 1, 2), torch.ones(5, 1, dtype=torch.int64)).weight
        3.0
    """

    kind = "label-steps"
    reads = "step-classes"
