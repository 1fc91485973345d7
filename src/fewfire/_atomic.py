"""Writes a file whole or not at all."""

import contextlib
import os
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import Path

UNFINISHED = ".*.partial"  # What a process that is killed while it writes leaves in the folder.
_RETRIES, _RETRY_SECONDS = 50, 0.1


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a name to write to, which then becomes `path`.

    After a crash or a full disk, and to any process that reads meanwhile, `path` holds its old content or
    the new, never a part. Several processes may write it at once.
    """
    partial = path.with_name(UNFINISHED.replace("*", secrets.token_hex(8)))
    try:
        yield partial
        _sync(partial, os.O_RDWR)
        _replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    with contextlib.suppress(OSError):  # This makes the new name durable, where a folder can be opened.
        _sync(path.parent, os.O_RDONLY)


def write_atomically(path: Path, content: bytes | str) -> None:
    try:
        with replacing(path) as partial:
            partial.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}. What was saved before is intact") from error


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses while either file is open or mapped, as by a reader of the run or a virus scanner."""
    for _ in range(_RETRIES if sys.platform == "win32" else 0):
        with contextlib.suppress(PermissionError):
            return os.replace(partial, path)
        time.sleep(_RETRY_SECONDS)
    os.replace(partial, path)


def _sync(path: Path, access: int) -> None:
    descriptor = os.open(path, access)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
