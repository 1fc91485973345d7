"""From audio samples to a model's inputs, without looking ahead."""

import functools
from dataclasses import dataclass

import numpy as np

_BLOCK = 4096  # Frames transformed at a time, which bounds memory.


@dataclass(frozen=True)
class FrontEnd:
    """Log-mel bands, with one step for each `hop` samples. Full scale is 1, and silence precedes the stream.

    A step reads the last `width` samples:

        power = abs(rfft(samples * window, size)) ** 2 @ filters
        level = 10 * log10(power + 10 ** (floor / 10))
        level -= offset
        offset += adapt * (level - mean)
        input = (level - mean) / deviation

    Each band's `offset` starts at 0. With `adapt` above 0 it takes away whatever stays the same for long: the
    loudness, the colour of a microphone, and steady noise.

    With `spike` above 0, the inputs are instead the rises and then the falls of a whole number `held` for
    each band, which starts at 0:

        z = (level - floor) / (deviation * spike)
        rise, fall = max(floor(z) - held, 0), max(held - ceil(z), 0)
        held += rise - fall
    """

    sample_rate: int
    hop: int
    width: int
    bands: int
    low: float
    high: float
    floor: float
    mean: float
    deviation: float
    spike: float = 0.0
    adapt: float = 0.0

    @property
    def inputs(self) -> int:
        return self.bands * (2 if self.spike else 1)

    @property
    def dt(self) -> float:
        """The seconds in a step."""
        return self.hop / self.sample_rate

    @property
    def tables(self) -> tuple[np.ndarray, int, np.ndarray]:
        """`window`, `size` and `filters`."""
        return spectrum_tables(self.width, self.sample_rate, self.bands, self.low, self.high)

    def start(self) -> "Analysis":
        return Analysis(self)


class Analysis:
    """A front end's state, which is chiefly the samples that the next steps will read."""

    def __init__(self, front_end: FrontEnd) -> None:
        self.front_end = front_end
        self._recent = np.zeros(front_end.width, np.float32)
        self._since_step = 0
        self._offset = np.zeros(front_end.bands)
        self._held = np.zeros(front_end.bands, np.float32)

    def push(self, samples: np.ndarray) -> np.ndarray:
        """Takes mono samples, and gives the float32 `[steps, inputs]` of the steps that they complete."""
        of, levels = self.front_end, self.adapted(self.levels(samples))
        if not of.spike:
            return (levels - of.mean) / of.deviation
        return follow((levels - of.floor) / (of.deviation * of.spike), self._held)

    def levels(self, samples: np.ndarray) -> np.ndarray:
        """The first part of `push`: the `[steps, bands]` levels in dB, before the offset."""
        of = self.front_end
        joined = np.concatenate([self._recent, samples], dtype=np.float32)
        frames = np.lib.stride_tricks.sliding_window_view(joined, of.width)[
            of.hop - self._since_step :: of.hop
        ]
        self._recent = joined[-of.width :].copy()
        self._since_step = (self._since_step + len(samples)) % of.hop
        return band_levels(frames, of.tables, of.floor)

    def adapted(self, levels: np.ndarray) -> np.ndarray:
        """The second part of `push`: those levels, less the offset."""
        of = self.front_end
        if not of.adapt or len(levels) == 0:
            return levels
        from scipy.signal import lfilter

        offsets, (self._offset,) = lfilter(
            [0, of.adapt], [1, of.adapt - 1], levels - of.mean, 0, [self._offset]
        )
        return levels - offsets.astype(np.float32)


def band_levels(frames: np.ndarray, tables: tuple[np.ndarray, int, np.ndarray], floor: float) -> np.ndarray:
    """The `[steps, bands]` levels in dB of `[steps, width]` samples. The tables are `spectrum_tables`."""
    window, size, filters = tables
    power = np.empty((len(frames), filters.shape[1]), np.float32)
    for start in range(0, len(frames), _BLOCK):
        spectrum = np.fft.rfft(frames[start : start + _BLOCK] * window, size)
        power[start : start + _BLOCK] = (spectrum.real**2 + spectrum.imag**2) @ filters
    return 10 * np.log10(power + np.float32(10 ** (floor / 10)))


def follow(z: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Moves the whole numbers `held` after each row of z, and gives its rises and then its falls."""
    sent = np.empty((len(z), 2, len(held)), np.float32)
    for step, row in zip(sent, z, strict=True):
        step[:] = np.maximum([np.floor(row) - held, held - np.ceil(row)], 0)
        held += step[0] - step[1]
    return sent.reshape(len(z), 2 * len(held))


@functools.lru_cache(maxsize=8)
def spectrum_tables(
    width: int, rate: int, bands: int, low: float, high: float
) -> tuple[np.ndarray, int, np.ndarray]:
    """A Hann window scaled so that a full-scale sine peaks at 1, the FFT's size, and triangular filters.

    The size is a power of two, and the filters are `[size // 2 + 1, bands]`.
    """
    window = np.hanning(width + 1)[:-1]
    size = 1 << (width - 1).bit_length()
    edges = 700 * np.expm1(np.linspace(np.log1p(low / 700), np.log1p(high / 700), bands + 2))
    frequencies = np.fft.rfftfreq(size, 1 / rate)
    filters = np.stack([np.interp(frequencies, edges[b : b + 3], [0, 1, 0]) for b in range(bands)], axis=1)
    if not filters.any(axis=0).all():
        raise ValueError(
            f"bands = {bands} from {low:g} to {high:g} Hz are too narrow for window = {width / rate:g} s; "
            "lengthen the window, or use fewer bands"
        )
    return (2 * window / window.sum()).astype(np.float32), size, filters.astype(np.float32)
