"""The sweep that a batch norm needs before the cell can run, for each channel's mean and variance."""

from typing import Annotated, Any, NamedTuple

from fewfire.engine.cpu.bands.grid import Currents, Grid, Room, kept_at, tile_at
from fewfire.engine.cpu.compiler.language import Floats
from fewfire.engine.cpu.compiler.vectors import filled, load, store
from fewfire.engine.cpu.runtime.jobs import Turn, clear, even_share, length_of


class Moments(NamedTuple):
    grid: Grid
    rooms: Annotated[Any, Room]
    currents: Currents
    # For each tile, three rows of a position's size: a pivot, and the sums of the currents' distances from it
    # and of their squares. The pivot is the mean of the first step. Without it, a variance that is small
    # beside the mean would be lost to rounding.
    sums: Floats


def measure(job: Moments, turn: Turn) -> None:
    grid, room, product = job.grid, job.rooms[turn.worker], job.currents.product
    pitch, currents = grid.gates * grid.padded, room.currents + grid.margin_floats
    clear(room.currents, grid.lines * grid.line_floats)
    first, last = even_share(turn.span.batch * grid.bands, turn.part, turn.parts)
    for tile in range(first, last):
        (sample, top, lines), sums = tile_at(grid, tile), job.sums + 3 * pitch * tile
        clear(sums, 3 * pitch)
        for step in range(length_of(turn, sample)):
            product.kernel(product.job, turn, step * turn.span.batch + sample, top, lines, room.currents)
            for channel in range(0, 0 if step else pitch, 16):
                total = filled(16, 0)
                for column in range(grid.width):
                    total += load(currents + (column * pitch + channel), 16)
                store(sums + channel, total / grid.width)
            for line in range(lines):
                kept = kept_at(job.currents, grid, turn, tile, step) + line * grid.width * pitch
                if pitch & 16:
                    _add_line(job, sums, currents + line * grid.line_floats, kept, 16)
                else:
                    _add_line(job, sums, currents + line * grid.line_floats, kept, 32)


def _add_line(job: Moments, sums: Floats, line: Floats, kept: Floats, size: int) -> None:
    pitch = job.grid.gates * job.grid.padded
    for left in range(0, job.grid.width, job.grid.columns):
        for channel in range(0, pitch, size):
            pivot, total, squares = load(sums + channel, size), filled(size, 0), filled(size, 0)
            for at in range(
                left * pitch + channel, min(left + job.grid.columns, job.grid.width) * pitch, pitch
            ):
                current = load(line + at, size)
                store(line + at, filled(size, 0))
                if job.currents.kept:
                    store(kept + at, current)
                total += current - pivot
                squares += (current - pivot) * (current - pivot)
            store(sums + (pitch + channel), load(sums + (pitch + channel), size) + total)
            store(sums + (2 * pitch + channel), load(sums + (2 * pitch + channel), size) + squares)
