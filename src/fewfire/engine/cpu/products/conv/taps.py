"""The three products of a convolution, between the entries of some input lines and a tile of output lines.

A tile holds its channels innermost. With a stride of 1, the taps of one row of the kernel then reach a single
run of the tile, and the weights are packed so that they are a run too. All three products pair these two runs
for each entry:

    currents:          tile += value * weights
    weight gradient:   weights += value * tile
    event gradient:    value += weights . tile

Margins at the ends of each line spare every test for an edge. A current is summed in the order of kernel row,
channel and column, whatever the band, the span of time or the thread.
"""

from typing import Any, NamedTuple

from fewfire.engine.cpu.compiler.language import Floats, Longs, in_a_register, prefetch
from fewfire.engine.cpu.compiler.vectors import dot, filled, fma, lanes, load, store, totals
from fewfire.engine.cpu.products.conv.lines import Lines
from fewfire.engine.cpu.runtime.jobs import Turn

# Floats that a loop takes at once, if they divide the run: a kernel 3 wide on 32 channels, on 16, or any.
_PIECES = 96, 48, 16


class Taps(NamedTuple):
    lines: Lines
    weights: Floats  # Packed as `geometry` says.
    part_stride: int  # If not 0, each part has its own.
    next_row: int  # How far on the row of the next turn is, to fetch ahead.
    kernel_rows: int
    stride: int  # These three are vertical.
    padding: int
    dilation: int
    row_floats: int  # Of the weights of a row of the kernel,
    channel_floats: int  # and of one input channel within that.
    line_floats: int  # Of the tile.
    pitch: int
    length: int  # Of a run.
    origin: int  # Where in a line the run of column 0 starts.
    # The rest is for horizontal strides and dilations and for groups, which cut a run into segments.
    columns: Longs = 0  # For each input column: where its weights and its run start.
    channels: Longs = 0  # For each input channel: where its group starts within a position.
    segments: int = 1
    spacing: int = 0


def add_currents(job: Taps, turn: Turn, row: int, top: int, lines: int, tile: Floats) -> None:
    _each_line(job, turn, row, top, lines, tile, _to_tile)


def add_weight_gradient(job: Taps, turn: Turn, row: int, top: int, lines: int, tile: Floats) -> None:
    _each_line(job, turn, row, top, lines, tile, _to_weights)


def add_event_gradient(job: Taps, turn: Turn, row: int, top: int, lines: int, tile: Floats) -> None:
    _each_line(job, turn, row, top, lines, tile, _to_values)


def _each_line(job: Taps, turn: Turn, row: int, top: int, lines: int, tile: Floats, product: Any) -> None:
    source = job.lines
    bounds = source.bounds + row * (source.height + 1)
    has_next = 0 <= row + job.next_row < turn.span.steps * turn.span.batch
    ahead = bounds + (job.next_row * (source.height + 1) if has_next else 0)
    for line in range(lines):
        for tap in range(job.kernel_rows):
            y = (top + line) * job.stride + tap * job.dilation - job.padding
            if 0 <= y < source.height:
                prefetch(source.keys + ahead[y])
                prefetch(source.values + ahead[y])
                weights = job.weights + (turn.part * job.part_stride + tap * job.row_floats)
                target, begin, end = tile + (line * job.line_floats + job.origin), bounds[y], bounds[y + 1]
                if job.columns:
                    product(job, weights, target, begin, end, 16, False)
                elif job.length % _PIECES[0] == 0:
                    product(job, weights, target, begin, end, _PIECES[0], True)
                elif job.length % _PIECES[1] == 0:
                    product(job, weights, target, begin, end, _PIECES[1], True)
                else:
                    product(job, weights, target, begin, end, _PIECES[2], True)


def _runs(job: Taps, weights: Floats, line: Floats, entry: int, is_plain: bool) -> tuple[Floats, Floats]:
    key = job.lines.keys[entry]
    channel, column = key >> job.lines.shift, key & (1 << job.lines.shift) - 1
    in_weights = channel * job.channel_floats + (0 if is_plain else job.columns[2 * column])
    in_line = column * job.pitch if is_plain else job.columns[2 * column + 1] + job.channels[channel]
    return in_a_register(weights + in_weights), in_a_register(line + in_line)


def _add_scaled(target: Floats, source: Floats, value: Any, length: int, piece: int) -> None:
    store(target, fma(value, load(source, piece), load(target, piece)))
    for k in range(piece, length, piece):
        into, added = in_a_register(target + k), in_a_register(source + k)
        store(into, fma(value, load(added, piece), load(into, piece)))


def _to_tile(
    job: Taps, weights: Floats, line: Floats, begin: int, end: int, piece: int, is_plain: bool
) -> None:
    for entry in range(begin, end):
        own, run = _runs(job, weights, line, entry, is_plain)
        value = job.lines.values[entry]
        for segment in range(1 if is_plain else job.segments):
            _add_scaled(run + segment * job.spacing, own + segment * job.length, value, job.length, piece)


def _to_weights(
    job: Taps, weights: Floats, line: Floats, begin: int, end: int, piece: int, is_plain: bool
) -> None:
    for entry in range(begin, end):
        own, run = _runs(job, weights, line, entry, is_plain)
        value = job.lines.values[entry]
        for segment in range(1 if is_plain else job.segments):
            _add_scaled(own + segment * job.length, run + segment * job.spacing, value, job.length, piece)


def _to_values(
    job: Taps, weights: Floats, line: Floats, begin: int, end: int, piece: int, is_plain: bool
) -> None:
    """Four entries share the sums across their lanes. Past the end, the last one is taken again."""
    for entry in range(begin, end, 4):
        a = _dot_runs(job, weights, line, entry, piece, is_plain)
        b = _dot_runs(job, weights, line, min(entry + 1, end - 1), piece, is_plain)
        c = _dot_runs(job, weights, line, min(entry + 2, end - 1), piece, is_plain)
        d = _dot_runs(job, weights, line, min(entry + 3, end - 1), piece, is_plain)
        values, count = job.lines.values + entry, min(end - entry, 4)
        store(values, load(values, 4, count) + totals(a, b, c, d), count)


def _dot_runs(job: Taps, weights: Floats, line: Floats, entry: int, piece: int, is_plain: bool) -> Any:
    own, run = _runs(job, weights, line, entry, is_plain)
    total = dot(load(own, piece), load(run, piece)) if is_plain else filled(lanes(), 0)
    for segment in range(1 if is_plain else job.segments):
        for k in range(piece if is_plain else 0, job.length, piece):
            ours = in_a_register(own + (segment * job.length + k))
            total += dot(load(ours, piece), load(in_a_register(run + (segment * job.spacing + k)), piece))
    return total
