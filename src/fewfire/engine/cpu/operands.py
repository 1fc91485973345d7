"""The parts of a layout that both passes have: weights, lists, blocks of rows and the cell."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fewfire.engine.cpu import cell_code, jobs, threads
from fewfire.engine.cpu.jobs import TILE
from fewfire.engine.cpu.layout import HEADER, Launch, Scratch, Tasks, round_up
from fewfire.engine.tracing import Program, Slot

CACHE_FLOATS = 80_000  # Of weights, that stay in a core's L2 cache while other data streams through it.
LAUNCH_FLOATS = 12 << 20  # Of currents. Python sees Ctrl-C between launches.


class Shape(NamedTuple):
    """All that a layout depends on, but for the number of entries and threads."""

    program: Program
    steps: int
    batch: int
    sources: int  # The width of event input; 0 where the input is currents.
    units: int
    recurrent: bool
    input_transposed: bool
    recurrent_transposed: bool

    @property
    def rows(self) -> int:
        return self.steps * self.batch

    @property
    def width(self) -> int:
        return self.program.gates * self.units

    @property
    def tiles(self) -> int:
        return -(-self.width // TILE)

    def span(self, samples: int, rows: int, lengths: int) -> jobs.Span:
        """Nearly equal blocks, each with about so many rows of so many samples. There is always one."""
        block_steps = max(-(-self.steps // max(-(-self.steps * samples // rows), 1)), 1)
        return jobs.Span(self.steps, self.batch, block_steps, max(-(-self.steps // block_steps), 1), lengths)

    def launch_blocks(self, span: jobs.Span) -> int:
        return min(max(LAUNCH_FLOATS // max(span.block_steps * self.batch * self.width, 1), 1), span.blocks)


def entry_limit(entries: int) -> int:
    """Calls share a layout if their entries have the same limit."""
    return 1 << entries.bit_length()


def take(symbols: Iterator[int], count: int) -> list[int]:
    return list(itertools.islice(symbols, count))


def padded_stride(width: int) -> int:
    """An odd number of tiles, so that one tile of many rows is spread over every set of the cache."""
    return round_up(width) | TILE


def outgrows_cache(rows: int, width: int) -> bool:
    return rows * width > CACHE_FLOATS


def in_place(address: int, rows: int, width: int) -> jobs.Table:
    return jobs.Table(address, width, TILE, rows, width, 0, 1)


def in_rows(scratch: Scratch, rows: int, width: int, buffers: int = 1) -> jobs.Table:
    stride = padded_stride(width)
    size = rows * stride
    return jobs.Table(scratch.take(buffers * size), stride, TILE, rows, width, 0, buffers, size)


def in_tiles(scratch: Scratch, rows: int, width: int, buffers: int = 1) -> jobs.Table:
    stride = (rows | 1) * TILE  # Odd, for the same reason.
    size, prefetch = stride * -(-width // TILE), outgrows_cache(rows, width)
    return jobs.Table(scratch.take(buffers * size), TILE, stride, rows, width, prefetch, buffers, size)


def room(scratch: Scratch, sets: int, offsets: int, entries: int) -> jobs.Room:
    """Kernels take entries by the vector, so there is a tile of them to spare."""
    offsets, entries = round_up(offsets, 8), round_up(entries + TILE, 16) | 16
    words = 2 * offsets, entries, entries
    return jobs.Room(
        jobs.Lists(*(scratch.take(sets * each, sparse=True) for each in words)), offsets, entries
    )


def nonzero_room(scratch: Scratch, workers: int, lists: int, sources: int, limit: int) -> jobs.NonzeroRoom:
    copies = room(scratch, workers, lists + 1, min(lists * sources, limit))
    return jobs.NonzeroRoom(copies, scratch.take(workers * copies.entries_stride // 4, sparse=True))


def cell_streams(shape: Shape, saved: int, params: list[int]) -> dict[Slot, tuple[int, int]]:
    """(address, stride in bytes) of what the cell reads in both directions."""
    starts, row_bytes = cell_code.saved_layout(shape.program, shape.units)
    streams = {slot: (saved + start, row_bytes) for slot, start in starts.items()}
    return streams | {Slot("param", number): (param, 0) for number, param in enumerate(params)}


class Copies:
    """A launch that checks lists, since the other kernels do not, and rearranges matrices."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._tasks, self._work = scratch, Tasks("prepare", scratch), 0

    def _add(self, kernel: str, job: object, work: int, most: int) -> None:
        self._tasks.add(kernel, job, threads.workers(work, most))
        self._work += work

    def check(self, lists: jobs.Lists, rows: int, entries: int, units: int, limit: int) -> None:
        self._add("check_lists", jobs.Check(lists, rows, entries, units, HEADER.result), limit, limit)

    def pack(self, source: int, transposed: bool, target: jobs.Table) -> None:
        self._add("pack", jobs.Pack(source, transposed, target), 4 * target.rows * target.width, target.rows)

    def weight(self, source: int, transposed: bool, rows: int, width: int, tiled: bool) -> jobs.Table:
        """A table with one row for each source: in place if it can be, unless tiles are worth a copy."""
        if not transposed and (not tiled or width <= TILE):
            return in_place(source, rows, width)
        target = (in_tiles if tiled else in_rows)(self._scratch, rows, width)
        self.pack(source, transposed, target)
        return target

    def finish(self) -> Launch | None:
        return self._tasks.finish(threads.workers(self._work, self._work))
