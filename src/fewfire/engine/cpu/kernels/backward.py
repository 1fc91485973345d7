"""The backward pass over one block of steps."""

from fewfire.engine.cpu.jobs import DOT_LISTS, TILE, BackwardProducts, BackwardSteps, Columns, WeightGradient
from fewfire.engine.cpu.kernels.language import call_cell, helper, prefetch, take_next
from fewfire.engine.cpu.kernels.products import dot_lists, sum_rows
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
                start = events.offsets[row]
                pending = job.pending + (first * units + start - events.offsets[step * span.batch + first])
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

        if weight.data and step:
            offsets = events.offsets + (step - 1) * span.batch
            for sample in range(first, last, DOT_LISTS):
                vectors = job.grad_recurrent.data + (origin + sample) * job.grad_recurrent.row_stride
                dot_lists(
                    job.pending + (first * units - offsets[first]),
                    weight,
                    offsets + sample,
                    events.indices,
                    min(DOT_LISTS, last - sample),
                    vectors,
                    job.grad_recurrent.row_stride,
                    job.room,
                    worker,
                )


@helper
def _weight_gradient(product: WeightGradient, tile: int, part: int, parts: int, accumulate: int) -> None:
    """Each element is summed by one worker in the order of the rows, so the thread count changes no bit."""
    columns, target, grads = product.columns, product.grad_weight, product.grad_currents
    first = balanced_start(columns.offsets, target.rows, part, parts)
    for source in range(first, balanced_start(columns.offsets, target.rows, part + 1, parts)):
        out, at = target.data + (source * target.row_stride + tile * TILE), columns.offsets[source]
        count = columns.offsets[source + 1] - at
        for line in range(0, TILE + 1, 16):
            prefetch(out + (2 * target.row_stride + min(line, TILE - 1)))
        if count or not accumulate:
            sum_rows(out, grads, tile, columns.indices + at, columns.values + at, count, accumulate != 0)


def backward_products(job: BackwardProducts, worker: int) -> None:
    """Both weight gradients, and then the gradient of the input's entries, as tasks for whoever is free."""
    span, inputs, grads = job.span, job.inputs, job.input.grad_currents
    tiles = tile_count(grads.width)
    parts = (job.workers + tiles - 1) // tiles
    task = take_next(job.tasks)
    while task < tiles * parts:
        if job.input.grad_weight.data:
            _weight_gradient(job.input, task // parts, task % parts, parts, job.accumulate)
        if job.recurrent.grad_weight.data:
            _weight_gradient(job.recurrent, task // parts, task % parts, parts, job.accumulate)
        task = take_next(job.tasks)
    rows, row = (span.stop - span.start) * span.batch, (task - tiles * parts) * DOT_LISTS
    while inputs.offsets and row < rows:
        offsets, vectors = (
            inputs.offsets + (span.start * span.batch + row),
            grads.data + row * grads.row_stride,
        )
        lists = min(DOT_LISTS, rows - row)
        dot_lists(
            inputs.values,
            job.weight,
            offsets,
            inputs.indices,
            lists,
            vectors,
            grads.row_stride,
            job.room,
            worker,
        )
        row = (take_next(job.tasks) - tiles * parts) * DOT_LISTS
