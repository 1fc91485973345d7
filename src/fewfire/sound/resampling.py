"""Changes the sample rate of a stream."""

import functools
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

_ZERO_CROSSINGS = 10  # On each side of the filter's centre, as in scipy's `resample_poly`.


@dataclass(frozen=True)
class Resampler:
    """Gives what `scipy.signal.resample_poly` gives for the whole stream, ten of the slower samples late."""

    source_rate: int
    target_rate: int

    @functools.cached_property
    def ratio(self) -> tuple[int, int]:
        """Up and down. The limit bounds the filter's length for rates that have no common factor."""
        return Fraction(self.target_rate, self.source_rate).limit_denominator(2**15).as_integer_ratio()

    def start(self) -> "Resampling":
        return Resampling(self)


class Resampling:
    """Output n is the sum over i of `input[i] * filter[n * down + half - i * up]`.

    The counters are Python's integers, so the outputs stay in step with the inputs for ever.
    """

    def __init__(self, resampler: Resampler) -> None:
        self._up, self._down = resampler.ratio
        self._taken = self._given = 0
        if self._up == self._down:
            return
        from scipy.signal import firwin

        self._half = _ZERO_CROSSINGS * max(resampler.ratio)
        taps = self._up * firwin(2 * self._half + 1, 1 / max(resampler.ratio), window=("kaiser", 5.0))
        # A row for each phase, with the tap of the oldest input first.
        self._phases = np.pad(taps, (0, -len(taps) % self._up)).reshape(-1, self._up).T[:, ::-1]
        self._phases = np.ascontiguousarray(self._phases, np.float32)
        self._recent = np.zeros(self._phases.shape[1], np.float32)

    def push(self, samples: np.ndarray) -> np.ndarray:
        """Takes mono samples, and gives the float32 samples that they complete."""
        if self._up == self._down:
            return np.asarray(samples, np.float32)
        joined = np.concatenate([self._recent, samples], dtype=np.float32)
        first = self._given * self._down + self._half - self._taken * self._up
        newest, phase = np.divmod(np.arange(first, len(samples) * self._up, self._down), self._up)
        windows = np.lib.stride_tricks.sliding_window_view(joined, len(self._recent))
        self._recent = joined[-len(self._recent) :].copy()
        self._taken, self._given = self._taken + len(samples), self._given + len(newest)
        parts = [np.empty(0, np.float32)]
        block = max(2**20 // len(self._recent), 1)  # Bounds the memory that the gathered windows take.
        for start in range(0, len(newest), block):
            these = slice(start, start + block)
            parts.append(np.einsum("nk,nk->n", windows[newest[these] + 1], self._phases[phase[these]]))
        return np.concatenate(parts)

    def finish(self) -> np.ndarray:
        """The last samples, as if silence followed. The stream ends with this."""
        if self._up == self._down:
            return np.empty(0, np.float32)
        missing = -(-self._taken * self._up // self._down) - self._given
        return self.push(np.zeros(len(self._recent), np.float32))[:missing]
