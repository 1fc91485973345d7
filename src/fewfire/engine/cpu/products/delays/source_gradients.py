"""The gradients of the weights and of the delays, for delays for each source.

As for a matrix, entries are sorted by source, which makes the gradient a sum of rows. Here each tap has such
a sum. Weighted by the taps' shares they give the weights' gradient, and by their slopes that of the delay.
"""

from typing import NamedTuple

from fewfire.engine.cpu.compiler.language import Floats, Ints, Longs, cast, in_a_register
from fewfire.engine.cpu.compiler.vectors import dot, filled, fma, lanes, load, store, total
from fewfire.engine.cpu.products.delays.by_source import Table
from fewfire.engine.cpu.products.delays.pending import Later, later_row
from fewfire.engine.cpu.runtime.jobs import (
    Lists,
    Turn,
    bounds_of,
    clear,
    entries_of,
    even_share,
    length_of,
    prefetch_floats,
)


class Gradients(NamedTuple):
    table: Table
    later: Later
    nonzeros: Lists
    lag: int
    samples: int  # Are taken together, so that their gradients stay in cache.
    # For each slot: where the entries of each set of samples and each source start, then their (row, value)
    # pairs.
    ordered: Ints
    ordered_stride: int
    pairs: int
    # For each worker: the gradients of each row of a set, as floats from `zeros`, which stands for a missing
    # one.
    places: Longs
    zeros: Floats
    worker_stride: int
    of_weight: Floats
    of_delay: Floats


def _reached(job: Gradients, turn: Turn) -> int:
    """The rows of one sample. One more than it can reach lets the taps go in pairs."""
    return turn.stop - turn.start + job.table.taps.longest + 1


def sort_by_source(job: Gradients, turn: Turn) -> None:
    """A counting sort, in which the counts go two places up, so that filling moves each start into place."""
    starts, sources = job.ordered + turn.slot * job.ordered_stride, job.table.sources
    (indices, values), pairs = entries_of(job.nonzeros, turn), starts + job.pairs
    keys = (turn.span.batch + job.samples - 1) // job.samples * sources
    clear(cast(starts, Floats), keys + 2)
    for fills in (False, True):
        for step in range(turn.start, turn.stop):
            for sample in range(turn.span.batch):
                own, bounds = (
                    starts + sample // job.samples * sources,
                    bounds_of(job.nonzeros, turn, step - job.lag, sample),
                )
                row = sample % job.samples * _reached(job, turn) + step - turn.start
                for entry in range(bounds[0], bounds[1]):
                    if fills:
                        place = own[indices[entry] + 1]
                        own[indices[entry] + 1], pairs[2 * place] = place + 1, row
                        cast(pairs, Floats)[2 * place + 1] = values[entry]
                    else:
                        own[indices[entry] + 2] += 1
        for key in range(2, 2 if fills else keys + 2):
            starts[key] += starts[key - 1]


def add_gradient_rows(job: Gradients, turn: Turn) -> None:
    """Parts take different sources."""
    table, width, starts = job.table, job.later.pending.width, job.ordered + turn.slot * job.ordered_stride
    places, zeros = job.places + turn.worker * job.worker_stride, job.zeros + turn.worker * job.worker_stride
    first, last = even_share(table.sources, turn.part, turn.parts)
    clear(zeros, width)
    if not turn.round:
        clear(job.of_weight + first * width, (last - first) * width)
        clear(job.of_delay + first, last - first)
    for lowest in range(0, turn.span.batch, job.samples):
        _find_rows(job, turn, lowest, places, zeros)
        own = starts + lowest // job.samples * table.sources
        for source in range(first, last):
            pairs, count = starts + (job.pairs + 2 * own[source]), own[source + 1] - own[source]
            for tap in range(0, table.taps.used if count else 0, 2):
                rows, column = places + (table.firsts[source] + tap), 0
                for size in (128, 64) if lanes() == 16 else (32,):
                    while column + size <= width:
                        _add_taps(job, source, tap, pairs, count, rows, zeros, column, size, None)
                        column += size
                for rest in range(column, width, 2 * lanes()):
                    _add_taps(job, source, tap, pairs, count, rows, zeros, rest, 2 * lanes(), width - rest)


def _find_rows(job: Gradients, turn: Turn, lowest: int, places: Longs, zeros: Floats) -> None:
    reached, place = _reached(job, turn), turn.start % job.later.rows.steps
    for sample in range(lowest, min(lowest + job.samples, turn.span.batch)):
        length = length_of(turn, sample)
        for ahead in range(reached):
            row, exists = later_row(job.later, sample, length, turn.start + ahead, place + ahead)
            is_real = exists and ahead + 1 < reached and turn.start + ahead < length + job.table.taps.longest
            places[(sample - lowest) * reached + ahead] = row - zeros if is_real else 0
            prefetch_floats(row, job.later.pending.width if is_real else 0)


def _add_taps(
    job: Gradients,
    source: int,
    tap: int,
    pairs: Ints,
    count: int,
    rows: Longs,
    zeros: Floats,
    column: int,
    size: int,
    only: int | None,
) -> None:
    table, early, late = job.table, filled(size, 0), filled(size, 0)
    for k in range(0, 2 * count, 2):
        value, row = cast(pairs, Floats)[k + 1], rows + pairs[k]
        early = fma(value, load(in_a_register(zeros + (row[0] + column)), size, only), early)
        late = fma(value, load(in_a_register(zeros + (row[1] + column)), size, only), late)
    at, own = source * job.later.pending.width + column, tap * table.stride + source
    shares, slopes = table.shares + own, table.slopes + own
    store(
        job.of_weight + at,
        fma(shares[0], early, fma(shares[table.stride], late, load(job.of_weight + at, size, only))),
        only,
    )
    job.of_delay[source] += total(
        dot(load(table.weight + at, size, only), fma(slopes[0], early, late * slopes[table.stride]))
    )
