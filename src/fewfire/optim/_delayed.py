"""Momentum SGD with Spike Compensation and Linear Weight Prediction (Kosson et al., arXiv 2003.11666)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fewfire import _torch

# The entry of a parameter's state that each kind of prediction follows.
_PREDICTIONS = {None: None, "velocity": "velocity", "weights": "change"}
# The fused pass moves half the bytes that torch's operators do, but runs on one thread where they use all.
_MOST_THREADS_TO_FUSE = 2
_LEAST_TO_FUSE = 1 << 14  # Fewer weights stay in cache from one operator to the next, and need no compiler.


class DelayedSGD(torch.optim.Optimizer):
    """Momentum SGD for gradients that were computed from the weights of `delay` updates ago.

    With the gradient g, the velocity v and the momentum m, an update is::

        v = m v + g
        w -= lr (a v + b g)

    `delay` describes staleness and creates none. At 0 this is `torch.optim.SGD`. Every argument can differ
    between parameter groups.

    Args:
        params: The parameters, or groups of them, as for any torch optimiser.
        lr: The learning rate.
        momentum: m, from 0 up to but not including 1.
        delay: How many updates old each gradient is.
        compensate: Whether to apply at once what a punctual gradient would have done by now, with a = m^delay
            and b = (1 - m^delay) / (1 - m). Otherwise a = 1 and b = 0.
        predict: What `predicted` returns. It is w - lr delay v for "velocity", w + delay (w - previous w) for
            "weights", and w for None.
        weight_decay: The multiple of w that is added to g.

    Example:
        >>> weight = torch.nn.Parameter(torch.ones(1))
        >>> optimizer = ff.optim.DelayedSGD([weight], lr=0.1, momentum=0, delay=2, predict="weights")
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach(), optimizer.predicted(weight)
        (tensor([0.9000]), tensor([0.7000]))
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
        self._ahead: dict[Tensor, tuple[Any, Tensor]] = {}  # What `step` predicted, with its premises.
        defaults = {"lr": lr, "momentum": momentum, "delay": delay, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"compensate": compensate, "predict": predict})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._group_numbers, self._ahead = {}, {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group = self.defaults | param_group
        _check_momentum(group["momentum"])
        for name in ("lr", "delay", "weight_decay"):
            if not 0 <= group[name] < math.inf:
                raise ValueError(f"expected a finite {name} of 0 or more, got {group[name]!r}")
        if group["predict"] not in list(_PREDICTIONS):
            raise ValueError(f"expected predict to be one of {list(_PREDICTIONS)}, got {group['predict']!r}")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._ahead.clear()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    if (ahead := _update(param, param.grad.to_dense(), self.state[param], group)) is not None:
                        self._ahead[param] = _premises(param, group), ahead
                elif param in self.state:
                    self.state[param].pop("change", None)  # It stood still.
        return loss

    def predicted(self, param: Tensor) -> Tensor:
        """The weights that a forward pass should read.

        Args:
            param: One of this optimiser's parameters.

        Returns:
            A detached tensor of its shape, which shares memory with `param` if no change is predicted.
        """
        if param not in self._group_numbers:
            self._group_numbers = {p: k for k, group in enumerate(self.param_groups) for p in group["params"]}
            if param not in self._group_numbers:
                raise ValueError("expected one of this optimiser's parameters")
        group, state = self.param_groups[self._group_numbers[param]], self.state.get(param, {})
        premises, ahead = self._ahead.pop(param, (None, param))  # Once only, as the caller may change it.
        if premises == _premises(param, group):
            return ahead
        followed, reach = _prediction(group)
        if followed not in state:
            return param.detach()
        # A product and then a sum round as the fused pass does, so a resumed run equals a straight one.
        return state[followed].mul(reach).add_(param.detach())


def _prediction(group: dict[str, Any]) -> tuple[str | None, float]:
    """The entry of the state that is added to the weights, if any, and its multiple."""
    followed = _PREDICTIONS[group["predict"]] if group["delay"] else None
    return followed, group["delay"] * (-float(group["lr"]) if followed == "velocity" else 1)


def _premises(param: Tensor, group: dict[str, Any]) -> tuple[Any, ...]:
    """A prediction holds until one of these changes, as by a learning-rate schedule or by clipping."""
    return param.data_ptr(), _torch.version(param), _prediction(group)


def _update(param: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> Tensor | None:
    """Returns the predicted weights, if they came at no further cost."""
    lr, m, weight_decay = float(group["lr"]), group["momentum"], group["weight_decay"]
    a = m ** group["delay"] if group["compensate"] else 1.0
    b = (1 - a) / (1 - m)
    followed, reach = _prediction(group)
    for name in ("velocity", followed):
        if name and name not in state:
            state[name] = torch.zeros_like(param)
    # The change is kept as it is applied: a difference of two weights would lose a small step to rounding.
    velocity, change = state["velocity"], state["change"] if followed == "change" else None

    if followed and _can_fuse(param, grad, velocity, state[followed]):
        from fewfire.engine import run_on_arrays
        from fewfire.optim._kernel import Update, update_and_predict

        ahead, factors = torch.empty_like(param), np.array([weight_decay, m, -lr * a, -lr * b, reach])
        w, g, v, f = (x.detach().numpy() for x in (param, grad, velocity, state[followed]))
        run_on_arrays(
            update_and_predict, Update(w.size, w, g, v, f, change is not None, ahead.numpy(), factors)
        )
        torch.autograd.graph.increment_version(param)
        return ahead

    if weight_decay:
        grad = grad.add(param, alpha=weight_decay)
    torch.add(grad, velocity, alpha=m, out=velocity)
    if change is not None:
        torch.mul(velocity, -lr * a, out=change)
        param.add_(change.add_(grad, alpha=-lr * b) if b else change)
    else:
        param.add_(velocity, alpha=-lr * a)
        if b:
            param.add_(grad, alpha=-lr * b)
    return None


def _can_fuse(param: Tensor, *others: Tensor) -> bool:
    """The kernel checks no index, and a state that was loaded may have any shape."""
    return (
        torch.get_num_threads() <= _MOST_THREADS_TO_FUSE
        and type(param) in (Tensor, torch.nn.Parameter)
        and param.dtype == torch.float32
        and param.numel() >= _LEAST_TO_FUSE
        and all(
            x.is_cpu and x.is_contiguous() and (x.shape, x.dtype) == (param.shape, param.dtype)
            for x in (param, *others)
        )
    )


def scale_to_batch(lr: float, momentum: float, reference: int, batch: int) -> tuple[float, float]:
    """Carries a learning rate and a momentum over to another batch size.

    Each sample keeps its total effect on the weights, and momentum keeps its half-life in samples.

    Args:
        lr: The learning rate that was tuned at the batch size `reference`.
        momentum: The momentum that was tuned with it.
        reference: The batch size at which they were tuned.
        batch: The new batch size.

    Returns:
        The learning rate and the momentum for `batch`.

    Example:
        >>> lr, momentum = ff.optim.scale_to_batch(0.1, 0.9, reference=128, batch=8)
        >>> round(lr, 5), round(momentum, 4)
        (0.00041, 0.9934)
    """
    _check_momentum(momentum)
    if not (reference > 0 and batch > 0):
        raise ValueError(f"expected positive batch sizes, got reference={reference!r} and batch={batch!r}")
    scaled = momentum ** (batch / reference)
    return lr * batch / reference * (1 - scaled) / (1 - momentum), scaled


def _check_momentum(momentum: float) -> None:
    if not 0 <= momentum < 1:
        raise ValueError(f"expected momentum from 0 up to, but not including, 1, got {momentum!r}")
