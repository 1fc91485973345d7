"""Random numbers keyed by (seed, step, unit), so that any span of time can be replayed alone.

Each sample has a seed of its own. The functions take integers, int64 tensors, or the vectors of a kernel.
"""

from typing import Any, TypeVar

from torch import Tensor

Integer = TypeVar("Integer", int, Tensor)

KEYS = 2**32
FLOAT_BITS = 24  # A float32 holds whole numbers of so many bits.
_MASK = KEYS - 1


def mix(x: Integer) -> Integer:
    """A bijection of 32 bits (the xorshift-multiply hash), so the keys of one list never tie."""
    x = x & _MASK
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _MASK
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _MASK
    return x ^ (x >> 15)


def row_keys(seed: Integer, step: Integer) -> Integer:
    return mix(mix(seed + step) + (seed >> 32))


def unit_keys(row_key: Integer, unit: Integer) -> Integer:
    """Uniform on [0, KEYS)."""
    return mix(row_key + unit * 0x61C88647)


def draw_keys(low: Integer, high: Integer, unit: Integer, draw: Any) -> Integer:
    """For a cell's noise, from the two parts of a counter. All but `draw`, of 8 bits, have FLOAT_BITS.

    Two rows whose keys happen to lie a few units' spacing apart would get the same `unit_keys`, shifted. The
    last round tells them apart.
    """
    first = mix(low + draw * (1 << FLOAT_BITS))
    return mix(unit_keys(mix(first + high), unit) + first)
