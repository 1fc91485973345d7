"""The forward time loop of each tile."""

from typing import Annotated, Any, NamedTuple

from fewfire.engine.cpu.bands.emission import Emitted, note_events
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
from fewfire.engine.cpu.compiler.language import Floats, Function, atomic_add
from fewfire.engine.cpu.compiler.vectors import filled, load, store
from fewfire.engine.cpu.runtime.jobs import Turn, clear, even_share, length_of


class ForwardSteps(NamedTuple):
    grid: Grid
    rooms: Annotated[Any, Room]
    currents: Currents
    affine: Floats  # The norm's scale and then its shift, each of a position's size.
    cell: Function
    scalars: Floats
    emitted: Emitted


def forward_steps(job: ForwardSteps, turn: Turn) -> None:
    grid, room = job.grid, job.rooms[turn.worker]
    clear(room.currents, grid.lines * grid.line_floats)
    first, last = even_share(turn.span.batch * grid.bands, turn.part, turn.parts)
    for tile in range(first, last):
        sample, top, lines = tile_at(grid, tile)
        bring_carried(grid, room, tile)
        for step in range(length_of(turn, sample)):
            row, entries = step * turn.span.batch + sample, 0
            currents, stride = currents_of(job.currents, grid, room, turn, tile, step)
            for chunk in range(grid.chunks):
                left, record = chunk * grid.columns, (tile * turn.span.steps + step) * grid.chunks + chunk
                columns = min(grid.columns, grid.width - left)
                source, units = currents + left * grid.gates * grid.padded, columns * lines * grid.padded
                if grid.padded & 16:
                    _normalise(job, room.chunk, source, stride, lines, columns, 16)
                else:
                    _normalise(job, room.chunk, source, stride, lines, columns, 32)
                job.cell(
                    room.streams,
                    job.scalars,
                    units,
                    record,
                    left * lines,
                    room.chunk,
                    0,
                    room.chunk,
                    room.bits,
                )
                if job.emitted.words and lines == grid.lines:
                    entries += note_events(job.emitted, grid, room.bits, row, record, top, left, columns)
                for number in range(room.passing_count):
                    output = room.passing[number]
                    whole = output.result + row * grid.channels * grid.height * grid.width
                    move(grid, output.floats, whole, top, lines, left, columns, False)
            if entries:
                atomic_add(job.emitted.offsets + (row + 1), entries)
        send_carried(grid, room, tile)


def _normalise(
    job: ForwardSteps, chunk: Floats, source: Floats, stride: int, lines: int, columns: int, size: int
) -> None:
    """Also puts the currents in the cell's order, and leaves zeros for the next step's product."""
    grid = job.grid
    pitch, column_floats = grid.gates * grid.padded, lines * grid.padded
    for gate in range(grid.gates):
        for channel in range(0, grid.padded, size):
            slot = gate * grid.padded + channel
            scale, shift = load(job.affine + slot, size), load(job.affine + (pitch + slot), size)
            for line in range(lines):
                currents = source + (line * stride + slot)
                out = chunk + (gate * columns * column_floats + line * grid.padded + channel)
                for _ in range(columns):
                    store(out, load(currents, size) * scale + shift)
                    if not job.currents.kept:
                        store(currents, filled(size, 0))
                    currents, out = currents + pitch, out + column_floats
