"""Reads audio and turns it into log-mel bands."""

import functools
import os
import struct
from fractions import Fraction
from pathlib import Path

import numpy as np

from fewfire.data._settings import MAX_STEPS, Settings

_NATIVE = "wav wave flac ogg oga opus mp3 aif aiff aifc au snd caf w64 rf64 sph"
_THROUGH_FFMPEG = "m4a aac mp4 webm wma amr 3gp mka"
SUFFIXES = frozenset(f".{name}" for name in f"{_NATIVE} {_THROUGH_FFMPEG}".split())
MAX_SAMPLES = 2**29  # Of all channels together: 90 minutes of stereo at 48 kHz.
_BLOCK = 4096  # Frames transformed at a time, which bounds memory.


def read_audio(path: Path) -> tuple[np.ndarray, int]:
    """Mono float32 samples, where 1 is full scale, and their rate."""
    import soundfile

    with open(path, "rb") as file:
        _check_complete(file.read(4096), os.fstat(file.fileno()).st_size)
    try:
        with soundfile.SoundFile(os.fsencode(path) if os.name == "posix" else path) as sound:
            _check_size(sound.frames * sound.channels)
            channels, rate = sound.read(dtype="float32", always_2d=True), sound.samplerate
    except soundfile.LibsndfileError as error:
        raise ValueError(f"cannot be read as audio: {error.error_string}") from None
    if len(channels) == 0:
        raise ValueError("holds no audio")
    if not np.isfinite(channels).all():
        raise ValueError("holds audio samples that are not finite")
    return channels.mean(axis=1), rate


def _check_size(samples: int) -> None:
    if samples > MAX_SAMPLES:
        raise ValueError(f"holds more audio samples than the limit of {MAX_SAMPLES:,}; cut it into clips")


def _check_complete(head: bytes, size: int) -> None:
    """libsndfile reads what is left of a truncated file without complaint."""
    if size == 0:
        raise ValueError("is empty")
    order = {b"RIFF": "<", b"RIFX": ">", b"FORM": ">"}.get(head[:4])
    place = 12
    while order and place + 8 <= len(head):
        name, length = struct.unpack_from(order + "4sI", head, place)
        place += 8 + length
        if name in (b"data", b"SSND"):
            if place > size and length < 0x7FFF_0000:  # A recorder that streams writes a huge length.
                raise ValueError(f"is truncated: its header promises {place:,} bytes, and it has {size:,}")
            return
        place += length % 2


def log_mel(wave: np.ndarray, rate: int, settings: Settings) -> np.ndarray:
    """`[T, bands]` levels in dB. Frame t is the window that ends with step t, so it never looks ahead."""
    from scipy.fft import rfft

    hop, width = round(settings.dt * settings.sample_rate), round(settings.window * settings.sample_rate)
    if not 100 <= rate <= 3_072_000:
        raise ValueError(f"has a sample rate of {rate} Hz, which is not that of audio")
    _check_size(len(wave) * settings.sample_rate // rate)
    if rate != settings.sample_rate:
        from scipy.signal import resample_poly

        ratio = Fraction(settings.sample_rate, rate).limit_denominator(2**15)
        wave = resample_poly(wave, ratio.numerator, ratio.denominator)
    if settings.normalize and (peak := np.abs(wave).max()) > 0:
        wave = wave / peak
    steps = max(round(len(wave) / hop), 1)
    if steps > MAX_STEPS:
        raise ValueError(f"makes {steps:,} steps, and the limit is {MAX_STEPS:,}; cut it or raise dt")
    padded = np.concatenate([np.zeros(width, np.float32), wave, np.zeros(hop, np.float32)], dtype=np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(padded, width)[hop::hop][:steps]
    window, size, filters = _analysis(
        width, settings.sample_rate, settings.bands, settings.low, settings.high
    )
    power = np.empty((steps, settings.bands), np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, steps, _BLOCK):
            spectrum = rfft(frames[start : start + _BLOCK] * window, size)
            power[start : start + _BLOCK] = (spectrum.real**2 + spectrum.imag**2) @ filters
    if not np.isfinite(power).all():
        raise ValueError(f"holds audio samples as large as {np.abs(wave).max():.3g}, where 1 is full scale")
    return 10 * np.log10(power + np.float32(10 ** (settings.floor / 10)))


@functools.lru_cache(maxsize=8)
def _analysis(
    width: int, rate: int, bands: int, low: float, high: float
) -> tuple[np.ndarray, int, np.ndarray]:
    """A Hann window scaled so that a full-scale sine peaks at 1, the FFT's size, and triangular filters."""
    window = np.hanning(width + 1)[:-1]
    size = 1 << (width - 1).bit_length()
    edges = 700 * np.expm1(np.linspace(np.log1p(low / 700), np.log1p(high / 700), bands + 2))
    frequencies = np.fft.rfftfreq(size, 1 / rate)
    filters = np.stack([np.interp(frequencies, edges[b : b + 3], [0, 1, 0]) for b in range(bands)], axis=1)
    if not filters.any(axis=0).all():
        raise ValueError(f"{bands} bands are too narrow for a window of {width} samples; lengthen the window")
    return (2 * window / window.sum()).astype(np.float32), size, filters.astype(np.float32)
