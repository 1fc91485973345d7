"""The backward pass over one block of steps."""

from fewfire.engine.cpu.jobs import TILE, BackwardProducts, BackwardSteps, Columns, WeightGradient
from fewfire.engine.cpu.kernels.language import call_cell, helper, prefetch
from fewfire.engine.cpu.kernels.products import dot_rows, sum_rows
from fewfire.engine.cpu.kernels.sharing import balanced_start, even_share, nonzeros, own_scratch, tile_count


def list_columns(job: Columns, worker: int) -> None:
    """Sorts each block's non-zeros by source, which makes the weight gradient a sum of rows as well."""
    span, columns = job.span, job.columns
    first, last = even_share((span.stop + job.block_steps - 1) // job.block_steps, worker, job.workers)
    offsets, indices, values = own_scratch(job.scratch, worker)
    for block in range(first, last):
        step = block * job.block_steps
        rows = min(job.block_steps, span.stop - step) * span.batch
        nonzeros(
            job.events, span, step * span.batch, step * span.batch + rows, job.delay, job.scratch, worker
        )
        # A counting sort. Counts go two places up, so that filling moves each start into its own place.
        starts = columns.offsets + block * (job.sources + 2)
        for source in range(job.sources + 2):
            starts[source] = 0
        for entry in range(offsets[rows]):
            starts[indices[entry] + 2] += 1
        total = starts[0] = job.events.offsets[max(step - job.delay, 0) * span.batch]
        for source in range(1, job.sources + 2):
            total += starts[source]
            starts[source] = total
        for row in range(rows):
            for entry in range(offsets[row], offsets[row + 1]):
                source = indices[entry]
                place = starts[source + 1]
                starts[source + 1] = place + 1
                columns.indices[place], columns.values[place] = row, values[entry]


def backward_steps(job: BackwardSteps, worker: int) -> None:
    """Takes the worker's samples back through the block: the cell, then the recurrent event gradient."""
    span, units, weight, events = job.span, job.cell.units, job.weight, job.events
    first, last = even_share(span.batch, worker, job.workers)
    grad_emit, stride = job.rows + worker * job.rows_stride, job.grad_input.row_stride
    for unit in range(units):
        grad_emit[unit] = 0

    for step in range(span.stop - 1, span.start - 1, -1):
        origin = (step - span.start) * span.batch
        for sample in range(first, last):
            row = step * span.batch + sample
            grad_input = job.grad_input.data + (origin + sample) * stride
            grad_recurrent = job.grad_recurrent.data + (origin + sample) * job.grad_recurrent.row_stride
            if step >= span.lengths[sample]:
                for column in range(job.grad_input.width):
                    grad_input[column] = grad_recurrent[column] = 0
                continue
            if events.offsets:
                start, pending = events.offsets[row], job.pending + sample * job.pending_stride
                indices, grads, count = (
                    events.indices + start,
                    events.values + start,
                    events.offsets[row + 1] - start,
                )
                if weight.data and step + 1 < span.lengths[sample]:
                    for k in range(count):
                        grad_emit[indices[k]] = grads[k] + pending[k]
                elif job.grad_emitted:
                    for k in range(count):
                        grad_emit[indices[k]] = grads[k] + job.grad_emitted[sample * units + indices[k]]
                else:
                    for k in range(count):
                        grad_emit[indices[k]] = grads[k]
            call_cell(job.cell, row, sample, grad_input, grad_recurrent, grad_emit, grad_emit)

        column = 0
        while weight.data and step and column < weight.width:
            stop = min(column + job.chunk, weight.width)
            for sample in range(first, last):
                if step < span.lengths[sample]:
                    row, pending = (step - 1) * span.batch + sample, job.pending + sample * job.pending_stride
                    start, count = events.offsets[row], events.offsets[row + 1] - events.offsets[row]
                    if column == 0:
                        for k in range(count):
                            pending[k] = 0
                    vector = job.grad_recurrent.data + (origin + sample) * job.grad_recurrent.row_stride
                    dot_rows(pending, weight, column, stop, events.indices + start, count, vector)
            column = stop


@helper
def _weight_gradient(product: WeightGradient, accumulate: int, worker: int, workers: int) -> None:
    """Each element is summed by one worker in the order of the rows, so the thread count changes no bit."""
    columns, target = product.columns, product.grad_weight
    if not target.data:
        return
    # The (tile, source) pairs are cut into one run for each worker.
    first, last = even_share(tile_count(target.width) * workers, worker, workers)
    for tile in range(first // workers, (last + workers - 1) // workers):
        low = balanced_start(columns.offsets, target.rows, max(first - tile * workers, 0), workers)
        high = balanced_start(columns.offsets, target.rows, min(last - tile * workers, workers), workers)
        for source in range(low, high):
            out, at = target.data + (source * target.row_stride + tile * TILE), columns.offsets[source]
            count = columns.offsets[source + 1] - at
            for line in range(0, TILE, 16):
                prefetch(out + (2 * target.row_stride + line))
            if count or not accumulate:
                rows, values = columns.indices + at, columns.values + at
                sum_rows(out, product.grad_currents, tile, rows, values, count, accumulate != 0)


def backward_products(job: BackwardProducts, worker: int) -> None:
    """Both weight gradients, and the gradient of the input's entries."""
    _weight_gradient(job.input, job.accumulate, worker, job.workers)
    _weight_gradient(job.recurrent, job.accumulate, worker, job.workers)
    span, inputs, grads = job.span, job.inputs, job.input.grad_currents
    if not inputs.offsets:
        return
    offsets, rows = inputs.offsets + span.start * span.batch, (span.stop - span.start) * span.batch
    first = balanced_start(offsets, rows, worker, job.workers)
    last = balanced_start(offsets, rows, worker + 1, job.workers)
    for entry in range(offsets[first], offsets[last]):
        inputs.values[entry] = 0
    column = 0
    while column < job.weight.width:
        stop = min(column + job.chunk, job.weight.width)
        step, sample = span.start + first // span.batch, first % span.batch
        for row in range(first, last):
            if step < span.lengths[sample]:
                at, vector = offsets[row], grads.data + row * grads.row_stride
                dot_rows(
                    inputs.values + at,
                    job.weight,
                    column,
                    stop,
                    inputs.indices + at,
                    offsets[row + 1] - at,
                    vector,
                )
            sample += 1
            if sample == span.batch:
                step, sample = step + 1, 0
        column = stop
