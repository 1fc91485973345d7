"""Choosing the binary point of each kind of value, and rounding to it."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fewfire.hardware._config import DATA_MAX, DATA_MIN, MAX_SHIFT

# Formats are fitted to the floating-point step, and the rounded step's values may be a little larger.
_HEADROOM = 1.125
_MOST_BITS = 100  # Keeps 2^bits within float32, however small the values are.


def _fraction_bits(values: Tensor) -> int:
    """The most that leave room for the largest of `values`."""
    peak = values.abs().max().item()
    if not math.isfinite(peak):
        raise FloatingPointError("the layer's values or gradients are not finite")
    return min(math.floor(math.log2(DATA_MAX / (_HEADROOM * peak))), _MOST_BITS) if peak else 0


class Formats(NamedTuple):
    """Fraction bits: the integer n stands for n / 2^bits."""

    weight: int
    deltas: int
    gradients: int
    sums: int
    errors: int
    weight_gradient: int

    @classmethod
    def fit(cls, **samples: Tensor) -> Self:
        wanted = cls(**{name: _fraction_bits(values) for name, values in samples.items()})
        shifts = (min(max(shift, 0), MAX_SHIFT) for shift in wanted.shifts)
        return cls(*wanted[:3], *(wide - shift for wide, shift in zip(wanted._wide, shifts, strict=True)))

    @property
    def _wide(self) -> tuple[int, int, int]:
        """Of the three products' accumulators."""
        return self.weight + self.deltas, self.weight + self.gradients, self.gradients + self.deltas

    @property
    def shifts(self) -> tuple[int, int, int]:
        sums, errors, weight_gradient = self._wide
        return sums - self.sums, errors - self.errors, weight_gradient - self.weight_gradient


def _integers(values: Tensor, bits: int) -> Tensor:
    return (values * 2.0**bits + 0.5).floor().clamp(DATA_MIN, DATA_MAX)


def to_int16(values: Tensor, bits: int) -> np.ndarray:
    return _integers(values.detach(), bits).to(torch.int16).cpu().numpy()


class Rounded(torch.autograd.Function):
    """`apply(x, bits, gradient_bits)` rounds x and its gradient to 16 bits. None leaves one as it is."""

    @staticmethod
    def forward(context: Any, x: Tensor, bits: int | None, gradient_bits: int | None) -> Tensor:
        context.bits = gradient_bits
        return x.clone() if bits is None else _integers(x, bits) * 2.0**-bits

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        bits = context.bits
        return gradient if bits is None else _integers(gradient, bits) * 2.0**-bits, None, None
