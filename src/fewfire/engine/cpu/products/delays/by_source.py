"""The products of delays for each source. A spike's row of weights goes whole to each of its taps."""

from typing import Any, NamedTuple

from fewfire.engine.cpu.compiler.language import Floats, Ints
from fewfire.engine.cpu.compiler.vectors import dot, filled, fma, lanes, load, store, total
from fewfire.engine.cpu.products.delays.pending import Later, Pending, later_row
from fewfire.engine.cpu.products.delays.taps import Taps, make_taps
from fewfire.engine.cpu.runtime.jobs import (
    Lists,
    Rows,
    Turn,
    bounds_of,
    clear,
    copy_words,
    entries_of,
    even_share,
    length_of,
    step_rows,
)

STRIP = 128  # The columns of the weights' gradient that one part takes at a time.


class Table(NamedTuple):
    taps: Taps
    sources: int
    firsts: Ints
    shares: Floats  # A row for each tap, and one of zeros, as the backward pass takes them in pairs.
    slopes: Floats
    stride: int


class Currents(NamedTuple):
    table: Table
    weight: Floats
    pending: Pending
    rings: Rows  # For each sample, the currents of this step and of the `longest` next.
    nonzeros: Lists
    lag: int
    out: Rows


class Gradients(NamedTuple):
    table: Table
    weight: Floats
    later: Later
    lists: Lists
    lag: int
    of_weight: Floats = 0
    partial: Floats = (
        0  # For each strip and source, a register that adds up to a part of the delay's gradient.
    )
    of_delay: Floats = 0


def make_table(job: Table, turn: Turn) -> None:
    for source in range(0, 0 if turn.round else job.sources, lanes()):
        shares, slopes = job.shares + source, job.slopes + source
        store(
            job.firsts + source, make_taps(job.taps, source, job.sources - source, shares, slopes, job.stride)
        )
        store(shares + job.taps.used * job.stride, filled(lanes(), 0))
        store(slopes + job.taps.used * job.stride, filled(lanes(), 0))


def add_currents(job: Currents, turn: Turn, start: int, stop: int, first: int, last: int) -> None:
    table, pending, width, size = job.table, job.pending, job.pending.width, job.rings.steps
    indices, values = entries_of(job.nonzeros, turn)
    for sample in range(first, last):
        ring, length, now = (
            job.rings.data + sample * job.rings.sample_stride,
            length_of(turn, sample),
            start % size,
        )
        for step in range(start, min(stop, length)):
            if not step:
                clear(ring, job.rings.sample_stride)
            for ahead in range(pending.longest if pending.initial and not step else 0):
                row = (sample * pending.longest + ahead) * width
                copy_words(ring + ahead * job.rings.step_stride, pending.initial + row, width)
            bounds = bounds_of(job.nonzeros, turn, step - job.lag, sample)
            for entry in range(bounds[0], bounds[1]):
                source = indices[entry]
                for tap in range(table.taps.used):
                    share = table.shares[tap * table.stride + source]
                    if share != 0:
                        later = _in_ring(job, ring, now + table.firsts[source] + tap)
                        _add_row(later, job.weight + source * width, share * values[entry], width)
            due = ring + now * job.rings.step_stride
            copy_words(step_rows(job.out, turn, step) + sample * job.out.sample_stride, due, width)
            clear(due, width)
            now = 0 if now + 1 == size else now + 1
            for ahead in range(pending.longest if step + 1 == length else 0):
                row = (sample * pending.longest + ahead) * width
                copy_words(pending.final + row, _in_ring(job, ring, now + ahead), width)


def _in_ring(job: Currents, ring: Floats, place: int) -> Floats:
    return ring + (place - job.rings.steps if place >= job.rings.steps else place) * job.rings.step_stride


def _add_row(target: Floats, row: Floats, factor: Any, width: int) -> None:
    size, whole = 4 * lanes(), width & -4 * lanes()
    for k in range(0, whole, size):
        store(target + k, fma(factor, load(row + k, size), load(target + k, size)))
    for k in range(whole, width, lanes()):
        store(target + k, fma(factor, load(row + k, lanes(), width - k), load(target + k, lanes())))


def _reached(job: Gradients, sample: int, length: int, step: int, place: int, source: int, tap: int) -> Any:
    """The gradient that a tap reaches, with its share and slope. Without one, any row does, beside zeros."""
    table, ahead = job.table, job.table.firsts[source] + tap
    row, exists = later_row(job.later, sample, length, step + ahead, place + ahead)
    is_real, at = exists and tap < table.taps.used, tap * table.stride + source
    return (
        row if is_real else job.weight + source * job.later.pending.width,
        table.shares[at] if is_real else 0.0,
        table.slopes[at] if is_real else 0.0,
    )


def add_event_gradient(job: Gradients, turn: Turn, start: int, stop: int, first: int, last: int) -> None:
    width, size = job.later.pending.width, 4 * lanes()
    (indices, values), whole = entries_of(job.lists, turn), width & -size
    for sample in range(first, last):
        length = length_of(turn, sample)
        for step in range(start + job.lag, min(stop + job.lag, length)):
            bounds, place = bounds_of(job.lists, turn, step - job.lag, sample), step % job.later.rows.steps
            for entry in range(bounds[0], bounds[1]):
                source, found = indices[entry], filled(lanes(), 0)
                weight = job.weight + source * width
                for tap in range(0, job.table.taps.used, 2):
                    early, early_share, _a = _reached(job, sample, length, step, place, source, tap)
                    late, late_share, _b = _reached(job, sample, length, step, place, source, tap + 1)
                    with_early = with_late = filled(lanes(), 0)
                    for k in range(0, whole, size):
                        piece = load(weight + k, size)
                        with_early += dot(piece, load(early + k, size))
                        with_late += dot(piece, load(late + k, size))
                    for k in range(whole, width, lanes()):
                        rest = load(weight + k, lanes(), width - k)
                        with_early += rest * load(early + k, lanes(), width - k)
                        with_late += rest * load(late + k, lanes(), width - k)
                    found = fma(early_share, with_early, fma(late_share, with_late, found))
                values[entry] += total(found)


def add_parameter_gradients(job: Gradients, turn: Turn) -> None:
    """Parts take different strips of the columns."""
    width, sources = job.later.pending.width, job.table.sources
    indices, values = entries_of(job.lists, turn)
    first_strip, last_strip = even_share((width + STRIP - 1) // STRIP, turn.part, turn.parts)
    for strip in range(first_strip, last_strip):
        left, right = strip * STRIP, min(strip * STRIP + STRIP, width)
        partial = job.partial + strip * sources * lanes()
        for cleared in range(0 if turn.round else sources):
            clear(job.of_weight + (cleared * width + left), right - left)
            store(partial + cleared * lanes(), filled(lanes(), 0))
        for sample in range(turn.span.batch):
            length = length_of(turn, sample)
            for step in range(turn.start, min(turn.stop, length)):
                bounds, place = (
                    bounds_of(job.lists, turn, step - job.lag, sample),
                    step % job.later.rows.steps,
                )
                for entry in range(bounds[0], bounds[1]):
                    source = indices[entry]
                    for tap in range(0, job.table.taps.used, 2):
                        early = _reached(job, sample, length, step, place, source, tap)
                        late = _reached(job, sample, length, step, place, source, tap + 1)
                        sums = partial + source * lanes()
                        if right - left == STRIP:
                            _add_pair(
                                job, early, late, values[entry], source * width, left, sums, STRIP // 2, None
                            )
                            _add_pair(
                                job,
                                early,
                                late,
                                values[entry],
                                source * width,
                                left + STRIP // 2,
                                sums,
                                STRIP // 2,
                                None,
                            )
                        else:
                            for k in range(left, right, lanes()):
                                _add_pair(
                                    job,
                                    early,
                                    late,
                                    values[entry],
                                    source * width,
                                    k,
                                    sums,
                                    lanes(),
                                    right - k,
                                )


def _add_pair(
    job: Gradients,
    early: Any,
    late: Any,
    value: Any,
    row: int,
    column: int,
    sums: Floats,
    size: int,
    only: int | None,
) -> None:
    one, other = load(early[0] + column, size, only), load(late[0] + column, size, only)
    target = job.of_weight + (row + column)
    store(target, fma(value * early[1], one, fma(value * late[1], other, load(target, size, only))), only)
    moved = dot(load(job.weight + (row + column), size, only), fma(early[2], one, other * late[2]))
    store(sums, fma(value, moved, load(sums, lanes())))


def sum_delay_gradients(job: Gradients, turn: Turn) -> None:
    sources, strips = job.table.sources, (job.later.pending.width + STRIP - 1) // STRIP
    for source in range(0 if turn.start else sources):
        found = filled(lanes(), 0)
        for strip in range(strips):
            found += load(job.partial + (strip * sources + source) * lanes(), lanes())
        job.of_delay[source] = total(found)
