"""How a map is cut into bands and chunks, and how its tensors are moved into that order and back.

A tile is one band of one sample. Its units are ordered [column][line][channel], with the channels padded to
whole vectors, so that a pool's window is one run. The cell takes a chunk of the columns at a time, whose
currents then stay in the first-level cache. Padded channels may hold anything, and are masked wherever they
would matter.
"""

from typing import Annotated, Any, NamedTuple

from fewfire.engine.cpu.compiler.language import Bytes, Floats, Longs
from fewfire.engine.cpu.compiler.vectors import filled, lanes, load, store
from fewfire.engine.cpu.runtime.jobs import Stage, Turn, clear, transpose


class Grid(NamedTuple):
    channels: int
    padded: int
    gates: int
    height: int
    width: int
    lines: int  # Of a band, and of a pool's window. The last band may have fewer, and then emits nothing.
    window: int  # The columns of a pool's window. A layer without a pool has one of 1 x 1.
    bands: int
    columns: int  # Of a chunk: whole windows.
    chunks: int
    # The products' tiles are [line][column][gate][channel], and have margins.
    line_floats: int
    margin_floats: int


class Held(NamedTuple):
    """An operand of the cell, which a worker holds in the order of a tile. Null is zero, or is not wanted."""

    floats: Floats
    source: Floats = 0
    source_stride: int = 0
    result: Floats = 0
    by_channel: int = (
        0  # If so it has the size of a chunk, and its result is a sum for each tile and channel.
    )


class Room(NamedTuple):
    """A worker's own memory."""

    currents: Floats  # A tile for the products, which is zero between steps.
    gradients: Floats  # Another, of the currents' gradients, whose margins stay zero.
    chunk: Floats  # The currents that the cell is given, and then what it emits. Backward, their gradients.
    incoming: Floats  # The gradients of a line of pooled events, which is zero between steps.
    bits: Bytes
    streams: Longs
    carried: Annotated[Any, Held]  # Through the steps of a tile.
    carried_count: int
    passing: Annotated[Any, Held]  # For one step and chunk: dense outputs, or their gradients.
    passing_count: int


class Currents(NamedTuple):
    """Where the currents of a step come from."""

    product: Stage = Stage()
    kept: Floats = 0  # Those of each tile and step, without margins, if a norm has stored them.


def tile_at(grid: Grid, number: int) -> tuple[int, int, int]:
    """Its sample, its first line and its number of lines."""
    top = number % grid.bands * grid.lines
    return number // grid.bands, top, min(grid.lines, grid.height - top)


def kept_at(currents: Currents, grid: Grid, turn: Turn, tile: int, step: int) -> Floats:
    size = grid.lines * grid.width * grid.gates * grid.padded
    return currents.kept + (tile * turn.span.steps + step) * size


def currents_of(
    currents: Currents, grid: Grid, room: Room, turn: Turn, tile: int, step: int
) -> tuple[Floats, int]:
    """The first position of a tile's currents, and the floats from one line to the next."""
    sample, top, lines = tile_at(grid, tile)
    if not currents.kept:
        currents.product.kernel(
            currents.product.job, turn, step * turn.span.batch + sample, top, lines, room.currents
        )
    first = kept_at(currents, grid, turn, tile, step) if currents.kept else room.currents + grid.margin_floats
    return first, grid.width * grid.gates * grid.padded if currents.kept else grid.line_floats


def move(
    grid: Grid, own: Floats, whole: Floats, top: int, lines: int, left: int, columns: int, inwards: bool
) -> None:
    """Between a map in the order of `flatten()` and some columns of a tile."""
    area, stride = grid.height * grid.width, lines * grid.padded
    for line in range(lines):
        ours, theirs = own + line * grid.padded, whole + ((top + line) * grid.width + left)
        if inwards:
            transpose(ours, stride, theirs, area, columns, grid.channels)
        else:
            transpose(theirs, area, ours, stride, grid.channels, columns)


def bring_carried(grid: Grid, room: Room, tile: int) -> None:
    sample, top, lines = tile_at(grid, tile)
    for number in range(room.carried_count):
        held = room.carried[number]
        positions = lines * (grid.columns if held.by_channel else grid.width)
        clear(held.floats, positions * grid.padded)
        if held.source and held.by_channel:
            for channel in range(0, grid.channels, lanes()):
                values = load(held.source + channel, lanes(), grid.channels - channel)
                for position in range(positions):
                    store(held.floats + (position * grid.padded + channel), values)
        elif held.source:
            move(
                grid, held.floats, held.source + sample * held.source_stride, top, lines, 0, grid.width, True
            )


def send_carried(grid: Grid, room: Room, tile: int) -> None:
    sample, top, lines = tile_at(grid, tile)
    for number in range(room.carried_count):
        held = room.carried[number]
        if held.result and held.by_channel:
            for channel in range(0, grid.channels, lanes()):
                total = filled(lanes(), 0)
                for position in range(lines * grid.columns):
                    total += load(held.floats + (position * grid.padded + channel), lanes())
                store(held.result + (tile * grid.channels + channel), total, grid.channels - channel)
        elif held.result:
            whole = held.result + sample * grid.channels * grid.height * grid.width
            move(grid, held.floats, whole, top, lines, 0, grid.width, False)
