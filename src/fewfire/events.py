"""`Events`, the one sparse value that every layer reads and writes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from fewfire._binning import bin_events
from fewfire._eager import eager


class Lists(NamedTuple):
    """The storage of `Events`, for this package only.

    Row `t * B + b` owns entries `offsets[row]` to `offsets[row + 1]`, in rising order of index.
    """

    offsets: Tensor  # int64, [T * B + 1]
    indices: Tensor  # int32, [entries]
    values: Tensor  # floating point, [entries]

    def rows(self) -> Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.indices))


@dataclass(frozen=True, eq=False, repr=False)
class Events:
    """A `[T, B, N]` sequence, stored as a list of (index, value) for each step and sample.

    Values take part in autograd. An entry of value 0 is listed in order to receive a gradient, so no
    operation prunes one. Make events with `from_dense` or `from_times`.
    """

    _lists: Lists
    shape: torch.Size

    @staticmethod
    @eager
    def from_dense(dense: Tensor) -> Events:
        """Lists the non-zeros of a `[T, B, N]` tensor, or all of it if it requires grad."""
        if not isinstance(dense, Tensor):
            raise TypeError(f"expected a real tensor, got {type(dense).__name__}")
        if dense.is_complex() or dense.layout != torch.strided:
            raise TypeError(f"expected a real tensor that is dense, got {dense.dtype} in {dense.layout}")
        if dense.dim() != 3:
            raise ValueError(f"expected a tensor of shape [steps, batch, units], got {list(dense.shape)}")
        if dense.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch cannot index these.
            dense = dense.to(torch.get_default_dtype())
        listed = torch.ones_like(dense, dtype=torch.bool) if dense.requires_grad else dense != 0
        events = from_mask(dense, listed)
        return events if dense.is_floating_point() else events.to(torch.get_default_dtype())

    @staticmethod
    def from_times(
        times: Any, units: Any, size: int, dt: float, t0: float = 0, steps: int | None = None
    ) -> Events:
        """Counts one recording's events into `[T, 1, size]`, with step = floor((time - t0) / dt).

        Times are seconds or integer ticks, in any order, and `dt` and `t0` are in the same unit.
        Without `steps`, the last event ends the sequence. Events outside it are cropped with a warning.
        """
        offsets, indices, counts = map(torch.from_numpy, bin_events(times, units, size, dt, t0, steps))
        return from_lists(offsets, indices, counts.to(torch.get_default_dtype()), (len(offsets) - 1, 1, size))

    @staticmethod
    @eager
    def cat(parts: Sequence[Events], dim: int = 0) -> Events:
        """Joins events along time (0) or the batch (1)."""
        if dim not in (0, 1) or not parts:
            raise ValueError(f"expected at least one part and dim 0 or 1, got {len(parts)} and dim={dim}")
        if not all(isinstance(part, Events) for part in parts):
            raise TypeError(f"expected Events to join, got {[type(part).__name__ for part in parts]}")
        shapes = [list(part.shape) for part in parts]
        if len({(shape[1 - dim], shape[2]) for shape in shapes}) > 1:
            raise ValueError(f"expected shapes that differ only in dimension {dim}, got {shapes}")
        if len(parts) == 1:
            return parts[0]
        counts = [part._lists.offsets.diff() for part in parts]
        shape = list(shapes[0])
        shape[dim] = sum(each[dim] for each in shapes)
        joined = from_lists(
            offsets_of(torch.cat(counts)),
            torch.cat([part._lists.indices for part in parts]),
            torch.cat([part._lists.values for part in parts]),
            shape,
        )
        if dim == 0:
            return joined
        rows = torch.arange(shape[0] * shape[1], device=joined.device).split([len(each) for each in counts])
        return joined._take(torch.cat([r.view(s[:2]) for r, s in zip(rows, shapes, strict=True)], dim=1))

    @property
    def dtype(self) -> torch.dtype:
        return self._lists.values.dtype

    @property
    def device(self) -> torch.device:
        return self._lists.values.device

    @property
    def requires_grad(self) -> bool:
        return self._lists.values.requires_grad

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Events(shape={list(self.shape)}, listed={len(self._lists.indices)}, dtype={self.dtype})"

    @eager
    def __getitem__(self, key: slice | tuple[slice, slice]) -> Events:
        """`x[t0:t1]`, which shares memory with `x`, or `x[t0:t1, b0:b1]`."""
        keys = key if isinstance(key, tuple) else (key,)
        if not 1 <= len(keys) <= 2 or any(not isinstance(k, slice) or k.step not in (None, 1) for k in keys):
            raise TypeError(f"expected x[t0:t1] or x[t0:t1, b0:b1], with no stride, got the index {key!r}")
        steps, batch, units = self.shape
        span = range(steps)[keys[0]]
        offsets = self._lists.offsets[span.start * batch : (span.start + len(span)) * batch + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        part = from_lists(
            offsets - entries.start,
            self._lists.indices[entries],
            self._lists.values[entries],
            (len(span), batch, units),
        )
        if len(keys) == 1:
            return part
        return part._take(
            torch.arange(len(span) * batch, device=self.device).view(len(span), batch)[:, keys[1]]
        )

    def _take(self, rows: Tensor) -> Events:
        """The events whose step t and sample b are this one's row `rows[t, b]`."""
        old = self._lists
        starts = old.offsets[rows.flatten()]
        counts = old.offsets[rows.flatten() + 1] - starts
        offsets = offsets_of(counts)
        entries = torch.repeat_interleave(starts - offsets[:-1], counts)
        entries += torch.arange(len(entries), device=self.device)
        indices, values = old.indices.index_select(0, entries), old.values.index_select(0, entries)
        return from_lists(offsets, indices, values, (*rows.shape, self.shape[2]))

    @eager
    def to_dense(self) -> Tensor:
        return self._sum_into([0, 1, 2])

    @eager
    def sum(self, dim: int | Sequence[int] | None = None) -> Tensor:
        """Equals `to_dense().sum(dim)`, at the cost of the lists. Differentiable."""
        dims = [0, 1, 2] if dim is None else list(dim) if isinstance(dim, Sequence) else [dim]
        if not dims or any(not -3 <= d < 3 for d in dims):
            raise IndexError(f"expected dimensions from -3 to 2, got {dim}")
        kept = sorted({0, 1, 2} - {d % 3 for d in dims})
        return self._sum_into(kept) if kept else self._lists.values.sum()

    def _sum_into(self, kept: list[int]) -> Tensor:
        _, batch, units = self.shape
        _, indices, values = self._lists
        if kept == [2]:
            place = indices.long()
        else:
            place = self._lists.rows()
            if kept[:2] != [0, 1]:
                place = place // batch if kept[0] == 0 else place % batch
            if kept[-1] == 2:
                place = place * units + indices
        shape = [self.shape[d] for d in kept]
        return values.new_zeros(math.prod(shape)).scatter_add_(0, place, values).view(shape)

    @eager
    def detach(self) -> Events:
        return with_values(self, self._lists.values.detach())

    @eager
    def to(self, *args: Any, **kwargs: Any) -> Events:
        """Moves the events or changes the type of their values; takes the arguments of `Tensor.to`."""
        offsets, indices, values = self._lists
        values = values.to(*args, **kwargs)
        if not values.is_floating_point():
            raise TypeError(f"expected a floating-point type for the values of events, got {values.dtype}")
        move = {"device": values.device, "non_blocking": kwargs.get("non_blocking", False)}
        return from_lists(offsets.to(**move), indices.to(**move), values, self.shape)

    def pin_memory(self) -> Events:
        return Events(Lists(*(tensor.pin_memory() for tensor in self._lists)), self.shape)


# The rest is for this package only.


def lists(events: Events) -> Lists:
    return events._lists


def from_lists(offsets: Tensor, indices: Tensor, values: Tensor, shape: Sequence[int]) -> Events:
    """Trusts its arguments; a native backend checks them before it reads them."""
    return Events(Lists(offsets, indices, values), torch.Size(shape))


def from_mask(dense: Tensor, listed: Tensor) -> Events:
    rows, indices = listed.flatten(0, 1).nonzero(as_tuple=True)
    counts = torch.bincount(rows, minlength=dense.shape[0] * dense.shape[1])
    values = dense.flatten().index_select(0, rows * dense.shape[2] + indices)
    return from_lists(offsets_of(counts), indices.int(), values, dense.shape)


def with_values(events: Events, values: Tensor) -> Events:
    return Events(events._lists._replace(values=values), events.shape)


def split_steps(events: Events, steps: int) -> list[Events]:
    """As `Tensor.split`. Slicing would cost each part a gradient of the whole's size."""
    detached = events.detach()
    parts = [detached[start : start + steps] for start in range(0, len(events), steps)]
    values = events._lists.values.split([len(part._lists.values) for part in parts])
    return list(map(with_values, parts, values))


def offsets_of(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


_pytree.register_pytree_node(
    Events,
    lambda events: (list(events._lists), tuple(events.shape)),
    lambda leaves, shape: Events(Lists(*leaves), torch.Size(shape)),
    serialized_type_name="fewfire.Events",
    flatten_with_keys_fn=lambda events: (
        [(_pytree.SequenceKey(i), leaf) for i, leaf in enumerate(events._lists)],
        tuple(events.shape),
    ),
)
