"""Lists recordings that need no class, each with the second file or the intervals that hold its targets."""

import glob
import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from fewfire.data._files import Finder, files, folders, naming, text_of, walk
from fewfire.data._settings import Settings
from fewfire.data.formats import audio, event_files, series_files
from fewfire.data.formats.intervals import intervals_in, names_intervals
from fewfire.data.formats.tables import Table, find_table, key_of, read_text
from fewfire.data.formats.units import without_units
from fewfire.data.sources import own
from fewfire.data.sources.items import Item

_SECOND = (
    "targetfile targetpath labelfile labelpath targets target labels annotations annotation intervals output"
)
# How people name a recording and its targets: by another word, or by an ending on the same name.
_WORDS = (
    "input output, input target, input label, inputs outputs, inputs targets, inputs labels, signal label, "
    "signals labels, data labels, features labels, features targets, spikes behavior, spikes targets, "
    "audio labels, _in _out, x_ y_, X_ y_, X_ Y_, _x _y, _X _y, X. y., x. y."
)
_NOUNS = ("label", "labels", "target", "targets", "annotation", "annotations")
_ENDINGS = ["", *(mark + noun for mark in "_.-" for noun in _NOUNS)]


def suffixes_of(settings: Settings) -> Collection[str]:
    return {"audio": audio, "events": event_files, "series": series_files}[settings.kind].SUFFIXES


def list_recordings(
    path: Path, settings: Settings, suffixes: Collection[str]
) -> tuple[list[Item], tuple[str, ...]]:
    """The recordings, labelled only if a list does so, and the `pair` that names their second files."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    lists = [path] if path.is_file() else _tables_in(path)
    if lists := [each for each in lists if _list_in(each)]:
        root, items = lists[0].parent, list(_from_lists(lists, settings))
        if any(item.second or item.intervals for item in items):
            return items, ()
    elif path.is_file():
        root, items = path.parent, [Item(text_of(path.name), "", "train", path)]
    else:
        root, found = path, [each for each in walk(path) if own.is_recording(each, suffixes)]
        items = [Item(text_of(each.relative_to(root).as_posix()), "", "train", each) for each in found]
    if not items:
        raise ValueError(
            f"found no recordings in {path}; expected files ending in {' '.join(sorted(suffixes))}"
        )
    pair = settings.pair or (() if settings.targets_from in ("list", "columns") else _usual_pair(items, root))
    items = _paired(items, root, pair) if pair else items
    return items if lists else _with_named_splits(items), pair


def lacks_classes(path: Path) -> bool:
    """Whether it is a text that does not set out to list files with their classes."""
    if not path.is_file() or path.suffix.lower() not in event_files.TEXT_SUFFIXES:
        return False
    with naming(path):
        text = read_text(path)
        if table := find_table(text, lambda cells: own.column_of(cells, own.PATH) is not None):
            return own.column_of(table.header, own.LABEL) is None
        return find_table(text, lambda cells: any(map(own.names_file, cells))) is None


def _tables_in(folder: Path) -> list[Path]:
    for _ in range(own.MOST_WRAPPERS):
        if (tables := files(folder, (".csv", ".tsv"))) or len(below := folders(folder)) != 1:
            break
        folder = below[0]
    # A list tends to have a name unlike the many recordings beside it.
    shapes = Counter(re.sub("[0-9]+", "", table.name) for table in tables)
    return sorted(tables, key=lambda table: shapes[re.sub("[0-9]+", "", table.name)])[: own.TABLES_TRIED]


def _list_in(path: Path) -> Table | None:
    if path.suffix.lower() not in event_files.TEXT_SUFFIXES:
        return None
    with naming(path):
        table = find_table(
            read_text(path), lambda cells: own.column_of(cells, f"{own.PATH} input") is not None
        )
        table = table and without_units(table)[0]
        _, cells = next(table.rows(), (0, [])) if table else (0, [])
    return table if any(map(own.names_file, cells)) else None


def _from_lists(paths: list[Path], settings: Settings) -> Iterator[Item]:
    splits = [_split_named(path.stem) for path in paths]
    if len(paths) > 1 and not all(splits):
        raise ValueError(f"both {paths[0]} and {paths[1]} list recordings; name the one to use")
    seen: dict[Path, str] = {}
    for path, split in zip(paths, splits, strict=True):
        with naming(path):
            for item in _from_list(path, split if len(paths) > 1 else "train", settings):
                if item.path in seen:  # It could otherwise be both trained and tested on.
                    raise ValueError(f"{item.listed} repeats {item.name} from {seen[item.path]}")
                seen[item.path] = item.listed
                yield item


def _from_list(path: Path, default_split: str, settings: Settings) -> Iterator[Item]:
    """A list has a row for each recording, or with a start and an end, one for each labelled interval."""
    table, finder = _list_in(path), Finder(path.parent)
    assert table is not None
    rows, has_intervals = list(table.rows()), names_intervals(table.header)
    file, label, split = (
        own.column_of(table.header, names) for names in (f"{own.PATH} input", own.LABEL, own.SPLIT)
    )
    assert file is not None
    others = [k for k, name in enumerate(table.header) if key_of(name) in _SECOND.split() and k != file]
    second = next((k for k in others if own.names_file(rows[0][1][k])), None)
    by_file: dict[object, list[tuple[int, list[str]]]] = {}
    for line, cells in rows:
        if not cells[file] or (second is not None and not cells[second]):
            raise ValueError(f"line {line} has no {'file of targets' if cells[file] else 'path'}")
        by_file.setdefault(cells[file] if has_intervals else line, []).append((line, cells))
    for own_rows in by_file.values():
        line, cells = own_rows[0]
        parts = {default_split if split is None else own.split_of(row[split]) for _, row in own_rows}
        if len(parts) > 1 or not all(parts):
            raise ValueError(f"line {line}: expected one of train, validation and test for {cells[file]!r}")
        found, wanted = finder.find(cells[file], line), next(iter(settings.targets), "")
        yield Item(
            text_of(Path(os.path.relpath(found, path.parent)).as_posix()),
            "" if label in (None, second) or has_intervals else " ".join(cells[label or 0].split()),
            parts.pop(),
            found,
            columns={column: cell for column, cell in zip(table.header, cells, strict=True) if column},
            listed=f"line {line} of {path.name}",
            second=None if second is None else finder.find(cells[second], line),
            intervals=intervals_in(table, own_rows, path, wanted, settings.time_unit)
            if has_intervals
            else None,
        )


def _second_name(name: str, pair: tuple[str, ...]) -> str:
    """The name with its last `pair[0]` replaced, or "" if it has none."""
    before, found, after = name.rpartition(pair[0])
    return before + pair[1] + after if found else ""


def _usual_pair(items: list[Item], root: Path) -> tuple[str, ...]:
    """The usual way of naming under which most files are a recording with its targets, or its targets."""
    asked = [item.name for item in items[: own.TABLES_TRIED]]
    suffixes = dict.fromkeys(os.path.splitext(name)[1] for name in asked)
    endings = itertools.product(suffixes, _ENDINGS, series_files.SUFFIXES)
    candidates = [
        *(tuple(words.split()) for words in _WORDS.split(",")),
        *((s, e + t) for s, e, t in endings if s != e + t),
        *(pair for name in asked for pair in _beside_spikes(root / name)),
    ]

    def covered(pair: tuple[str, ...]) -> int:
        forth, back = ([_second_name(name, way) for name in asked] for way in (pair, pair[::-1]))
        firsts = [bool(name) and (root / name).is_file() for name in forth]
        seconds = [bool(name) and (root / name).is_file() for name in back]
        return sum(map(max, firsts, seconds))

    best = max(candidates, key=covered)
    return best if 2 * covered(best) > len(asked) else ()


def _beside_spikes(path: Path) -> Iterator[tuple[str, str]]:
    """What is decoded from spikes has no usual name: day_spikes.csv may lie beside day_hand.csv."""
    before, found, _ = path.name.rpartition("spikes")
    for other in path.parent.glob(f"{glob.escape(before)}*") if found else ():
        if "spikes" not in (rest := other.name.removeprefix(before)):
            yield path.name.removeprefix(before), rest


def _paired(items: list[Item], root: Path, pair: tuple[str, ...]) -> list[Item]:
    seconds = {item.name: _second_name(item.name, pair) for item in items}
    taken, paired = {name for name in seconds.values() if name}, []
    for item in (item for item in items if item.name not in taken):
        second = seconds[item.name]
        paired.append(item._replace(second=root / second if second and (root / second).is_file() else None))
    return paired


def check_paired(items: list[Item], pair: tuple[str, ...]) -> None:
    for item in items:
        if item.second is None and item.intervals is None:
            expected = _second_name(item.name, pair) if pair else ""
            fault = f"has no file of targets, {expected}" if expected else f"does not fit pair = {list(pair)}"
            raise FileNotFoundError(f"{item.path} {fault}; add what is missing, or list it in exclude")


def _split_named(name: str) -> str:
    found = {own.split_of(word) for word in re.findall("[a-z]+", name.lower())} - {""}
    return found.pop() if len(found) == 1 else ""


def _with_named_splits(items: list[Item]) -> list[Item]:
    """A folder or a word in a file's name gives its split. Where all are called tests, none is held out."""
    named = [next(filter(None, map(_split_named, item.name.split("/"))), "train") for item in items]
    return (
        [item._replace(split=split) for item, split in zip(items, named, strict=True)]
        if "train" in named
        else items
    )
