"""Sound to validate and test on: minutes of real samples, mixed and then analysed as a live stream is."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fewfire.data.encoding.store import Store
from fewfire.sound import FrontEnd
from fewfire.tasks import Spot

_WORDS_A_STREAM = 100  # About three minutes.
_PAUSE = (0.8, 1.8)  # Seconds between words, such that a report can belong to only one.
_NOISE_SECONDS = 180
_SPREAD = 10.0  # A stream is up to so many dB louder or softer than the typical word.
_SPEEDS = (0.85, 1.15)  # A short recording of noise is repeated, but never at the same speed.
_FADE = 0.01  # Seconds. A clip that began or ended abruptly would click.

Stream = tuple[np.ndarray, np.ndarray]  # Levels and targets.


def with_words(words: Store, labels: np.ndarray, mixer: "Mixer", keywords: int) -> Iterator[Stream]:
    """Streams that hold each word once, in a random order. A row has its samples, and its start and end."""
    hop, dt, random = mixer.front_end.hop, mixer.dt, mixer.random
    for indices in np.array_split(random.permutation(len(labels)), math.ceil(len(labels) / _WORDS_A_STREAM)):
        placed, marks, at = [], [], 0
        for index in indices:
            wave, (start, end) = words[index]
            at += max(round(random.uniform(*_PAUSE) / dt), start)
            spoken = slice(max(start - 1, 0) * hop, end * hop)
            placed.append(((at - start) * hop, _faded(wave, spoken, mixer.front_end.sample_rate)))
            at += end - start
            marks.append((at, labels[index]))
        steps = at + math.ceil(_PAUSE[1] / dt)
        speech = np.zeros(steps * hop, np.float32)
        for first, wave in placed:
            speech[first : first + len(wave)] += wave
        yield mixer.levels(speech), Spot.targets(steps, marks, keywords, dt)


def noise_alone(count: int, mixer: "Mixer", keywords: int) -> Iterator[Stream]:
    steps = math.ceil(_NOISE_SECONDS / mixer.dt)
    for _ in range(count):
        levels = mixer.levels(np.zeros(steps * mixer.front_end.hop, np.float32))
        yield levels, Spot.targets(steps, [], keywords, mixer.dt)


def _faded(wave: np.ndarray, spoken: slice, rate: int) -> np.ndarray:
    """With a mean square of 1 where the word is spoken."""
    wave = wave - wave.mean()
    edge = np.minimum(np.arange(1, len(wave) + 1, dtype=np.float32) / np.float32(_FADE * rate), 1)
    return _unit(wave, wave[spoken]) * edge * edge[::-1]


def _unit(wave: np.ndarray, measured: np.ndarray) -> np.ndarray:
    return wave / np.float32(np.sqrt(np.square(measured, dtype=np.float64).mean()) or 1)


class Mixer:
    """Puts noise `snr` dB below words whose mean square is 1. The recordings of noise take turns."""

    def __init__(
        self, front_end: FrontEnd, background: Sequence[np.ndarray], snr: float, loudness: float, seed: int
    ) -> None:
        self.front_end, self.dt = front_end, front_end.dt
        self.random = np.random.default_rng(seed)
        self._background, self._snr, self._loudness, self._turn = background, snr, loudness, 0

    def levels(self, speech: np.ndarray) -> np.ndarray:
        noise = self._noise(len(speech))
        mixed = speech + _unit(noise, noise) * np.float32(10 ** (-self._snr / 20))
        # The bands of a Hann window that peaks at 1 add up to about three times the mean square.
        gain = 10 ** ((self._loudness + self.random.uniform(-_SPREAD, _SPREAD)) / 20) / math.sqrt(3)
        return self.front_end.start().levels(mixed * np.float32(gain))

    def _noise(self, samples: int) -> np.ndarray:
        from scipy.signal import lfilter, resample_poly

        if not self._background:  # A hiss, from white to a rumble.
            return lfilter([1], [1, -self.random.uniform(0, 0.98)], self.random.standard_normal(samples))
        parts: list[np.ndarray] = []
        while (missing := samples - sum(map(len, parts))) > 0:
            wave, self._turn = self._background[self._turn % len(self._background)], self._turn + 1
            first = self.random.integers(max(len(wave) - missing, 0) + 1)
            part = wave[first : first + missing]
            part = resample_poly(part - part.mean(), round(100 * self.random.uniform(*_SPEEDS)), 100)
            parts.append(_unit(part, part))
        return np.concatenate(parts)[:samples]
