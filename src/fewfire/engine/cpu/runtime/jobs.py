"""The structures that all kernels share, and the functions with which they find their way in them.

A kernel is called as `kernel(job, turn, start, stop, first, last)`, and may leave out the last four. The job
is its own structure, and says where its operands are. The turn says which block of steps and which group of
samples to work on. The last four are those steps and samples, or a part of them where one kernel calls
another.

A row is one step of one sample. Strides count elements.
"""

from typing import Any, NamedTuple

from fewfire.engine.cpu.compiler.language import Bytes, Floats, Function, Ints, Longs, prefetch
from fewfire.engine.cpu.compiler.vectors import filled, lanes, load, store, transpose_square


class Span(NamedTuple):
    """The steps of a pass, cut into blocks. Each round of the pass takes one block."""

    steps: int
    batch: int
    block_steps: int
    blocks: int
    backwards: int  # 1 if the first round takes the last block.
    lengths: Longs  # Null if every sample takes every step.


class Turn(NamedTuple):
    span: Span
    first: int  # The group of samples.
    last: int
    part: int  # Several tasks may share one group's work, in a way that their kernel chooses.
    parts: int
    # The queue fills in the rest, each time that the task runs.
    start: int = 0  # The block of steps.
    stop: int = 0
    round: int = 0
    slot: int = 0  # Which of several buffers to use; see `tasks.Tasks.add`.
    worker: int = 0


class Stage(NamedTuple):
    kernel: Function = 0  # Null where there is nothing to do.
    job: Bytes = 0


class Rows(NamedTuple):
    """A row of floats for each step and sample. A stride of 0 makes rows take turns at one place."""

    data: Floats = 0
    steps: int = 1  # It holds so many, and then starts over.
    step_stride: int = 0
    sample_stride: int = 0
    slot_stride: int = 0  # If not 0, each slot has its own rows, which are only for one group of samples.


class Lists(NamedTuple):
    """For each slot, a list of (index, value) for each row of a turn, and of the step before its block.

    Every list is in rising order of index. Kernels take entries by the vector, so there are some to spare.
    """

    bounds: Longs = 0  # Where each list begins and ends.
    indices: Ints = 0
    values: Floats = 0
    bounds_stride: int = 0
    entries_stride: int = 0


def even_share(total: int, part: int, parts: int) -> tuple[int, int]:
    return total * part // parts, total * (part + 1) // parts


def length_of(turn: Turn, sample: int) -> int:
    return turn.span.lengths[sample] if turn.span.lengths else turn.span.steps


def step_rows(rows: Rows, turn: Turn, step: int) -> Floats:
    """Where the row of sample 0 is, or would be. That of another is so many `sample_stride` further."""
    own = turn.slot * rows.slot_stride - turn.first * rows.sample_stride if rows.slot_stride else 0
    return rows.data + (own + step % rows.steps * rows.step_stride)


def entries_of(lists: Lists, turn: Turn) -> tuple[Ints, Floats]:
    return lists.indices + turn.slot * lists.entries_stride, lists.values + turn.slot * lists.entries_stride


def bounds_of(lists: Lists, turn: Turn, step: int, sample: int) -> Longs:
    number = (step + 1 - turn.start) * (turn.last - turn.first) + sample - turn.first
    return lists.bounds + (turn.slot * lists.bounds_stride + 2 * number)


def prefetch_floats(start: Floats, count: int) -> None:
    for k in range(0, count, 16):
        prefetch(start + k)


def copy_words(target: Any, source: Any, count: int) -> None:
    whole = count & -lanes()
    for k in range(0, whole, lanes()):
        store(target + k, load(source + k, lanes()))
    store(target + whole, load(source + whole, lanes(), count - whole), count - whole)


def clear(target: Floats, count: int) -> None:
    whole = count & -lanes()
    for k in range(0, whole, lanes()):
        store(target + k, filled(lanes(), 0))
    store(target + whole, filled(lanes(), 0), count - whole)


def transpose(out: Floats, stride: int, source: Floats, source_stride: int, rows: int, columns: int) -> None:
    """`out` has so many rows and columns."""
    whole_rows, whole_columns = rows & -lanes(), columns & -lanes()
    for line in range(0, whole_columns, 16):  # Whole cache lines, as a second visit may find them gone.
        for row in range(0, whole_rows, lanes()):
            for c in range(line, min(line + 16, whole_columns), lanes()):
                transpose_square(
                    out + (row * stride + c), stride, source + (c * source_stride + row), source_stride
                )
    for column in range(columns):
        for left in range(whole_rows if column < whole_columns else 0, rows):
            out[left * stride + column] = source[column * source_stride + left]
