"""Reads audio files."""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

_NATIVE = "wav wave flac ogg oga opus mp3 aif aiff aifc au snd caf w64 rf64 sph"
_THROUGH_FFMPEG = "m4a aac mp4 webm wma amr 3gp mka"
SUFFIXES = frozenset(f".{name}" for name in f"{_NATIVE} {_THROUGH_FFMPEG}".split())
_FFMPEG_MAGIC = (b"\x1a\x45\xdf\xa3", b"\x30\x26\xb2\x75", b"#!AMR")  # Matroska, Windows Media, AMR
_BLOCK = 2**16  # Frames read at a time, so that a stream of unknown length stops at the limit below.
_UNKNOWN_LENGTH = 2**62  # libsndfile reports at least this many frames for such a stream.
_STREAMED_SIZE = 0x7FFF_0000  # A recorder that cannot go back to its header writes at least this size there.
# A container's duration includes the codec's padding, so a whole file may fall short by a share and a time.
_LEAST_SHARE, _PADDING_SECONDS = 0.98, 0.15
MAX_SAMPLES = 2**29  # Of all channels together: 90 minutes of stereo at 48 kHz.

Block = tuple[np.ndarray, int]  # Samples and their rate.


def read_audio(path: Path) -> tuple[np.ndarray, int]:
    """Mono float32 samples, where 1 is full scale, and their rate."""
    blocks, rates = zip(*read_blocks(path, check_size), strict=True)
    return np.concatenate(blocks), rates[0]


def read_blocks(path: Path, check: Callable[[int], None] = lambda samples: None) -> Iterator[Block]:
    """The same in pieces, for a file of any length. `check` is told how many samples it holds at least."""
    import soundfile

    with open(path, "rb") as file:
        head = file.read(4096)
    if not head:
        raise ValueError("is empty")
    needs_ffmpeg = head[4:8] == b"ftyp" or head.startswith(_FFMPEG_MAGIC) or path.suffix.lower() == ".aac"
    samples = 0
    try:
        for channels, rate in _read_with_ffmpeg(path) if needs_ffmpeg else _read_natively(path, head, check):
            check(samples := samples + channels.size)
            check_rate(rate)
            if not (np.abs(channels) <= 2**32).all():
                raise ValueError("holds audio samples that are not finite, or far beyond full scale")
            yield channels.mean(axis=1), rate
    except soundfile.LibsndfileError as error:
        raise ValueError(f"is truncated, damaged or not audio: {error.error_string}") from None
    except TypeError:  # soundfile asks for the rate of a .raw file.
        raise ValueError("has no header that describes its audio; convert it to WAV") from None
    if samples == 0:
        raise ValueError("holds no audio")


def _read_natively(path: Path, head: bytes, check: Callable[[int], None]) -> Iterator[Block]:
    import soundfile

    with soundfile.SoundFile(os.fsencode(path) if os.name == "posix" else path) as sound:
        if sound.frames < _UNKNOWN_LENGTH:
            check(sound.frames * sound.channels)
        frames, is_full = 0, True
        while is_full:
            block = sound.read(_BLOCK, dtype="float32", always_2d=True)
            frames, is_full = frames + len(block), len(block) == _BLOCK
            yield block, sound.samplerate
        _check_complete(sound, frames, head)


def check_rate(rate: int) -> None:
    if not 100 <= rate <= 3_072_000:
        raise ValueError(f"has a sample rate of {rate} Hz, which is not that of audio")


def check_size(samples: int) -> None:
    if samples > MAX_SAMPLES:
        raise ValueError(f"holds more audio samples than the limit of {MAX_SAMPLES:,}; cut it into clips")


def _check_complete(sound: Any, frames: int, head: bytes) -> None:
    """libsndfile reads what is left of a truncated file, and complains only in its log."""
    sizes = re.findall(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)", sound.extra_info)
    counted = re.search(rb"sample_count -i (\d+)", head) if sound.format == "NIST" else None
    if (
        any(int(found) < int(promised) < _STREAMED_SIZE for promised, found in sizes)
        or "lacks an end-of-stream" in sound.extra_info
        or (counted and frames < int(counted[1]))
        or (
            frames < sound.frames < _UNKNOWN_LENGTH
            and (sound.format != "MP3" or re.search(b"Xing|Info", head))
        )
    ):
        raise ValueError(f"is truncated: it ends after {frames / sound.samplerate:.3g} s")


def _read_with_ffmpeg(path: Path) -> Iterator[Block]:
    try:
        import av
    except ImportError:
        raise ImportError(f"{path} needs a decoder: pip install 'fewfire[audio]'") from None
    count = 0
    try:
        # Without protocols, a playlist in disguise cannot make FFmpeg open anything else.
        with (
            open(path, "rb") as file,
            av.open(file, "r", options={"protocol_whitelist": "none"}) as container,
        ):
            if not container.streams.audio:
                raise ValueError("holds no audio")
            stream = container.streams.audio[0]
            convert, rate = av.AudioResampler("flt", rate=stream.rate or None), stream.rate
            for frame in itertools.chain(container.decode(stream), [None]):
                for part in convert.resample(frame):
                    count += part.samples
                    yield part.to_ndarray().reshape(part.samples, -1).mean(axis=1, keepdims=True), rate
            # The duration of a bare stream is only an estimate, and a film's is that of its longest stream.
            exact = container.format.name not in ("aac", "amr") and len(container.streams) == 1
            least = _LEAST_SHARE * (container.duration or 0) / av.time_base - _PADDING_SECONDS
            if exact and rate and count / rate < least:
                raise ValueError(f"is truncated: it ends after {count / rate:.3g} s")
    except av.FFmpegError as error:
        raise ValueError(f"is truncated, damaged or not audio: {error.strerror}") from None
