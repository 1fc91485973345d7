"""The folder of a run: its files, and the rules that keep it from being overwritten."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from fewfire._atomic import UNFINISHED

MODEL = "model.safetensors"
STATE = "resume.safetensors"
MEMORY = "exemplars.safetensors"
RECIPE = "recipe.toml"
METRICS = "metrics.json"
REPORT = "report.html"
TENSORBOARD = "tensorboard"
_FILES = (STATE, MODEL, MEMORY, RECIPE, METRICS, REPORT)


def named(out: str | os.PathLike[str]) -> Path:
    if not os.fspath(out):  # Path would read it as the current folder.
        raise ValueError("expected the name of a folder for the run, got an empty one")
    return Path(out).expanduser()


def numbered(first: Path, latest: bool = False) -> Path:
    """The first of NAME, NAME-2, NAME-3, ... that is new, or with `latest` the one before it."""
    previous = first
    for number in itertools.count(1):
        folder = first if number == 1 else first.with_name(f"{first.name}-{number}")
        if not os.path.lexists(folder):
            break
        previous = folder
    return previous if latest else folder


def check_free(folder: Path, resumable: bool = True) -> None:
    """Raises unless a new run can go into `folder` without replacing anything."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise NotADirectoryError(f"cannot put a run in {folder}: {existing} is a file")
    if not os.access(existing, os.W_OK):
        raise PermissionError(f"cannot put a run in {folder}: {existing} is not writable")
    if found := next((name for name in _FILES if (folder / name).exists()), None):
        what = "a run; continue it with --resume, or" if resumable and found == STATE else f"{found};"
        raise FileExistsError(f"{folder} already holds {what} choose another folder with --out")


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Creates the folder and keeps other runs out of it. The claim ends with the process, however it dies."""
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise BlockingIOError(f"another process is training in {folder}") from None
    try:
        for leftover in folder.glob(UNFINISHED):  # Of a run that was killed.
            leftover.unlink()
        yield
    finally:
        lock.release()
