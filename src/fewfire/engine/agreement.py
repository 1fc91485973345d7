"""Compares a run in float32 on some device with the same run in float64 on the CPU."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fewfire.events import Events, lists, with_values

TOLERANCE = 1e-4  # Of a tensor's largest entry, plus the floor.
_FLOOR = 0.1
_NUDGE = 0.03  # Of the tolerance. In float32 that is some tens of rounding errors.
_DRAWS = 6

Results = dict[str, Tensor]
# Given a seed, a function through which it must pass each float tensor that it draws, and whether this is
# the float64 run, it returns all results and gradients.
Experiment = Callable[[int, Callable[[Tensor], Tensor], bool], Results]


class Difference(NamedTuple):
    error: float
    where: str

    def __str__(self) -> str:
        return f"{self.where} differs from the float64 reference by {self.error:.2g} of its size"


def compare(experiment: Experiment, device: torch.device, tolerance: float = TOLERANCE) -> Difference:
    """The largest difference, which is above the tolerance only if the device is at fault.

    Rounding alone can flip a spike, and then everything differs. That happens only on a draw which comes very
    near a threshold, and on such a draw a slight nudge changes the float64 results too. It is drawn again.
    """
    for seed in range(_DRAWS):
        expected = experiment(seed, Tensor.double, True)
        found = _largest(experiment(seed, lambda x: x.float().to(device), False), expected)
        if found.error <= tolerance:
            break
        nudged = (experiment(seed, _nudging(sign * _NUDGE * tolerance), True) for sign in (1, -1))
        if all(_largest(each, expected).error <= 10 * tolerance for each in nudged):
            break
    return found


def _nudging(size: float) -> Callable[[Tensor], Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda x: x.double() * (1 + size * torch.randn(x.shape, generator=generator, dtype=torch.float64))


def _largest(found: Results, expected: Results) -> Difference:
    differences = [Difference(0.0, "nothing")]
    for name, exact in expected.items():
        if name not in found or found[name].shape != exact.shape:
            return Difference(math.inf, f"the shape of {name}")
        own, exact = found[name].detach().cpu().double(), exact.detach().double()
        same = (own == exact) | (own.isnan() & exact.isnan())
        if exact.numel():
            gap = (own - exact).abs().nan_to_num(math.inf, math.inf).where(~same, 0).max()
            differences.append(Difference(float(gap / (exact.abs().nan_to_num(0, 0).max() + _FLOOR)), name))
    return max(differences)


def with_gradients(outputs: Mapping[str, Events | Tensor], leaves: Mapping[str, Tensor]) -> Results:
    """The outputs as tensors, what they list, and each leaf's gradient of a fixed, uneven sum of them all."""
    results = {name: y.to_dense() for name, y in outputs.items()}
    terms = [
        (y * torch.arange(y.numel(), dtype=torch.float64).sin().view(y.shape).to(y.dtype).to(y.device)).sum()
        for y in results.values()
        if y.requires_grad
    ]
    for name, y in outputs.items():
        if isinstance(y, Events):
            results[f"the list of {name}"] = with_values(y, torch.ones_like(lists(y).values)).to_dense()
    if terms:
        found = torch.autograd.grad(torch.stack(terms).sum(), list(leaves.values()), materialize_grads=True)
        results |= {f"the gradient of {name}": each for name, each in zip(leaves, found, strict=True)}
    return results
