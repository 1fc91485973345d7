"""The event gradient: dvalue_j = W[j] . d, for every listed entry; d is the gradient of the currents."""

from typing import NamedTuple

from fewfire.engine.cpu.compiler.language import Floats, Ints, in_a_register
from fewfire.engine.cpu.compiler.vectors import dot, lanes, load, store, totals
from fewfire.engine.cpu.products.matrix.strips import (
    Strips,
    in_turn,
    pace_of,
    piece_sizes,
    strip_at,
    strip_count,
)
from fewfire.engine.cpu.runtime.jobs import (
    Lists,
    Rows,
    Turn,
    bounds_of,
    entries_of,
    even_share,
    prefetch_floats,
    step_rows,
)


class Dots(NamedTuple):
    weight: Strips
    listed: Lists
    lag: int
    gradients: Rows


def dot_rows(job: Dots, turn: Turn, start: int, stop: int, first: int, last: int) -> None:
    """Parts take different steps.

    A neuron stays near its threshold for a while, so a sample's list is much like that of the step before.
    Taking its steps in turn therefore finds most of the weights in the first-level cache.
    """
    weight, strips = job.weight, strip_count(job.weight)
    indices, values = entries_of(job.listed, turn)
    begin, end = even_share(stop - start, turn.part, turn.parts)
    gradients = step_rows(job.gradients, turn, start + begin + job.lag)
    for taken in range(strips):
        number = in_turn(taken, strips, start * job.lag)
        strip, column, width = strip_at(weight, number)
        ahead, pace = strip + weight.strip_stride, pace_of(weight, number, (end - begin) * (last - first))
        for sample in range(first, last):
            row = gradients + (sample * job.gradients.sample_stride + column)
            for step in range(start + begin, start + end):
                prefetch_floats(ahead, pace)
                prefetch_floats(row + job.gradients.step_stride, 0 if job.lag else width)
                bounds = bounds_of(job.listed, turn, step, sample)
                at = bounds[0]
                dot_list(row, strip, weight.row_stride, width, indices + at, values + at, bounds[1] - at)
                ahead, row = ahead + pace, row + job.gradients.step_stride


def dot_list(
    row: Floats, strip: Floats, stride: int, width: int, indices: Ints, out: Floats, count: int
) -> None:
    column = 0
    for size in piece_sizes():
        while column + size <= width:
            _dot_piece(row + column, strip + column, stride, indices, out, count, size, None)
            column += size
    if column < width:
        _dot_piece(row + column, strip + column, stride, indices, out, count, 4 * lanes(), width - column)


def _dot_piece(
    row: Floats,
    rows: Floats,
    stride: int,
    indices: Ints,
    out: Floats,
    count: int,
    size: int,
    only: int | None,
) -> None:
    """A piece of the gradient stays in registers while the rows of its list pass, four at a time."""
    piece = load(row, size, only)
    for k in range(0, count, 4):
        a = dot(piece, load(in_a_register(rows + indices[k] * stride), size, only))
        b = dot(piece, load(in_a_register(rows + indices[k + 1] * stride), size, only))
        c = dot(piece, load(in_a_register(rows + indices[k + 2] * stride), size, only))
        d = dot(piece, load(in_a_register(rows + indices[k + 3] * stride), size, only))
        store(out + k, load(out + k, 4) + totals(a, b, c, d))
