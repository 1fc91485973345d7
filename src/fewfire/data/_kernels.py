"""The loops that run for every sample of every epoch. Imported on first use, as it loads Numba."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fewfire._numba_cache import compiled


@compiled
def send_on_delta(levels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Follows `[T, N]` levels from 0 in whole units: a rise is sent by unit i, and a fall by unit N + i."""
    steps, width = levels.shape
    offsets = np.zeros(steps + 1, np.int64)
    units = np.empty(steps * width + 1, np.int32)
    counts = np.empty(steps * width + 1, np.int32)
    held, change = np.zeros(width, np.int32), np.zeros(2 * width, np.int32)
    used = 0
    for t in range(steps):
        for i in range(width):
            moved = np.int32(levels[t, i] - held[i])
            held[i] += moved
            change[i], change[width + i] = moved, -moved
        for i in range(2 * width):
            units[used], counts[used] = i, change[i]
            used += change[i] > 0
        offsets[t + 1] = used
    return offsets, units[:used], counts[:used]


@compiled
def _random_words(count: int, seed: int) -> np.ndarray:
    """A counter put through a hash, with the constants of Chris Wellons's "lowbias32"."""
    words = np.empty(count, np.uint32)
    for i in range(count):
        z = np.uint32(i + seed)
        z = np.uint32((z ^ (z >> np.uint32(16))) * np.uint32(0x7FEB352D))
        z = np.uint32((z ^ (z >> np.uint32(15))) * np.uint32(0x846CA68B))
        words[i] = z ^ (z >> np.uint32(16))
    return words


@compiled
def warp_events(
    offsets: np.ndarray,
    units: np.ndarray,
    counts: np.ndarray,
    moved: np.ndarray,
    steps: int,
    scale: float,
    delay: float,
    drop: float,
    noise: int,
    seed: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Moves each event to the time `scale * time + delay`, and adds `noise` random events.

    Unit i becomes `moved[i]`, or is lost where that is `len(moved)`. A hash of its place gives each entry its
    time within its step, and decides whether it is dropped.
    """
    size = len(moved)
    new_offsets = np.zeros(steps + 1, np.int64)
    new_units = np.empty(len(units) + noise, np.int32)
    widened = counts[:0] + np.zeros(0, np.int16)  # Counts of 16 bits get 32, and real values stay real.
    new_counts = np.empty(len(units) + noise, widened.dtype)
    random = _random_words(len(units) + noise, seed)
    # A bit for each unit that was touched lets a step be read out in order without a sort.
    totals, touched = np.zeros(size + 1, widened.dtype), np.zeros(size // 64 + 1, np.int64)
    kept_from, used = int(drop * 65536), 0
    for t in range(steps):
        start, end = int((t - delay) / scale * 65536), int((t + 1 - delay) / scale * 65536)
        for row in range(max(start >> 16, 0), min((end + 65535) >> 16, len(offsets) - 1)):
            for i in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                time = (row << 16) + (random[i] & 65535)
                kept = (time >= start) & (time < end) & (random[i] >> 16 >= kept_from)
                unit = np.uint32(moved[units[i]])
                totals[unit] += counts[i] * kept
                touched[unit >> 6] |= np.int64(kept) << (unit & 63)
        for j in range(t * noise // steps, (t + 1) * noise // steps):
            unit = np.uint32(np.int64(random[len(units) + j]) * size >> 32)
            totals[unit] += 1
            touched[unit >> 6] |= np.int64(1) << (unit & 63)
        touched[size >> 6] &= ~(np.int64(1) << (size & 63))
        for word in range(len(touched)):
            bits, touched[word] = touched[word], 0
            while bits:
                found = np.uint32(word * 64 + trailing_zeros(bits))
                new_units[used], new_counts[used] = found, totals[found]
                totals[found] = 0
                bits &= bits - 1
                used += 1
        new_offsets[t + 1] = used
    return new_offsets, new_units[:used], new_counts[:used]


@compiled
def warp_levels(levels: np.ndarray, steps: int, scale: float, delay: float, rise: float) -> np.ndarray:
    """Moves `[T, N]` levels to `scale * time + delay` and `rise` bands up. Edges are extended."""
    last, width = len(levels) - 1, levels.shape[1]
    whole = int(np.floor(-rise))
    part = np.float32(-rise - whole)
    warped, row = np.empty((steps, width), np.float32), np.empty(width + 1, np.float32)
    bands = np.empty(width + 1, np.uint32)
    for i in range(width + 1):
        bands[i] = min(max(i + whole, 0), width - 1)
    for t in range(steps):
        time = min(max((t + 0.5 - delay) / scale - 0.5, 0.0), last)
        before, after, late = levels[int(time)], levels[min(int(time) + 1, last)], np.float32(time % 1)
        for i in range(width + 1):
            row[i] = before[bands[i]] + late * (after[bands[i]] - before[bands[i]])
        for i in range(width):
            warped[t, i] = row[i] + part * (row[i + 1] - row[i])
    return warped


@compiled
def mix_levels(
    levels: np.ndarray, floor: float, gain: float, share: float, tilt: float, seed: int
) -> np.ndarray:
    """Adds noise with `share` of the sound's power, e**tilt times as much at the top, then `gain` dB."""
    steps, width = levels.shape
    nepers = np.float32(np.log(10) / 10)
    silence, factor = np.float32(np.exp(floor * nepers)), np.float32(np.exp(gain * nepers))
    mixed, spectrum = np.empty((steps, width), np.float32), np.empty(width, np.float32)
    signal, noise = 0.0, 0.0
    for i in range(width):
        spectrum[i] = np.exp(tilt * i / width)
        noise += spectrum[i] * steps
        for t in range(steps):
            mixed[t, i] = max(np.exp(levels[t, i] * nepers) - silence, np.float32(0))
            signal += mixed[t, i]
    random, amount = _random_words(steps * width, seed), share * signal / noise
    for t in range(steps):
        for i in range(width):
            added = np.float32(amount * spectrum[i] * (0.5 + random[t * width + i] / 2**32))
            mixed[t, i] = np.log((mixed[t, i] + added) * factor + silence) / nepers
    return mixed
