"""The currents: I = sum of value_j W[j], over the entries that are not zero."""

from typing import NamedTuple

from fewfire.engine.cpu.products.matrix.strips import (
    Strips,
    in_turn,
    pace_of,
    strip_at,
    strip_count,
    sum_rows,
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

_ROWS_AHEAD = 2  # Where the weights outgrow the cache, so do the currents.


class Currents(NamedTuple):
    weight: Strips
    nonzeros: Lists
    lag: int
    out: Rows


def add_rows(job: Currents, turn: Turn, start: int, stop: int, first: int, last: int) -> None:
    """Parts take different strips, or different steps if there are too few strips."""
    weight, strips = job.weight, strip_count(job.weight)
    indices, values = entries_of(job.nonzeros, turn)
    first_strip, last_strip, begin, end = 0, strips, 0, stop - start
    if strips >= turn.parts > 1:
        first_strip, last_strip = even_share(strips, turn.part, turn.parts)
    elif turn.parts > 1:
        begin, end = even_share(stop - start, turn.part, turn.parts)
    for taken in range(last_strip - first_strip):
        number = first_strip + in_turn(taken, last_strip - first_strip, start * job.lag)
        strip, column, width = strip_at(weight, number)
        ahead, pace = strip + weight.strip_stride, pace_of(weight, number, (end - begin) * (last - first))
        for step in range(start + begin, start + end):
            out = step_rows(job.out, turn, step) + (column + first * job.out.sample_stride)
            bounds = bounds_of(job.nonzeros, turn, step - job.lag, first)
            for _ in range(first, last):
                if pace:
                    prefetch_floats(ahead, pace)
                    prefetch_floats(out + _ROWS_AHEAD * job.out.sample_stride, width)
                at = bounds[0]
                sum_rows(
                    out,
                    strip,
                    weight.row_stride,
                    width,
                    (indices + at, values + at, bounds[1] - at, 1),
                    False,
                )
                ahead, out, bounds = ahead + pace, out + job.out.sample_stride, bounds + 2
