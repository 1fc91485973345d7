"""Momentum SGD with Spike Compensation and Linear Weight Prediction (Kosson et al., arXiv 2003.11666)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

_PREDICTIONS = (None, "velocity", "weights")


class DelayedSGD(torch.optim.Optimizer):
    """Momentum SGD for gradients computed from the weights of `delay` updates ago.

        v = m v + g;   w -= lr (a v + b g)

    `delay` describes staleness and creates none. At 0 this is `torch.optim.SGD`. Every argument can
    differ between parameter groups.

    Args:
        compensate: applies at once what a punctual gradient would have done by now, with a = m^delay and
            b = (1 - m^delay) / (1 - m). Otherwise a = 1 and b = 0.
        predict: what `predicted` returns: w - lr delay v for "velocity", w + delay (w - previous w) for
            "weights", and w for None.
        weight_decay: adds this multiple of w to g.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.9,
        delay: float = 0,
        compensate: bool = True,
        predict: str | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        self._group_numbers: dict[Tensor, int] = {}
        defaults = {"lr": lr, "momentum": momentum, "delay": delay, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"compensate": compensate, "predict": predict})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._group_numbers = {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = self.defaults | param_group
        _check_momentum(group["momentum"])
        for name in ("lr", "delay", "weight_decay"):
            if not 0 <= group[name] < math.inf:
                raise ValueError(f"expected a finite {name} of 0 or more, got {group[name]!r}")
        if group["predict"] not in _PREDICTIONS:
            raise ValueError(f"expected predict to be one of {list(_PREDICTIONS)}, got {group['predict']!r}")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    _update(param, param.grad, self.state[param], group)
                elif param in self.state:
                    self.state[param].pop("change", None)  # It stood still.
        return loss

    def predicted(self, param: Tensor) -> Tensor:
        """The weights for a forward pass, detached. Shares memory with `param` if it predicts no change."""
        if param not in self._group_numbers:
            self._group_numbers = {p: k for k, group in enumerate(self.param_groups) for p in group["params"]}
            if param not in self._group_numbers:
                raise ValueError("expected one of this optimiser's parameters")
        group, state = self.param_groups[self._group_numbers[param]], self.state.get(param, {})
        weights, horizon = param.detach(), group["delay"]
        if horizon and group["predict"] == "velocity" and "velocity" in state:
            return weights.add(state["velocity"], alpha=-group["lr"] * horizon)
        if horizon and group["predict"] == "weights" and "change" in state:
            return weights.add(state["change"], alpha=horizon)
        return weights


def _update(param: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    lr, m, delay = float(group["lr"]), group["momentum"], group["delay"]
    if grad.is_sparse:
        grad = grad.to_dense()
    if group["weight_decay"]:
        grad = grad.add(param, alpha=group["weight_decay"])
    if "velocity" not in state:
        state["velocity"] = torch.zeros_like(param)
    velocity = torch.add(grad, state["velocity"], alpha=m, out=state["velocity"])
    a = m**delay if group["compensate"] else 1.0
    b = (1 - a) / (1 - m)
    if delay and group["predict"] == "weights":
        # Kept as it is applied: a difference of two weights would lose a small step to rounding.
        change = state["change"] = torch.mul(velocity, -lr * a, out=state.get("change"))
        param.add_(change.add_(grad, alpha=-lr * b) if b else change)
    else:
        param.add_(velocity, alpha=-lr * a)
        if b:
            param.add_(grad, alpha=-lr * b)


def scale_to_batch(lr: float, momentum: float, reference: int, batch: int) -> tuple[float, float]:
    """The (lr, momentum) for `batch` that match those tuned at the batch size `reference`.

    Each sample keeps its total effect on the weights, and momentum keeps its half-life in samples.
    """
    _check_momentum(momentum)
    if not (reference > 0 and batch > 0):
        raise ValueError(f"expected positive batch sizes, got reference={reference!r} and batch={batch!r}")
    scaled = momentum ** (batch / reference)
    return lr * batch / reference * (1 - scaled) / (1 - momentum), scaled


def _check_momentum(momentum: float) -> None:
    if not 0 <= momentum < 1:
        raise ValueError(f"expected momentum from 0 up to, but not including, 1, got {momentum!r}")
