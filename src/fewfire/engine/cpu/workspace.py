"""The memory of one pass. Every address that a kernel gets comes from here, and is checked here."""

import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewfire.engine.cpu import bounds, jobs, library, pool, threads
from fewfire.engine.cpu.jobs import TILE
from fewfire.engine.tracing import Slot
from fewfire.events import Lists

CACHE_FLOATS = 80_000  # Of weights, that stay in a core's L2 cache while other data streams through it.
_SLAB = 1 << 16


def round_up(count: int, multiple: int = TILE) -> int:
    return -(-count // multiple) * multiple


def chunk_columns(rows: int) -> int:
    """How many columns of a table with so many rows fit in cache, in whole tiles."""
    return max(CACHE_FLOATS // (rows * TILE), 1) * TILE


class Workspace:
    def __init__(self) -> None:
        self._kept: list[Any] = []
        self._regions: list[tuple[int, int]] = []
        self._slab_next = self._slab_end = 0

    def launch(self, kernel: str, job: Any) -> None:
        if bounds.enabled:
            bounds.allow(self._regions)
        threads.launch(library.kernel(kernel), job)
        if bounds.enabled:
            bounds.verify(kernel)

    def address(self, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> int:
        """Of the tensor's data, or of a contiguous copy."""
        if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
            raise ValueError(
                f"the cpu backend expected {dtype} of shape {list(shape)} on the CPU, "
                f"got {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
            )
        return self.own(tensor.contiguous().resolve_neg())

    def own(self, tensor: Tensor) -> int:
        """The address of a contiguous tensor that the pass made itself."""
        self._kept.append(tensor)
        if bounds.enabled:
            self._regions.append((tensor.data_ptr(), tensor.nbytes))
        return tensor.data_ptr()

    def release(self, tensor: Tensor) -> None:
        self._kept = [kept for kept in self._kept if kept is not tensor]

    def empty(self, count: int, dtype: torch.dtype = torch.float32, sparse: bool = False) -> Tensor:
        tensor = pool.empty(count, dtype, sparse)
        if bounds.enabled:
            tensor.view(torch.uint8).fill_(255)
        return tensor

    def scratch(self, words: int, sparse: bool = False) -> int:
        """The address of room for so many 4-byte words. Small requests share one allocation."""
        size = round_up(4 * words + 1)
        if size > _SLAB // 2 or bounds.enabled:
            return self.own(self.empty(max(words, 1), sparse=sparse))
        if self._slab_next + size > self._slab_end:
            self._slab_next = self.own(self.empty(_SLAB // 4))
            self._slab_end = self._slab_next + _SLAB
        self._slab_next += size
        return self._slab_next - size

    def numbers(self, code: str, values: Sequence[Any]) -> int:
        held = array.array(code, values)
        self._kept.append(held)
        address, count = held.buffer_info()
        self._regions.append((address, count * held.itemsize))
        return address

    def span(self, steps: int, batch: int, lengths: Tensor | None) -> jobs.Span:
        if lengths is None:
            return jobs.Span(0, steps, batch, self.numbers("q", [steps] * batch))
        return jobs.Span(0, steps, batch, self.address(lengths, (batch,), torch.int64))

    def cell_call(
        self,
        function: int,
        order: list[Slot],
        streams: dict[Slot, tuple[int, int]],
        scalars: list[float],
        units: int,
    ) -> jobs.CellCall:
        table = self.numbers("q", [number for slot in order for number in streams[slot]])
        return jobs.CellCall(function, table, self.numbers("f", scalars), units)

    def lists(self, lists: Lists, rows: int, units: int) -> jobs.Lists:
        """Checks every offset and index, since kernels do not."""
        entries = lists.indices.numel()
        checked = jobs.Lists(
            self.address(lists.offsets, (rows + 1,), torch.int64),
            self.address(lists.indices, (entries,), torch.int32),
            self.address(lists.values, (entries,)),
        )
        offsets = lists.offsets.numpy()
        counts = (offsets[1:] - offsets[:-1]).view(np.uint64)  # Negative numbers become huge.
        if offsets[0] != 0 or offsets[-1] != entries or counts.max(initial=0) > units:
            raise ValueError(
                f"expected the events' offsets to rise from 0 to {entries}, by at most {units} a step"
            )
        if entries and lists.indices.numpy().view(np.uint32).max() >= units:
            low, high = map(int, lists.indices.aminmax())
            raise IndexError(f"expected event indices from 0 to {units - 1}, got {low if low < 0 else high}")
        return checked

    def worker_lists(
        self, offsets: Tensor, block_rows: int, workers: int, delay_rows: int = 0
    ) -> jobs.Scratch:
        """Room for each worker to copy the lists that feed any one block."""
        starts = offsets.numpy()
        entries = int(starts[-1])
        if len(starts) > block_rows + 1:
            edges = np.arange(-delay_rows, len(starts) + block_rows, block_rows).clip(0, len(starts) - 1)
            entries = int(np.diff(starts[edges]).max())
        rows, entries = round_up(block_rows + 1), round_up(entries + 1)
        room = (self.scratch(workers * words, sparse=True) for words in (2 * rows, entries, entries))
        return jobs.Scratch(jobs.Lists(*room), rows, entries)

    def block(self, rows: int, width: int) -> tuple[Tensor, jobs.Table]:
        """A matrix of currents. Rows are an odd number of tiles apart, so a tile uses every cache set."""
        stride = round_up(width) | TILE
        tensor = self.empty(rows * stride)
        return tensor, jobs.Table(self.own(tensor), stride, TILE, rows, width)

    def table(self, weight: Tensor, rows: int, width: int, uses: int) -> jobs.Table:
        """A weight in place, or copied into tiles if its rows will be read `uses` times, enough to repay that."""
        transposed = not weight.is_contiguous() and weight.stride(0) == 1
        source = self.address(weight.T, (width, rows)) if transposed else self.address(weight, (rows, width))
        fits = rows * width <= CACHE_FLOATS and width % 16 == 0
        if not transposed and (fits or uses < 4 * rows or width <= TILE):
            return jobs.Table(source, width, TILE, rows, width)
        tiles = jobs.Table(self.scratch(rows * round_up(width)), TILE, rows * TILE, rows, width)
        self.pack(source, transposed, tiles)
        return tiles

    def pack(self, source: int, transposed: bool, target: jobs.Table) -> None:
        workers = threads.workers(8 * target.rows * target.width, target.rows)
        self.launch("pack", jobs.Pack(workers, source, transposed, target))
