"""Reads 16-bit audio from a pipe, giving each piece as soon as it arrives."""

import io
import stat
import sys
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fewfire.data._files import naming
from fewfire.data.formats import audio
from fewfire.data.formats.audio import Block

_RAW_SUFFIXES = (".raw", ".pcm")
_CODED = {b"fLaC": "FLAC", b"OggS": "Ogg", b"ID3\x03": "MP3", b"ID3\x04": "MP3", b"FORM": "AIFF"}
_MOST_BYTES = 2**17
_CONVERT = "convert it, as with `ffmpeg -i FILE -f s16le -ac 1 -ar RATE -`"


def read_live(source: str | Path, raw_rate: int) -> Iterator[Block]:
    """The blocks of an audio file, or of a pipe, of which "-" is the standard input.

    A pipe or a .raw file holds 16-bit WAV, or else bare mono samples at `raw_rate`, with the low byte first.
    """
    path = Path(source).expanduser()
    with naming("the standard input" if source == "-" else path):
        if source == "-":
            if sys.stdin is None or sys.stdin.isatty():
                raise ValueError("is no pipe; pipe audio into it, or name a file")
            yield from _from_pipe(sys.stdin.buffer, raw_rate)  # type: ignore[arg-type]
        elif stat.S_ISREG(path.stat().st_mode) and path.suffix.lower() not in _RAW_SUFFIXES:
            yield from audio.read_blocks(path)
        else:
            with open(path, "rb") as pipe:
                yield from _from_pipe(pipe, raw_rate)


def _from_pipe(pipe: io.BufferedReader, rate: int) -> Iterator[Block]:
    head, channels = pipe.peek(4)[:4], 1
    if not head:
        raise ValueError("holds no audio")
    if head in _CODED:
        raise ValueError(
            f"holds {_CODED[head]}, and a pipe takes 16-bit samples; name the file, or {_CONVERT}"
        )
    if head == b"RIFF":
        rate, channels = _read_header(pipe)
    audio.check_rate(rate)
    waiting = b""
    while arrived := pipe.read1(_MOST_BYTES):
        waiting += arrived
        frames = len(waiting) // (2 * channels)  # A pipe may end a piece in the middle of a sample.
        samples = np.frombuffer(waiting, "<i2", frames * channels).reshape(frames, channels)
        waiting = waiting[2 * channels * frames :]
        yield samples.mean(1, dtype=np.float32) / 2**15, rate


def _read_header(pipe: io.BufferedReader) -> tuple[int, int]:
    """The rate and the channels. The length is of no use, since a recorder cannot know it."""
    try:
        with wave.open(pipe) as header:
            channels, sample_bytes, rate, *_ = header.getparams()
    except (wave.Error, EOFError, RuntimeError):
        sample_bytes = 0
    if sample_bytes != 2:
        raise ValueError(f"holds WAV that is not plain 16-bit samples; name the file, or {_CONVERT}")
    return rate, channels
