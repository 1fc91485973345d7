"""Regroups the entries of each row by the line of the map that they lie on, and back.

`Events` list a map channel by channel, and a band of the output needs a few lines of all channels. The
entries of one channel and line are a run in both orders, so whole runs are moved, a vector at a time. Every
index is checked on the way, and the products then trust them.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fewfire.engine.cpu.compiler.language import Floats, Ints, Longs, count_bits
from fewfire.engine.cpu.compiler.vectors import filled, lanes, load, selected, store
from fewfire.engine.cpu.runtime import pool, threads
from fewfire.engine.cpu.runtime.jobs import Span, Turn, clear, even_share, length_of
from fewfire.engine.cpu.runtime.memory import Memory, Name, Symbol, number
from fewfire.engine.cpu.runtime.tasks import Launch, Tasks, Work
from fewfire.engine.cpu.runtime.workspace import Workspace
from fewfire.events import Events, lists

_RUN_COST = 300  # In multiply-adds.
_PARTS_A_WORKER = 4


class Lines(NamedTuple):
    """An entry's key is `channel << shift | column`. Those of a line are in rising order."""

    bounds: Longs  # For each row, where each line's entries begin and where the last line's end.
    keys: Ints
    values: Floats
    height: int
    shift: int


class Regroup(NamedTuple):
    offsets: Longs
    indices: Ints
    values: Floats  # Null stands for zeros.
    entries: int
    channels: int
    width: int
    lines: Lines
    only_nonzeros: int
    runs: Ints  # For each worker, where the run of each channel and line begins within a row.
    runs_stride: int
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


def _find_runs(job: Regroup, turn: Turn, row: int, runs: Ints) -> int:
    """Returns whether the row is sound. Indices that do not rise leave some entry outside every run."""
    rows, begin, end = turn.span.steps * turn.span.batch, job.offsets[row], job.offsets[row + 1]
    is_whole = job.offsets[0] == 0 and job.offsets[rows] == job.entries
    at, strays = begin, 1
    if (
        is_whole
        and 0 <= begin <= end <= job.entries
        and end - begin <= job.channels * job.lines.height * job.width
    ):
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
    lines, runs, batch = job.lines, job.runs + turn.worker * job.runs_stride, turn.span.batch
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
                        at += _move(job, k, at, min(end - k, lanes()), to_key, inwards)
            bounds[lines.height] = at


def _move(job: Regroup, k: int, at: int, count: int, to_key: int, inwards: bool) -> int:
    """Returns how many entries of the lines that took."""
    lines = job.lines
    if inwards:
        keys = load(job.indices + k, lanes(), count) + to_key
        values = load(job.values + k, lanes(), count) if job.values else filled(lanes(), 0)
        if job.only_nonzeros:
            keys, count = selected(keys, values != 0), count_bits(values != 0)
            values = selected(values, values != 0)
        store(lines.keys + at, keys, count)
        store(lines.values + at, values, count)
    else:
        store(job.values + k, load(lines.values + at, lanes(), count), count)
    return count


def to_lines(job: Regroup, turn: Turn) -> None:
    _regroup(job, turn, True)


def from_lines(job: Regroup, turn: Turn) -> None:
    _regroup(job, turn, False)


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
    return found if _run(to_lines, x, shape, lengths, values, found, only_nonzeros) else None


def in_order_of_events(x: Events, shape: tuple[int, ...], lengths: Tensor | None, lines: Regrouped) -> Tensor:
    """The values of lines that `lines_of` made from all the entries of x."""
    values = pool.empty((len(lines.values),), torch.float32)
    _run(from_lines, x, shape, lengths, values, lines, False)
    return values


def _run(
    kernel: object,
    x: Events,
    shape: tuple[int, ...],
    lengths: Tensor | None,
    values: Tensor | None,
    lines: Regrouped,
    only_nonzeros: bool,
) -> bool:
    (offsets, indices, _), entries = lists(x), len(lines.values)
    tensors: dict[Name, Tensor] = {} if lengths is None else {"lengths": lengths}
    tensors["offsets"] = offsets
    memory, launch = _layout(kernel, *x.shape[:2], shape, tuple(tensors), torch.get_num_threads())
    with Workspace(memory, tensors) as space:
        space.numbers |= {"entries": entries, "values": 0, "only nonzeros": only_nonzeros}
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
    workers, stride = threads.workers(_RUN_COST * rows * channels * height, rows), channels * height + 16
    given = memory.operand("offsets", (rows + 1,), torch.int64), Symbol("indices"), Symbol("values")
    job = Regroup(
        *given,
        number("entries"),
        channels,
        width,
        symbolic("lines", shape),
        number("only nonzeros"),
        memory.scratch(workers * stride),
        stride,
        memory.report("damaged"),
    )
    span = Span(steps, batch, steps, 1, False, memory.operand("lengths", (batch,), torch.int64))
    tasks = Tasks(memory, span, workers)
    tasks.add([Work(kernel, job)], parts=workers * _PARTS_A_WORKER if workers > 1 else 1)
    return memory, tasks.finish()
