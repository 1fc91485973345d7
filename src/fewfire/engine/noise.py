"""Random numbers keyed by (seed, step, unit), so that any span of time can be replayed alone.

Each sample has a seed of its own. The functions take integers, int64 tensors, or the vectors of a kernel.
"""

from typing import TypeVar

from torch import Tensor

Integer = TypeVar("Integer", int, Tensor)

KEYS = 2**32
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
