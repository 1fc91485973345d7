"""Pools of any events, which list what `engine.pooling` does.

The windows that a row's entries lie in are marked in a row of bits, which puts them in order without a sort.
The place of a marked unit in its list is then the number of bits before it.
"""

import functools
import math
from typing import Annotated, Any, NamedTuple

from fewfire.engine.cpu.compiler.language import Floats, Longs, count_bits
from fewfire.engine.cpu.listwise.passes import MADE, VALUES, Made, count_and_fill, launch_of, workers_for
from fewfire.engine.cpu.runtime.jobs import Turn, even_share
from fewfire.engine.cpu.runtime.memory import Memory, Symbol
from fewfire.engine.cpu.runtime.rows import Divisor, Unchecked, divided, is_sound
from fewfire.engine.cpu.runtime.tasks import Launch
from fewfire.engine.pooling import Pool
from fewfire.events import Events, from_lists, lists

_LOWEST = -math.inf


class Axis(NamedTuple):
    size: Divisor
    windows: Divisor
    stride: Divisor
    kernel: int
    padding: int
    cover: int


class Marks(NamedTuple):
    """For each 64 units, their bits and then the place of the first that is marked."""

    pairs: Longs
    words: int


class Pooling(NamedTuple):
    x: Unchecked
    values: Floats
    down: Axis
    across: Axis
    units: Annotated[Any, Marks]  # These two are for each worker.
    windows: Annotated[Any, Marks]
    # A maximum's links give the entry that each of its own takes. An average's give, for each entry and each
    # window that it might lie in, that window's place, or else the place after the last.
    made: Made


def _unmark(marks: Marks) -> None:
    for word in range(marks.words):
        marks.pairs[2 * word] = 0


def _mark(marks: Marks, unit: int, is_marked: Any) -> None:
    marks.pairs[2 * (unit >> 6)] = marks.pairs[2 * (unit >> 6)] | is_marked << (unit & 63)


def _number(marks: Marks, first: int) -> int:
    """Gives the marked units places from `first` on, and returns the place after the last."""
    for word in range(marks.words):
        marks.pairs[2 * word + 1] = first
        first += count_bits(marks.pairs[2 * word])
    return first


def _place(marks: Marks, unit: int) -> int:
    pair = marks.pairs + 2 * (unit >> 6)
    return pair[1] + count_bits(pair[0] & (1 << (unit & 63)) - 1)


def _each_membership(job: Pooling, row: int, windows: Marks, rows: int, links: bool) -> None:
    """Marks the windows of each entry, or else writes their places."""
    down, across = job.down, job.across
    for entry in range(job.x.offsets[row], job.x.offsets[row + 1]):
        line, x = divided(job.x.indices[entry], across.size)
        channel, y = divided(line, down.size)
        top, below = divided(y + down.padding, down.stride)
        left, beside = divided(x + across.padding, across.stride)
        for up in range(down.cover):
            for back in range(across.cover):
                exists = _has_window(down, top, below, up) & _has_window(across, left, beside, back)
                window = (channel * down.windows.size + top - up) * across.windows.size + left - back
                window = window if exists else 0
                if links:
                    place = _place(windows, window) if exists else job.made.offsets[rows]
                    job.made.links[(entry * down.cover + up) * across.cover + back] = place
                else:
                    _mark(windows, window, exists)


def _has_window(axis: Axis, last: int, within: int, back: int) -> Any:
    """Whether a unit that lies so far within the window `last` also lies in the one so many before it."""
    return (
        (last >= back) & (last - back < axis.windows.size) & (within + back * axis.stride.size < axis.kernel)
    )


def _winner(job: Pooling, units: Marks, window: int) -> int:
    """The entry of the first largest unit, or -1 if that is not listed. As in torch, the last NaN wins."""
    down, across, largest, winner = job.down, job.across, _LOWEST, -2
    line, column = divided(window, across.windows)
    channel, row = divided(line, down.windows)
    top, left = row * down.stride.size - down.padding, column * across.stride.size - across.padding
    for y in range(max(top, 0), min(top + down.kernel, down.size.size)):
        start = (channel * down.size.size + y) * across.size.size
        for unit in range(start + max(left, 0), start + min(left + across.kernel, across.size.size)):
            is_listed = units.pairs[2 * (unit >> 6)] >> (unit & 63) & 1
            entry = _place(units, unit) * is_listed
            value = job.values[entry]
            value = value if is_listed else 0.0
            wins = (value > largest) | (value != value) | (winner == -2)
            largest, winner = value if wins else largest, entry + is_listed - 1 if wins else winner
    return winner


def _list_windows(job: Pooling, turn: Turn, row: int, averages: bool) -> int:
    """Returns the place after the row's last entry."""
    made, units, windows = job.made, job.units[turn.worker], job.windows[turn.worker]
    at = made.offsets[row] if made.indices else 0
    for word in range(windows.words):
        bits = windows.pairs[2 * word]
        while bits:
            window, bits = 64 * word + count_bits(bits - 1 & (bits ^ -1)), bits & bits - 1
            winner = 0 if averages else _winner(job, units, window)
            if made.indices and at < made.offsets[row + 1]:  # A window that is not listed is written over.
                made.indices[at] = window
                if not averages:
                    made.links[at] = winner
            at += winner >= 0
    return at


def _pool_rows(job: Pooling, turn: Turn, averages: bool) -> None:
    made, units, windows = job.made, job.units[turn.worker], job.windows[turn.worker]
    first, last = even_share(turn.span.batch, turn.part, turn.parts)
    for row in range(first, last):
        if is_sound(job.x, turn, row) and job.x.offsets[row] < job.x.offsets[row + 1]:
            _unmark(windows)
            _each_membership(job, row, windows, turn.span.batch, False)
            if averages:
                end = _number(windows, made.offsets[row] if made.indices else 0)
                if made.indices:
                    _list_windows(job, turn, row, True)
                    _each_membership(job, row, windows, turn.span.batch, True)
            else:
                _unmark(units)
                for entry in range(job.x.offsets[row], job.x.offsets[row + 1]):
                    _mark(units, job.x.indices[entry], 1)
                _number(units, job.x.offsets[row])
                end = _list_windows(job, turn, row, False)
            if not made.indices:
                made.offsets[row + 1] = end


def average_rows(job: Pooling, turn: Turn) -> None:
    _pool_rows(job, turn, True)


def maximise_rows(job: Pooling, turn: Turn) -> None:
    _pool_rows(job, turn, False)


def pool_events(x: Events, pool: Pool) -> Events:
    values, cover = lists(x).values, math.prod(pool.cover)
    layout = _layout(pool, x.shape[0] * x.shape[1], workers_for(x))
    offsets, indices, links = count_and_fill(
        *layout, {"x": x}, lambda entries: cover * len(values) if pool.averages else entries
    )
    if pool.averages:
        shares = values[:, None].expand(-1, cover).flatten()
        pooled = values.new_zeros(len(indices) + 1).index_add_(0, links, shares)[:-1] / pool.area
    else:
        pooled = values.index_select(0, links)
    return from_lists(offsets, indices, pooled, (*x.shape[:2], math.prod(pool.out_shape)))


@functools.lru_cache(maxsize=256)
def _layout(pool: Pool, rows: int, workers: int) -> tuple[Memory, Launch]:
    memory = Memory()

    def marks(shape: tuple[int, ...]) -> list[Marks]:
        words = math.prod(shape) // 64 + 1
        return [Marks(memory.scratch(4 * words, "lists"), words) for _ in range(workers)]

    def axis(k: int) -> Axis:
        size, windows, stride = map(Divisor.of, (pool.in_shape[k + 1], pool.out_shape[k + 1], pool.stride[k]))
        return Axis(size, windows, stride, pool.kernel[k], pool.padding[k], pool.cover[k])

    x = Unchecked.named(memory, "x", math.prod(pool.in_shape))
    job = Pooling(x, Symbol(VALUES), axis(0), axis(1), marks(pool.in_shape), marks(pool.out_shape), MADE)
    return memory, launch_of(memory, average_rows if pool.averages else maximise_rows, job, rows, workers)
