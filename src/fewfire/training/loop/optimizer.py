"""The optimiser of a recipe: its learning rate, its update, and its state as named tensors."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from fewfire.training.recipes.settings import TrainSettings
from fewfire.training.runs.storage import Tensors

SECOND_BETA, _EPSILON = 0.999, 1e-8  # AdamW's, as torch has them.
# Muon's polynomial (Jordan et al. 2024), and the typical size of AdamW's step, so that both take one rate.
_NEWTON_SCHULZ, _ADAMW_STEP = (3.4445, -4.775, 2.0315), 0.2


def parameter_groups(
    parameters: Iterable[Tensor], settings: TrainSettings, delays: Set[Tensor] = frozenset()
) -> list[dict[str, Any]]:
    """Only weights decay: biases, the neurons' constants and `delays` do not."""
    everything = list(parameters)
    others, own = [p for p in everything if p not in delays], [p for p in everything if p in delays]
    return [
        {"params": [p for p in others if p.dim() > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in others if p.dim() <= 1], "weight_decay": 0.0},
        *([{"params": own, "weight_decay": 0.0, "delays": True}] if own else []),
    ]


def group_rate(group: Mapping[str, Any], learning_rate: float, delay_pace: float) -> float:
    return learning_rate * delay_pace if group.get("delays") else learning_rate


class Optimizer:
    """The updates and the state of torch's `AdamW` or `SGD`, through torch's functions for them, or of Muon.

    Making one of those classes imports torch's compiler, which takes longer than importing torch itself.
    """

    def __init__(
        self, parameters: Iterable[Tensor], settings: TrainSettings, delays: Set[Tensor] = frozenset()
    ) -> None:
        self._parameters, self._settings = list(parameters), settings
        self.param_groups = parameter_groups(self._parameters, settings, delays)
        self.state: dict[Tensor, Tensors] = defaultdict(dict)

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self, learning_rate: float, delay_pace: float = 1.0) -> None:
        for group in self.param_groups:
            update = self._sgd if self._settings.optimizer == "sgd" else self._adamw
            if self._settings.optimizer == "muon" and group is self.param_groups[0]:
                update = self._muon
            if weights := [p for p in group["params"] if p.grad is not None]:
                rate = group_rate(group, learning_rate, delay_pace)
                common = {"lr": rate, "weight_decay": group["weight_decay"], "maximize": False}
                update(weights, [p.grad for p in weights], **common)

    def _sgd(self, weights: list[Tensor], gradients: list[Tensor], **common: Any) -> None:
        momentum, buffers = self._settings.momentum, [self.state[p].get("momentum_buffer") for p in weights]
        sgd(weights, gradients, buffers, momentum=momentum, dampening=0, nesterov=False, **common)
        for weight, buffer in zip(weights, buffers, strict=True):
            if buffer is not None:  # The first step makes them, unless the momentum is 0.
                self.state[weight]["momentum_buffer"] = buffer

    def _muon(self, weights: list[Tensor], gradients: list[Tensor], **common: Any) -> None:
        """As `torch.optim.Muon` with "match_rms_adamw", but not in bfloat16, which few CPUs multiply fast."""
        momentum, rate = self._settings.momentum, common["lr"]
        for weight, gradient in zip(weights, gradients, strict=True):
            buffer = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
            direction = gradient.lerp(buffer.lerp_(gradient, 1 - momentum), momentum).flatten(1)
            size = _ADAMW_STEP * math.sqrt(max(direction.shape))
            weight.mul_(1 - rate * common["weight_decay"])
            weight.sub_(_orthogonalised(direction).reshape(weight.shape), alpha=rate * size)

    def _adamw(self, weights: list[Tensor], gradients: list[Tensor], **common: Any) -> None:
        for weight in weights:
            if not (state := self.state[weight]):
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
                state["step"] = weight.new_zeros((), dtype=torch.float32)
        states = [self.state[weight] for weight in weights]
        means, squares, steps = ([each[key] for each in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        common |= {"beta1": self._settings.momentum, "beta2": SECOND_BETA, "eps": _EPSILON}
        adamw(weights, gradients, means, squares, [], steps, fused=True, amsgrad=False, **common)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """With every singular value moved to about 1, so that weak directions learn as fast as strong ones."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    (a, b, c), x = _NEWTON_SCHULZ, matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def learning_rate(settings: TrainSettings, update: int, updates: int) -> float:
    rising = math.ceil(settings.warmup * updates)
    if update < rising:
        return settings.learning_rate * (update + 1) / rising
    if settings.schedule == "constant":
        return settings.learning_rate
    return settings.learning_rate * (1 + math.cos(math.pi * (update - rising) / (updates - rising))) / 2


def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    return torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])


def clip(parameters: Iterable[Tensor], norm: Tensor, settings: TrainSettings) -> None:
    if 0 < settings.clip < norm:
        torch.nn.utils.clip_grads_with_norm_(parameters, settings.clip, norm)


def flatten_state(optimizers: Sequence[Any], parameters: Mapping[str, Tensor]) -> Tensors:
    """Each tensor is named "parameter/key". They come in the same order in every process."""
    return {
        f"{name}/{key}": value
        for name, parameter in parameters.items()
        for optimizer in optimizers
        for key, value in sorted(optimizer.state.get(parameter, {}).items())
    }


def restore_state(optimizers: Sequence[Any], parameters: Mapping[str, Tensor], saved: Tensors) -> None:
    """The inverse of `flatten_state`. It skips parameters that these optimisers do not train."""
    owners = {p: each for each in optimizers for group in each.param_groups for p in group["params"]}
    for entry, value in saved.items():
        name, key = entry.split("/")
        if (parameter := parameters[name]) in owners:
            owners[parameter].state[parameter][key] = value.to(parameter.device).contiguous()
