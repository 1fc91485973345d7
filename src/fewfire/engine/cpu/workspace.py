"""The memory of one pass. Every address that a kernel gets comes from here, and is checked here."""

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire.engine.cpu import bounds, jobs, library, pool, threads
from fewfire.engine.cpu.jobs import DOT_LISTS, QUAD_WORDS, TILE
from fewfire.engine.tracing import Slot
from fewfire.events import Lists

CACHE_FLOATS = 80_000  # Of weights, that stay in a core's L2 cache while other data streams through it.
_SLAB = 4 << 20
_idle_slabs: list[Tensor] = []  # Passes take turns with these, so their scratch is likely to be in cache.


def round_up(count: int, multiple: int = TILE) -> int:
    return -(-count // multiple) * multiple


def padded_stride(width: int) -> int:
    """An odd number of tiles, so that one tile of many rows is spread over every set of the cache."""
    return round_up(width) | TILE


class Checked(NamedTuple):
    """Lists that are safe for a kernel to follow."""

    lists: jobs.Lists
    entries: int
    longest: int


class Workspace:
    """A context manager. Scratch addresses are valid inside it."""

    def __init__(self) -> None:
        self._kernels = library.kernels()
        self._kept: list[Any] = []
        self._regions: list[tuple[int, int]] = []

    def __enter__(self) -> "Workspace":
        try:
            self._slab = _idle_slabs.pop()
        except IndexError:
            self._slab = pool.empty((_SLAB,), torch.uint8)
        self._slab_start, self._slab_used = self._slab.data_ptr(), 0
        return self

    def __exit__(self, *_: object) -> None:
        _idle_slabs.append(self._slab)

    def launch(self, kernel: str, job: Any) -> None:
        if bounds.enabled:
            bounds.allow(self._regions)
        threads.launch(self._kernels[kernel], job)
        if bounds.enabled:
            bounds.verify(kernel)

    def address(self, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> int:
        """Of the tensor's data, or of a contiguous copy."""
        if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
            raise ValueError(
                f"the cpu backend expected {dtype} of shape {list(shape)} on the CPU, "
                f"got {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
            )
        return self.own(
            tensor if tensor.is_contiguous() and not tensor.is_neg() else tensor.contiguous().resolve_neg()
        )

    def own(self, tensor: Tensor) -> int:
        """The address of a contiguous tensor that the pass made itself."""
        self._kept.append(tensor)
        if bounds.enabled:
            self._regions.append((tensor.data_ptr(), tensor.nbytes))
        return tensor.data_ptr()

    def release(self, tensor: Tensor) -> None:
        self._kept = [kept for kept in self._kept if kept is not tensor]

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32, sparse: bool = False) -> Tensor:
        tensor = pool.empty(shape, dtype, sparse)
        if bounds.enabled:
            tensor.view(-1).view(torch.uint8).fill_(255)
        return tensor

    def scratch(self, words: int, sparse: bool = False) -> int:
        """The address of room for so many 4-byte words."""
        size = (words | 15) * 4 + 4
        if size > _SLAB // 3 or self._slab_used + size > _SLAB or bounds.enabled:
            return self.own(self.empty(max(words, 1), sparse=sparse))
        self._slab_used += size
        return self._slab_start + self._slab_used - size

    def share(self, held: "array.array[Any]") -> int:
        """The address of a few numbers."""
        self._kept.append(held)
        address, count = held.buffer_info()
        if bounds.enabled:
            self._regions.append((address, count * held.itemsize))
        return address

    def span(self, steps: int, batch: int, lengths: Tensor | None) -> jobs.Span:
        if lengths is None:
            return jobs.Span(0, steps, batch, self.share(array.array("q", [steps]) * batch))
        return jobs.Span(0, steps, batch, self.address(lengths, (batch,), torch.int64))

    def cell_call(
        self,
        function: int,
        order: list[Slot],
        streams: dict[Slot, tuple[int, int]],
        scalars: list[float],
        units: int,
    ) -> jobs.CellCall:
        table = array.array("q", [number for slot in order for number in streams[slot]])
        return jobs.CellCall(function, self.share(table), self.share(array.array("f", scalars)), units)

    def lists(self, lists: Lists, rows: int, units: int) -> Checked:
        """Checks every offset and index, since the other kernels do not."""
        entries = lists.indices.numel()
        addresses = jobs.Lists(
            self.address(lists.offsets, (rows + 1,), torch.int64),
            self.address(lists.indices, (entries,), torch.int32),
            self.address(lists.values, (entries,)),
        )
        workers = threads.workers(entries, entries)
        found = array.array("q", [0, 0]) * workers
        self.launch("check_lists", jobs.Check(workers, addresses, rows, entries, self.share(found)))
        longest = max(found[::2])
        if min(found) < 0 or longest > units:
            raise ValueError(
                f"expected the events' offsets to rise from 0 to {entries}, by at most {units} a step"
            )
        if entries and max(found[1::2]) >= units:
            low, high = map(int, lists.indices.aminmax())
            raise IndexError(f"expected event indices from 0 to {units - 1}, got {low if low < 0 else high}")
        return Checked(addresses, entries, longest)

    def worker_lists(self, checked: Checked, block_rows: int, workers: int) -> jobs.Scratch:
        """Room for each worker to copy the lists of any one block."""
        rows, entries = (
            round_up(block_rows + 1),
            round_up(min(checked.entries, block_rows * checked.longest) + 8),
        )
        room = [self.scratch(workers * words, True) for words in (2 * rows, entries, entries)]
        return jobs.Scratch(jobs.Lists(*room), rows, entries)

    def dot_room(self, checked: Checked, table: jobs.Table, lists: int, workers: int) -> jobs.DotRoom:
        """`lists` is how many are at hand at once. Strips pay only if several can share them."""
        stride = round_up(min(DOT_LISTS * (checked.longest + 3) // 4, checked.entries) + 4, 4)
        shared = lists >= 8 and table.rows * table.width > CACHE_FLOATS
        strip = 2 * TILE if shared else 4 * TILE if lists >= 8 else round_up(table.width)
        starts = round_up(table.rows // 16 + 2)
        quads, sums = (
            self.scratch(workers * stride * QUAD_WORDS, True),
            self.scratch(workers * stride * 8, True),
        )
        return jobs.DotRoom(
            strip, 48 if shared else 0, quads, sums, stride, self.scratch(workers * starts), starts
        )

    def block(self, rows: int, width: int) -> jobs.Table:
        """A matrix of currents, or of their gradients."""
        stride = padded_stride(width)
        return jobs.Table(self.scratch(rows * stride), stride, TILE, rows, width)

    def table(self, weight: Tensor, rows: int, width: int, tiled: bool) -> jobs.Table:
        """A weight with one row for each source: in place if it can be, unless tiles are worth a copy."""
        transposed = not weight.is_contiguous() and weight.stride(0) == 1
        source = self.address(weight.T, (width, rows)) if transposed else self.address(weight, (rows, width))
        fits = rows * width <= CACHE_FLOATS and width % 16 == 0
        if not transposed and (fits or not tiled or width <= TILE):
            return jobs.Table(source, width, TILE, rows, width)
        target = (
            jobs.Table(self.scratch(rows * round_up(width)), TILE, rows * TILE, rows, width)
            if tiled
            else self.block(rows, width)
        )
        self.pack(source, transposed, target)
        return target

    def pack(self, source: int, transposed: bool, target: jobs.Table) -> None:
        workers = threads.workers(8 * target.rows * target.width, target.rows)
        self.launch("pack", jobs.Pack(workers, source, transposed, target))
