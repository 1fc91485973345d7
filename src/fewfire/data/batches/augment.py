"""Random changes to one training sample."""

import functools
import hashlib
import math
import struct

import numpy as np

from fewfire.data._settings import MAX_STEPS, Settings, grid_of
from fewfire.data._sparse import Sparse

Draws = list[float]


def is_augmented(s: Settings) -> bool:
    return any((s.shift, s.stretch, s.jitter, s.drop, s.noise, s.gain))


def draws_for(seed: int, epoch: int, name: str) -> Draws:
    """Twelve numbers, uniform on [0, 1). A hash costs a tenth of seeding a generator."""
    digest = hashlib.blake2b(
        f"{seed} {epoch} {name}".encode(errors="surrogateescape"), digest_size=48
    ).digest()
    return [word / 2**32 for word in struct.unpack("<12I", digest)]


def augment_events(sample: Sparse, settings: Settings, draws: Draws) -> Sparse:
    from fewfire.data._kernels import warp_events

    shift, stretch, dx, dy, noise, seed = draws[:6]
    grid, reach = grid_of(settings), int(settings.jitter)
    moves = [
        int(d * (2 * reach + 1)) - reach if side > 1 else 0 for d, side in ((dx, grid[0]), (dy, grid[1]))
    ]
    moved = (_remembered_move if grid[0] * grid[1] <= 2**14 else _move)(grid, *moves)
    are_counts = sample.values.dtype.kind != "f"  # Real values may add up to anything, even less than 0.
    events = int(sample.values.sum()) if settings.noise and are_counts else len(sample.values)
    added = int(noise * settings.noise * events)
    timing = _timing(sample.steps, settings, shift, stretch)
    return Sparse(*warp_events(*sample, moved, *timing, settings.drop, added, int(seed * 2**32)))


def augment_levels(levels: np.ndarray, settings: Settings, draws: Draws) -> np.ndarray:
    """Changes `[T, bands]` levels in dB much as the same change to the sound would."""
    from fewfire.data._kernels import mix_levels, warp_levels

    shift, stretch, jitter, gain, noise, colour, seed, *masks = draws
    timing = _timing(len(levels), settings, shift, stretch)
    levels = warp_levels(levels, *timing, (2 * jitter - 1) * settings.jitter)
    if settings.gain or settings.noise:
        share = (noise**2 * settings.noise) ** 2  # Squared once for mostly light noise, and once for power.
        decibels = (2 * gain - 1) * settings.gain
        levels = mix_levels(levels, settings.floor, decibels, share, 4 * colour - 3, int(seed * 2**32))
    for view, size, place in zip((levels, levels.T), masks[:2], masks[2:4], strict=True):
        length = round(size * settings.drop * len(view))
        start = int(place * (len(view) - length + 1))
        view[start : start + length] = settings.mean
    return levels


def _timing(steps: int, settings: Settings, shift: float, stretch: float) -> tuple[int, float, float]:
    """The new number of steps, and the scale and delay in: new time = scale * old time + delay."""
    scale = 1 + (2 * stretch - 1) * settings.stretch
    delay = (2 * shift - 1) * min(settings.shift / settings.dt, steps * scale / 2)
    return settings.steps or min(max(math.ceil(steps * scale + delay), 1), MAX_STEPS), scale, delay


def _move(grid: tuple[int, int, int], dx: int, dy: int) -> np.ndarray:
    """Each unit's place after a move, or the number of units if it leaves the sensor."""
    width, height, polarities = grid
    x, y = np.arange(width) + dx, np.arange(height)[:, None] + dy
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    places = (np.arange(polarities)[:, None, None] * height + y) * width + x
    return np.where(inside, places, places.size).astype(np.uint32).ravel()


_remembered_move = functools.lru_cache(maxsize=256)(_move)
