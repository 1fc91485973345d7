"""The backward time loop of each tile.

With d the gradient that leaves the cell and z the currents, a batch norm passes on `scale d + slope z +
offset`, where the last two factors come from the sums of d and of d z over the whole call. So with a norm the
loop runs twice: once for those sums, and once for the products. Running the cell again is cheaper than
storing d.
"""

from typing import Annotated, Any, NamedTuple

from fewfire.engine.cpu.bands.emission import Winners, route_gradients
from fewfire.engine.cpu.bands.grid import (
    Currents,
    Grid,
    Room,
    bring_carried,
    currents_of,
    move,
    send_carried,
    tile_at,
)
from fewfire.engine.cpu.compiler.language import Floats, Function
from fewfire.engine.cpu.compiler.vectors import filled, load, store
from fewfire.engine.cpu.products.conv import Lines
from fewfire.engine.cpu.runtime.jobs import Stage, Turn, clear, even_share, length_of


class BackwardSteps(NamedTuple):
    grid: Grid
    rooms: Annotated[Any, Room]
    currents: Currents  # None without a norm.
    cell: Function
    scalars: Floats
    incoming: Lines  # The gradients of the events, if they have any.
    winners: Winners
    factors: Floats  # Rows of a position's size: the mean, the scale, the slope and the offset.
    sums: Floats = 0  # In the first sweep, for each tile: those of d, and of d (z - mean).
    weight_gradient: Stage = Stage()
    event_gradient: Stage = Stage()
    # Neighbouring bands add to the gradients of the same events. So a launch takes only every so many bands,
    # from this one on, which spares locks and keeps the order of each sum.
    apart: int = 1
    first_band: int = 0


def backward_steps(job: BackwardSteps, turn: Turn) -> None:
    grid, room = job.grid, job.rooms[turn.worker]
    clear(room.currents, grid.lines * grid.line_floats)
    clear(room.gradients, grid.lines * grid.line_floats)
    clear(room.incoming, grid.width * grid.padded)
    first, last = even_share(turn.span.batch * grid.bands, turn.part, turn.parts)
    for tile in range(first, last):
        if tile % grid.bands % job.apart == job.first_band:
            sample, top, lines = tile_at(grid, tile)
            bring_carried(grid, room, tile)
            if job.sums:
                clear(_sums_of(job, tile), 2 * grid.gates * grid.padded)
            for step in range(length_of(turn, sample) - 1, -1, -1):
                row = step * turn.span.batch + sample
                _step(job, turn, room, tile, step)
                for product in job.weight_gradient, job.event_gradient:
                    if product.kernel:
                        product.kernel(product.job, turn, row, top, lines, room.gradients)
            if not job.sums:
                send_carried(grid, room, tile)


def _sums_of(job: BackwardSteps, tile: int) -> Floats:
    return job.sums + 2 * tile * job.grid.gates * job.grid.padded


def _step(job: BackwardSteps, turn: Turn, room: Room, tile: int, step: int) -> None:
    grid, incoming = job.grid, job.incoming
    (sample, top, lines), pitch = tile_at(grid, tile), grid.gates * grid.padded
    row, has_events = step * turn.span.batch + sample, incoming.bounds and lines == grid.lines
    if has_events:
        bounds = incoming.bounds + (row * (incoming.height + 1) + top // grid.lines)
        for entry in range(bounds[0], bounds[1]):
            key = incoming.keys[entry]
            unit = (key & (1 << incoming.shift) - 1) * grid.padded + (key >> incoming.shift)
            room.incoming[unit] = incoming.values[entry]
    currents, stride = room.currents + grid.margin_floats, grid.line_floats
    if job.currents.product.kernel:
        currents, stride = currents_of(job.currents, grid, room, turn, tile, step)
    for chunk in range(grid.chunks):
        left, record = chunk * grid.columns, (tile * turn.span.steps + step) * grid.chunks + chunk
        columns = min(grid.columns, grid.width - left)
        units, of_events = columns * lines * grid.padded, room.incoming + left // grid.window * grid.padded
        if not has_events:
            clear(room.chunk, units)
        elif job.winners.bits:
            route_gradients(job.winners, grid, of_events, room.chunk, record, columns)
        of_events = room.chunk if job.winners.bits or not has_events else of_events  # The cell zeroes them.
        for number in range(room.passing_count):
            output = room.passing[number]
            whole = output.source + row * grid.channels * grid.height * grid.width
            move(grid, output.floats, whole, top, lines, left, columns, True)
        job.cell(room.streams, job.scalars, units, record, left * lines, room.chunk, 0, of_events, 0)
        if grid.channels < grid.padded:
            for position in range(grid.gates * columns * lines):
                clear(room.chunk + (position * grid.padded + grid.channels), grid.padded - grid.channels)
        if grid.padded & 16:
            _through_the_norm(job, room, tile, currents + left * pitch, stride, lines, left, columns, 16)
        else:
            _through_the_norm(job, room, tile, currents + left * pitch, stride, lines, left, columns, 32)


def _through_the_norm(
    job: BackwardSteps,
    room: Room,
    tile: int,
    source: Floats,
    stride: int,
    lines: int,
    left: int,
    columns: int,
    size: int,
) -> None:
    grid = job.grid
    pitch, column_floats = grid.gates * grid.padded, lines * grid.padded
    for gate in range(grid.gates):
        for channel in range(0, grid.padded, size):
            slot = gate * grid.padded + channel
            for line in range(lines):
                currents = source + (line * stride + slot)
                gradients = room.chunk + (gate * columns * column_floats + line * grid.padded + channel)
                if job.sums:
                    _add_to_sums(
                        job,
                        _sums_of(job, tile) + slot,
                        gradients,
                        column_floats,
                        currents,
                        slot,
                        columns,
                        size,
                    )
                else:
                    out = room.gradients + (
                        line * grid.line_floats + grid.margin_floats + left * pitch + slot
                    )
                    _pass_on(job, out, gradients, column_floats, currents, slot, columns, size)


def _take_currents(job: BackwardSteps, currents: Floats, size: int) -> Any:
    found = load(currents, size)
    if not job.currents.kept:
        store(currents, filled(size, 0))
    return found


def _add_to_sums(
    job: BackwardSteps,
    sums: Floats,
    gradients: Floats,
    spacing: int,
    currents: Floats,
    slot: int,
    columns: int,
    size: int,
) -> None:
    pitch = job.grid.gates * job.grid.padded
    mean, total, products = load(job.factors + slot, size), filled(size, 0), filled(size, 0)
    for column in range(columns):
        gradient = load(gradients + column * spacing, size)
        total += gradient
        products += gradient * (_take_currents(job, currents + column * pitch, size) - mean)
    store(sums, load(sums, size) + total)
    store(sums + pitch, load(sums + pitch, size) + products)


def _pass_on(
    job: BackwardSteps,
    out: Floats,
    gradients: Floats,
    spacing: int,
    currents: Floats,
    slot: int,
    columns: int,
    size: int,
) -> None:
    pitch, factors = job.grid.gates * job.grid.padded, job.factors + slot
    scale, slope, offset = (
        load(factors + pitch, size),
        load(factors + 2 * pitch, size),
        load(factors + 3 * pitch, size),
    )
    for column in range(columns):
        gradient = load(gradients + column * spacing, size)
        if job.currents.product.kernel:
            gradient = gradient * scale + (
                _take_currents(job, currents + column * pitch, size) * slope + offset
            )
        store(out + column * pitch, gradient)
