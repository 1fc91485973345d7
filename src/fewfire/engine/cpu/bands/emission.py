"""From the cell's bits to `Events`, through the max pool, and the way back for their gradients.

Spikes are pooled as bits, 64 channels at once. A window is a spike if any of its units is, and its gradient
goes to the first of those, or else to its first unit. Which unit won is written down for the backward pass.
"""

import math
from typing import NamedTuple

from fewfire.engine.cpu.bands.grid import Grid
from fewfire.engine.cpu.compiler.language import Bytes, Floats, Ints, Longs, cast, count_bits
from fewfire.engine.cpu.compiler.vectors import counting, filled, lanes, load, selected, store, where
from fewfire.engine.cpu.passes.record import words_for
from fewfire.engine.cpu.runtime.jobs import Turn, clear, even_share

_NAN = math.nan


class Winners(NamedTuple):
    """For each chunk and step, a bit for each unit, in the order in which the pool visits them."""

    bits: Bytes = 0
    stride: int = 0


class Emitted(NamedTuple):
    # For each row, each 16 channels and each pooled position: 16 bits "listed" and 16 "not zero", as in
    # `passes.record`. Null if no events are wanted.
    words: Ints = 0
    offsets: Longs = 0  # First the entries of each row, one place on. Python then sums them.
    winners: Winners = Winners()


class Listing(NamedTuple):
    grid: Grid
    emitted: Emitted
    graded: Floats  # The dense values. Null for spikes.
    indices: Ints
    values: Floats


def _pooled_size(grid: Grid) -> tuple[int, int]:
    return grid.height // grid.lines, grid.width // grid.window


def note_events(
    job: Emitted, grid: Grid, bits: Bytes, row: int, record: int, top: int, left: int, columns: int
) -> int:
    """Pools the bits of a chunk. Returns the entries that it lists."""
    (height, width), position_bytes, entries = _pooled_size(grid), grid.padded >> 3, 0
    nonzero_bytes = 8 * words_for(columns * grid.lines * grid.padded)
    words = job.words + (
        row * (grid.padded >> 4) * height * width + top // grid.lines * width + left // grid.window
    )
    winners, windows = job.winners.bits + record * job.winners.stride, columns // grid.window
    for channel in range(0, grid.channels, 64):
        real, size = -1 >> max(64 + channel - grid.channels, 0), min(grid.padded - channel, 64)
        for window in range(windows):
            first = bits + (window * grid.window * grid.lines * position_bytes + (channel >> 3))
            # One pass finds the windows without a spike, so that the next can write each winner once.
            fired = nans = 0
            for at in range(0, grid.lines * grid.window * position_bytes, position_bytes):
                nonzero = _word(first + (at + nonzero_bytes))
                fired, nans = fired | nonzero, nans | nonzero & (_word(first + at) ^ -1)
            silent, taken = fired ^ -1, 0
            for line in range(grid.lines if job.winners.bits else 0):
                for column in range(grid.window):
                    spikes = _word(first + ((column * grid.lines + line) * position_bytes + nonzero_bytes))
                    cast(winners, Longs)[0] = spikes & (taken ^ -1) | silent
                    winners, taken, silent = winners + (size >> 3), taken | spikes, 0
            listed, fired = (fired | _word(first)) & real, fired & real
            entries += count_bits(listed)
            listed &= nans ^ -1
            for part in range(0, size, 16):
                word = listed >> part & 0xFFFF | (fired >> part & 0xFFFF) << 16
                words[(channel + part >> 4) * height * width + window] = word
    return entries


def _word(bits: Bytes) -> int:
    return cast(bits, Longs)[0]


def route_gradients(
    winners: Winners, grid: Grid, incoming: Floats, chunk: Floats, record: int, columns: int
) -> None:
    """Gives the gradient of each window of a chunk to its winner, and leaves `incoming` zero."""
    windows, window_floats = columns // grid.window, grid.window * grid.lines * grid.padded
    bits = winners.bits + record * winners.stride
    for channel in range(0, grid.channels, 64):
        size = min(grid.padded - channel, 64)
        for window in range(windows):
            gradients = incoming + (window * grid.padded + channel)
            for line in range(grid.lines):
                for column in range(grid.window):
                    out = chunk + (
                        window * window_floats + (column * grid.lines + line) * grid.padded + channel
                    )
                    won, bits = _word(bits), bits + (size >> 3)
                    for k in range(0, size, lanes()):
                        store(out + k, where(won >> k, load(gradients + k, lanes()), 0))
    clear(incoming, windows * grid.padded)
    clear(chunk + windows * window_floats, columns * grid.lines * grid.padded - windows * window_floats)


def list_events(job: Listing, turn: Turn) -> None:
    grid, offsets = job.grid, job.emitted.offsets
    height, width = _pooled_size(grid)
    area = height * width
    first, last = even_share(turn.span.steps * turn.span.batch, turn.part, turn.parts)
    for row in range(first, last):
        at = offsets[row]
        for channel in range(grid.channels if at < offsets[row + 1] else 0):  # Padding has no words.
            words, bit = (
                job.emitted.words + (row * (grid.padded >> 4) + (channel >> 4)) * area,
                1 << (channel & 15),
            )
            for position in range(0, area, lanes()):
                both, unit = load(words + position, lanes(), area - position), channel * area + position
                is_number, nonzero = both & bit != 0, both & bit << 16 != 0
                values = where(nonzero, where(is_number, filled(lanes(), 1), _NAN), 0)
                if job.graded:
                    values = load(job.graded + (row * grid.channels * area + unit), lanes(), area - position)
                listed = is_number | nonzero
                store(job.indices + at, selected(counting(unit), listed), count_bits(listed))
                store(job.values + at, selected(values, listed), count_bits(listed))
                at += count_bits(listed)
