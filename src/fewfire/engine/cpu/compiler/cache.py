"""Keeps compiled code on disk, under a hash of everything that went into it."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import platformdirs

from fewfire._atomic import replacing
from fewfire.engine.protocol import FallbackWarning

_HEADER = b"fewfire kernel 1\n"


def folder() -> Path:
    return Path(os.environ.get("FEWFIRE_CACHE") or platformdirs.user_cache_dir("fewfire"))


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under a key. A missing or damaged entry is built again."""
    path = folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        payload = stored[len(_HEADER) + hashlib.sha256().digest_size :]
        if stored == _seal(payload):
            return payload
    payload = build()
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with replacing(path) as partial:  # Processes that compile at once never see a part of an entry.
            partial.write_bytes(_seal(payload))
    except OSError as error:
        warnings.warn(
            f"fewfire cannot write to its kernel cache {path.parent} ({error.strerror}), so every run will "
            "compile again. Set FEWFIRE_CACHE to a writable folder.",
            FallbackWarning,
            stacklevel=1,
        )
    return payload


def _seal(payload: bytes) -> bytes:
    return _HEADER + hashlib.sha256(payload).digest() + payload
