"""The products that follow a block's backward steps: the gradients of the weights and of the input."""

from fewfire.engine.cpu.jobs import TILE, InputGradient, WeightGradient, WeightGradients
from fewfire.engine.cpu.kernels.dense import event_dots
from fewfire.engine.cpu.kernels.language import helper, null_floats
from fewfire.engine.cpu.kernels.nonzeros import copy_nonzeros
from fewfire.engine.cpu.kernels.products import dots_of, prefetch_floats, sum_rows
from fewfire.engine.cpu.kernels.sharing import (
    balanced_start,
    buffer_of,
    copy_words,
    even_share,
    lists_in,
    steps_of,
    tile_count,
)
from fewfire.engine.cpu.kernels.tables import transpose
from fewfire.engine.cpu.kernels.vectors import load, store

_SOURCES_AHEAD = 6


def list_columns(job: WeightGradient, round: int, part: int, parts: int, worker: int) -> None:
    """Sorts a block's non-zeros by source, which makes the weight gradient a sum of rows as well."""
    span, sources, block = job.span, job.sums.rows, job.span.blocks - 1 - round
    start, stop = steps_of(span, block)
    copy_nonzeros(job.events, span, start, stop, 0, span.batch, job.delay, job.room, worker)
    offsets, indices, values = lists_in(job.room.copies, worker)
    starts, column_rows, column_values = lists_in(job.columns, block % job.grad_currents.buffers)
    rows = (stop - start) * span.batch
    # A counting sort. Counts go two places up, so that filling moves each start into its own place.
    for source in range(sources + 2):
        starts[source] = 0
    for entry in range(offsets[rows]):
        starts[indices[entry] + 2] += 1
    total = 0
    for source in range(2, sources + 2):
        total += starts[source]
        starts[source] = total
    for row in range(rows):
        for entry in range(offsets[row], offsets[row + 1]):
            source = indices[entry]
            place = starts[source + 1]
            starts[source + 1] = place + 1
            column_rows[place], column_values[place] = row, values[entry]


@helper
def _weight_gradient(job: WeightGradient, round: int, tile: int, part: int, parts: int) -> None:
    """Each element is summed by one task in the order of the rows, so the thread count changes no bit."""
    sums, grads, block = job.sums, job.grad_currents, job.span.blocks - 1 - round
    starts, rows, values = lists_in(job.columns, block % grads.buffers)
    data, width = buffer_of(grads, block) + tile * grads.tile_stride, sums.width - tile * TILE
    first, last = (
        balanced_start(starts, sums.rows, part, parts),
        balanced_start(starts, sums.rows, part + 1, parts),
    )
    if starts[last] - starts[first] > grads.rows:  # In order, it arrives sooner than row by row.
        prefetch_floats(data, grads.rows * TILE)
    so_far, finishes = sums.data + tile * sums.tile_stride, block == 0 and not job.transposed
    out, stride = (job.result + tile * TILE, sums.width) if finishes else (so_far, sums.row_stride)
    for source in range(first, last):
        at, count = starts[source], starts[source + 1] - starts[source]
        if finishes:
            prefetch_floats(out + (source + _SOURCES_AHEAD) * stride, TILE + 16)
        if round:
            prefetch_floats(so_far + (source + _SOURCES_AHEAD) * sums.row_stride, TILE)
        if count or finishes or not round:
            add = so_far + source * sums.row_stride if round else null_floats()
            sum_rows(out + source * stride, data, TILE, width, rows + at, values + at, count, add)
    if block == 0 and job.transposed:
        out = job.result + (tile * TILE * sums.rows + first)
        transpose(out, sums.rows, so_far + first * TILE, TILE, min(width, TILE), last - first)


def weight_gradients(job: WeightGradients, round: int, part: int, parts: int, worker: int) -> None:
    """One tile, or some of its sources, for each weight. They mostly read the same gradient of currents."""
    shares = parts // tile_count(job.products[0].sums.width)
    for number in range(job.count):
        _weight_gradient(job.products[number], round, part // shares, part % shares, shares)


def input_gradient(job: InputGradient, round: int, part: int, parts: int, worker: int) -> None:
    span, inputs, grads, block = job.span, job.inputs, job.grad_currents, job.span.blocks - 1 - round
    start, stop = steps_of(span, block)
    first, last = even_share((stop - start) * span.batch, part, parts)
    offsets, lists = inputs.offsets + (start * span.batch + first), last - first
    vectors = buffer_of(grads, block) + first * grads.row_stride
    event_dots(job.dots, offsets, inputs.indices, lists, vectors, grads, worker, 0)
    for row in range(lists):
        dots, out = dots_of(job.dots.room, worker, offsets, row), inputs.values + offsets[row]
        if offsets[row + 1] + TILE > offsets[lists]:
            copy_words(out, dots, offsets[row + 1] - offsets[row])
        else:  # What runs past the list's end is overwritten by the next.
            for k in range(0, offsets[row + 1] - offsets[row], TILE):
                store(out + k, load(dots + k, TILE))
