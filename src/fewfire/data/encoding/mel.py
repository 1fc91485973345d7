"""Turns audio into log-mel bands."""

import dataclasses
from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from fewfire.data._settings import MAX_STEPS, Settings
from fewfire.data.formats.audio import check_size
from fewfire.sound import band_levels, spectrum_tables

_MARGIN = 0.02  # Seconds that trimming leaves at each end. More keeps a softer onset, and more silence.
# In a noisy clip no step is `trim` dB below the loudest. So the quietest fifth of a clip is taken for its
# background, and a step must have four times that power (6 dB), unless it is within 10 dB of the loudest.
# A clip of less than 0.8 s may be all word, and its quietest fifth a consonant.
_BACKGROUND, _ABOVE_BACKGROUND, _ALWAYS_KEPT, _LONG_ENOUGH = 0.2, 4.0, 0.1, 0.8
_DIFFERENCE_GAINS = 2.0, 0.75  # In speech at steps of 20 ms, these make both about as large as the levels.


def log_mel(wave: np.ndarray, rate: int, settings: Settings) -> np.ndarray:
    """`[T, bands]` levels in dB. Frame t is the window that ends with step t, so it never looks ahead."""
    tables = analysis_of(settings)
    hop, width = round(settings.dt * settings.sample_rate), len(tables[0])
    check_size(len(wave) * settings.sample_rate // rate)
    if rate != settings.sample_rate:
        from scipy.signal import resample_poly

        ratio = Fraction(settings.sample_rate, rate).limit_denominator(2**15)
        wave = resample_poly(wave, ratio.numerator, ratio.denominator)
    if settings.normalize and (peak := np.abs(wave).max()) > 0:
        wave = wave / peak
    steps = max(round(len(wave) / hop), 1)
    if steps > MAX_STEPS:
        raise ValueError(f"makes {steps:,} steps, and the limit is {MAX_STEPS:,}; cut it or raise dt")
    hop = min(hop, len(wave) + width)  # Any longer step ends in the same silence, and only costs memory.
    padded = np.concatenate([np.zeros(width, np.float32), wave, np.zeros(hop, np.float32)], dtype=np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(padded, width)[hop::hop][:steps]
    return band_levels(frames, tables, settings.floor)


def trimmed(levels: np.ndarray, settings: Settings) -> np.ndarray:
    """Without the steps at either end that are `trim` dB below the loudest, or that are only background."""
    if not settings.trim:
        return levels
    # The floor would add up over the bands, and make silence pass for a soft sound.
    power = (10 ** (levels.astype(np.float64) / 10) - 10 ** (settings.floor / 10)).clip(0).sum(1)
    least = power.max() * 10 ** (-settings.trim / 10)
    if len(levels) * settings.dt >= _LONG_ENOUGH:
        least = max(
            least, min(_ABOVE_BACKGROUND * np.quantile(power, _BACKGROUND), _ALWAYS_KEPT * power.max())
        )
    loud = np.flatnonzero(power >= least)
    if settings.pause:
        loud = strongest_sound(power, loud, settings.pause, settings.dt)
    margin = round(_MARGIN / settings.dt)
    return levels[max(loud[0] - margin, 0) : loud[-1] + margin + 1]


def strongest_sound(power: np.ndarray, loud: np.ndarray, pause: float, dt: float) -> np.ndarray:
    """Divides the steps `loud` wherever `pause` seconds lie between two, and gives the strongest part."""
    sounds = np.split(loud, np.flatnonzero((np.diff(loud) - 1) * dt >= pause) + 1)
    return max(sounds, key=lambda steps: np.sqrt(power[steps]).sum())  # By power, a click could win.


def in_frames(levels: np.ndarray, frames: int) -> np.ndarray:
    """So many rows, read at even distances by linear interpolation, as augmentation reads them."""
    return rows_at(levels, (np.arange(frames) + 0.5) * (len(levels) / frames) - 0.5)


def rows_at(levels: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Interpolates between rows. Beyond either end, that end's row is repeated."""
    times = times.clip(0, len(levels) - 1)
    before = times.astype(np.int64)
    late, after = (times - before).astype(np.float32)[:, None], np.minimum(before + 1, len(levels) - 1)
    return levels[before] + late * (levels[after] - levels[before])


def centered(levels: np.ndarray, lengths: Sequence[int], settings: Settings) -> np.ndarray:
    """With `center`, each clip at the data's mean level. The clips' rows follow one another."""
    if not settings.center:
        return levels
    totals = np.add.reduceat(levels.mean(1, dtype=np.float64), np.cumsum([0, *lengths[:-1]]))
    return levels + np.repeat(settings.mean - totals / lengths, lengths).astype(np.float32)[:, None]


def fit_levels(clips: Iterable[np.ndarray], settings: Settings) -> Settings:
    """One mean and deviation over all bands and frames of the training data."""
    count, total, squares = 0, 0.0, 0.0
    for clip in clips:
        levels = clip.astype(np.float64)
        count, total, squares = count + len(levels), total + levels.sum(), squares + np.square(levels).sum()
    if count == 0:
        raise ValueError("there are no training recordings to fit the mean and deviation on")
    deviation = max(squares / count - (total / count) ** 2, 0) ** 0.5
    if deviation < 0.01:
        raise ValueError(
            f"the training recordings are silent: nothing rises above floor = {settings.floor} dB in the "
            f"window = {settings.window:g} s that ends each step of dt = {settings.dt:g} s"
        )
    return dataclasses.replace(settings, mean=round(total / count, 4), deviation=round(deviation, 4))


def with_differences(rows: np.ndarray, lengths: Sequence[int], order: int) -> np.ndarray:
    """Each row, followed by its change since the row before, and by the change of that, up to this order.

    A microphone or a room adds a constant to a band's level, which these changes do not hold. The clips' rows
    follow one another, and a clip's first row has no change.
    """
    parts = [rows]
    for gain in _DIFFERENCE_GAINS[:order]:
        parts.append(gain * np.diff(parts[-1], axis=0, prepend=parts[-1][:1]))
        parts[-1][np.cumsum(lengths[:-1], dtype=np.int64)] = 0
    return np.concatenate(parts, axis=1) if order else rows


def analysis_of(settings: Settings) -> tuple[np.ndarray, int, np.ndarray]:
    width = round(settings.window * settings.sample_rate)
    return spectrum_tables(width, settings.sample_rate, settings.bands, settings.low, settings.high)
