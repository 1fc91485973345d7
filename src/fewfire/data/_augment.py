"""Random changes to one training sample."""

import functools

import numpy as np

from fewfire.data._settings import MAX_STEPS, Settings, grid_of
from fewfire.data._sparse import Sparse

_DB = np.float32(np.log(10) / 10)


def is_augmented(s: Settings) -> bool:
    return any((s.shift, s.stretch, s.jitter, s.drop, s.noise, s.gain))


def augment_events(sample: Sparse, settings: Settings, random: np.random.Generator) -> Sparse:
    from fewfire.data._kernels import warp_events

    shift, stretch, dx, dy, noise, seed = random.random(6).tolist()
    grid = grid_of(settings)
    dx, dy = (round((2 * d - 1) * (int(settings.jitter) + 0.5)) for d in (dx, dy))
    moved = _moved(grid, dx if grid[0] > 1 else 0, dy if grid[1] > 1 else 0)
    edges = _edges(sample.steps, settings, shift, stretch)
    added = int(noise * settings.noise * int(sample.values.sum())) if settings.noise else 0
    return Sparse(*warp_events(*sample, moved, edges, settings.drop, added, int(seed * 2**32)))


def augment_levels(levels: np.ndarray, settings: Settings, random: np.random.Generator) -> np.ndarray:
    """Changes `[T, bands]` levels in dB much as the same change to the sound would."""
    from fewfire.data._kernels import warp_levels

    shift, stretch, jitter, gain, noise, colour, *masks = random.random(10).tolist()
    edges = _edges(len(levels), settings, shift, stretch)
    levels = warp_levels(levels, (edges[:-1] + edges[1:] - 1) / 2, (2 * jitter - 1) * settings.jitter)
    if settings.gain or settings.noise:
        floor = np.float32(10 ** (settings.floor / 10))
        power = np.maximum(np.exp(levels * _DB) - floor, 0)
        if settings.noise:
            slope = np.exp(np.arange(settings.bands, dtype=np.float32) * ((4 * colour - 3) / settings.bands))
            slope *= (noise**2 * settings.noise) ** 2 * power.sum() / (len(power) * slope.sum())
            power += slope * (0.5 + random.random(power.shape, np.float32))
        levels = np.log(power * 10 ** ((2 * gain - 1) * settings.gain / 10) + floor) / _DB
    for view, size, place in ((levels, *masks[:2]), (levels.T, *masks[2:])) if settings.drop else ():
        length = round(size * settings.drop * len(view))
        start = int(place * (len(view) - length + 1))
        view[start : start + length] = settings.mean
    return levels


def _edges(steps: int, settings: Settings, shift: float, stretch: float) -> np.ndarray:
    """Where each new step starts and ends, in old steps. `shift` and `stretch` are uniform on [0, 1)."""
    scale = 1 + (2 * stretch - 1) * settings.stretch
    delay = (2 * shift - 1) * min(settings.shift / settings.dt, steps / 2)
    length = settings.steps or min(max(int(np.ceil(steps * scale + delay)), 1), MAX_STEPS)
    return (np.arange(length + 1) - delay) / scale


def _moved(grid: tuple[int, int, int], dx: int, dy: int) -> np.ndarray:
    return _cached_move(grid, dx, dy) if grid[0] * grid[1] <= 2**15 else _move(grid, dx, dy)


def _move(grid: tuple[int, int, int], dx: int, dy: int) -> np.ndarray:
    """Each unit's place after a move, or the number of units if it leaves the sensor."""
    width, height, polarities = grid
    x, y = np.arange(width) + dx, np.arange(height)[:, None] + dy
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    places = (np.arange(polarities)[:, None, None] * height + y) * width + x
    return np.where(inside, places, places.size).astype(np.uint32).ravel()


_cached_move = functools.lru_cache(maxsize=256)(_move)
