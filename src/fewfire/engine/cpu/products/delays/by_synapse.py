"""The products of delays for each synapse.

Here the currents are held as a window with a row of steps for each unit. The taps of a synapse are then a
short vector at some place in its unit's row: two floats without a spread. A spike adds one such vector for
each of its synapses, and the backward pass reads them. So the cost follows the taps that are in use, and not
the longest delay. Units are taken a strip at a time, whose window stays in the first-level cache and its taps
in the second.
"""

from typing import Any, NamedTuple

from fewfire.engine.cpu.compiler.language import Floats, Ints
from fewfire.engine.cpu.compiler.vectors import (
    counting,
    filled,
    fma,
    gathered,
    lanes,
    load,
    store,
    total,
)
from fewfire.engine.cpu.products.delays.pending import Later, Pending, later_row
from fewfire.engine.cpu.products.delays.taps import Taps, make_taps
from fewfire.engine.cpu.runtime.jobs import (
    Lists,
    Rows,
    Turn,
    bounds_of,
    clear,
    entries_of,
    even_share,
    length_of,
    step_rows,
    transpose,
)

PIECES = 2, 4, 8  # The sizes of the short vectors. A synapse with more taps has several of the largest.


class Table(NamedTuple):
    """Its rows are [strip][source], and hold the synapses of the units of that strip."""

    taps: Taps
    weight: Floats
    sources: int
    width: int
    strip: int  # Units; a multiple of 16.
    piece: int
    pieces: int  # Of each synapse.
    weights: Floats  # Each tap's share of its weight.
    places: Ints  # Of each piece within the window, for a spike at the window's first step.
    # Each worker has a window, which takes the spikes of so many steps, and then spare floats.
    windows: Floats
    window_steps: int
    window_stride: int  # From one unit to the next.
    worker_stride: int


class Currents(NamedTuple):
    table: Table
    pending: Pending
    nonzeros: Lists
    lag: int
    out: Rows


class Gradients(NamedTuple):
    table: Table
    later: Later
    lists: Lists
    lag: int
    of_taps: Floats = 0  # Laid out as the table's weights.
    of_weight: Floats = 0
    of_delay: Floats = 0


def _strips(table: Table) -> int:
    return (table.width + table.strip - 1) // table.strip


def _strip_at(table: Table, number: int) -> tuple[int, int, int]:
    """Its first unit, its real units, and the pieces in each of its rows that are used."""
    units = min(table.strip, table.width - number * table.strip)
    return number * table.strip, units, (units + 15 & -16) * table.pieces


def _row_of(table: Table, strip: int, source: int) -> int:
    """In pieces."""
    return (strip * table.sources + source) * table.strip * table.pieces


def _own_floats(table: Table, turn: Turn) -> tuple[Floats, Floats]:
    window = table.windows + turn.worker * table.worker_stride
    return window, window + table.strip * table.window_stride


def make_table(table: Table, turn: Turn) -> None:
    taps, shares = table.piece * table.pieces, _own_floats(table, turn)[1]
    slopes = shares + taps * lanes()
    first, last = even_share(0 if turn.round else table.sources, turn.part, turn.parts)
    clear(shares, taps * lanes())
    for source in range(first, last):
        for unit in range(0, table.width + 15 & -16, lanes()):
            at, within = source * table.width + unit, unit % table.strip
            firsts = make_taps(table.taps, at, table.width - unit, shares, slopes, lanes())
            weight = load(table.weight + at, lanes(), table.width - unit)
            for tap in range(table.taps.used):
                store(shares + tap * lanes(), load(shares + tap * lanes(), lanes()) * weight)
            row = _row_of(table, unit // table.strip, source) + within * table.pieces
            transpose(table.weights + row * table.piece, taps, shares, lanes(), lanes(), taps)
            places = table.places + row
            store(places, counting(within) * table.window_stride + firsts)
            for lane in range(lanes() - 1 if table.pieces > 1 else -1, -1, -1):
                place = places[lane]
                for piece in range(table.pieces):
                    places[lane * table.pieces + piece] = place + piece * table.piece


def add_currents(job: Currents, turn: Turn, start: int, stop: int, first: int, last: int) -> None:
    table, longest, width, stride = job.table, job.pending.longest, job.table.width, job.table.window_stride
    window, (indices, values) = _own_floats(table, turn)[0], entries_of(job.nonzeros, turn)
    for strip in range(_strips(table)):
        left, units, pieces = _strip_at(table, strip)
        for sample in range(first, last):
            end, at = min(stop, length_of(turn, sample)), sample * longest * width + left
            for begin in range(start, end, table.window_steps):
                steps = min(table.window_steps, end - begin)
                for unit in range(units + 15 & -16):
                    clear(window + unit * stride, steps + longest + table.piece * table.pieces)
                if begin or job.pending.initial:
                    earlier = job.pending.final if begin else job.pending.initial
                    transpose(window, stride, earlier + at, width, units, longest)
                for step in range(steps):
                    bounds = bounds_of(job.nonzeros, turn, begin + step - job.lag, sample)
                    for size in PIECES:
                        for entry in range(bounds[0], bounds[1] if table.piece == size else 0):
                            _send(
                                table,
                                _row_of(table, strip, indices[entry]),
                                pieces,
                                values[entry],
                                window + step,
                                size,
                            )
                out = step_rows(job.out, turn, begin) + (sample * job.out.sample_stride + left)
                transpose(out, job.out.step_stride, window, stride, steps, units)
                transpose(job.pending.final + at, width, window + steps, stride, longest, units)


def _send(table: Table, row: int, pieces: int, value: Any, window: Floats, size: int) -> None:
    for piece in range(row, row + pieces, 8):
        for k in (0, 1, 2, 3, 4, 5, 6, 7):
            target = window + table.places[piece + k]
            store(target, fma(value, load(table.weights + (piece + k) * size, size), load(target, size)))


def _fill_window(job: Gradients, turn: Turn, strip: int, sample: int, begin: int, steps: int) -> Floats:
    """With the gradients that the spikes of these steps reach, and zeros for taps that only fill a piece."""
    table, length, reached = job.table, length_of(turn, sample), steps + job.table.taps.longest
    (window, rows), (left, units, _) = _own_floats(table, turn), _strip_at(table, strip)
    padded, place = units + 15 & -16, begin % job.later.rows.steps
    for first in range(0, reached + table.piece * table.pieces - table.taps.used, 16):
        for ahead in range(first, first + 16):
            row, exists = later_row(job.later, sample, length, begin + ahead, place + ahead)
            real = units if exists and ahead < reached else 0
            for unit in range(0, padded, lanes()):
                store(
                    rows + ((ahead - first) * padded + unit), load(row + (left + unit), lanes(), real - unit)
                )
        transpose(window + first, table.window_stride, rows, padded, padded, 16)
    return window


def _each_entry(
    job: Gradients, turn: Turn, strip: int, sample: int, start: int, stop: int, product: Any
) -> None:
    table, end = job.table, min(stop, length_of(turn, sample))
    (indices, values), pieces = entries_of(job.lists, turn), _strip_at(table, strip)[2]
    for begin in range(start, end, table.window_steps):
        steps = min(table.window_steps, end - begin)
        window = _fill_window(job, turn, strip, sample, begin, steps)
        for step in range(steps):
            bounds = bounds_of(job.lists, turn, begin + step - job.lag, sample)
            for size in PIECES:
                for entry in range(bounds[0], bounds[1] if table.piece == size else 0):
                    product(
                        job,
                        _row_of(table, strip, indices[entry]),
                        pieces,
                        values + entry,
                        window + step,
                        size,
                    )


def _to_value(job: Gradients, row: int, pieces: int, value: Floats, window: Floats, size: int) -> None:
    table, even, odd, each = job.table, filled(lanes(), 0), filled(lanes(), 0), lanes() // size
    for piece in range(row, row + pieces, 2 * each):
        weights, places = table.weights + piece * size, table.places + piece
        even += load(weights, lanes()) * gathered(window, places, size)
        odd += load(weights + lanes(), lanes()) * gathered(window, places + each, size)
    value[0] += total(even + odd)


def _to_taps(job: Gradients, row: int, pieces: int, value: Floats, window: Floats, size: int) -> None:
    factor = value[0]
    for piece in range(row, row + pieces, lanes() // size):
        sums = job.of_taps + piece * size
        store(sums, fma(factor, gathered(window, job.table.places + piece, size), load(sums, lanes())))


def add_event_gradient(job: Gradients, turn: Turn, start: int, stop: int, first: int, last: int) -> None:
    for strip in range(_strips(job.table)):
        for sample in range(first, last):
            _each_entry(job, turn, strip, sample, start + job.lag, stop + job.lag, _to_value)


def add_parameter_gradients(job: Gradients, turn: Turn) -> None:
    """Parts take different strips."""
    table = job.table
    first, last = even_share(_strips(table), turn.part, turn.parts)
    for strip in range(first, last):
        if not turn.round:
            clear(job.of_taps + _row_of(table, strip, 0) * table.piece, _row_of(table, 1, 0) * table.piece)
        for sample in range(turn.span.batch):
            _each_entry(job, turn, strip, sample, turn.start, turn.stop, _to_taps)
        if not turn.start:
            _through_the_taps(job, turn, strip)


def _through_the_taps(job: Gradients, turn: Turn, strip: int) -> None:
    """From the gradient of each tap to those of the weights and the delays."""
    table, (left, units, _) = job.table, _strip_at(job.table, strip)
    taps, shares = table.piece * table.pieces, _own_floats(table, turn)[1]
    slopes, sums = shares + taps * lanes(), shares + 2 * taps * lanes()
    for source in range(table.sources):
        for unit in range(0, units, lanes()):
            at, real = source * table.width + left + unit, units - unit
            make_taps(table.taps, at, real, shares, slopes, lanes())
            own = job.of_taps + (_row_of(table, strip, source) * table.piece + unit * taps)
            transpose(sums, lanes(), own, taps, taps, lanes())
            of_weight = of_delay = filled(lanes(), 0)
            for tap in range(0, table.taps.used * lanes(), lanes()):
                of_weight += load(shares + tap, lanes()) * load(sums + tap, lanes())
                of_delay += load(slopes + tap, lanes()) * load(sums + tap, lanes())
            store(job.of_weight + at, of_weight, real)
            store(job.of_delay + at, of_delay * load(table.weight + at, lanes(), real), real)
