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

from fewfire.engine.cpu.compiler.language import Floats, Ints, Longs, cast, count_bits
from fewfire.engine.cpu.compiler.vectors import filled, lanes, load, selected, store
from fewfire.engine.cpu.runtime import pool, threads
from fewfire.engine.cpu.runtime.jobs import Span, Turn, clear, even_share, length_of
from fewfire.engine.cpu.runtime.memory import Memory, Name, Symbol, number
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


class Divisor(NamedTuple):
    """Divides any number below 2**31 as `number * factor >> shift`."""

    factor: int
    shift: int

    @classmethod
    def of(cls, divisor: int) -> "Divisor":
        shift = 31 + (divisor - 1).bit_length()
        return cls(-(-(1 << shift) // divisor), shift)


class Regroup(NamedTuple):
    offsets: Longs
    indices: Ints
    values: Floats  # Null stands for zeros.
    entries: int
    channels: int
    width: int
    lines: Lines
    by_area: Divisor
    by_width: Divisor
    scratch: Ints  # For each worker.
    scratch_stride: int
    damaged: Longs


class Regrouped(NamedTuple):
    """The tensors behind `Lines`. A row's entries stay within the places that it has among the events'."""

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


def _has_sound_offsets(job: Regroup, turn: Turn, row: int) -> bool:
    rows, begin, end = turn.span.steps * turn.span.batch, job.offsets[row], job.offsets[row + 1]
    is_whole = job.offsets[0] == 0 and job.offsets[rows] == job.entries
    fits = end - begin <= job.channels * job.lines.height * job.width
    return is_whole and 0 <= begin <= end <= job.entries and fits


def _find_runs(job: Regroup, turn: Turn, row: int, runs: Ints) -> int:
    """Notes where the run of each channel and line begins within a row, and returns whether the row is sound.

    Indices that do not rise leave some entry outside every run.
    """
    begin, end = job.offsets[row], job.offsets[row + 1]
    at, strays = begin, 1
    if _has_sound_offsets(job, turn, row):
        strays = 0
        for run in range(job.channels * job.lines.height):
            runs[run] = at - begin
            while at < end:
                left = min(end - at, lanes())
                inside = (load(job.indices + at, lanes(), left) - run * job.width < job.width) & (
                    1 << left
                ) - 1
                strays |= inside & inside + 1
                at += count_bits(inside)
                if inside != (1 << lanes()) - 1:
                    break
        runs[job.channels * job.lines.height] = at - begin
    if strays or at != end:
        job.damaged[0] = 1
    return not (strays or at != end)


def _regroup(job: Regroup, turn: Turn, inwards: bool) -> None:
    lines, runs, batch = job.lines, job.scratch + turn.worker * job.scratch_stride, turn.span.batch
    first, last = even_share(turn.span.steps * batch, turn.part, turn.parts)
    for row in range(first, last):
        if _find_runs(job, turn, row, runs):
            begin, is_live = job.offsets[row], row // batch < length_of(turn, row % batch)
            if not (is_live or inwards):
                clear(job.values + begin, job.offsets[row + 1] - begin)
            bounds, at = lines.bounds + row * (lines.height + 1), begin
            for y in range(lines.height):
                bounds[y] = at
                for channel in range(job.channels if is_live else 0):
                    run = channel * lines.height + y
                    end, to_key = begin + runs[run + 1], (channel << lines.shift) - run * job.width
                    for k in range(begin + runs[run], end, lanes()):
                        _move(job, k, at, min(end - k, lanes()), to_key, inwards)
                        at += min(end - k, lanes())
            bounds[lines.height] = at


def _move(job: Regroup, k: int, at: int, count: int, to_key: int, inwards: bool) -> None:
    lines = job.lines
    if inwards:
        values = load(job.values + k, lanes(), count) if job.values else filled(lanes(), 0)
        store(lines.keys + at, load(job.indices + k, lanes(), count) + to_key, count)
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
        if not (_has_sound_offsets(job, turn, row) and _rises_within_range(job, row)):
            job.damaged[0] = 1
        elif is_live:
            # A line's count, and then its start, lies one place on. Filling moves the start to the line's end.
            _sort_row(job, row, bounds + 1, gathered, False)
            bounds[0] = at = job.offsets[row]
            for y in range(1, lines.height + 1):
                bounds[y], at = at, at + bounds[y]
            _sort_row(job, row, bounds + 1, gathered, True)


def _rises_within_range(job: Regroup, row: int) -> bool:
    begin, end, falls = job.offsets[row], job.offsets[row + 1], 0
    for k in range(begin, end - 1, lanes()):
        count = min(end - 1 - k, lanes())
        rises = load(job.indices + k, lanes(), count) < load(job.indices + (k + 1), lanes(), count)
        falls |= rises ^ (1 << count) - 1
    if begin < end:
        falls |= not 0 <= job.indices[end - 1] < job.channels * job.lines.height * job.width
    return not falls


def _sort_row(job: Regroup, row: int, places: Longs, units: Ints, fills: bool) -> None:
    lines, end, values = job.lines, job.offsets[row + 1], cast(units + (_SORTED_AT_ONCE + 16), Floats)
    for begin in range(job.offsets[row], end, _SORTED_AT_ONCE):
        count = 0
        for k in range(begin, min(begin + _SORTED_AT_ONCE, end), lanes()):
            given = load(job.values + k, lanes(), min(end - k, lanes()))
            store(units + count, selected(load(job.indices + k, lanes(), min(end - k, lanes())), given != 0))
            if fills:
                store(values + count, selected(given, given != 0))
            count += count_bits(given != 0)
        for entry in range(count):
            channel = units[entry] * job.by_area.factor >> job.by_area.shift
            position = units[entry] - channel * (lines.height * job.width)
            y = position * job.by_width.factor >> job.by_width.shift
            place = places[y]
            places[y] = place + 1
            if fills:
                lines.keys[place] = channel << lines.shift | position - y * job.width
                lines.values[place] = values[entry]


def lines_of(
    x: Events,
    shape: tuple[int, ...],
    lengths: Tensor | None,
    values: Tensor | None,
    only_nonzeros: bool = False,
) -> Regrouped | None:
    """The entries of x with these values, or with zeros. None if the lists are damaged."""
    entries, rows = len(lists(x).indices), x.shape[0] * x.shape[1]
    bounds = pool.empty((rows, shape[1] + 1), torch.int64)
    found = Regrouped(bounds, pool.empty((entries,), torch.int32), pool.empty((entries,), torch.float32))
    kernel = nonzeros_to_lines if only_nonzeros else to_lines
    return found if _run(kernel, x, shape, lengths, values, found) else None


def in_order_of_events(x: Events, shape: tuple[int, ...], lengths: Tensor | None, lines: Regrouped) -> Tensor:
    """The values of lines that `lines_of` made from all the entries of x."""
    values = pool.empty((len(lines.values),), torch.float32)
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
    (offsets, indices, _), entries = lists(x), len(lines.values)
    tensors: dict[Name, Tensor] = {} if lengths is None else {"lengths": lengths}
    tensors["offsets"] = offsets
    memory, launch = _layout(kernel, *x.shape[:2], shape, tuple(tensors), torch.get_num_threads())
    with Workspace(memory, tensors) as space:
        space.numbers |= {"entries": entries, "values": 0}
        space.bind("indices", indices, (entries,), torch.int32)
        if values is not None:
            space.bind("values", values, (entries,))
        lines.bind(space, "lines")
        space.launch(launch)
    return not space.reported("damaged")


@functools.lru_cache(maxsize=1024)
def _layout(
    kernel: object, steps: int, batch: int, shape: tuple[int, ...], present: tuple[Name, ...], _: int
) -> tuple[Memory, Launch]:
    memory, (channels, height, width), rows = Memory(present), shape, steps * batch
    workers = threads.workers(_RUN_COST * rows * channels * height, rows)
    stride = max(channels * height, 2 * _SORTED_AT_ONCE + 16) + 16
    given = memory.operand("offsets", (rows + 1,), torch.int64), Symbol("indices"), Symbol("values")
    job = Regroup(
        *given,
        number("entries"),
        channels,
        width,
        symbolic("lines", shape),
        Divisor.of(height * width),
        Divisor.of(width),
        memory.scratch(workers * stride),
        stride,
        memory.report("damaged"),
    )
    span = Span(steps, batch, steps, 1, False, memory.operand("lengths", (batch,), torch.int64))
    tasks = Tasks(memory, span, workers)
    tasks.add([Work(kernel, job)], parts=workers * _PARTS_A_WORKER if workers > 1 else 1)
    return memory, tasks.finish()
