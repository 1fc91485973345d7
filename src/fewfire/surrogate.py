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
    """The base of all surrogates. Calling one on d gives the slope that the backward pass uses.

    Subclass it as a frozen dataclass. Its numeric fields can then change without a recompilation.

    Example:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Bell(ff.surrogate.Surrogate):
        ...     sigma: float = 0.25
        ...
        ...     def derivative(self, d):
        ...         return torch.exp(-0.5 * (d / self.sigma) ** 2)
        ...
        ...     def support(self, d):
        ...         return d.abs() < 2 * self.sigma
        >>> Bell()(torch.tensor([0.0, 1.0]))
        tensor([1., 0.])
    """

    @abc.abstractmethod
    def derivative(self, d: Tensor) -> Tensor:
        """Gives the slope inside the support. What it returns outside is ignored.

        Args:
            d: The potential minus the threshold, of any shape.

        Returns:
            A tensor of that shape.
        """

    def support(self, d: Tensor) -> Tensor:
        """Says where the slope applies, and so which neurons are listed. By default that is everywhere.

        Args:
            d: The potential minus the threshold, of any shape.

        Returns:
            Booleans of that shape.
        """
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
    """A constant slope near the threshold, and none elsewhere. It is the default.

    Args:
        width: The slope applies where `abs(d) < width / 2`.
        height: The slope there.

    Example:
        >>> ff.surrogate.Boxcar()(torch.tensor([-1.0, -0.25, 0.0]))
        tensor([0.0000, 0.5000, 0.5000])
    """

    width: float | Tensor = 1.0
    height: float | Tensor = 0.5

    def derivative(self, d: Tensor) -> Tensor:
        return self.height * torch.ones_like(d)

    def support(self, d: Tensor) -> Tensor:
        return d.abs() < self.width / 2


@dataclass(frozen=True)
class Triangle(_PositiveFields):
    """A slope of `height (1 - 2 abs(d) / width)` near the threshold, and none elsewhere.

    Args:
        width: The slope applies where `abs(d) < width / 2`.
        height: The slope at the threshold.

    Example:
        >>> ff.surrogate.Triangle()(torch.tensor([-1.0, -0.25, 0.0]))
        tensor([0.0000, 0.5000, 1.0000])
    """

    width: float | Tensor = 1.0
    height: float | Tensor = 1.0

    def derivative(self, d: Tensor) -> Tensor:
        return self.height * (1 - d.abs() * (2 / self.width))

    def support(self, d: Tensor) -> Tensor:
        return d.abs() < self.width / 2


@dataclass(frozen=True)
class SuperSpike(_PositiveFields):
    """A slope of `1 / (1 + k abs(d))^2`. It is nowhere zero, so every neuron is listed.

    Args:
        k: How steeply the slope falls away from the threshold.

    Example:
        >>> ff.surrogate.SuperSpike()(torch.tensor([-0.1, 0.0]))
        tensor([0.2500, 1.0000])
    """

    k: float | Tensor = 10.0

    def derivative(self, d: Tensor) -> Tensor:
        return 1 / (1 + self.k * d.abs()) ** 2


@dataclass(frozen=True)
class ATan(_PositiveFields):
    """A slope of `(alpha / 2) / (1 + (pi alpha d / 2)^2)`. It is nowhere zero, so every neuron is listed.

    Args:
        alpha: How narrow and how high the peak is.

    Example:
        >>> ff.surrogate.ATan()(torch.tensor([-1.0, 0.0]))
        tensor([0.0920, 1.0000])
    """

    alpha: float | Tensor = 2.0

    def derivative(self, d: Tensor) -> Tensor:
        return (self.alpha / 2) / (1 + (math.pi / 2 * self.alpha * d) ** 2)


@dataclass(frozen=True)
class Sigmoid(_PositiveFields):
    """The slope of the logistic function of `alpha d`. It is nowhere zero, so every neuron is listed.

    Args:
        alpha: How narrow and how high the peak is.

    Example:
        >>> ff.surrogate.Sigmoid()(torch.tensor([-1.0, 0.0]))
        tensor([0.0707, 1.0000])
    """

    alpha: float | Tensor = 4.0

    def derivative(self, d: Tensor) -> Tensor:
        tail = torch.sigmoid(-self.alpha * d.abs())  # The small side, where 1 - S does not cancel.
        return self.alpha * tail * (1 - tail)


@dataclass(frozen=True)
class Cutoff(Surrogate):
    """Another surrogate, made zero far from the threshold so that few neurons are listed.

    `Cutoff(SuperSpike(), below=0.1)` is the second threshold, at 0.9, of Finkbeiner et al.

    Args:
        surrogate: The surrogate to cut.
        below: The slope is zero from this far under the threshold.
        above: It is also zero from this far over it.

    Example:
        >>> cut = ff.surrogate.Cutoff(ff.surrogate.SuperSpike(), below=0.1)
        >>> cut(torch.tensor([-0.2, 0.1]))
        tensor([0.0000, 0.2500])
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
        """Gives the cut for one batch of training. It starts wide, so that no layer begins outside it.

        Args:
            batch: The number of the batch, from 0.
            start: The cut at batch 0. Its distance from `below` halves with each batch.

        Returns:
            A `Cutoff`, to assign to a layer's `surrogate`.

        Example:
            >>> cut = ff.surrogate.Cutoff(ff.surrogate.SuperSpike(), below=1)
            >>> [cut.annealed(batch, start=9).below for batch in range(4)]
            [9.0, 5.0, 3.0, 2.0]
        """
        below = self.below + (start - self.below) * 0.5**batch
        if isinstance(below, Tensor):
            return dataclasses.replace(self, below=below.nan_to_num(math.inf, math.inf))
        return self if self.below == math.inf else dataclasses.replace(self, below=below)
