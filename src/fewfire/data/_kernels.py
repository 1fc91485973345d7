"""The loops over a batch that NumPy cannot express, which the engine's compiler turns into machine code.

They check nothing, so each is called only by the function above it, which makes its arrays. Events leave in a
batch's order: a list for each sample at step 0, then for each at step 1, and so on.
"""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from fewfire.data._sparse import Sparse, float_type
from fewfire.engine import (
    Bytes,
    Floats,
    Ints,
    Longs,
    Shorts,
    cast,
    count_bits,
    counting,
    lanes,
    load,
    run_on_arrays,
    selected,
    store,
    where,
)

ONE = 1 << 32  # Kernels have no doubles, so they keep times and shares as whole multiples of 1 / ONE.
_LEAST = 1 / ONE
_SPARE = 16  # A kernel stores a whole register, of which only the first lanes count.
_TICKS = 1 << 16  # An event has one of so many times within its step.


def hashed(z: Any) -> Any:
    """32 random bits from a counter, or from each of a register of them, by Chris Wellons's "lowbias32"."""
    z = z & 0xFFFFFFFF
    z = (z ^ z >> 16) * 0x7FEB352D & 0xFFFFFFFF
    z = (z ^ z >> 15) * 0x846CA68B & 0xFFFFFFFF
    return z ^ z >> 16


def _room(rows: int, entries: int) -> Sparse:
    return Sparse(np.zeros(rows + 1, np.int64), np.empty(entries, np.int32), np.empty(entries, np.float32))


def _filled(lists: Sparse) -> Sparse:
    used = lists.offsets[-1]
    return Sparse(lists.offsets, lists.units[:used], lists.values[:used].astype(float_type(), copy=False))


class _Following(NamedTuple):
    steps: int
    batch: int
    width: int
    bounds: Longs  # Where each sample's rows begin and end.
    floors: Floats
    ceilings: Floats
    held: Floats
    offsets: Longs
    units: Ints
    counts: Floats


def send_on_delta(levels: np.ndarray, lengths: Sequence[int]) -> Sparse:
    """Follows each sample's rows of N levels from 0, in whole units. Unit i sends a rise, N + i a fall."""
    steps, batch, width = max(lengths), len(lengths), levels.shape[1]
    sent, held = _room(steps * batch, 2 * levels.size + _SPARE), np.zeros(batch * width, np.float32)
    # A held level that lies outside these two moves to the nearer. Unlike a subtraction, that never rounds.
    limits, bounds = (np.floor(levels), np.ceil(levels)), np.cumsum([0, *lengths])
    run_on_arrays(_follow, _Following(steps, batch, width, bounds, *limits, held, *sent))
    return _filled(sent)


def _follow(job: _Following) -> None:
    used = 0
    for t in range(job.steps):
        for b in range(job.batch):
            if job.bounds[b] + t < job.bounds[b + 1]:
                row, held = (job.bounds[b] + t) * job.width, job.held + b * job.width
                used = _send(job, used, held, job.floors + row, 1.0, 0)
                used = _send(job, used, held, job.ceilings + row, -1.0, job.width)
            job.offsets[t * job.batch + b + 1] = used


def _send(job: _Following, used: int, held: Floats, limits: Floats, direction: float, first_unit: int) -> int:
    """Lists how far each held level must move in one direction to reach its limit, and moves it."""
    for i in range(0, job.width, lanes()):
        before = load(held + i, lanes(), job.width - i)
        counts = (load(limits + i, lanes(), job.width - i) - before) * direction
        moving = counts > 0.0
        store(job.units + used, selected(counting(first_unit + i), moving))
        store(job.counts + used, selected(counts, moving))
        store(held + i, before + where(moving, counts, 0.0) * direction, job.width - i)
        used += count_bits(moving)
    return used


class Timing(NamedTuple):
    """A sample's new step t begins at the old time `(origin + t * pace) / ONE`, which is in steps."""

    steps: int
    origin: int
    pace: int


class Place(NamedTuple):
    """A place in the bytes of a store."""

    start: int
    size: int
    item_bytes: int


class EventChange(NamedTuple):
    offsets: Place
    units: Place
    values: Place  # Counts of two bytes, or floats of four.
    timing: Timing
    dx: int
    dy: int
    noise: int  # How many random events are added.
    seed: int


class _Warping(NamedTuple):
    steps: int
    batch: int
    width: int
    height: int
    size: int
    kept_from: int
    stored: Bytes
    samples: Annotated[Any, EventChange]
    xs: Ints
    ys: Ints
    chosen: Ints
    totals: Floats  # Of each unit, in the step that is being made. Floats hold any count exactly.
    touched: Longs  # A bit for each unit, which lets that step be read out in order without a sort.
    offsets: Longs
    units: Ints
    values: Floats


def warp_events(
    stored: np.ndarray, samples: Sequence[EventChange], grid: tuple[int, int, int], drop: float
) -> Sparse:
    """Moves events in time and space, loses the share `drop` of the entries, and adds noise.

    A hash of its place gives each entry its time within its old step, and decides whether it is lost.
    """
    steps, (xs, ys) = max(each.timing.steps for each in samples), _places(grid)
    warped = _room(steps * len(samples), sum(each.units.size + each.noise for each in samples))
    chosen = np.empty(max(each.units.size for each in samples) + _SPARE, np.int32)
    scratch = chosen, np.zeros(xs.size, np.float32), np.zeros(xs.size // 64 + 1, np.int64)
    table = [(*each.offsets, *each.units, *each.values, *each.timing, *each[4:]) for each in samples]
    sizes = steps, len(samples), *grid[:2], xs.size, int(drop * _TICKS)
    run_on_arrays(_warp, _Warping(*sizes, stored, table, xs, ys, *scratch, *warped))
    return _filled(warped)


@functools.lru_cache(maxsize=1)
def _places(grid: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The x and y of each unit. Looking them up is several times as fast as dividing."""
    _, ys, xs = np.indices(grid[::-1], np.int32)
    return xs, ys


def _warp(job: _Warping) -> None:
    used = 0
    for t in range(job.steps):
        for b in range(job.batch):
            sample, steps = job.samples[b], job.samples[b].timing.steps
            if t < steps:
                _add_moved(job, sample, _choose(job, sample, _tick(sample, t), _tick(sample, t + 1)))
                for j in range(t * sample.noise // steps, (t + 1) * sample.noise // steps):
                    _add(job, hashed(sample.seed + sample.units.size + j) * job.size // ONE, 1.0)
                used = _read_out(job, used)
            job.offsets[t * job.batch + b + 1] = used


def _tick(sample: EventChange, t: int) -> int:
    time = min(max(sample.timing.origin + t * sample.timing.pace, 0), (sample.offsets.size - 1) * ONE)
    return time // (ONE // _TICKS)


def _choose(job: _Warping, sample: EventChange, start: int, end: int) -> int:
    """Lists in `chosen` the entries between two ticks that are not lost, and counts them."""
    offsets, count = cast(job.stored + sample.offsets.start, Longs), 0
    for row in range(start // _TICKS, (end + _TICKS - 1) // _TICKS):
        earliest, latest = max(start - row * _TICKS, 0), min(end - row * _TICKS, _TICKS)
        for i in range(offsets[row], offsets[row + 1], lanes()):
            random = hashed(counting(sample.seed + i))
            tick, luck = random % _TICKS, random // _TICKS
            in_row = (1 << min(offsets[row + 1] - i, lanes())) - 1
            kept = in_row & (tick >= earliest) & (tick < latest) & (luck >= job.kept_from)
            store(job.chosen + count, selected(counting(i), kept))
            count += count_bits(kept)
    return count


def _add_moved(job: _Warping, sample: EventChange, count: int) -> None:
    units, values = job.stored + sample.units.start, job.stored + sample.values.start
    for k in range(count):
        i = job.chosen[k]
        unit = cast(units, Shorts)[i] if sample.units.item_bytes == 2 else cast(units, Ints)[i]
        value = cast(values, Floats)[i] if sample.values.item_bytes == 4 else cast(values, Shorts)[i]
        if 0 <= job.xs[unit] + sample.dx < job.width and 0 <= job.ys[unit] + sample.dy < job.height:
            _add(job, unit + sample.dy * job.width + sample.dx, value)


def _add(job: _Warping, unit: int, value: float) -> None:
    job.totals[unit] += value
    job.touched[unit >> 6] |= 1 << (unit & 63)


def _read_out(job: _Warping, used: int) -> int:
    """Moves the step's totals to the new lists, and leaves zeros."""
    for word in range(job.size // 64 + 1):
        bits, job.touched[word] = job.touched[word], 0
        while bits:
            unit = word * 64 + count_bits((bits & -bits) - 1)  # That of the lowest bit that is set.
            job.units[used], job.values[used], job.totals[unit] = unit, job.totals[unit], 0.0
            bits, used = bits & bits - 1, used + 1
    return used


class LevelChange(NamedTuple):
    levels: Place
    timing: Timing
    bands: int  # Each band is read from so many bands higher, and from `part / ONE` of a band more.
    part: int


class _Resampling(NamedTuple):
    batch: int
    width: int
    stored: Bytes
    clips: Annotated[Any, LevelChange]
    warped: Floats


def warp_levels(stored: np.ndarray, clips: Sequence[LevelChange], width: int) -> np.ndarray:
    """The new rows of one clip after another, by linear interpolation. Edges are extended."""
    warped = np.empty((sum(clip.timing.steps for clip in clips), width), np.float32)
    table = [(*clip.levels, *clip.timing, clip.bands, clip.part) for clip in clips]
    run_on_arrays(_resample, _Resampling(len(clips), width, stored, table, warped))
    return warped


def _resample(job: _Resampling) -> None:
    warped, width = job.warped, job.width
    for b in range(job.batch):
        clip, last = job.clips[b], job.clips[b].levels.size // width - 1
        levels, origin, pace = (
            cast(job.stored + clip.levels.start, Floats),
            clip.timing.origin,
            clip.timing.pace,
        )
        for t in range(clip.timing.steps):
            # A level stands for the middle of its step, both before and after.
            time = min(max(origin + t * pace + pace // 2 - ONE // 2, 0), last * ONE)
            before, after = levels + time // ONE * width, levels + min(time // ONE + 1, last) * width
            late, part = time % ONE * _LEAST, clip.part * _LEAST
            lower = _between(before, after, late, clip.bands, width)
            for i in range(width):
                upper = _between(before, after, late, clip.bands + i + 1, width)
                warped[i], lower = lower + part * (upper - lower), upper
            warped += width


def _between(before: Floats, after: Floats, late: float, band: int, width: int) -> float:
    nearest = min(max(band, 0), width - 1)
    return before[nearest] + late * (after[nearest] - before[nearest])


class _Mixing(NamedTuple):
    batch: int
    width: int
    lengths: Longs
    seeds: Longs
    gains: Floats
    spectra: Floats
    power: Floats


def mix_noise(power: np.ndarray, lengths: Sequence[int], spectra: np.ndarray, gains: Any, seeds: Any) -> None:
    """Adds random noise to each clip's rows of float32 power, and then multiplies them by its gain.

    In each step, band i of clip b gains `spectra[b, i]` of the clip's total power, give or take a half.
    """
    run_on_arrays(_mix, _Mixing(len(lengths), power.shape[1], lengths, seeds, gains, spectra, power))


def _mix(job: _Mixing) -> None:
    power, width = job.power, job.width
    for b in range(job.batch):
        total, spectrum, gain, seed = 0.0, job.spectra + b * width, job.gains[b], job.seeds[b]
        for t in range(job.lengths[b]):
            row = 0.0  # Adding each row up by itself keeps the total of a long clip accurate.
            for i in range(width):
                row += power[t * width + i]
            total += row
        for t in range(job.lengths[b]):
            for i in range(width):
                noise = total * spectrum[i] * (0.5 + hashed(seed + t * width + i) * _LEAST)
                power[i] = (power[i] + noise) * gain
            power += width
