"""The forward pass over one block of steps."""

from fewfire.engine.cpu.jobs import TILE, Floats, ForwardSteps, InputSums, Ints, Longs
from fewfire.engine.cpu.kernels.keys import row_keys, unit_keys
from fewfire.engine.cpu.kernels.language import as_longs, call_cell, helper, lowest_bit
from fewfire.engine.cpu.kernels.products import sum_rows
from fewfire.engine.cpu.kernels.sharing import balanced_start, even_share, nonzeros, own_scratch, tile_count
from fewfire.engine.noise import KEYS


def input_sums(job: InputSums, worker: int) -> None:
    """The input currents. One tile of weights stays in cache while all the worker's lists stream past it."""
    span, currents = job.span, job.currents
    origin, rows = span.start * span.batch, (span.stop - span.start) * span.batch
    # Workers take rows, unless there are so few that each should rather take some tiles of all of them.
    row_part, row_parts, tile_part, tile_parts = worker, job.workers, 0, 1
    if rows < 8 * job.workers:
        row_part, row_parts, tile_part, tile_parts = 0, 1, worker, job.workers
    first = balanced_start(job.inputs.offsets + origin, rows, row_part, row_parts)
    last = balanced_start(job.inputs.offsets + origin, rows, row_part + 1, row_parts)
    nonzeros(job.inputs, span, origin + first, origin + last, 0, job.scratch, worker)
    offsets, indices, values = own_scratch(job.scratch, worker)
    first_tile, last_tile = even_share(tile_count(job.weight.width), tile_part, tile_parts)
    for tile in range(first_tile, last_tile):
        for row in range(last - first):
            out, at = currents.data + ((first + row) * currents.row_stride + tile * TILE), offsets[row]
            sum_rows(out, job.weight, tile, indices + at, values + at, offsets[row + 1] - at, False)


@helper
def _apply_cap(
    job: ForwardSteps,
    sample: int,
    step: int,
    indices: Ints,
    values: Floats,
    count: int,
    emit: Floats,
    keys: Longs,
) -> None:
    """Keeps the `cap` entries of lowest key, in order."""
    row_key = row_keys(job.seed[sample], job.step[sample] + step)
    for k in range(count):
        tier = (values[k] == values[k]) + (values[k] == 0)
        keys[k] = tier * KEYS + unit_keys(row_key, indices[k])
    low, high, limit, below = 0, 3 * KEYS, 0, 0
    while below != job.cap:  # Keys are distinct, so some limit has exactly `cap` of them below it.
        limit, below = (low + high) >> 1, 0
        for k in range(count):
            below += keys[k] < limit
        low, high = (limit + 1, high) if below < job.cap else (low, limit)
    kept = 0
    for k in range(count):
        if keys[k] < limit:
            indices[kept], values[kept] = indices[k], values[k]
            kept += 1
        else:
            job.dropped[2 * sample + (values[k] == 0)] += 1
            emit[indices[k]] = 0


def forward_steps(job: ForwardSteps, worker: int) -> None:
    """Takes the worker's samples through the block: recurrent product, cell, and the step's list."""
    span, units, weight, active = job.span, job.cell.units, job.weight, job.active
    first, last = even_share(span.batch, worker, job.workers)
    recurrent = job.rows + worker * job.rows_stride
    own_emit = recurrent + tile_count(job.currents.width) * TILE
    listed, words = as_longs(own_emit + tile_count(units) * TILE), tile_count(units)
    listed[words - 1] = 0
    staged = first * (span.stop - span.start) * units

    if weight.data:
        for sample in range(first, last):
            at = start = sample * job.active_stride
            for unit in range(units):
                active.indices[at], active.values[at] = unit, job.emitted[sample * units + unit]
                at += active.values[at] != 0
            active.offsets[sample * 8] = at - start

    for step in range(span.start, span.stop):
        for sample in range(first, last):
            row, length = (step - span.start) * span.batch + sample, span.lengths[sample]
            job.staged.offsets[row] = 0
            if step >= length:
                continue
            sources, sizes = (
                active.indices + sample * job.active_stride,
                active.values + sample * job.active_stride,
            )
            emit = own_emit
            if weight.data:
                count = active.offsets[sample * 8]
                for tile in range(tile_count(weight.width)):
                    sum_rows(recurrent + tile * TILE, weight, tile, sources, sizes, count, False)
                if step + 1 == min(length, span.stop):
                    emit = job.emitted + sample * units
            currents = job.currents.data + row * job.currents.row_stride
            call_cell(job.cell, step * span.batch + sample, sample, currents, recurrent, emit, listed)
            if not job.staged.indices:
                continue

            indices, values, count = job.staged.indices + staged, job.staged.values + staged, 0
            for word in range(words):
                bits = listed[word]
                while bits:
                    unit = word * 64 + lowest_bit(bits)
                    indices[count], values[count] = unit, emit[unit]
                    count += 1
                    bits &= bits - 1
            if 0 < job.cap < count:
                _apply_cap(job, sample, step, indices, values, count, emit, job.keys + worker * units)
                count = job.cap
            job.staged.offsets[row] = count
            staged += count
            if weight.data:
                at = 0
                for k in range(count):
                    value = values[k]
                    sources[at], sizes[at] = indices[k], value
                    at += value != 0
                active.offsets[sample * 8] = at


def collect_lists(job: ForwardSteps, worker: int) -> None:
    """Moves the block's lists to their places, now that their offsets are known."""
    span, events = job.span, job.events
    first, last = even_share(span.batch, worker, job.workers)
    staged = first * (span.stop - span.start) * job.cell.units
    for step in range(span.start, span.stop):
        start = events.offsets[step * span.batch + first]
        count = events.offsets[step * span.batch + last] - start
        for k in range(count):
            events.indices[start + k] = job.staged.indices[staged + k]
        for k in range(count):
            events.values[start + k] = job.staged.values[staged + k]
        staged += count
