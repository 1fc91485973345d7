"""The forward pass over one block of steps."""

from fewfire.engine.cpu.jobs import TILE, Floats, ForwardSteps, InputSums, Ints, Longs
from fewfire.engine.cpu.kernels.keys import row_keys, unit_keys
from fewfire.engine.cpu.kernels.language import call_cell, helper, inlined
from fewfire.engine.cpu.kernels.products import sum_rows
from fewfire.engine.cpu.kernels.sharing import (
    balanced_start,
    copy_nonzeros,
    even_share,
    nonzeros,
    own_scratch,
    tile_count,
)
from fewfire.engine.cpu.kernels.vectors import append_listed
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


@helper
def _recurrent_sums(job: ForwardSteps, out: Floats, step: int, first: int, last: int) -> None:
    active = job.active
    for tile in range(tile_count(job.weight.width)):
        for sample in range(first, last):
            if step < job.span.lengths[sample]:
                row, at = out + (sample - first) * job.rows_stride, sample * job.active_stride
                count = active.offsets[sample * 8]
                sum_rows(
                    row + tile * TILE, job.weight, tile, active.indices + at, active.values + at, count, False
                )


@inlined
def _first_staged(job: ForwardSteps, worker: int, first_sample: int) -> int:
    """Where a worker's lists start. Appending writes a little past a list's end."""
    return first_sample * (job.span.stop - job.span.start) * job.cell.units + worker * 16


def forward_steps(job: ForwardSteps, worker: int) -> None:
    """Takes the worker's samples through the block: recurrent product, cell, and the step's list."""
    span, units, active, recurrent = job.span, job.cell.units, job.active, bool(job.weight.data)
    first, last = even_share(span.batch, worker, job.workers)
    emit = job.rows + worker * (job.group + 2) * job.rows_stride
    listed, sums = emit + job.rows_stride, emit + 2 * job.rows_stride
    staged = _first_staged(job, worker, first)

    for sample in range(first, last if recurrent else first):
        at = start = sample * job.active_stride
        for unit in range(units):
            value = job.emitted[sample * units + unit]
            active.indices[at], active.values[at] = unit, value
            at += value != 0
        active.offsets[sample * 8] = at - start

    for step in range(span.start, span.stop):
        member = job.group
        for sample in range(first, last):
            member += 1
            if member >= job.group:
                member = 0
                if recurrent:
                    _recurrent_sums(job, sums, step, sample, min(sample + job.group, last))
            row, length = (step - span.start) * span.batch + sample, span.lengths[sample]
            job.staged.offsets[row] = 0
            if step >= length:
                continue
            currents = job.currents.data + row * job.currents.row_stride
            call_cell(
                job.cell,
                step * span.batch + sample,
                sample,
                currents,
                sums + member * job.rows_stride,
                emit,
                listed,
            )
            if not job.staged.indices:
                continue

            indices, values, count = job.staged.indices + staged, job.staged.values + staged, 0
            for unit in range(0, units, 8):
                count += append_listed(indices + count, values + count, emit, unit, listed)
            if 0 < job.cap < count:
                _apply_cap(job, sample, step, indices, values, count, emit, job.keys + worker * units)
                count = job.cap
            job.staged.offsets[row] = count
            staged += count
            if recurrent:
                at = sample * job.active_stride
                active.offsets[sample * 8] = copy_nonzeros(
                    active.indices + at, active.values + at, indices, values, count
                )
                if step + 1 == min(length, span.stop):
                    for unit in range(units):
                        job.emitted[sample * units + unit] = emit[unit]
    job.totals[worker] = staged - _first_staged(job, worker, first)


def collect_lists(job: ForwardSteps, worker: int) -> None:
    """Moves the block's lists to their places, now that all their lengths are known."""
    span, events = job.span, job.events
    first, last = even_share(span.batch, worker, job.workers)
    staged, end = _first_staged(job, worker, first), events.offsets[span.start * span.batch]
    for step in range(span.start, span.stop):
        counts = job.staged.offsets + (step - span.start) * span.batch
        for sample in range(first):
            end += counts[sample]
        start = end
        for sample in range(first, last):
            end += counts[sample]
            events.offsets[step * span.batch + sample + 1] = end
        for k in range(end - start):
            events.indices[start + k] = job.staged.indices[staged + k]
        for k in range(end - start):
            events.values[start + k] = job.staged.values[staged + k]
        staged += end - start
        for sample in range(last, span.batch):
            end += counts[sample]
