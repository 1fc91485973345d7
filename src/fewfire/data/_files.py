"""Finding files in folders as people have them, and naming a file in its errors."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r"}


@contextlib.contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """Starts the message of an error with the file that caused it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except OSError as error:
        kind = type(error) if error.errno else ValueError  # Decoders report bad contents as OSError.
        raise kind(f"{path}: {error.strerror or error}") from error


def text_of(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def natural(name: str) -> tuple[list[tuple[int, str]], str]:
    """A sort key that puts "2" before "10"."""
    parts = enumerate(re.split(r"([0-9]+)", name))
    return [(len(part.lstrip("0")), part.lstrip("0")) if i % 2 else (0, part) for i, part in parts], name


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a folder holds, in a fixed order and without what operating systems leave there."""
    with os.scandir(folder) as found:
        kept = [entry for entry in found if entry.name[0] != "." and entry.name.lower() not in _LITTER]
    return sorted(kept, key=lambda entry: text_of(entry.name))


def folders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if entry.is_dir()]


def files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    kept = (e for e in entries(folder) if os.path.splitext(e.name)[1].lower() in suffixes and not e.is_dir())
    return [Path(entry) for entry in kept]


def child(folder: Path, name: str) -> Path | None:
    """The entry of this name, in whatever case."""
    if (folder / name).exists():
        return folder / name
    wanted = text_of(name).lower()
    listed = entries(folder) if folder.is_dir() else []
    return next((Path(entry) for entry in listed if text_of(entry.name).lower() == wanted), None)


def find_root(folder: Path, name: str, is_root: Callable[[Path], object]) -> Path | None:
    """Looks in `folder` and up to three levels below, since archives and downloaders add top folders.

    A folder named after the data set wins over its siblings; any other choice would be a guess.
    """
    level = [folder] if folder.is_dir() else []
    for _ in range(4):
        level = [each for each in level if _letters(each.name) == _letters(name)] or level
        found = [each for each in level if is_root(each)]
        if len(found) > 1:
            raise ValueError(f"both {found[0]} and {found[1]} could be the {name} data; name one of them")
        if found:
            return found[0]
        level = [below for each in level if os.access(each, os.R_OK) for below in folders(each)]
        if len(level) > 200:
            break
    return None


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())
