"""Recognises tables of signals, and guesses what is to be predicted from them."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fewfire.data._files import naming
from fewfire.data._settings import Settings
from fewfire.data.formats import audio, event_files, series_files
from fewfire.data.formats.clock import clock_of, clocks_and_counters
from fewfire.data.formats.columns import Columns
from fewfire.data.formats.event_tables import has_events
from fewfire.data.formats.intervals import read_intervals
from fewfire.data.formats.recording import FRAME, field_of
from fewfire.data.formats.tables import key_of
from fewfire.data.formats.units import is_number
from fewfire.data.series import finding, listing, reading
from fewfire.data.sources.groups import is_person, people_column
from fewfire.data.sources.items import Item

_FILES_ASKED = 5  # Enough to outvote an odd one.
_ROWS_ASKED = 1000
_MOST_CODES = 20  # Whole numbers with more different values than this are a quantity, and not classes.
# Longer windows let a gradient reach further back, and leave fewer updates in an epoch.
_STEP_WINDOW, _CLASS_WINDOW = 64, 256
_SHORTEST_STEP = {"events": 0.001, "audio": 0.01}  # Seconds. Shorter steps hold too little for their cost.
# A sensor with three axes sits at another angle on each person, who also moves more or less, and at their own
# pace. The amounts did best on the smartwatch data's held-out training subjects; 90 degrees did harm.
_WORN, _PACED = {"magnitudes": True, "rotate": 50, "gain": 4, "noise": 0.2}, {"stretch": 0.3}
_GYROSCOPE = re.compile("[wg]_?x|gyr|rot|ang")
_TRAINING_WINDOWS = 4000  # Windows overlap until there are about as many, but by no more than 7/8.


def survey(path: Path, given: dict[str, Any]) -> tuple[str, str] | None:
    """The source and the kind of target, or None for audio or events with a class for each recording."""
    suffixes = {*audio.SUFFIXES, *event_files.SUFFIXES}
    asked = Settings.of(
        "series", **{k: v for k, v in given.items() if k in ("pair", "targets", "targets_from")}
    )
    try:
        items, _ = listing.list_recordings(path, asked, suffixes)
    except (ValueError, OSError):
        is_told = bool(given.keys() & {"pair", "targets", "target_type"}) or given.get("source") == "series"
        if is_told or listing.lacks_classes(path):
            raise
        return None  # The reader of classes has its own way to say what is wrong.
    if items[0].path == path and listing.lacks_classes(path) and not given.get("source"):
        with naming(path):  # One table can only be meant as a series, so what is wrong with it is said now.
            series_files.read_series(path, given.get("columns", ()))
    is_paired = any(item.second or item.intervals for item in items)
    has_classes = bool(items[0].label) if items[0].listed else "/" in items[0].name and not is_paired
    columns, is_told = tuple(given.get("columns", ())), bool(given.get("targets") or given.get("pair"))
    source = given.get("source") or _source(items, columns, has_classes, given.get("targets", ()))
    if source == "events" and is_paired and not given.get("source"):
        _refuse_stacks(items[0].path)
    if kind := given.get("target_type"):
        return None if kind == "class" and source != "series" and not is_told else (source, kind)
    if source != "series" and not is_told and _are_clips(items, source):
        return None
    return source, _target_type(path, items, Settings.of(source, **places(given, source)))


def _are_clips(items: list[Item], source: str) -> bool:
    """Whether each has one class, whatever else comes with it: a duration, a fold or a transcript."""
    if items[0].intervals:  # One for each file says where its clip was cut from.
        return all(item.intervals and len(item.intervals.labels) == 1 for item in items)
    if second := next((item.second for item in items if item.second), None):
        in_folders = len({item.path.parent for item in items}) > 1
        with naming(second):
            return source == "audio" and in_folders and second.suffix == ".txt" and not read_intervals(second)
    if items[0].label:
        labels = {item.label for item in items}
        return not all(map(is_number, labels)) or all(label.lstrip("-").isdigit() for label in labels)
    return not finding.listed_numbers(items, Settings())


def _refuse_stacks(path: Path) -> None:
    """Windows of a series with a label each look just like frames with a label for each step."""
    if path.suffix.lower() not in (".npy", ".npz"):
        return
    with naming(path):
        for array in event_files.read_arrays(path).values():
            if array.ndim == 3:
                raise ValueError(
                    f"holds an array of shape {list(array.shape)}. If that is windows of a series, save "
                    'each as a [steps, columns] file; if it is one recording\'s frames, set source = "events"'
                )


def places(given: dict[str, Any], source: str) -> dict[str, Any]:
    """Those that say where things are. The others may need settings that are still to be proposed."""
    names = "target_type pair targets targets_from signals columns time_column time_unit group exclude"
    return {k: v for k, v in given.items() if k in names.split() and k in Settings.of(source).describe()}


def _source(items: list[Item], columns: tuple[str, ...], has_classes: bool, targets: Sequence[str]) -> str:
    asked = [item.path for item in items[:: -(-len(items) // _FILES_ASKED)]]
    if any(item.path.suffix.lower() in audio.SUFFIXES for item in items):
        return "audio"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Reading them in earnest gives the same warnings.
        votes = sum(_is_series(path, columns, has_classes, targets) for path in asked)
    return "series" if 2 * votes > len(asked) else "events"


def _is_series(path: Path, columns: tuple[str, ...], has_classes: bool, targets: Sequence[str]) -> bool:
    if has_events(columns) and "z" not in columns:
        return False
    try:
        table = series_files.read_series(path, columns)
        numeric = [k for k in range(len(table.names)) if table.is_numeric(k)]
        fractions = sum(_has_fractions(table, k) for k in numeric)
    except ValueError:
        return False
    keys, fields = set(map(key_of, table.names)), {field_of(name)[0] for name in table.names}
    # A list of events takes its targets from elsewhere, so columns t, x and y beside a label are signals.
    has_targets = (
        not has_classes and "p" not in fields and keys & {*finding.TARGET_NAMES, *map(key_of, targets)}
    )
    if has_events(table.names) and ("z" in keys or has_targets):
        return True
    with contextlib.suppress(ValueError):
        # A matrix for each recording of a class has always been read as frames, one to a step.
        return event_files.read_events(path, columns).unit == FRAME and (not has_classes or bool(columns))
    # Addresses are whole numbers. Of a list of events, only the time may be a fraction.
    if not table.named:
        return fractions > 1 or len(numeric) == 1 or len(numeric) > 4
    if has_events(table.names):
        addresses = (k for k, name in enumerate(table.names) if field_of(name)[0] in ("x", "y"))
        return any(table.is_numeric(k) and _has_fractions(table, k) for k in addresses)
    return bool(numeric)


def _has_fractions(table: Columns, column: int) -> bool:
    """A cell that is no number is left for the reading to name."""
    cells = table.values[column][:_ROWS_ASKED]
    if cells.dtype == object:
        return any(is_number(cell) and re.search("[.,][0-9]*[1-9]", cell) for cell in cells)
    return bool((cells[np.isfinite(cells)] % 1).any())


def _listed(items: list[Item], names: tuple[str, ...]) -> Columns:
    cells = [np.array([finding.listed_cell(item, name) for item in items], object) for name in names]
    return Columns(list(names), cells, np.arange(len(items)), delimiter=",")


def _are_classes(table: Columns) -> bool:
    if len(table.names) > 1 or _has_fractions(table, 0):
        return False
    labels = set(table.texts(0)) - {""}
    is_code = all(label.removeprefix("-").isdigit() for label in labels)
    return not table.is_numeric(0) or (
        is_code and (len(labels) <= _MOST_CODES or key_of(table.names[0]) in ("label", "class"))
    )


def _target_type(path: Path, items: list[Item], settings: Settings) -> str:
    """Looks for the targets as numbers, and where that finds none or finds labels, takes them as classes."""
    # Beside a list's column of labels, one of numbers is a note, such as a duration.
    is_labelled = not settings.targets and any(item.label and not is_number(item.label) for item in items)
    if is_labelled and not any(item.second for item in items):
        return "class"
    for kind in ("numbers", "step-classes"):
        with contextlib.suppress(ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            items, found = finding.find(path, dataclasses.replace(settings, target_type=kind))
            break
    else:
        if not settings.targets and not any(item.label or item.second or "/" in item.name for item in items):
            return "numbers"  # Its error says how to name a target.
        return "numbers" if settings.targets else "class"
    if found.targets_from == "intervals":
        return "step-classes"
    if found.targets_from == "list":
        return "class" if kind != "numbers" or _are_classes(_listed(items, found.targets)) else "numbers"
    with naming(file := items[0].second or items[0].path):
        table = series_files.read_series(file, () if items[0].second else settings.columns)
        chosen = [table.values[table.index(name)] for name in found.targets]
        targets = dataclasses.replace(table, names=list(found.targets), values=chosen)
    if not _are_classes(targets):
        return "numbers"
    # A column that repeats the recording's one label in every row.
    return "class" if len(items) > 1 and len(set(targets.texts(0))) == 1 else "step-classes"


def people(items: list[Item], settings: Settings) -> str:
    """The column of the list, or of the tables themselves, that says who was recorded."""
    if column := people_column(items):
        return column
    table = finding.first_table(items, settings)
    for name in filter(is_person, table.names if table else ()):
        named = dataclasses.replace(settings, group=name)
        if len({item.columns[name] for item in finding.by_group(items, named)}) > 2:  # One for each split.
            return name
    return ""


def step_of(item: Item, settings: Settings) -> float:
    """For events or audio: the seconds between the targets' rows, if that is stated and not too short."""
    if settings.targets_from == "file" and item.second is not None:
        with naming(item.second):
            table = series_files.read_series(item.second)
            if times := clocks_and_counters(table):
                clock = clock_of(table.rows(~table.blank()), times[0], settings.time_unit)
                return max(float(f"{clock.period / (clock.ticks or 1):.6g}"), _SHORTEST_STEP[settings.kind])
    return settings.dt


def _mirrored(items: list[Item], settings: Settings) -> list[str]:
    """The signals that change sign between the wrists, if a list says that both were used for each class.

    A watch's x lies along the arm. A mirror negates that part of a force, and the other two of a rotation.
    """
    seen = {(item.label, cell.lower()) for item in items for cell in item.columns.values()}
    if not all((item.label, side) in seen for item in items for side in ("left", "right")):
        return []
    triples = [[settings.signals[k] for k in columns] for columns in settings.vectors if len(columns) == 3]
    return [name for x, y, z in triples for name in ((y, z) if _GYROSCOPE.match(x.lower()) else (x,))]


def with_windows(items: list[Item], settings: Settings, given: dict[str, Any]) -> Settings:
    """Cuts long recordings, and picks the augmentation. It reads everything, so a fault is named now."""
    found = reading.read(list(finding.by_group(items, settings)), settings, fit=settings.is_series)
    window = given.get("window_steps", _STEP_WINDOW if settings.per_step else _CLASS_WINDOW)
    is_whole = settings.target_type == "numbers" and not settings.per_step  # One number may need all of it.
    if settings.targets_from != "list" and not settings.per_step and "window_steps" not in given:
        changes = (np.flatnonzero(np.diff(labels, prepend=-2, append=-2)) for labels in found.targets)
        stretches = np.concatenate([np.diff(each) for each in changes])  # Of one class, in steps.
        window = min(window, max(int(np.median(stretches)) // 2, 1))
    elif "window_steps" not in given and (is_whole or np.median(found.steps) < 2 * window):
        window = 0
    stride = min(max(sum(found.steps) // _TRAINING_WINDOWS, window // 8, 1), window)
    cut: dict[str, Any] = {
        "window_steps": window,
        "stride": stride,
        "whole": settings.per_step and window > 0,
    }
    if settings.is_series and settings.target_type != "numbers" and 3 in map(len, settings.vectors):
        cut |= _WORN | {"flip": _mirrored(items, settings)} | ({} if settings.per_step else _PACED)
    return dataclasses.replace(settings, dt=found.settings.dt, **{k: given.get(k, v) for k, v in cut.items()})
