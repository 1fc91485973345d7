"""The geometry of a window that slides over a map, which convolutions and pools share."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from fewfire.connections.protocol import Shape

Sizes = int | Sequence[int]

MOST_UNITS = 2**30  # Of one map. Events number their units in 32 bits, and the kernels pack a place into 31.


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def sizes(name: str, value: Any, axes: int, least: int = 1) -> Shape:
    """One integer for each axis, from one for all or from a sequence."""
    found = tuple(value) if isinstance(value, tuple | list) else (value,) * axes
    if not all(map(_is_integer, found)):
        raise TypeError(f"expected {name} to be an integer or a tuple of {axes}, got {value!r}")
    if len(found) != axes or not all(least <= each < MOST_UNITS for each in found):
        raise ValueError(f"expected {name} to be one integer from {least} to 2**30, or {axes}, got {value!r}")
    return tuple(map(int, found))


def map_shape(who: str, shape: Any, axes: int) -> Shape:
    expected = f"{who} expected the input's shape as (channels, {'height, width' if axes == 2 else 'length'})"
    if not isinstance(shape, tuple | list) or not all(map(_is_integer, shape)):
        raise TypeError(f"{expected}, got {shape!r}")
    if len(shape) != axes + 1 or min(shape) < 1:
        raise ValueError(f"{expected}, each at least 1, got {tuple(shape)}")
    if math.prod(map(int, shape)) >= MOST_UNITS:
        raise ValueError(f"{who} expected fewer than 2**30 units, got the shape {tuple(shape)}")
    return tuple(map(int, shape))


def window_counts(who: str, shape: Shape, extent: Shape, stride: Shape, margins: Shape) -> Shape:
    """The places along each axis at which a window fits. `margins` is the padding of both ends together."""
    room = [size + margin - each for size, margin, each in zip(shape[1:], margins, extent, strict=True)]
    if min(room) < 0:
        raise ValueError(f"{who} expected a window of {extent} to fit the padded input, of shape {shape}")
    return tuple(each // step + 1 for each, step in zip(room, stride, strict=True))
