"""Made-up noise, as the power of each band, so that a spotter meets more kinds than anyone has recorded."""

import functools

import numpy as np

from fewfire.data.spotting.clips import levels_of, power_of
from fewfire.sound import FrontEnd

_TRACKS = 60  # Of each kind. Training moves, filters and adds them, so that none is heard twice.
_PITCHES = np.geomspace(80, 2500, 120)  # In Hz, a quarter tone apart.
_RIPPLES = 4


def colouring(random: np.random.Generator, bands: int, decibels: float) -> np.ndarray:
    """The `[bands]` gains in dB of a smooth filter. Finer ripples would turn one vowel into another."""
    return decibels * random.standard_normal(_RIPPLES, np.float32) @ _ripples(bands)


@functools.lru_cache(maxsize=8)
def _ripples(bands: int) -> np.ndarray:
    orders = np.arange(1, _RIPPLES + 1)[:, None]
    return (np.cos(np.pi / bands * orders * (np.arange(bands) + 0.5)) / orders).astype(np.float32)


def made_up(front_end: FrontEnd, steps: int) -> list[np.ndarray]:
    """`[steps, bands]` levels in dB: steady and swelling hiss, clatter, and notes; always the same."""
    random, dt = np.random.default_rng(0), front_end.dt
    # Real noise gives the flicker of each band from step to step, which is larger in the narrow ones.
    white = levels_of(random.standard_normal(8 * steps * front_end.hop, np.float32), front_end)[1:]
    white -= white.mean(0)
    pitches, tracks = _pitches(front_end), []
    for _ in range(_TRACKS):
        hiss, clatter = (
            white[first : first + steps] for first in random.integers(len(white) - steps, size=2)
        )
        tracks.append(hiss + _hum(random, front_end.bands) + _swell(random, steps, dt))
        tracks.append(clatter * random.uniform(0.3, 1) + _clatter(random, steps, front_end.bands, dt))
        tracks.append(_notes(random, pitches, steps, dt))
    return [track.astype(np.float32) for track in tracks]


def _hum(random: np.random.Generator, bands: int) -> np.ndarray:
    return colouring(random, bands, 6) + random.exponential(random.uniform(0, 3), bands)


def _swell(random: np.random.Generator, steps: int, dt: float) -> np.ndarray:
    knots = np.arange(0, steps + 1, max(random.uniform(0.05, 1) / dt, 1))
    heights = random.normal(0, random.choice([0, 2, 6]), len(knots))
    return np.interp(np.arange(steps), knots, heights)[:, None]


def _clatter(random: np.random.Generator, steps: int, bands: int, dt: float) -> np.ndarray:
    """Knocks and clinks over a faint hiss. Each rings in bands of its own, and dies away."""
    power, time = np.full((steps, bands), 10 ** random.uniform(-4, -1)), np.arange(steps)[:, None] * dt
    for start in random.integers(steps, size=1 + int(steps * dt * random.uniform(0.5, 6))):
        tilt = random.choice([0, 0, -3]) * np.arange(bands)  # A third of them are thumps.
        spectrum = tilt + colouring(random, bands, 8) + random.normal(0, 4, bands)
        fall = random.uniform(40, 500) * random.uniform(0.7, 1.3, bands)  # In dB a second.
        ringing = spectrum - spectrum.max() + random.normal(0, 7) - fall * time[: round(1 / dt) + 1]
        power[start : start + len(ringing)] += power_of(ringing[: steps - start])
    return 10 * np.log10(power)


def _pitches(front_end: FrontEnd) -> np.ndarray:
    """The levels of a buzz at each of `_PITCHES`."""
    time, rate = np.arange(front_end.width + front_end.hop) / front_end.sample_rate, front_end.sample_rate
    rows = []
    for pitch in _PITCHES:
        harmonics = np.arange(1, max(min(rate / 2 / pitch, 40), 2))[:, None]
        buzz = (np.sin(2 * np.pi * pitch * harmonics * time) / harmonics).sum(0)
        rows.append(levels_of(buzz.astype(np.float32), front_end)[len(time) // front_end.hop - 1])
    return np.array(rows)


def _notes(random: np.random.Generator, pitches: np.ndarray, steps: int, dt: float) -> np.ndarray:
    """Beeps, tunes and cries: sounds that hold or glide in pitch, with pauses between them."""
    levels, start = np.full((steps, pitches.shape[1]), random.uniform(-70, -40)), 0
    glide, middle = random.choice([0, 4, 12]), random.uniform(0, len(pitches))
    while start < steps:
        length = min(1 + int(random.uniform(0.08, 1) / dt), steps - start)
        course = np.linspace(0, 1, length)
        pitch = middle + random.normal(0, 8) + np.polyval(random.normal(0, glide, 3), 2 * course - 1)
        note = pitches[pitch.clip(0, len(pitches) - 1).astype(int)] + colouring(random, pitches.shape[1], 5)
        these = levels[start : start + length]
        np.maximum(these, note - random.uniform(0, 25) * course[:, None], out=these)
        start += length + int(random.exponential(0.3) / dt)
    return levels
