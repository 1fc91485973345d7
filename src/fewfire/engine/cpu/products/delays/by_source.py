"""The products of delays for each source. They move entries to the steps at which they arrive.

What arrives at a step is again a list, and meets the weights in the inner loops of a matrix. A fractional
delay arrives at two steps, so the forward product and the weight gradient do twice a matrix's work.
"""

from typing import NamedTuple

from fewfire.engine.cpu.compiler.language import Floats, Ints, count_bits
from fewfire.engine.cpu.compiler.vectors import counting, filled, lanes, load, selected, store
from fewfire.engine.cpu.products.delays.pending import Later, Pending, later_row
from fewfire.engine.cpu.products.delays.taps import Taps, make_taps
from fewfire.engine.cpu.products.matrix.dots import dot_list
from fewfire.engine.cpu.products.matrix.strips import sum_rows
from fewfire.engine.cpu.runtime.jobs import (
    Lists,
    Rows,
    Turn,
    bounds_of,
    clear,
    entries_of,
    length_of,
    step_rows,
)


class Table(NamedTuple):
    taps: Taps
    weight: Floats
    sources: int
    firsts: Ints
    shares: Floats  # A row for each tap, and one of zeros, as the weight gradient takes them in pairs.
    slopes: Floats
    stride: int


class Entries(NamedTuple):
    """Lists for each sample or worker."""

    indices: Ints
    values: Floats
    taps: Ints
    stride: int


class Currents(NamedTuple):
    table: Table
    pending: Pending
    # For each sample, the entries that are on their way, in the order in which they were sent. Each has the
    # number of its tap that arrives now, which is negative at first.
    flying: Entries
    counts: Ints  # Of those, a cache line apart.
    arriving: Entries  # For each worker.
    nonzeros: Lists
    lag: int
    out: Rows


class Dots(NamedTuple):
    table: Table
    later: Later
    listed: Lists
    lag: int
    arriving: Entries  # For each worker.
    # For each worker and each sample of a recurrence's group, a row of the sources for each step that a block
    # reaches. It first marks where a listed entry arrives, and then holds the gradient of that arrival.
    arrivals: Rows


def make_table(job: Table, turn: Turn) -> None:
    for source in range(0, 0 if turn.round else job.sources, lanes()):
        shares, slopes = job.shares + source, job.slopes + source
        store(
            job.firsts + source, make_taps(job.taps, source, job.sources - source, shares, slopes, job.stride)
        )
        store(shares + job.taps.used * job.stride, filled(lanes(), 0))
        store(slopes + job.taps.used * job.stride, filled(lanes(), 0))


def _own(entries: Entries, number: int) -> tuple[Ints, Floats, Ints]:
    at = number * entries.stride
    return entries.indices + at, entries.values + at, entries.taps + at


def add_currents(job: Currents, turn: Turn, start: int, stop: int, first: int, last: int) -> None:
    table, pending, longest, width = job.table, job.pending, job.pending.longest, job.pending.width
    indices, values = entries_of(job.nonzeros, turn)
    for sample in range(first, last):
        (sources, sent, taps), length = _own(job.flying, sample), length_of(turn, sample)
        count = job.counts[16 * sample] if start else 0
        # After a sample's last step, what is still on its way arrives in the rows of the final state.
        for step in range(start, start if start >= length else stop if stop < length else length + longest):
            out = pending.final + (sample * longest + step - length) * width
            if step < length:
                out = step_rows(job.out, turn, step) + sample * job.out.sample_stride
                bounds = bounds_of(job.nonzeros, turn, step - job.lag, sample)
                for entry in range(bounds[0], bounds[1]):
                    sources[count], sent[count], taps[count] = (
                        indices[entry],
                        values[entry],
                        -table.firsts[indices[entry]],
                    )
                    count += 1
            count, arrived = _advance(job, turn, sample, count)
            arrivals, factors, _ = _own(job.arriving, turn.worker)
            earlier = pending.initial + (sample * longest + step) * width
            if pending.initial and step < longest:
                sum_rows(out, table.weight, width, width, (arrivals, factors, arrived, 1), False, earlier)
            else:
                sum_rows(out, table.weight, width, width, (arrivals, factors, arrived, 1), False)
        job.counts[16 * sample] = count


def _advance(job: Currents, turn: Turn, sample: int, count: int) -> tuple[int, int]:
    """Lists what arrives at this step. Returns how many entries fly on, and how many arrive."""
    (sources, sent, taps), table, kept, found = _own(job.flying, sample), job.table, 0, 0
    arrivals, factors, arrived_taps = _own(job.arriving, turn.worker)
    for k in range(0, count, lanes()):
        source, value, tap = load(sources + k, lanes()), load(sent + k, lanes()), load(taps + k, lanes())
        real = (1 << min(count - k, lanes())) - 1
        arrives, stays = (tap < table.taps.used) & real, (tap != table.taps.used - 1) & real
        store(arrivals + found, selected(source, arrives))
        store(factors + found, selected(value, arrives))
        store(arrived_taps + found, selected(tap, arrives))
        store(sources + kept, selected(source, stays))
        store(sent + kept, selected(value, stays))
        store(taps + kept, selected(tap + 1, stays))
        found, kept = found + count_bits(arrives), kept + count_bits(stays)
    arrived = 0
    for entry in range(found):  # A whole delay has a tap without a share, which is left out.
        arrival = arrivals[entry]
        share = table.shares[arrived_taps[entry] * table.stride + arrival]
        arrivals[arrived], factors[arrived] = arrival, factors[entry] * share
        arrived += share != 0
    return kept, arrived


def add_event_gradient(job: Dots, turn: Turn, start: int, stop: int, first: int, last: int) -> None:
    """Steps are those at which entries enter the connection.

    A neuron stays listed for a few steps, so the second tap of one entry is mostly the first of the next.
    Each arrival therefore gets one dot product, which its entries share. A recurrence asks for one step at a
    time, but all its lists of the block are known when it first asks.
    """
    table, rows, (indices, values) = job.table, job.arrivals, entries_of(job.listed, turn)
    for sample in range(first, last):
        arrivals = rows.data + (turn.worker * rows.slot_stride + (sample - turn.first) * rows.sample_stride)
        length, origin = length_of(turn, sample), min(start, turn.start) + job.lag
        begin, end = start + job.lag, min(stop + job.lag, length)
        is_first = begin < end and (start < 0 or end == min(turn.stop + job.lag, length))
        reached = end + table.taps.longest if is_first else end
        if is_first:
            clear(arrivals, (reached - origin) * rows.step_stride)
            for marked in range(origin, end):
                listed = bounds_of(job.listed, turn, marked - job.lag, sample)
                for k in range(listed[0], listed[1]):
                    mark = arrivals + (
                        (marked - origin + table.firsts[indices[k]]) * rows.step_stride + indices[k]
                    )
                    mark[0] = mark[rows.step_stride] = 1
                    for further in range(2, table.taps.used):
                        mark[further * rows.step_stride] = 1
        place = begin % job.later.rows.steps
        for step in range(begin, reached):
            gradient, exists = later_row(job.later, sample, length, step, place + step - begin)
            if exists:
                _dot_arrivals(job, turn, arrivals + (step - origin) * rows.step_stride, gradient)
            else:
                clear(arrivals + (step - origin) * rows.step_stride, table.sources)
        for sent in range(begin, end):
            bounds = bounds_of(job.listed, turn, sent - job.lag, sample)
            for entry in range(bounds[0], bounds[1]):
                source = indices[entry]
                found, shares = (
                    arrivals + ((sent - origin + table.firsts[source]) * rows.step_stride + source),
                    table.shares + source,
                )
                total = shares[0] * found[0] + shares[table.stride] * found[rows.step_stride]
                for tap in range(2, table.taps.used):
                    total += shares[tap * table.stride] * found[tap * rows.step_stride]
                values[entry] += total


def _dot_arrivals(job: Dots, turn: Turn, marks: Floats, gradient: Floats) -> None:
    (indices, values, _), count, width = _own(job.arriving, turn.worker), 0, job.later.pending.width
    for source in range(0, job.table.sources, lanes()):
        marked = load(marks + source, lanes()) != 0
        store(indices + count, selected(counting(source), marked))
        count += count_bits(marked)
    for spare in (0, 1, 2):  # The dot products take four entries at a time.
        indices[count + spare] = 0
    for k in range(0, count, lanes()):
        store(values + k, filled(lanes(), 0))
    dot_list(gradient, job.table.weight, width, width, indices, values, count)
    for entry in range(count):
        marks[indices[entry]] = values[entry]
