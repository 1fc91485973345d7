"""The backward time loop of one layer, for one group of samples over one block of steps."""

from typing import NamedTuple

from fewfire.engine.cpu.compiler.language import Floats
from fewfire.engine.cpu.compiler.vectors import counting, lanes, store
from fewfire.engine.cpu.passes.cell import CellCall, start_carried
from fewfire.engine.cpu.passes.record import close_for_gradients
from fewfire.engine.cpu.runtime.jobs import (
    Lists,
    Rows,
    Stage,
    Turn,
    bounds_of,
    clear,
    copy_words,
    entries_of,
    length_of,
    prefetch_floats,
    step_rows,
)


class BackwardSteps(NamedTuple):
    cell: CellCall
    width: int
    gradients: Rows  # Of the input currents.
    fed_back: Rows  # Of the recurrent ones. For most cells these are the same rows.
    spare: Floats  # For each worker, a dense row of the gradients of the events.
    spare_stride: int
    listed: Lists = Lists()  # The layer's own, if any, with the gradients that came from above.
    recurrence: Stage = Stage()  # Adds to those of a step what comes back from the next.
    final: Floats = 0  # The gradient of the last step's events, which the next call was given. Null is zero.
    initial: Floats = 0  # That of the events which this call was given, if it is wanted.


def backward_steps(job: BackwardSteps, turn: Turn) -> None:
    cell, units = job.cell, job.cell.units
    grad_emit = job.spare + turn.worker * job.spare_stride
    indices, values = entries_of(job.listed, turn)
    start_carried(cell, turn)
    clear(grad_emit, job.spare_stride)  # From here on, the cell zeroes it as it reads it.
    for step in range(turn.stop - 1, turn.start - 1, -1):
        if job.recurrence.kernel and step + 1 < turn.span.steps:
            job.recurrence.kernel(job.recurrence.job, turn, step, step + 1, turn.first, turn.last)
        gradients, fed_back = step_rows(job.gradients, turn, step), step_rows(job.fed_back, turn, step)
        for sample in range(turn.first, turn.last):
            gates, length = gradients + sample * job.gradients.sample_stride, length_of(turn, sample)
            recurrent = fed_back + sample * job.fed_back.sample_stride
            if step < length:
                prefetch_floats(gates - job.gradients.step_stride, job.width)  # A write would wait for it.
                if job.listed.bounds:
                    bounds = bounds_of(job.listed, turn, step, sample)
                    for k in range(bounds[0], bounds[1]):
                        grad_emit[indices[k]] = values[k]
                    for k in range(bounds[0], bounds[1] if job.final and step + 1 == length else 0):
                        grad_emit[indices[k]] += job.final[sample * units + indices[k]]
                row = step * turn.span.batch + sample
                cell.function(
                    cell.streams, cell.scalars, units, row, sample, gates, recurrent, grad_emit, grad_emit
                )
            else:
                clear(gates, job.width)
                clear(recurrent, job.width)
    if job.initial and turn.start == 0:
        _before_the_first_step(job, turn)


def _before_the_first_step(job: BackwardSteps, turn: Turn) -> None:
    """The events that a call is given are a dense tensor, so here every unit is listed."""
    units, at = job.cell.units, 0
    indices, values = entries_of(job.listed, turn)
    for sample in range(turn.first, turn.last):
        for unit in range(0, units, lanes()):
            store(indices + (at + unit), counting(unit))
        at = close_for_gradients(bounds_of(job.listed, turn, -1, sample), indices, values, at, units)
    if turn.span.steps:
        job.recurrence.kernel(job.recurrence.job, turn, -1, 0, turn.first, turn.last)
    for sample in range(turn.first, turn.last):
        found = values + bounds_of(job.listed, turn, -1, sample)[0]
        passed_on = job.final and length_of(turn, sample) == 0
        copy_words(job.initial + sample * units, job.final + sample * units if passed_on else found, units)
