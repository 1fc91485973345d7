# mypy: ignore-errors
# ruff: noqa: RUF005  (Triton's tuples have no unpacking)
"""Small operations on tiles and on tuples of them."""

import triton
import triton.language as tl


@triton.jit
def load_each(pointers, stride, COUNT: tl.constexpr, mask):
    tiles = ()
    for k in tl.static_range(COUNT):
        tiles = tiles + (tl.load(pointers + k * stride, mask, other=0),)
    return tiles


@triton.jit
def store_each(pointers, stride, COUNT: tl.constexpr, tiles, mask):
    for k in tl.static_range(COUNT):
        tl.store(pointers + k * stride, tiles[k], mask)


@triton.jit
def spread(scalar, like):
    """Costs nothing. The interpreter mistakes the type of a comparison that is broadcast afterwards."""
    return tl.broadcast_to(scalar, like.shape)


@triton.jit
def load_scalars(pointer, COUNT: tl.constexpr, like):
    scalars = ()
    for k in tl.static_range(COUNT):
        scalars = scalars + (spread(tl.load(pointer + k), like),)
    return scalars


@triton.jit
def tanh(x):
    """A series near zero, where 1 - exp(-2 |x|) cancels. Unlike libdevice's, it runs in the interpreter."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    decay = tl.exp(-2.0 * tl.abs(x))
    size = (1.0 - decay) / (1.0 + decay)
    return tl.where(square < 0.0625, series, tl.where(x < 0, -size, size))
