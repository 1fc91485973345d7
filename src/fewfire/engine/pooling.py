"""Pools of events, in torch's operators on their lists, for any type and device."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fewfire._torch import under_func_transform
from fewfire.events import Events, from_lists, from_mask, lists, offsets_of


class Pool(NamedTuple):
    averages: bool  # Otherwise it takes the largest.
    in_shape: tuple[int, ...]  # (channels, height, width), as is the next.
    out_shape: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    @property
    def area(self) -> int:
        return math.prod(self.kernel)

    @property
    def cover(self) -> tuple[int, ...]:
        """The most windows that one unit lies in, along each axis."""
        return tuple(-(-kernel // stride) for kernel, stride in zip(self.kernel, self.stride, strict=True))


def pool_dense(x: Tensor, pool: Pool) -> Tensor:
    (steps, batch, _), functional = x.shape, torch.nn.functional
    reduce = functional.avg_pool2d if pool.averages else functional.max_pool2d
    maps = reduce(x.reshape(steps * batch, *pool.in_shape), pool.kernel, pool.stride, pool.padding)
    return maps.reshape(steps, batch, math.prod(pool.out_shape))


def pool_events(x: Events, pool: Pool) -> Events:
    """An average lists a window if any of its units is listed, and a maximum if its first largest unit is."""
    if under_func_transform():  # Under vmap no size may depend on the data.
        dense = pool_dense(x.to_dense(), pool)
        return from_mask(dense, torch.ones_like(dense, dtype=torch.bool))
    values, units = lists(x).values, math.prod(pool.out_shape)
    entries, places, within = _memberships(x, pool)
    places, windows = places.unique(return_inverse=True)
    if pool.averages:
        pooled = values.new_zeros(len(places)).index_add(0, windows, values[entries]) / pool.area
    else:
        members = torch.full((len(places), pool.area), -1, device=x.device)
        members[windows, within] = entries
        sizes = values.new_zeros(members.shape).masked_fill_(_is_padding(places, pool), -math.inf)
        sizes[windows, within] = values.detach()[entries]
        winners = members.gather(1, sizes.argmax(1, keepdim=True))[:, 0]
        places, pooled = places[winners >= 0], values[winners[winners >= 0]]
    counts = torch.bincount(places // units, minlength=x.shape[0] * x.shape[1])
    return from_lists(offsets_of(counts), (places % units).int(), pooled, (*x.shape[:2], units))


def _memberships(x: Events, pool: Pool) -> list[Tensor]:
    """For each entry and each window that it lies in: the entry, the window among all, its place in that."""
    (channels, height, width), (_, rows, columns) = pool.in_shape, pool.out_shape
    indices = lists(x).indices.long()
    if len(wrong := indices[(indices < 0) | (indices >= x.shape[2])]):
        raise IndexError(f"expected event indices from 0 to {x.shape[2] - 1}, got {int(wrong[0])}")
    plane = lists(x).rows() * channels + indices // (height * width)
    y, x_ = indices // width % height + pool.padding[0], indices % width + pool.padding[1]
    found = []
    for up, left in itertools.product(*map(range, pool.cover)):
        row, column = y // pool.stride[0] - up, x_ // pool.stride[1] - left
        down, right = y - row * pool.stride[0], x_ - column * pool.stride[1]
        exists = (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
        [entries] = (exists & (down < pool.kernel[0]) & (right < pool.kernel[1])).nonzero(as_tuple=True)
        places, within = (plane * rows + row) * columns + column, down * pool.kernel[1] + right
        found.append((entries, places[entries], within[entries]))
    return [torch.cat(each) for each in zip(*found, strict=True)]


def _is_padding(places: Tensor, pool: Pool) -> Tensor:
    """`[windows, area]`. Unlike a unit that is not listed, which is zero, padding never is the largest."""
    (_, rows, columns), outside = pool.out_shape, []
    for axis, window in enumerate([places // columns % rows, places % columns]):
        offsets = torch.arange(pool.kernel[axis], device=places.device) - pool.padding[axis]
        at = window[:, None] * pool.stride[axis] + offsets
        outside.append((at < 0) | (at >= pool.in_shape[axis + 1]))
    return (outside[0][:, :, None] | outside[1][:, None]).flatten(1)
