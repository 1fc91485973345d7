"""The weight gradient: dW[j] += value_j d, over the entries that are not zero.

Sorting a block's entries by source makes this a sum of rows as well: of those rows of d at which the source
was active. So each element is summed by one task in the order of the rows, no thread needs a copy of the
gradient, and the thread count changes no bit.
"""

from typing import NamedTuple

from fewfire.engine.cpu.compiler.language import Floats, Ints, cast
from fewfire.engine.cpu.compiler.vectors import lanes, same_integer, store
from fewfire.engine.cpu.products.matrix.strips import Strips, strip_at, strip_count, sum_rows
from fewfire.engine.cpu.runtime.jobs import (
    Lists,
    Rows,
    Turn,
    bounds_of,
    clear,
    entries_of,
    even_share,
    prefetch_floats,
    step_rows,
    transpose,
)

_SOURCES_AHEAD = 6  # The sums come from memory. So many sources' work hides that wait.


class WeightGradient(NamedTuple):
    nonzeros: Lists
    lag: int
    columns: Ints  # For each slot, the entries in order of source; see `_columns`.
    columns_stride: int
    gradients: Rows
    sums: Strips  # Of the rounds so far.
    transposed: Floats  # The result, if it is the transpose of the sums; otherwise it is the sums themselves.


def sort_by_source(job: WeightGradient, turn: Turn) -> None:
    """A counting sort. Taking the entries as one stream spares a mispredicted branch for each list."""
    sources, rows = job.sums.rows, (turn.stop - turn.start) * turn.span.batch
    indices, values = entries_of(job.nonzeros, turn)
    starts, pairs, row_of = _columns(job, turn)
    bounds, entries = bounds_of(job.nonzeros, turn, turn.start - job.lag, 0), 0
    for row in range(rows):
        entry, entries = bounds[2 * row], bounds[2 * row + 1]
        while True:  # What runs past a list's end is overwritten by the next.
            store(row_of + entry, same_integer(row))
            entry += lanes()
            if entry >= entries:
                break
    # Counts go two places up, so that filling moves each start into its own place.
    clear(cast(starts, Floats), sources + 2)
    for entry in range(entries):
        starts[indices[entry] + 2] += 1
    total = 0
    for source in range(2, sources + 2):
        total += starts[source]
        starts[source] = total
    for entry in range(entries):
        cursor = starts + (indices[entry] + 1)
        place = cursor[0]
        cursor[0], pairs[2 * place], cast(pairs, Floats)[2 * place + 1] = (
            place + 1,
            row_of[entry],
            values[entry],
        )


def _columns(job: WeightGradient, turn: Turn) -> tuple[Ints, Ints, Ints]:
    """Where each source's entries start, their (row, value) pairs, and the row of each unsorted entry."""
    starts = job.columns + turn.slot * job.columns_stride
    pairs = starts + (job.sums.rows + 17 & -16)
    return starts, pairs, pairs + 2 * job.nonzeros.entries_stride


def add_gradient_rows(job: WeightGradient, turn: Turn) -> None:
    """With the strips laid end to end, each part takes the same run of sources in every round."""
    sums, (starts, pairs, _) = job.sums, _columns(job, turn)
    gradients = step_rows(job.gradients, turn, turn.start)
    stride, rows = (
        job.gradients.step_stride // max(turn.span.batch, 1),
        (turn.stop - turn.start) * turn.span.batch,
    )
    begin, end = even_share(strip_count(sums) * sums.rows, turn.part, turn.parts)
    for number in range(begin // sums.rows, (end + sums.rows - 1) // sums.rows):
        strip, column, width = strip_at(sums, number)
        first, last = max(begin - number * sums.rows, 0), min(end - number * sums.rows, sums.rows)
        if starts[last] - starts[first] > rows:  # In order, they arrive sooner than when each is needed.
            for row in range(rows):
                prefetch_floats(gradients + (row * stride + column), width)
        for source in range(first, last):
            own, count = pairs + 2 * starts[source], starts[source + 1] - starts[source]
            out = strip + source * sums.row_stride
            prefetch_floats(out + _SOURCES_AHEAD * sums.row_stride, width)
            if count or not turn.round:
                sum_rows(
                    out,
                    gradients + column,
                    stride,
                    width,
                    (own, cast(own + 1, Floats), count, 2),
                    turn.round > 0,
                )
        if job.transposed and not turn.start:
            result = job.transposed + (column * sums.rows + first)
            transpose(
                result, sums.rows, strip + first * sums.row_stride, sums.row_stride, width, last - first
            )
