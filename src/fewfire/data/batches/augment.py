"""Random changes to training samples. A batch is changed at once, but no sample depends on the others."""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np

from fewfire.data import _kernels
from fewfire.data._kernels import ONE, EventChange, LevelChange, Place, Timing
from fewfire.data._settings import MAX_STEPS, Settings, grid_of
from fewfire.data._sparse import Sparse
from fewfire.data.encoding import mel
from fewfire.data.encoding.store import Store

Draws = list[float]
_NEPERS = math.log(10) / 10  # The natural logarithm of the power ratio that is 1 dB.
_RIPPLES = 4  # In a random filter. Finer ones would move the peaks that tell one vowel from another.


def draws_for(seed: int, epoch: int, name: str) -> Draws:
    """Twelve numbers, uniform on [0, 1). A hash costs a tenth of seeding a generator."""
    text = f"{seed} {epoch} {name}".encode(errors="surrogateescape")
    return [word / ONE for word in struct.unpack("<12I", hashlib.blake2b(text, digest_size=48).digest())]


def augment_events(
    store: Store, rows: Sequence[int], settings: Settings, draws: Sequence[Draws]
) -> tuple[Sparse, list[int]]:
    """The lists of a padded batch, and each sample's length."""
    places = store.places(rows)
    if any(item_bytes == 8 for _, _, (_, _, item_bytes) in places):  # The kernel has no doubles.
        store = Store((*store[row][:2], store[row][2].astype(np.float32)) for row in rows)
        return augment_events(store, range(len(rows)), settings, draws)
    grid, reach, samples = grid_of(settings), int(settings.jitter), []
    for row, stored, (shift, stretch, x, y, noise, seed, *_) in zip(rows, places, draws, strict=True):
        offsets, units, values = map(Place._make, stored)
        # Real values may add up to anything, even to less than 0, so each counts as one event.
        events = int(store[row][2].sum()) if settings.noise and values.item_bytes == 2 else values.size
        dx, dy = (
            int(d * (2 * reach + 1)) - reach if side > 1 else 0 for d, side in ((x, grid[0]), (y, grid[1]))
        )
        timing, added = (
            _timing(offsets.size - 1, settings, shift, stretch),
            int(noise * settings.noise * events),
        )
        samples.append(EventChange(offsets, units, values, timing, dx, dy, added, int(seed * ONE)))
    return _kernels.warp_events(store.bytes, samples, grid, settings.drop), [s.timing.steps for s in samples]


def augment_levels(
    store: Store, rows: Sequence[int], settings: Settings, draws: Sequence[Draws]
) -> tuple[np.ndarray, list[int]]:
    """Changes levels in dB much as the same change to the sound would. The clips' rows follow one another."""
    clips = []
    for (stored,), (shift, stretch, jitter, *_) in zip(store.places(rows), draws, strict=True):
        place, (bands, part) = Place._make(stored), divmod(int((1 - 2 * jitter) * settings.jitter * ONE), ONE)
        clips.append(
            LevelChange(place, _timing(place.size // settings.bands, settings, shift, stretch), bands, part)
        )
    levels, lengths = (
        _kernels.warp_levels(store.bytes, clips, settings.bands),
        [c.timing.steps for c in clips],
    )
    if settings.colour:
        levels = _filtered(levels, lengths, settings, draws)
    if settings.gain or settings.noise:
        levels = _mixed(levels, lengths, settings, draws)
    rest = levels = mel.centered(levels, lengths, settings)
    for steps, (*_, step_share, band_share, step_place, band_place, _) in zip(lengths, draws, strict=True):
        clip, rest = rest[:steps], rest[steps:]
        clip[_run(steps, step_share * settings.drop, step_place)] = settings.mean
        clip[:, _run(settings.bands, band_share * settings.drop, band_place)] = settings.mean
    return levels, lengths


def _filtered(
    levels: np.ndarray, lengths: list[int], settings: Settings, draws: Sequence[Draws]
) -> np.ndarray:
    """As heard through another microphone or room, whose response is a sum of slow cosines over the bands."""
    # Each byte of a clip's last draw is the height of one cosine.
    heights = (np.array(draws)[:, -1:] * 256.0 ** np.arange(_RIPPLES) % 1 * 2 - 1) * settings.colour / 2
    ripples = np.cos(
        np.pi * np.outer(np.arange(1, _RIPPLES + 1), np.arange(settings.bands) + 0.5) / settings.bands
    )
    gains = np.exp((heights[:, :, None] * ripples).sum(1) * _NEPERS).astype(np.float32)
    silence = np.exp(np.float32(settings.floor) * _NEPERS)
    power = np.maximum(np.exp(levels * _NEPERS) - silence, 0)
    return np.log(power * np.repeat(gains, lengths, 0) + silence) / _NEPERS


def _mixed(levels: np.ndarray, lengths: list[int], settings: Settings, draws: Sequence[Draws]) -> np.ndarray:
    """With coloured noise added, and then louder or softer."""
    gain, noise, colour, seed = np.array(draws).T[3:7]
    # From the lowest band to the highest, the noise's power changes by a factor of e**-3 to e**1.
    spectra = np.exp((4 * colour - 3)[:, None] * (np.arange(settings.bands) / settings.bands))
    share = (noise**2 * settings.noise) ** 2  # Squared once for mostly light noise, and once for power.
    spectra *= (share / (spectra.sum(1) * lengths))[:, None]
    silence = np.exp(np.float32(settings.floor) * _NEPERS)
    power = np.maximum(np.exp(levels * _NEPERS) - silence, 0)
    _kernels.mix_noise(
        power, lengths, spectra, np.exp((2 * gain - 1) * (settings.gain * _NEPERS)), seed * ONE
    )
    return np.log(power + silence) / _NEPERS


def _run(extent: int, share: float, place: float) -> slice:
    length = round(share * extent)
    start = int(place * (extent - length + 1))
    return slice(start, start + length)


def _timing(steps: int, settings: Settings, shift: float, stretch: float) -> Timing:
    """The one under which: new time = scale * old time + delay."""
    scale = 1 + (2 * stretch - 1) * settings.stretch
    delay = (2 * shift - 1) * min(settings.shift / settings.dt, steps * scale / 2)
    if settings.frames:
        # The frames cover a window of the recording, which is stretched about its middle.
        start = (steps - steps / scale) / 2 - delay / scale
        return Timing(settings.frames, round(start * ONE), round(steps / scale / settings.frames * ONE))
    # Samples of a fixed length keep their own, which for a window is less than the recording's `steps`.
    new_steps = steps if settings.steps else min(max(math.ceil(steps * scale + delay), 1), MAX_STEPS)
    return Timing(new_steps, round(-delay / scale * ONE), round(ONE / scale))
