"""Finding files in folders as people have them, and naming a file in its errors."""

import contextlib
import functools
import itertools
import os
import re
import tempfile
import unicodedata
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO

import platformdirs

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r"}


@contextlib.contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """Starts the message of an error with the file that caused it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except MemoryError as error:
        raise MemoryError(f"{path}: reading it ran out of memory; cut it, or list it in exclude") from error
    except OSError as error:
        # Decoders report bad contents as a plain OSError.
        kind = ValueError if type(error) is OSError and not error.errno else type(error)
        raise kind(f"{path}: {error.strerror or error}") from error


def text_of(name: str) -> str:
    """A file's name as the same text in every locale, and on macOS, which stores accents apart."""
    if name.isascii():
        return name
    decoded = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", decoded)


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


def needed(folder: Path, name: str) -> Path:
    found = child(folder, name)
    if found is None:
        raise FileNotFoundError(f"{folder} has no {name}, which belongs to this data set")
    return found


def walk(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """Every file below a folder. Links are followed, unless they lead in a circle."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in entries(folder):
            yield from walk(Path(entry), (*above, real)) if entry.is_dir() else [Path(entry)]


class Finder:
    """Finds the files that a table names, even if it was written on another system."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def find(self, name: str, line: int) -> Path:
        written = Path(name.replace("\\", "/"))
        for path in (self._root / written, self._root.resolve().parent / written):
            if os.path.isfile(path):
                return Path(os.path.normpath(path)) if ".." not in written.parts else path.resolve()
        found = self._endings.get(_folded(written), [])
        if len(found) > 1:
            raise ValueError(f"line {line}: {name!r} could be {found[0]} or {found[1]}")
        if not found:
            raise FileNotFoundError(f"line {line}: there is no file {name[:300]!r} in {self._root}")
        return found[0]

    @functools.cached_property
    def _endings(self) -> dict[tuple[str, ...], list[Path]]:
        endings: dict[tuple[str, ...], list[Path]] = {}
        # The table may lie in a home folder, which is no place to search to the end.
        with contextlib.suppress(PermissionError):
            for path in itertools.islice(walk(self._root), 1_000_000):
                parts = _folded(path.relative_to(self._root))
                for start in range(len(parts)):
                    endings.setdefault(parts[start:], []).append(path)
        return endings


def _folded(path: Path) -> tuple[str, ...]:
    return tuple(text_of(part).lower() for part in path.parts)


def scratch_file() -> IO[bytes]:
    """A nameless file on disk. The temporary folder is second choice, as it is often in memory."""
    try:
        return tempfile.TemporaryFile(dir=platformdirs.user_cache_path("fewfire", ensure_exists=True))
    except OSError:
        return tempfile.TemporaryFile()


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
