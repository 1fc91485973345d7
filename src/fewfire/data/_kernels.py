"""The loops that run for every sample of every epoch. Imported on first use, as it loads Numba."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(cache=True, nogil=True, error_model="numpy")(function)
    except RuntimeError:  # No folder can be written to.
        return numba.njit(nogil=True, error_model="numpy")(function)


@_compiled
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


@_compiled
def warp_events(
    offsets: np.ndarray,
    units: np.ndarray,
    counts: np.ndarray,
    moved: np.ndarray,
    edges: np.ndarray,
    drop: float,
    noise: int,
    seed: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """New step t takes what lay from `edges[t]` to `edges[t + 1]`, and `noise` random events are added.

    Unit i becomes `moved[i]`, or is lost where that is `len(moved)`. A hash of its place gives each entry its
    time within its step, and decides whether it is dropped.
    """
    size, steps = len(moved), len(edges) - 1
    new_offsets = np.zeros(steps + 1, np.int64)
    new_units = np.empty(len(units) + noise, np.int32)
    new_counts = np.empty(len(units) + noise, np.int32)
    random = np.empty(len(units) + noise, np.uint32)
    for i in range(len(random)):  # The mixer "lowbias32" by Chris Wellons, in the public domain.
        z = np.uint32(i + seed)
        z = np.uint32((z ^ (z >> np.uint32(16))) * np.uint32(0x7FEB352D))
        z = np.uint32((z ^ (z >> np.uint32(15))) * np.uint32(0x846CA68B))
        random[i] = z ^ (z >> np.uint32(16))
    # A bit for each unit that was touched lets a step be read out in order without a sort.
    totals, touched = np.zeros(size + 1, np.int32), np.zeros(size // 64 + 1, np.int64)
    kept_from, used = int(drop * 65536), 0
    for t in range(steps):
        start, end = int(edges[t] * 65536), int(edges[t + 1] * 65536)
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


@_compiled
def warp_levels(levels: np.ndarray, times: np.ndarray, band_shift: float) -> np.ndarray:
    """Reads `[T, N]` at fractional `times` and bands, linearly; beyond an edge, the edge goes on."""
    steps, width = levels.shape
    warped = np.empty((len(times), width), np.float32)
    row = np.empty(width, np.float32)
    for t in range(len(times)):
        time = min(max(times[t], 0.0), steps - 1.0)
        before, after = int(time), min(int(time) + 1, steps - 1)
        for i in range(width):
            row[i] = levels[before, i] + np.float32(time - before) * (levels[after, i] - levels[before, i])
        for i in range(width):
            band = min(max(i - band_shift, 0.0), width - 1.0)
            below = int(band)
            warped[t, i] = row[below] + (band - below) * (row[min(below + 1, width - 1)] - row[below])
    return warped
