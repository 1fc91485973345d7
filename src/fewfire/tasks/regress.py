"""The task whose targets are numbers."""

import math
from typing import Any

import torch
from torch import Tensor

from fewfire.tasks.task import Figure, Tally, Task

# Targets are float32, so a variance below this share of their mean square is rounding, and R2 has no meaning.
_LEAST_VARIANCE = 1e-12
_LEAST_ERROR = 1e-30  # An exact prediction is -300 dB, since JSON has no infinity.


class Regress(Task):
    """Numbers for each step or for each recording, by the squared error of the standardised targets.

    Its figure `r2` is `1 - sum (y - p)^2 / sum (y - mean y)^2` for each column, averaged over the columns
    that vary. `nmse_db` is `10 log10(sum (y - p)^2 / sum y^2)` over all columns, in the data's own units. A
    row may lack some of its columns.

    Args:
        warmup_steps: With a target for each step, the first steps of each sample, which are not scored.

    Example:
        >>> task = ff.tasks.Regress().on(ff.tasks.Setup(names=("speed",)))
        >>> score = task.score(torch.tensor([[-0.5], [0.5]]), torch.tensor([[-1.0], [1.0]]))
        >>> task.metrics(score.tally)["r2"]
        0.75
    """

    kind = "regress"
    reads = "numbers"
    figures = (Figure("r2", "R2", "{:.4f}"), Figure("nmse_db", "NMSE", "{:.1f} dB", higher=False))

    def error(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Gives the loss of each number by itself. Override it for another loss.

        Args:
            outputs: The predictions, as a flat vector.
            targets: Their standardised targets, of which none is missing.

        Returns:
            A vector of the same length.

        Example:
            >>> class Absolute(ff.tasks.Regress):
            ...     def error(self, outputs, targets):
            ...         return (outputs - targets).abs()
        """
        return (outputs - targets).square()

    def present(self, targets: Tensor) -> Tensor:
        return ~targets.isnan().all(-1)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        known = ~targets.isnan()
        if known.all():
            return self.error(outputs.flatten(), targets.flatten()).mean()
        return self.error(outputs[known], targets[known]).mean()

    def weight(self, targets: Tensor) -> float:
        return targets.numel() - int(targets.isnan().sum())

    def tally(self, outputs: Tensor, targets: Tensor) -> Tally:
        # Standardised targets have a mean near 0, so their variance survives the subtraction in `_columns`.
        outputs, targets = outputs[:, : targets.shape[1]].cpu().double(), targets.cpu().double()
        known = ~targets.isnan()
        return {
            "count": known.sum(0),
            "sum": targets.nansum(0),
            "squares": targets.square().nansum(0),
            "errors": (outputs - targets).where(known, 0).square().sum(0),
        }

    def metrics(self, tally: Tally) -> dict[str, float | None]:
        r2, errors, power = self._columns(tally)
        return {"r2": _defined(r2.nanmean()), "nmse_db": _decibels(errors.sum(), power.sum())}

    def details(self, tally: Tally) -> dict[str, Any]:
        r2, errors, power = self._columns(tally)
        rmse = (errors / tally["count"]).sqrt()
        columns = {
            name: {
                "r2": _defined(r2[k]),
                "nmse_db": _decibels(errors[k], power[k]),
                "rmse": _defined(rmse[k]),
            }
            for k, name in enumerate(self.setup.names)
        }
        return {"targets": columns}

    def _columns(self, tally: Tally) -> tuple[Tensor, Tensor, Tensor]:
        """For each column: R2, and in the data's units the sums of squared errors and of squared targets."""
        count, total, squares, errors = (tally[name] for name in ("count", "sum", "squares", "errors"))
        spread = squares - total.square() / count
        r2 = (1 - errors / spread).where(spread > _LEAST_VARIANCE * squares, torch.nan)
        mean, scale = total.new_tensor(self.setup.mean or 0), total.new_tensor(self.setup.deviation or 1)
        power = scale.square() * squares + 2 * mean * scale * total + mean.square() * count
        return r2, scale.square() * errors, power


def _decibels(errors: Tensor, power: Tensor) -> float | None:
    return _defined(10 * (errors / power).clamp(min=_LEAST_ERROR).log10()) if power > 0 else None


def _defined(value: Tensor) -> float | None:
    return value.item() if math.isfinite(value.item()) else None
