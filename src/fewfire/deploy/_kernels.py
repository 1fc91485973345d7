"""A plan's operations other than its cells, in the engine's language of kernels.

Each product adds the multiplications that it did to `work[0]`.
"""

from typing import NamedTuple

from fewfire.engine import (
    Floats,
    Ints,
    Longs,
    Shorts,
    count_bits,
    counting,
    filled,
    fma,
    lanes,
    load,
    selected,
    store,
)

# Registers of currents summed at once. More hide the latency of an addition, and 8 fit any processor.
STRIP = 8
SPARE = 16  # Entries past the end of a list, which one store of a register may reach.


class Window(NamedTuple):
    channels: int
    height: int
    width: int
    out_channels: int
    out_height: int
    out_width: int
    kernel_y: int
    kernel_x: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int
    groups: int


class Synapses(NamedTuple):
    source: Floats
    sources: int
    target: Floats
    targets: int
    weights: Floats
    active: Ints  # Scratch for the list of the sources that are not zero.
    work: Longs


class Product(NamedTuple):
    synapses: Synapses
    held: Floats  # Null unless the target is a running sum.
    period: int
    age: Longs


class Convolve(NamedTuple):
    synapses: Synapses
    sums: Floats  # The currents with channels innermost, so that a tap is a few vectors.
    window: Window


class Scatter(NamedTuple):
    synapses: Synapses
    first: Shorts
    taps: int
    is_diagonal: int
    pending: Floats  # A ring of rows.
    rows: int
    now: Longs


class Pool(NamedTuple):
    source: Floats
    target: Floats
    divisor: int
    window: Window


class Reduce(NamedTuple):
    source: Floats
    target: Floats
    units: int
    is_sum: int


def _list(s: Synapses, source: Floats) -> int:
    listed = 0
    for j in range(0, s.sources, lanes()):
        bits = load(source + j, lanes(), s.sources - j) != 0.0
        store(s.active + listed, selected(counting(j), bits))
        listed += count_bits(bits)
    return listed


def _clear(target: Floats, size: int) -> None:
    for i in range(0, size, lanes()):
        store(target + i, filled(lanes(), 0.0), size - i)


def product(job: Product) -> None:
    s, source, is_afresh = job.synapses, job.synapses.source, True
    if job.held:
        job.age[0] += 1
        is_afresh = job.age[0] == job.period
        if is_afresh:
            source, job.age[0] = job.held, 0
    if is_afresh:
        _clear(s.target, s.targets)
    listed, whole = _list(s, source), s.targets & -(STRIP * lanes())
    for i in range(0, whole, STRIP * lanes()):
        _add_rows(s, source, listed, i, STRIP * lanes(), None)
    for i in range(whole, s.targets, 2 * lanes()):
        _add_rows(s, source, listed, i, 2 * lanes(), s.targets - i)
    s.work[0] += listed * s.targets


def _add_rows(s: Synapses, source: Floats, listed: int, first: int, size: int, count: int | None) -> None:
    # Summing from zero rounds a running sum once in a step, and not once for each event.
    total = filled(size, 0.0)
    for k in range(listed):
        j = s.active[k]
        total = fma(source[j], load(s.weights + (j * s.targets + first), size, count), total)
    store(s.target + first, load(s.target + first, size, count) + total, count)


def convolve(job: Convolve) -> None:
    s, w = job.synapses, job.window
    plane, fan = w.out_height * w.out_width, w.out_channels // w.groups
    _clear(job.sums, s.targets)
    for k in range(_list(s, s.source)):
        j = s.active[k]
        channel, value = j // (w.height * w.width), s.source[j]
        group = job.sums + channel // (w.channels // w.groups) * fan
        for ky in range(w.kernel_y):
            y = j // w.width % w.height + w.padding_y - ky * w.dilation_y
            if y >= 0 and y % w.stride_y == 0 and y // w.stride_y < w.out_height:
                for kx in range(w.kernel_x):
                    x = j % w.width + w.padding_x - kx * w.dilation_x
                    if x >= 0 and x % w.stride_x == 0 and x // w.stride_x < w.out_width:
                        tap = s.weights + ((channel * w.kernel_y + ky) * w.kernel_x + kx) * fan
                        place = group + (y // w.stride_y * w.out_width + x // w.stride_x) * w.out_channels
                        _add_tap(place, value, tap, fan)
                        s.work[0] += fan
    for o in range(w.out_channels):
        for i in range(plane):
            s.target[o * plane + i] = job.sums[i * w.out_channels + o]


def _add_tap(sums: Floats, value: float, tap: Floats, fan: int) -> None:
    for o in range(0, fan, lanes()):
        store(
            sums + o, fma(value, load(tap + o, lanes(), fan - o), load(sums + o, lanes(), fan - o)), fan - o
        )


def scatter(job: Scatter) -> None:
    s, now = job.synapses, job.now[0]
    synapses = s.targets - (s.targets - 1) * job.is_diagonal
    listed = _list(s, s.source)
    for k in range(listed):
        j = s.active[k]
        for i in range(synapses):
            for tap in range(job.taps):
                row = now + job.first[j * synapses + i] + tap
                row -= job.rows * (row >= job.rows)
                weight = s.weights[(j * synapses + i) * job.taps + tap]
                job.pending[row * s.targets + i + j * job.is_diagonal] += s.source[j] * weight
    for i in range(0, s.targets, lanes()):
        store(s.target + i, load(job.pending + (now * s.targets + i), lanes(), s.targets - i), s.targets - i)
    _clear(job.pending + now * s.targets, s.targets)
    job.now[0] = (now + 1) % job.rows
    s.work[0] += listed * synapses * job.taps


def pool(job: Pool) -> None:
    w = job.window
    for row in range(w.channels * w.out_height):
        plane = job.source + row // w.out_height * w.height * w.width
        top = row % w.out_height * w.stride_y - w.padding_y
        for column in range(w.out_width):
            left = column * w.stride_x - w.padding_x
            largest, total = plane[max(top, 0) * w.width + max(left, 0)], 0.0
            for y in range(max(top, 0), min(top + w.kernel_y, w.height)):
                for x in range(max(left, 0), min(left + w.kernel_x, w.width)):
                    value = plane[y * w.width + x]
                    total += value
                    if value > largest or value != value:
                        largest = value
            job.target[row * w.out_width + column] = total / job.divisor if job.divisor else largest


def reduce(job: Reduce) -> None:
    result = job.source[0]
    for i in range(1, job.units):
        value = job.source[i]
        if job.is_sum:
            result += value
        elif value > result or value != value:
            result = value
    for i in range(job.units):
        job.target[i] = result
