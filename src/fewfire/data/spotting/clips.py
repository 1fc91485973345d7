"""Reads words and noise, and finds where in its clip a word lies."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewfire.data._files import naming
from fewfire.data.encoding import mel
from fewfire.data.formats import audio
from fewfire.sound import FrontEnd, Resampler

NEPERS = np.float32(np.log(10) / 10)  # The natural logarithm of the power ratio that is 1 dB.
_OWN_FLOOR = -140.0  # Below the rounding of 16 bits, so that making a word louder lifts no floor with it.
# A word is the loudest run of steps that are within 30 dB of the peak, and have four times the power of the
# clip's quietest fifth unless they are within 10 dB. A pause of a quarter of a second ends it, which is
# longer than the silence before the t of "left".
_BELOW_PEAK, _BACKGROUND, _ABOVE_BACKGROUND, _ALWAYS_KEPT, _PAUSE = 1e-3, 0.2, 4.0, 0.1, 0.25
_MARGIN = 0.4  # Seconds of its clip that a word keeps on each side.
LONGEST_WORD = 3.0  # Seconds. Longer speech is no keyword, and is cut into pieces to serve as other words.


class Word(NamedTuple):
    """A clip's samples and their `[steps, bands]` levels in dB. The word fills steps `start` to `end`."""

    wave: np.ndarray
    levels: np.ndarray
    start: int
    end: int


def read_wave(path: Path, rate: int) -> np.ndarray:
    with naming(path):
        wave, own_rate = audio.read_audio(path)
        audio.check_size(len(wave) * rate // own_rate)
    resampling = Resampler(own_rate, rate).start()
    return np.concatenate([resampling.push(wave), resampling.finish()])


def levels_of(wave: np.ndarray, front_end: FrontEnd) -> np.ndarray:
    """Of every sample, with silence to fill the last step, and without the front end's floor."""
    filled = np.concatenate([wave, np.zeros(-len(wave) % front_end.hop, np.float32)])
    return dataclasses.replace(front_end, floor=_OWN_FLOOR).start().levels(filled)


def power_of(levels: np.ndarray) -> np.ndarray:
    return np.exp(levels * NEPERS)


def words_in(wave: np.ndarray, front_end: FrontEnd, is_keyword: bool) -> Iterator[Word]:
    """The one word of a clip, or the pieces of other speech. Digital silence has none."""
    hop, dt = front_end.hop, front_end.dt
    pieces = 1 if is_keyword else -(-len(wave) // round(LONGEST_WORD * front_end.sample_rate))
    for piece in np.array_split(wave, pieces):
        if np.ptp(piece) > 0:
            levels = levels_of(piece, front_end)
            start, end = _extent(power_of(levels).sum(1), dt)
            first, last = max(start - round(_MARGIN / dt), 0), end + round(_MARGIN / dt)
            yield Word(piece[first * hop : last * hop], levels[first:last], start - first, end - first)


def _extent(power: np.ndarray, dt: float) -> tuple[int, int]:
    background = _ABOVE_BACKGROUND * np.sort(power)[int(_BACKGROUND * len(power))]
    least = max(_BELOW_PEAK * power.max(), min(background, _ALWAYS_KEPT * power.max()))
    word = mel.strongest_sound(power, np.flatnonzero(power >= least), _PAUSE, dt)
    return int(word[0]), int(word[-1]) + 1
