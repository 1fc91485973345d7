"""The time loop of one layer, for one group of samples over one block of steps."""

from typing import NamedTuple

from fewfire.engine.cpu.compiler.language import Bytes, Floats, Ints, Longs, atomic_add, cast, count_bits
from fewfire.engine.cpu.passes.cell import CellCall, start_carried
from fewfire.engine.cpu.passes.record import (
    Record,
    append_dense_nonzeros,
    append_nonzeros,
    word_of,
    words_for,
)
from fewfire.engine.cpu.runtime.jobs import (
    Lists,
    Rows,
    Stage,
    Turn,
    bounds_of,
    clear,
    entries_of,
    length_of,
    step_rows,
)


class ForwardSteps(NamedTuple):
    cell: CellCall
    currents: Rows
    record: Record
    spare: Floats  # For each worker, a row for what the cell emits and then its bits, if the record has none.
    spare_stride: int
    listed: Longs = 0  # Counts the entries. Null if the cell emits nothing.
    nonzeros: Lists = Lists()  # For the recurrence and the next layer, if there is either.
    recurrence: Stage = Stage()  # Makes the recurrent currents from the lists of the step before.
    fed_back: Rows = Rows()  # Those currents. With one row, samples take turns; otherwise all go together.
    emitted: Floats = 0  # The last step's events, which carry the recurrence from block to block.
    cap: Stage = Stage()
    output: Stage = Stage()  # Stages the events, if they are returned.


def forward_steps(job: ForwardSteps, turn: Turn) -> None:
    cell, record, units = job.cell, job.record, job.cell.units
    spare = job.spare + turn.worker * job.spare_stride
    indices, values = entries_of(job.nonzeros, turn)
    start_carried(cell, turn)
    at = entries = 0
    for sample in range(turn.first, turn.last if job.emitted else 0):
        bounds = bounds_of(job.nonzeros, turn, turn.start - 1, sample)
        bounds[0] = at
        if turn.start < length_of(turn, sample):
            at += append_dense_nonzeros(indices + at, values + at, job.emitted + sample * units, units)
        bounds[1] = at

    for step in range(turn.start, turn.stop):
        currents, fed_back = step_rows(job.currents, turn, step), step_rows(job.fed_back, turn, step)
        if job.fed_back.sample_stride:
            job.recurrence.kernel(job.recurrence.job, turn, step, step + 1, turn.first, turn.last)
        for sample in range(turn.first, turn.last):
            row, length, begin = step * turn.span.batch + sample, length_of(turn, sample), at
            emit = cast(record.values + row * record.row_bytes, Floats) if record.values else spare
            bits = (
                record.bits + row * record.row_bytes
                if record.bits
                else cast(spare + (units + 15 & -16), Bytes)
            )
            if step < length:
                if job.emitted and not job.fed_back.sample_stride:
                    job.recurrence.kernel(job.recurrence.job, turn, step, step + 1, sample, sample + 1)
                gates = currents + sample * job.currents.sample_stride
                recurrent = fed_back + sample * job.fed_back.sample_stride
                cell.function(cell.streams, cell.scalars, units, row, sample, gates, recurrent, emit, bits)
                if job.cap.kernel:
                    job.cap.kernel(job.cap.job, turn, step, sample, emit, bits)
                if job.listed:
                    entries += _count_listed(cast(bits, Longs), units)
                if job.nonzeros.bounds:
                    at += append_nonzeros(indices + at, values + at, bits, units, emit, record.graded)
                if job.emitted and step + 1 == min(length, turn.stop):
                    _spread(job.emitted + sample * units, units, indices + begin, values + begin, at - begin)
            if job.nonzeros.bounds:
                bounds = bounds_of(job.nonzeros, turn, step, sample)
                bounds[0], bounds[1] = begin, at
            if job.output.kernel:
                job.output.kernel(job.output.job, turn, row, emit, bits, units if step < length else 0)
    if job.listed:
        atomic_add(job.listed, entries)


def _count_listed(bits: Longs, units: int) -> int:
    count = 0
    for word in range(words_for(units)):
        count += count_bits(word_of(bits, word, units) | word_of(bits + words_for(units), word, units))
    return count


def _spread(row: Floats, units: int, indices: Ints, values: Floats, count: int) -> None:
    clear(row, units)
    for k in range(count):
        row[indices[k]] = values[k]
