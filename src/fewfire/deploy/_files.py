"""Writes an export whole or not at all, and over nothing unless asked."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from fewfire._atomic import UNFINISHED, replacing

PathLike = str | os.PathLike[str]


def named(path: PathLike) -> Path:
    if not os.fspath(path):  # Path would read it as the current folder.
        raise ValueError("expected a name to export to, got an empty one")
    return Path(path).expanduser()


def check_free(folder: Path, names: Iterable[str], overwrite: bool) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise NotADirectoryError(f"cannot export to {folder}: {existing} is not a folder")
    for path in (folder / name for name in names):
        if path.is_dir():
            raise IsADirectoryError(f"cannot write {path}, which is a folder")
        if os.path.lexists(path) and not overwrite:
            raise FileExistsError(f"{path} exists; to replace it, pass --overwrite, or overwrite=True")


def write_files(folder: Path, contents: Mapping[str, bytes], overwrite: bool) -> None:
    """No file takes its name before all are written, and a new folder appears with all of them in it."""
    check_free(folder, contents, overwrite)
    try:
        with contextlib.ExitStack() as stack:
            if is_new := not folder.exists():
                home = folder.with_name(UNFINISHED.replace("*", secrets.token_hex(8)))
                home.mkdir(parents=True)
                stack.callback(shutil.rmtree, home, ignore_errors=True)
            for name, content in contents.items():
                (home / name if is_new else stack.enter_context(replacing(folder / name))).write_bytes(
                    content
                )
            if is_new:
                home.rename(folder)
    except OSError as error:
        raise OSError(f"cannot export to {folder}: {error.strerror}. What was there is intact") from error
