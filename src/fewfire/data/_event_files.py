"""Reads a file of events, by its extension."""

from collections.abc import Callable
from pathlib import Path

from fewfire.data import _cameras
from fewfire.data._recording import Recording

_READERS: dict[str, Callable[[Path], Recording]] = {".bin": _cameras.read_nmnist}
SUFFIXES = frozenset(_READERS)


def read_events(path: Path) -> Recording:
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        path.stat()
        raise ValueError(f"expected a file of events, ending in one of {' '.join(_READERS)}")
    return reader(path)
