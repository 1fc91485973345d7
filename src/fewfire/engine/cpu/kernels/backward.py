"""The backward pass of one group of samples over one block of steps. Rounds take the last block first."""

from fewfire.engine.cpu.jobs import TILE, BackwardSteps, Floats, Longs, Table
from fewfire.engine.cpu.kernels.dense import event_dots
from fewfire.engine.cpu.kernels.language import call_cell, inlined, null_floats
from fewfire.engine.cpu.kernels.products import dots_of
from fewfire.engine.cpu.kernels.sharing import (
    buffer_of,
    copy_words,
    even_share,
    length_of,
    start_carried,
    steps_of,
    tile_count,
)
from fewfire.engine.cpu.kernels.vectors import load, store


@inlined
def _scatter(job: BackwardSteps, grad_emit: Floats, offsets: Longs, fed_back: Floats, final: Floats) -> None:
    """Gives each listed neuron the gradient from the next layer, and that from the next step or call."""
    indices, grads, count = job.events.indices + offsets[0], job.events.values, offsets[1] - offsets[0]
    if grads and fed_back:
        for k in range(count):
            grad_emit[indices[k]] = grads[offsets[0] + k] + fed_back[k]
    elif grads or fed_back:
        only = fed_back if fed_back else grads + offsets[0]
        for k in range(count):
            grad_emit[indices[k]] = only[k]
    for k in range(count if final else 0):
        grad_emit[indices[k]] += final[indices[k]]


@inlined
def _keep_in_tiles(table: Table, block: int, row: int, source: Floats) -> None:
    """The products read a tile of all rows, which would otherwise be strewn over as many pages."""
    out = buffer_of(table, block) + row * TILE
    for tile in range(tile_count(table.width)):
        store(out + tile * table.tile_stride, load(source + tile * TILE, TILE))


def backward_steps(job: BackwardSteps, round: int, group: int, groups: int, worker: int) -> None:
    """At each step: every sample's cell, then the recurrent event gradient."""
    span, units, events, width = job.span, job.cell.units, job.events, job.input_rows.width
    weight = job.dots.weight
    block = span.blocks - 1 - round
    start, stop = steps_of(span, block)
    first, last = even_share(span.batch, group, groups)
    if round == 0:
        start_carried(job.carried, job.carried_count, first, last, units)
    grad_emit = job.event_rows.data + worker * job.event_rows.row_stride
    for unit in range(job.event_rows.row_stride):
        grad_emit[unit] = 0

    for step in range(stop - 1, start - 1, -1):
        offsets = events.offsets + (step * span.batch + first)
        for sample in range(first, last):
            row, own = (
                step * span.batch + sample,
                (sample if weight.data else worker) * job.input_rows.row_stride,
            )
            grad_input, grad_recurrent = job.input_rows.data + own, job.recurrent_rows.data + own
            left = length_of(span, sample) - step
            if left > 0:
                if events.offsets:
                    fed_back = final = null_floats()
                    if weight.data and left > 1:
                        fed_back = dots_of(job.dots.room, group, offsets, sample - first)
                    elif job.grad_emitted:
                        final = job.grad_emitted + sample * units
                    _scatter(job, grad_emit, offsets + (sample - first), fed_back, final)
                call_cell(job.cell, row, sample, grad_input, grad_recurrent, grad_emit, grad_emit)
            else:
                for column in range(width):
                    grad_input[column] = grad_recurrent[column] = 0
            if job.grad_currents:
                copy_words(job.grad_currents + row * width, grad_input, width)
            if job.grad_input.data:
                _keep_in_tiles(job.grad_input, block, row - start * span.batch, grad_input)
            if job.grad_recurrent.data:
                _keep_in_tiles(job.grad_recurrent, block, row - start * span.batch, grad_recurrent)

        if weight.data and step:
            rows, earlier = job.recurrent_rows, offsets + -span.batch
            vectors = rows.data + first * rows.row_stride
            event_dots(job.dots, earlier, events.indices, last - first, vectors, rows, group, step)
