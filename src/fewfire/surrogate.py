"""Surrogate derivatives of the spike, as functions of d = potential - threshold.

A surrogate is a derivative and its support. Only neurons inside the support are listed to receive a
gradient, so a narrow support makes the backward pass cheap and an unbounded one makes it dense.

Each field is a number, or a tensor with one value for each channel or neuron, as in
`layer.surrogate = Boxcar(width=torch.linspace(0.5, 2, 64))`. The loss gives such a tensor no gradient.
"""

from __future__ import annotations

import abc
import copy
import dataclasses
import math
import numbers
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__ = ["ATan", "Boxcar", "Cutoff", "Sigmoid", "SuperSpike", "Surrogate", "Triangle"]


@dataclass(frozen=True)
class Surrogate(abc.ABC):
    """Subclass it as a frozen dataclass. Numeric fields can change without a recompilation."""

    @abc.abstractmethod
    def derivative(self, d: Tensor) -> Tensor:
        """The slope inside the support; what it returns outside is ignored."""

    def support(self, d: Tensor) -> Tensor:
        return torch.ones_like(d, dtype=torch.bool)

    def __call__(self, d: Tensor) -> Tensor:
        """The slope that the backward pass uses."""
        return torch.where(self.support(d), self.derivative(d), 0.0)


def tensors_of(surrogate: Surrogate) -> Iterator[Tensor]:
    """Its fields that are tensors, and those of any surrogate inside it."""
    for field in vars(surrogate).values():
        if type(field) is float:  # Layers ask at every call, and the other tests are slow.
            continue
        if isinstance(field, Surrogate):
            yield from tensors_of(field)
        elif isinstance(field, Tensor):
            yield field


def map_tensors(surrogate: Surrogate, convert: Callable[[Surrogate, str, Tensor], Tensor]) -> Surrogate:
    """A copy in which each of those is `convert(owner, name, tensor)`."""
    converted = copy.copy(surrogate)
    for name, field in vars(surrogate).items():
        if isinstance(field, Surrogate):
            vars(converted)[name] = map_tensors(field, convert)
        elif isinstance(field, Tensor):
            vars(converted)[name] = convert(surrogate, name, field)
    return converted


def detached(owner: Surrogate, name: str, field: Tensor) -> Tensor:
    """The field's own memory, so that a change in place shows at the next call."""
    if isinstance(field, torch.nn.Parameter) and field.requires_grad:
        warnings.warn(
            f"the {name} of {type(owner).__name__} is a Parameter, but it will never be trained: a surrogate "
            "shapes only the backward pass, so the loss does not depend on it. Pass a plain tensor, and set "
            "it between passes from a schedule or from the layer's learned constants",
            stacklevel=5,
        )
    return field.detach()


def _check_field(owner: Surrogate, name: str, is_allowed: Callable[[Any], Any], expected: str) -> None:
    """Leaves a float or a tensor in the field."""
    value, who = getattr(owner, name), type(owner).__name__
    if isinstance(value, torch.nn.Module):
        raise TypeError(
            f"{who} expected a number or a tensor as its {name}, got a {type(value).__name__}. The loss "
            "gives a surrogate no gradient; to follow a learned constant, pass its value before each pass"
        )
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.astype(np.float64, order="C", casting="same_kind"))
    if isinstance(value, Tensor):
        value = detached(owner, name, value)
        if not value.is_meta and len(wrong := value[~is_allowed(value)]):
            raise ValueError(f"{who} expected {expected}, got {wrong[0].item()}")
    elif isinstance(value, numbers.Real) and is_allowed(float(value)):
        value = float(value)
    else:
        raise ValueError(f"{who} expected {expected}, got {value!r}")
    object.__setattr__(owner, name, value)


@dataclass(frozen=True)
class _PositiveFields(Surrogate):
    def __post_init__(self) -> None:
        for name in list(vars(self)):
            _check_field(self, name, lambda x: (x > 0) & (x < math.inf), f"a positive, finite {name}")


@dataclass(frozen=True)
class Boxcar(_PositiveFields):
    """`height` where |d| < width / 2."""

    width: float | Tensor = 1.0
    height: float | Tensor = 0.5

    def derivative(self, d: Tensor) -> Tensor:
        return self.height * torch.ones_like(d)

    def support(self, d: Tensor) -> Tensor:
        return d.abs() < self.width / 2


@dataclass(frozen=True)
class Triangle(_PositiveFields):
    """`height` (1 - 2 |d| / width) where |d| < width / 2."""

    width: float | Tensor = 1.0
    height: float | Tensor = 1.0

    def derivative(self, d: Tensor) -> Tensor:
        return self.height * (1 - d.abs() * (2 / self.width))

    def support(self, d: Tensor) -> Tensor:
        return d.abs() < self.width / 2


@dataclass(frozen=True)
class SuperSpike(_PositiveFields):
    """1 / (1 + k |d|)^2."""

    k: float | Tensor = 10.0

    def derivative(self, d: Tensor) -> Tensor:
        return 1 / (1 + self.k * d.abs()) ** 2


@dataclass(frozen=True)
class ATan(_PositiveFields):
    """(alpha / 2) / (1 + (pi alpha d / 2)^2)."""

    alpha: float | Tensor = 2.0

    def derivative(self, d: Tensor) -> Tensor:
        return (self.alpha / 2) / (1 + (math.pi / 2 * self.alpha * d) ** 2)


@dataclass(frozen=True)
class Sigmoid(_PositiveFields):
    """alpha S(alpha d) (1 - S(alpha d)), with S the logistic function."""

    alpha: float | Tensor = 4.0

    def derivative(self, d: Tensor) -> Tensor:
        tail = torch.sigmoid(-self.alpha * d.abs())  # The small side, where 1 - S does not cancel.
        return self.alpha * tail * (1 - tail)


@dataclass(frozen=True)
class Cutoff(Surrogate):
    """Another surrogate, made zero from `below` under the threshold and from `above` over it.

    `Cutoff(SuperSpike(), below=0.1)` is the second threshold, at 0.9, of Finkbeiner et al.
    """

    surrogate: Surrogate
    below: float | Tensor = 0.1
    above: float | Tensor = math.inf

    def __post_init__(self) -> None:
        if not isinstance(self.surrogate, Surrogate):
            raise TypeError(f"Cutoff expected a surrogate such as SuperSpike(), got {self.surrogate!r}")
        _check_field(self, "below", lambda x: x >= 0, "below >= 0 and above > 0")
        _check_field(self, "above", lambda x: x > 0, "below >= 0 and above > 0")

    def derivative(self, d: Tensor) -> Tensor:
        return self.surrogate.derivative(d)

    def support(self, d: Tensor) -> Tensor:
        return self.surrogate.support(d) & (d > -self.below) & (d < self.above)

    def annealed(self, batch: int, start: float = 100.0) -> Cutoff:
        """The cut for a training batch: `start` at batch 0, then half as far from `below` with each batch."""
        below = self.below + (start - self.below) * 0.5**batch
        if isinstance(below, Tensor):
            return dataclasses.replace(self, below=below.nan_to_num(math.inf, math.inf))
        return self if self.below == math.inf else dataclasses.replace(self, below=below)
