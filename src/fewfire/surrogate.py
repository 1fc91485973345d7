"""Surrogate derivatives of the spike, as functions of d = potential - threshold.

A surrogate is a derivative and its support. Only neurons inside the support are listed to receive a
gradient, so a narrow support makes the backward pass cheap and an unbounded one makes it dense.
"""

from __future__ import annotations

import abc
import dataclasses
import math
import numbers
from dataclasses import dataclass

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


@dataclass(frozen=True)
class _PositiveFields(Surrogate):
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
                raise ValueError(f"{type(self).__name__} expected a positive, finite {name}, got {value!r}")
            object.__setattr__(self, name, float(value))


@dataclass(frozen=True)
class Boxcar(_PositiveFields):
    """`height` where |d| < width / 2."""

    width: float = 1.0
    height: float = 0.5

    def derivative(self, d: Tensor) -> Tensor:
        return self.height * torch.ones_like(d)

    def support(self, d: Tensor) -> Tensor:
        return d.abs() < self.width / 2


@dataclass(frozen=True)
class Triangle(_PositiveFields):
    """`height` (1 - 2 |d| / width) where |d| < width / 2."""

    width: float = 1.0
    height: float = 1.0

    def derivative(self, d: Tensor) -> Tensor:
        return self.height * (1 - d.abs() * (2 / self.width))

    def support(self, d: Tensor) -> Tensor:
        return d.abs() < self.width / 2


@dataclass(frozen=True)
class SuperSpike(_PositiveFields):
    """1 / (1 + k |d|)^2."""

    k: float = 10.0

    def derivative(self, d: Tensor) -> Tensor:
        return 1 / (1 + self.k * d.abs()) ** 2


@dataclass(frozen=True)
class ATan(_PositiveFields):
    """(alpha / 2) / (1 + (pi alpha d / 2)^2)."""

    alpha: float = 2.0

    def derivative(self, d: Tensor) -> Tensor:
        return (self.alpha / 2) / (1 + (math.pi / 2 * self.alpha * d) ** 2)


@dataclass(frozen=True)
class Sigmoid(_PositiveFields):
    """alpha S(alpha d) (1 - S(alpha d)), with S the logistic function."""

    alpha: float = 4.0

    def derivative(self, d: Tensor) -> Tensor:
        tail = torch.sigmoid(-self.alpha * d.abs())  # The small side, where 1 - S does not cancel.
        return self.alpha * tail * (1 - tail)


@dataclass(frozen=True)
class Cutoff(Surrogate):
    """Another surrogate, made zero from `below` under the threshold and from `above` over it.

    `Cutoff(SuperSpike(), below=0.1)` is the second threshold, at 0.9, of Finkbeiner et al.
    """

    surrogate: Surrogate
    below: float = 0.1
    above: float = math.inf

    def __post_init__(self) -> None:
        if not isinstance(self.surrogate, Surrogate):
            raise TypeError(f"Cutoff expected a surrogate such as SuperSpike(), got {self.surrogate!r}")
        if not (self.below >= 0 and self.above > 0):
            raise ValueError(f"Cutoff expected below >= 0 and above > 0, got {self.below} and {self.above}")

    def derivative(self, d: Tensor) -> Tensor:
        return self.surrogate.derivative(d)

    def support(self, d: Tensor) -> Tensor:
        return self.surrogate.support(d) & (d > -self.below) & (d < self.above)

    def annealed(self, batch: int, start: float = 100.0) -> Cutoff:
        """The cut for a training batch: `start` at batch 0, then half as far from `below` with each batch."""
        if self.below == math.inf:
            return self
        return dataclasses.replace(self, below=self.below + (start - self.below) * 0.5**batch)
