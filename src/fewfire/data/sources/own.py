"""A user's own data: a folder for each class, or a table of paths and labels."""

import os
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from fewfire.data._files import Finder, files, folders, naming, text_of, walk
from fewfire.data.formats import audio, event_files
from fewfire.data.formats.tables import Table, find_table, key_of, read_text
from fewfire.data.sources import digits
from fewfire.data.sources.items import Item

_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# The earlier name wins where a table has several.
PATH = "path filepath relativepath file filename wav audio recording clip fname slicefilename"
LABEL = "label classname class category word keyword command intent target labels classid"
SPLIT = "split set subset partition"
MOST_WRAPPERS = 8  # Archives add folders that hold one folder. The limit ends a circle of links.
TABLES_TRIED = 20  # A folder may hold thousands of tables, too many to read in search of a listing.
_ALL_SUFFIXES = frozenset({*audio.SUFFIXES, *event_files.SUFFIXES, *digits.IMAGE_SUFFIXES})


def own_items(path: Path, suffixes: Collection[str], apart: Collection[str] = ()) -> list[Item]:
    """The caller reads the folders that are named in `apart`, so they get no warning."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    items = _from_tables([path]) if path.is_file() else _from_folder(path, suffixes, apart)
    if not items and path.is_file():
        raise ValueError(f"{path}: lists no recordings under its header")
    if not items:
        raise ValueError(
            f"found no recordings in {path}; expected files ending in {' '.join(sorted(suffixes))}"
        )
    warn_of_slips((item.label for item in items), path)
    return items


def warn_of_slips(labels: Iterable[str], where: object) -> None:
    """Of labels that differ only as a slip in typing would make them."""
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        folded = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (first := spellings.setdefault(folded, label)) != label:
            warnings.warn(f"{where}: {first!r} and {label!r} count as two classes", stacklevel=3)


def _from_folder(root: Path, suffixes: Collection[str], apart: Collection[str]) -> list[Item]:
    for _ in range(MOST_WRAPPERS):
        below = folders(root)
        if tables := [path for path in files(root, (".csv", ".tsv")) if _is_listing(path)]:
            if len(below) > 1:
                warnings.warn(f"{root}: the labels come from {tables[0].name}, not the folders", stacklevel=2)
            return _from_tables(tables)
        if len(below) != 1 or split_of(below[0].name) or _holds_class(below[0], suffixes):
            break
        root = below[0]
    if not below:
        label = text_of(root.resolve().name)
        return [Item(text_of(path.name), label, "train", path) for path in _recordings(root, suffixes)]
    named = {folder: split_of(folder.name) for folder in below}
    if len(below) > 1 and all(named.values()) and not any(map(folders, below)):
        raise ValueError(
            f"{root} has the splits {', '.join(folder.name for folder in below)} but no labels; expected a "
            'folder for each class inside them, or a CSV with the columns "path", "label" and "split"'
        )
    if "train" not in named.values() and not (all(named.values()) and all(map(folders, below))):
        named = {root: "train"}
    elif not all(folders(folder) for folder, split in named.items() if split == "train"):
        named = {root: "train"}  # A class can be called "train".
    items, used, above = [], set(), tuple(os.path.realpath(folder) for folder in {root, *named})
    for top, split in named.items():
        for folder in folders(top) if split else ():
            for path in walk(folder, above) if not folder.name.startswith("_") else ():
                if is_recording(path, suffixes):
                    name = text_of(path.relative_to(root).as_posix())
                    items.append(Item(name, text_of(folder.name), split, path))
                    used.add(path)
    ignored = [path for path in walk(root) if path not in used and not _is_note(path)]
    ignored = [path for path in ignored if path.relative_to(root).parts[0].lower() not in apart]
    if items and ignored:
        warnings.warn(
            f"ignored {len(ignored):,} files that are no recordings of a class, such as {ignored[0]}",
            stacklevel=2,
        )
    return items


def split_of(name: str) -> str:
    return _SPLIT_NAMES.get(key_of(name).removesuffix("data").removesuffix("set"), "")


def _is_note(path: Path) -> bool:
    notes = ("readme", "license", "licence", "notes", "citation")
    return path.suffix.lower() in ("", ".txt", ".md", ".pdf") and path.stem.lower().startswith(notes)


def is_recording(path: Path, suffixes: Collection[str]) -> bool:
    return path.suffix.lower() in suffixes and not _is_note(path)


def _recordings(folder: Path, suffixes: Collection[str]) -> list[Path]:
    return [path for path in files(folder, suffixes) if not _is_note(path)]


def _holds_class(folder: Path, suffixes: Collection[str]) -> bool:
    listed = any(_is_listing(path) for path in files(folder, (".csv", ".tsv"))[:TABLES_TRIED])
    return not listed and bool(_recordings(folder, suffixes)) and len(folders(folder)) < 2


def names_file(cell: str) -> bool:
    return os.path.splitext(cell)[1].lower() in _ALL_SUFFIXES


def column_of(header: list[str], names: str) -> int | None:
    keys = list(map(key_of, header))
    found = next((name for name in names.split() if name in keys), None)
    if found and keys.count(found) > 1:
        raise ValueError(f"has two columns named {found!r}")
    return None if found is None else keys.index(found)


def _find_header(text: str) -> Table | None:
    return find_table(text, lambda cells: None not in (column_of(cells, PATH), column_of(cells, LABEL)))


def _is_listing(path: Path) -> bool:
    with naming(path):
        return _find_header(read_text(path)) is not None


def _from_tables(paths: list[Path]) -> list[Item]:
    splits = [split_of(path.stem.lower().removesuffix("labels").removesuffix("list")) for path in paths]
    if len(paths) > 1 and not all(splits):
        raise ValueError(f"both {paths[0]} and {paths[1]} list recordings; name the one to use")
    items = []
    seen: dict[Path, str] = {}
    for path, split in zip(paths, splits, strict=True):
        with naming(path):
            for line, item in _from_table(path, split if len(paths) > 1 else "train"):
                if item.path in seen:  # It could otherwise be both trained and tested on.
                    raise ValueError(f"line {line} repeats {item.name} from {seen[item.path]}")
                seen[item.path] = f"line {line} of {path.name}"
                items.append(item)
    return items


def _from_table(path: Path, default_split: str) -> Iterator[tuple[int, Item]]:
    if path.suffix.lower() in _ALL_SUFFIXES - set(event_files.TEXT_SUFFIXES):
        raise ValueError("is one recording; expected a folder for each class, or a CSV of paths and labels")
    text = read_text(path)
    table = _find_header(text) or _without_header(text)
    file, label, split = (column_of(table.header, names) for names in (PATH, LABEL, SPLIT))
    assert file is not None and label is not None
    finder = Finder(path.parent)
    for line, cells in table.rows():
        if not cells[file] or not cells[label]:
            raise ValueError(f"line {line} has no {'label' if cells[file] else 'path'}")
        if re.search(r"[\x00-\x08\n-\x1f\x7f]", cells[label]):
            raise ValueError(
                f"line {line}: the label {cells[label][:60]!r} holds a line break or control code"
            )
        part = default_split if split is None else split_of(cells[split])
        if not part:
            raise ValueError(f"line {line}: expected train, validation or test, got {cells[split or 0]!r}")
        found = finder.find(cells[file], line)
        name = text_of(Path(os.path.relpath(found, path.parent)).as_posix())
        columns = {column: cell for column, cell in zip(table.header, cells, strict=True) if column}
        yield line, Item(name, " ".join(cells[label].split()), part, found, columns=columns)


def _without_header(text: str) -> Table:
    """Two columns need no names, since only one of them holds files."""
    table = find_table(text, lambda cells: any(map(names_file, cells)))
    named = find_table(
        text, lambda cells: column_of(cells, PATH) is not None and not any(map(names_file, cells))
    )
    if named or table is None or sorted(map(names_file, table.header)) != [False, True]:
        raise ValueError('expected a row that names the columns "path" and "label", and perhaps "split"')
    header = ["path", "label"] if names_file(table.header[0]) else ["label", "path"]
    return Table(header, table.delimiter, text.split("\n", table.first_line - 2)[-1], table.first_line - 1)
