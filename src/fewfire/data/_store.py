"""Holds encoded samples compactly: in memory while they are few, and in a mapped file beyond that."""

from __future__ import annotations

import io
import os
import tempfile
import weakref
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
import platformdirs

MEMORY_LIMIT = 2**29


class Store:
    """Rows of vectors, where each column has one type.

    One buffer holds them all, so that the workers of a loader share it. Its file belongs to this process and
    goes with it: nothing is kept that could go stale.
    """

    def __init__(self, rows: Iterable[tuple[np.ndarray, ...]]) -> None:
        self._types: list[np.dtype[Any]] = []
        self._path: str | None = None
        memory = io.BytesIO()
        sink: IO[bytes] = memory
        spans = []
        try:
            for row in rows:
                self._types = [vector.dtype for vector in row]
                for vector in row:
                    spans.append((sink.tell(), vector.size))
                    sink.write(vector.tobytes() + bytes(-vector.nbytes % 8))
                if sink is memory and sink.tell() > MEMORY_LIMIT:
                    sink = self._open_file()
                    sink.write(memory.getbuffer())
                    memory = io.BytesIO()
        finally:
            if sink is not memory:
                sink.close()
        self._spans = np.array(spans, np.int64).reshape(-1, len(self._types) or 1, 2)
        self._buffer = np.frombuffer(memory.getvalue(), np.uint8)
        self._map()

    def _open_file(self) -> IO[bytes]:
        # The temporary folder is often in memory, which would defeat the purpose.
        try:
            folder = platformdirs.user_cache_path("fewfire", ensure_exists=True)
            handle, self._path = tempfile.mkstemp(".samples", dir=folder)
        except OSError:
            handle, self._path = tempfile.mkstemp(".samples")
        weakref.finalize(self, _remove, self._path, os.getpid())
        return os.fdopen(handle, "wb")

    def _map(self) -> None:
        if self._path:
            self._buffer = np.asarray(np.memmap(self._path, np.uint8, "r"))
        self._buffer.flags.writeable = False

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, row: int) -> tuple[np.ndarray, ...]:
        spans = zip(self._types, self._spans[row].tolist(), strict=True)
        return tuple(np.frombuffer(self._buffer, dtype, size, start) for dtype, (start, size) in spans)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | ({"_buffer": None} if self._path else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._map()


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        try:
            os.unlink(path)
        except OSError:
            return
