"""Regroups the entries of each row by the line of the map that they lie on, and back.

`Events` list a map channel by channel, and a band of the output needs a few lines of all channels. The
entries of one channel and line are a run in both orders, so whole runs are moved, a vector at a time. Among
the non-zeros alone a run has an entry or two, and a counting sort of single entries is faster. Every index is
checked on the way, and the products then trust them.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fewfire.engine.cpu.compiler.language import Floats, Ints, Longs, atomic_add, cast, count_bits
from fewfire.engine.cpu.compiler.vectors import filled, lanes, load, selected, store
from fewfire.engine.cpu.runtime import pool, threads
from fewfire.engine.cpu.runtime.jobs import Span, Turn, clear, even_share, length_of
from fewfire.engine.cpu.runtime.memory import Memory, Name, Symbol, number
from fewfire.engine.cpu.runtime.rows import (
    Divisor,
    Unchecked,
    bind_lists,
    divided,
    has_sound_offsets,
    is_sound,
)
from fewfire.engine.cpu.runtime.tasks import Launch, Tasks, Work
from fewfire.engine.cpu.runtime.workspace import Workspace
from fewfire.events import Events, lists

_RUN_COST = 300  # In multiply-adds.
_PARTS_A_WORKER = 4
_SORTED_AT_ONCE = 1024  # Entries, whose non-zeros are first gathered so that the sort has no branch to guess.


class Lines(NamedTuple):
    """An entry's key is `channel << shift | column`. Those of a line are in rising order."""

    bounds: Longs  # For each row, where each line's entries begin and where the last line's end.
    keys: Ints
    values: Floats
    height: int
    shift: int


class Regroup(NamedTuple):
    x: Unchecked
    values: Floats  # Null stands for zeros.
    channels: int
    height: Divisor
    width: Divisor
    lines: Lines
    scratch: Ints  # For each worker.
    scratch_stride: int
    room: int  # The entries that the lines have room for,
    taken: Longs  # and how many of them rows of non-zeros have claimed.


class Regrouped(NamedTuple):
    """The tensors behind `Lines`.

    A row's entries keep the places that it has among the events'. Rows of non-zeros alone lie end to end, in
    whichever order the threads come to them.
    """

    bounds: Tensor
    keys: Tensor
    values: Tensor

    def bind(self, space: Workspace, name: Name) -> None:
        for field, tensor in zip(self._fields, self, strict=True):
            space.bind((name, field), tensor, tuple(tensor.shape), tensor.dtype)


def symbolic(name: Name, shape: tuple[int, ...]) -> Lines:
    """For a layout, whose calls will bind the lines of a map of this shape under this name."""
    bounds, keys, values = (Symbol((name, field)) for field in Regrouped._fields)
    return Lines(bounds, keys, values, shape[1], (shape[2] - 1).bit_length())


def _find_runs(job: Regroup, turn: Turn, row: int, runs: Ints) -> int:
    """Notes where the run of each channel and line begins within a row, and returns whether the row is sound.

    Indices that do not rise leave some entry outside every run.
    """
    begin, end = job.x.offsets[row], job.x.offsets[row + 1]
    at, strays, width = begin, 1, job.width.size
    if has_sound_offsets(job.x, turn, row):
        strays = 0
        for run in range(job.channels * job.lines.height):
            runs[run] = at - begin
            while at < end:
                left = min(end - at, lanes())
                inside = (load(job.x.indices + at, lanes(), left) - run * width < width) & (1 << left) - 1
                strays |= inside & inside + 1
                at += count_bits(inside)
                if inside != (1 << lanes()) - 1:
                    break
        runs[job.channels * job.lines.height] = at - begin
    if strays or at != end:
        job.x.damaged[0] = 1
    return not (strays or at != end)


def _regroup(job: Regroup, turn: Turn, inwards: bool) -> None:
    lines, runs, batch = job.lines, job.scratch + turn.worker * job.scratch_stride, turn.span.batch
    first, last = even_share(turn.span.steps * batch, turn.part, turn.parts)
    for row in range(first, last):
        if _find_runs(job, turn, row, runs):
            begin, is_live = job.x.offsets[row], row // batch < length_of(turn, row % batch)
            if not (is_live or inwards):
                clear(job.values + begin, job.x.offsets[row + 1] - begin)
            bounds, at = lines.bounds + row * (lines.height + 1), begin
            for y in range(lines.height):
                bounds[y] = at
                for channel in range(job.channels if is_live else 0):
                    run = channel * lines.height + y
                    end, to_key = begin + runs[run + 1], (channel << lines.shift) - run * job.width.size
                    for k in range(begin + runs[run], end, lanes()):
                        _move(job, k, at, min(end - k, lanes()), to_key, inwards)
                        at += min(end - k, lanes())
            bounds[lines.height] = at


def _move(job: Regroup, k: int, at: int, count: int, to_key: int, inwards: bool) -> None:
    lines = job.lines
    if inwards:
        values = load(job.values + k, lanes(), count) if job.values else filled(lanes(), 0)
        store(lines.keys + at, load(job.x.indices + k, lanes(), count) + to_key, count)
        store(lines.values + at, values, count)
    else:
        store(job.values + k, load(lines.values + at, lanes(), count), count)


def to_lines(job: Regroup, turn: Turn) -> None:
    _regroup(job, turn, True)


def from_lines(job: Regroup, turn: Turn) -> None:
    _regroup(job, turn, False)


def nonzeros_to_lines(job: Regroup, turn: Turn) -> None:
    lines, gathered, batch = job.lines, job.scratch + turn.worker * job.scratch_stride, turn.span.batch
    first, last = even_share(turn.span.steps * batch, turn.part, turn.parts)
    for row in range(first, last):
        bounds, is_live = lines.bounds + row * (lines.height + 1), row // batch < length_of(turn, row % batch)
        for y in range(lines.height + 1):
            bounds[y] = 0
        if is_sound(job.x, turn, row) and is_live:
            # A line's count, and then its start, lies one place on. Filling turns that into its end.
            _sort_row(job, row, bounds + 1, gathered, False)
            count = 0
            for y in range(1, lines.height + 1):
                bounds[y], count = count, count + bounds[y]
            start = atomic_add(job.taken, count)
            if start + count <= job.room:  # Only rows that overlap exceed it, and those are reported.
                for y in range(lines.height + 1):
                    bounds[y] += start
                _sort_row(job, row, bounds + 1, gathered, True)


def _sort_row(job: Regroup, row: int, places: Longs, units: Ints, fills: bool) -> None:
    lines, end, values = job.lines, job.x.offsets[row + 1], cast(units + (_SORTED_AT_ONCE + 16), Floats)
    for begin in range(job.x.offsets[row], end, _SORTED_AT_ONCE):
        count = 0
        for k in range(begin, min(begin + _SORTED_AT_ONCE, end), lanes()):
            given = load(job.values + k, lanes(), min(end - k, lanes()))
            store(
                units + count, selected(load(job.x.indices + k, lanes(), min(end - k, lanes())), given != 0)
            )
            if fills:
                store(values + count, selected(given, given != 0))
            count += count_bits(given != 0)
        for entry in range(count):
            line, column = divided(units[entry], job.width)
            channel, y = divided(line, job.height)
            place = places[y]
            places[y] = place + 1
            if fills:
                lines.keys[place] = channel << lines.shift | column
                lines.values[place] = values[entry]


def lines_of(
    x: Events,
    shape: tuple[int, ...],
    lengths: Tensor | None,
    values: Tensor | None,
    only_nonzeros: bool = False,
) -> Regrouped | None:
    """The entries of x with these values, or with zeros. None if the lists are damaged."""
    entries, rows = len(lists(x).values), x.shape[0] * x.shape[1]
    use: pool.Use = "sparse scratch" if only_nonzeros else "result"
    bounds = pool.empty((rows, shape[1] + 1), torch.int64)
    found = Regrouped(bounds, *(pool.empty((entries,), kind, use) for kind in (torch.int32, torch.float32)))
    kernel = nonzeros_to_lines if only_nonzeros else to_lines
    return found if _run(kernel, x, shape, lengths, values, found) else None


def in_order_of_events(x: Events, shape: tuple[int, ...], lengths: Tensor | None, lines: Regrouped) -> Tensor:
    """The values of lines that `lines_of` made from all the entries of x. They overwrite its keys."""
    values = lines.keys.view(torch.float32)
    _run(from_lines, x, shape, lengths, values, lines)
    return values


def _run(
    kernel: object,
    x: Events,
    shape: tuple[int, ...],
    lengths: Tensor | None,
    values: Tensor | None,
    lines: Regrouped,
) -> bool:
    tensors: dict[Name, Tensor] = {} if lengths is None else {"lengths": lengths}
    memory, launch = _layout(kernel, *x.shape[:2], shape, tuple(tensors), torch.get_num_threads())
    with Workspace(memory, tensors) as space:
        bind_lists(space, "x", x)
        space.numbers |= {"values": 0, "room": len(lines.values)}
        if values is not None:
            space.bind("values", values, (len(lists(x).values),))
        lines.bind(space, "lines")
        space.launch(launch)
    return not space.reported("x")


@functools.lru_cache(maxsize=1024)
def _layout(
    kernel: object, steps: int, batch: int, shape: tuple[int, ...], present: tuple[Name, ...], _: int
) -> tuple[Memory, Launch]:
    memory, (channels, height, width), rows = Memory(present), shape, steps * batch
    workers = threads.workers(_RUN_COST * rows * channels * height, rows)
    stride = max(channels * height, 2 * _SORTED_AT_ONCE + 16) + 16
    job = Regroup(
        Unchecked.named(memory, "x", channels * height * width),
        Symbol("values"),
        channels,
        Divisor.of(height),
        Divisor.of(width),
        symbolic("lines", shape),
        memory.scratch(workers * stride),
        stride,
        number("room"),
        memory.report("taken"),
    )
    span = Span(steps, batch, steps, 1, False, memory.operand("lengths", (batch,), torch.int64))
    tasks = Tasks(memory, span, workers)
    tasks.add([Work(kernel, job)], parts=workers * _PARTS_A_WORKER if workers > 1 else 1)
    return memory, tasks.finish()
