"""The forward pass of one group of samples over one block of steps."""

from fewfire.engine.cpu.jobs import TILE, Cap, Floats, ForwardSteps, InputSums, Ints, Longs
from fewfire.engine.cpu.kernels.keys import row_keys, unit_keys
from fewfire.engine.cpu.kernels.language import (
    as_floats,
    atomic_add,
    call_cell,
    count_bits,
    helper,
    inlined,
    null_floats,
)
from fewfire.engine.cpu.kernels.nonzeros import copy_nonzeros
from fewfire.engine.cpu.kernels.products import sum_rows
from fewfire.engine.cpu.kernels.sharing import (
    back_and_forth,
    buffer_of,
    even_share,
    length_of,
    lists_in,
    start_carried,
    steps_of,
    tile_count,
)
from fewfire.engine.cpu.kernels.staging import make_room
from fewfire.engine.cpu.kernels.vectors import append_listed, append_nonzeros, load_first
from fewfire.engine.noise import KEYS


@helper
def _input_sums(
    job: InputSums, out: Floats, block: int, group: int, part: int, parts: int, worker: int
) -> None:
    """A part of the tiles. One stays in cache while all the lists stream past it."""
    weight = job.weight
    start, stop = steps_of(job.span, block)
    first, last = even_share(job.span.batch, group, job.groups)
    copy_nonzeros(job.inputs, job.span, start, stop, first, last, 0, job.room, worker)
    offsets, indices, values = lists_in(job.room.copies, worker)
    rows = (stop - start) * (last - first)
    first_tile, last_tile = even_share(tile_count(weight.width), part, parts)
    for number in range(first_tile, last_tile):
        tile, width = weight.data + number * weight.tile_stride, weight.width - number * TILE
        for row in range(rows):
            sums, at = out + (row * job.currents.row_stride + number * TILE), offsets[row]
            sum_rows(
                sums,
                tile,
                weight.row_stride,
                width,
                indices + at,
                values + at,
                offsets[row + 1] - at,
                null_floats(),
            )


def input_sums(job: InputSums, block: int, part: int, parts: int, worker: int) -> None:
    """For too few samples to occupy the workers."""
    group = part % job.groups
    _input_sums(
        job, buffer_of(job.currents, group), block, group, part // job.groups, parts // job.groups, worker
    )


@helper
def _apply_cap(
    cap: Cap, sample: int, step: int, indices: Ints, values: Floats, count: int, keys: Longs
) -> None:
    """Keeps the entries of lowest key, in order."""
    row_key = row_keys(cap.seed[sample], cap.step[sample] + step)
    for k in range(count):
        tier = (values[k] == values[k]) + (values[k] == 0)
        keys[k] = tier * KEYS + unit_keys(row_key, indices[k])
    low, high, limit, below = 0, 3 * KEYS, 0, 0
    while below != cap.limit:  # Keys are distinct, so some limit has exactly so many of them below it.
        limit, below = (low + high) >> 1, 0
        for k in range(count):
            below += keys[k] < limit
        low, high = (limit + 1, high) if below < cap.limit else (low, limit)
    kept = 0
    for k in range(count):
        if keys[k] < limit:
            indices[kept], values[kept] = indices[k], values[k]
            kept += 1
        else:
            cap.dropped[2 * sample + (values[k] == 0)] += 1


@helper
def _recurrent_sums(job: ForwardSteps, out: Floats, first: int, last: int, step: int) -> None:
    weight, tiles = job.weight, tile_count(job.weight.width)
    for turn in range(tiles):
        number = back_and_forth(turn, tiles, step)
        tile, width = weight.data + number * weight.tile_stride, weight.width - number * TILE
        for sample in range(first, last):
            count, indices, values = lists_in(job.active, sample)
            sums = out + ((sample - first) * job.rows_stride + number * TILE)
            sum_rows(sums, tile, weight.row_stride, width, indices, values, count[0], null_floats())


@inlined
def _feed_back(
    job: ForwardSteps, sample: int, listed_indices: Ints, listed_values: Floats, listed: int
) -> None:
    active, indices, values = lists_in(job.active, sample)
    count = 0
    for k in range(0, listed, 8):
        eight = load_first(listed_indices + k, 8, listed - k), load_first(listed_values + k, 8, listed - k)
        count += count_bits(append_nonzeros(indices + count, values + count, eight[0], eight[1]))
    active[0] = count


@helper
def _spread(row: Floats, units: int, indices: Ints, values: Floats, count: int) -> None:
    for unit in range(units):
        row[unit] = 0
    for k in range(count):
        row[indices[k]] = values[k]


@helper
def _start(job: ForwardSteps, first: int, last: int) -> None:
    units = job.cell.units
    start_carried(job.carried, job.carried_count, first, last, units)
    for sample in range(first, last if job.weight.data else first):
        active, indices, values = lists_in(job.active, sample)
        count = 0
        for unit in range(units if length_of(job.sums.span, sample) else 0):
            value = job.emitted[sample * units + unit]
            indices[count], values[count] = unit, value
            count += value != 0
        active[0] = count


def forward_steps(job: ForwardSteps, block: int, group: int, groups: int, worker: int) -> None:
    """At each step and sample: the recurrent product, the cell, and its list."""
    span, units, staging, stride = job.sums.span, job.cell.units, job.staging, job.sums.currents.row_stride
    start, stop = steps_of(span, block)
    first, last = even_share(span.batch, group, groups)
    if block == 0:
        _start(job, first, last)
    currents, step_rows = job.sums.currents.data + (start * span.batch + first) * stride, span.batch
    if job.sums.inputs.offsets:
        currents, step_rows = buffer_of(job.sums.currents, worker if job.fused else group), last - first
        if job.fused:
            _input_sums(job.sums, currents, block, group, 0, 1, worker)

    emit = job.rows + worker * (job.together + 2) * job.rows_stride
    listed, sums = emit + job.rows_stride, emit + 2 * job.rows_stride
    cursor = staging.counters + 8 * (worker + 1)
    place, room, total = cursor[0], cursor[1], 0
    places = staging.places + -2 * staging.first_block * span.block_steps * span.batch

    for step in range(start, stop):
        member = job.together
        for sample in range(first, last):
            member += 1
            if member >= job.together:
                member = 0
                if job.weight.data:
                    _recurrent_sums(job, sums, sample, min(sample + job.together, last), step)
            row, length, count = step * span.batch + sample, length_of(span, sample), 0
            if step < length:
                inputs = currents + ((step - start) * step_rows + sample - first) * stride
                call_cell(job.cell, row, sample, inputs, sums + member * job.rows_stride, emit, listed)
            if not staging.chunks:
                continue

            if step < length:
                place, room = make_room(staging, place, room, units + 8)
                indices = staging.chunks + place
                values = as_floats(indices + staging.chunk_entries)
                for unit in range(0, units, 8):
                    count += append_listed(indices + count, values + count, emit, unit, listed)
                if 0 < job.cap.limit < count:
                    _apply_cap(job.cap, sample, step, indices, values, count, job.cap.keys + worker * units)
                    count = job.cap.limit
                if job.weight.data:
                    _feed_back(job, sample, indices, values, count if step + 1 < length else 0)
                    if step + 1 == length:
                        _spread(job.emitted + sample * units, units, indices, values, count)
            places[2 * row], places[2 * row + 1] = place, count
            place, room, total = place + count, room - count, total + count
    cursor[0], cursor[1] = place, room
    atomic_add(staging.total, total)
