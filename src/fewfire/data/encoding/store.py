"""Holds encoded samples compactly: in memory while they are few, and in a mapped file beyond that."""

from __future__ import annotations

import io
import multiprocessing.context
import multiprocessing.reduction
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from fewfire.data._files import scratch_file
from fewfire.data._settings import Settings
from fewfire.data._sparse import Sparse, float_type

MEMORY_LIMIT = 2**29  # Bytes. A mapped file costs a write to disk, but the system can then page it out.


def narrow_events(sample: Sparse, inputs: int) -> tuple[np.ndarray, ...]:
    """A row for events, at four bytes an entry for all but the largest sensors and for real values."""
    units = sample.units.astype(np.uint16 if inputs <= 2**16 else np.uint32)
    if sample.values.dtype.kind == "f":
        return sample.offsets, units, sample.values.astype(float_type())
    if (most := sample.values.max(initial=0)) >= 2**16:
        raise ValueError(f"one unit has {most:,} events in a step, and the limit is 65,535; lower dt")
    return sample.offsets, units, sample.values.astype(np.uint16)


def steps_of(stored: tuple[np.ndarray, ...], settings: Settings) -> int:
    if settings.frames:
        return settings.frames
    return len(stored[0]) // settings.frame if settings.frame else len(stored[0]) - 1


class Store:
    """Rows that each hold the same number of vectors.

    One buffer holds them all, so that the workers of a loader share it. Its file has no name and goes with
    the process, so nothing is kept that could go stale.
    """

    def __init__(self, rows: Iterable[tuple[np.ndarray, ...]]) -> None:
        self._types: list[tuple[np.dtype[Any], ...]] = []
        self._file: IO[bytes] | None = None
        memory, spans = io.BytesIO(), []
        for row in rows:
            sink = self._file or memory
            self._types.append(tuple(vector.dtype for vector in row))
            for vector in row:
                spans.append((sink.tell(), vector.size, vector.itemsize))
                # Padding keeps the next one aligned.
                sink.write(vector.tobytes() + bytes(-vector.nbytes % 8))
            if sink is memory and memory.tell() > MEMORY_LIMIT:
                self._own(scratch_file()).write(memory.getbuffer())
                memory = io.BytesIO()
        self._spans = np.array(spans, np.int64).reshape(-1, len(self._types[0]) if spans else 1, 3)
        self._open(memory.getvalue())

    def _own(self, file: IO[bytes]) -> IO[bytes]:
        self._file = file
        weakref.finalize(self, file.close)
        return file

    def _open(self, contents: bytes) -> None:
        if self._file:
            self._file.flush()
        self._buffer: Any = np.memmap(self._file, np.uint8, "r").data if self._file else contents
        self.bytes = np.frombuffer(self._buffer, np.uint8)

    def __getitem__(self, row: int) -> tuple[np.ndarray, ...]:
        spans = zip(self._types[row], self._spans[row].tolist(), strict=True)
        return tuple(np.frombuffer(self._buffer, dtype, size, start) for dtype, (start, size, _) in spans)

    def places(self, rows: Sequence[int]) -> list[list[list[int]]]:
        """For each vector of each row: its start in `bytes`, its size, and the bytes of an item."""
        return self._spans.take(rows, axis=0).tolist()

    def __getstate__(self) -> tuple[Any, ...]:
        if self._file and os.name == "posix" and multiprocessing.context.get_spawning_popen():
            return self._types, self._spans, b"", multiprocessing.reduction.DupFd(self._file.fileno())
        return self._types, self._spans, bytes(self._buffer), None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._types, self._spans, contents, handle = state
        self._file = self._own(os.fdopen(handle.detach(), "rb")) if handle else None
        self._open(contents)
