"""Recognises tables of signals, and guesses what is to be predicted from them."""

import contextlib
import dataclasses
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fewfire.data._files import naming
from fewfire.data._settings import Settings
from fewfire.data.formats import audio, event_files, series_files
from fewfire.data.formats.clock import clock_of, clocks_and_counters
from fewfire.data.formats.columns import Columns
from fewfire.data.formats.event_tables import has_events
from fewfire.data.formats.recording import FRAME, field_of
from fewfire.data.formats.tables import key_of
from fewfire.data.series import finding, listing, reading
from fewfire.data.sources.groups import is_person, people_column
from fewfire.data.sources.items import Item

_FILES_ASKED = 5  # Enough to outvote an odd one.
_ROWS_ASKED = 1000
_MOST_CODES = 20  # Whole numbers with more different values than this are a quantity, and not classes.
# Longer windows let a gradient reach further back, and leave fewer updates in an epoch.
_STEP_WINDOW, _CLASS_WINDOW = 64, 256
_SHORTEST_STEP = {"events": 0.001, "audio": 0.01}  # Seconds. Shorter steps hold too little for their cost.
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
        if given.keys() & {"pair", "targets", "target_type"} or given.get("source") == "series":
            raise
        return None  # The reader of classes has its own way to say what is wrong.
    is_paired = any(item.second or item.intervals for item in items)
    has_classes = bool(items[0].label) if items[0].listed else "/" in items[0].name and not is_paired
    source = given.get("source") or _source(items, tuple(given.get("columns", ())), has_classes)
    if kind := given.get("target_type"):
        return None if kind == "class" and source != "series" and not given.get("targets") else (source, kind)
    if source != "series" and not (is_paired or given.get("targets") or _lists_numbers(items, asked)):
        return None
    return source, _target_type(path, items, Settings.of(source, **places(given, source)))


def places(given: dict[str, Any], source: str) -> dict[str, Any]:
    """Those that say where things are. The others may need settings that are still to be proposed."""
    names = "target_type pair targets targets_from signals columns time_column time_unit group exclude"
    return {k: v for k, v in given.items() if k in names.split() and k in Settings.of(source).describe()}


def _source(items: list[Item], columns: tuple[str, ...], has_classes: bool) -> str:
    asked = [item.path for item in items[:: -(-len(items) // _FILES_ASKED)]]
    if any(item.path.suffix.lower() in audio.SUFFIXES for item in items):
        return "audio"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Reading them in earnest gives the same warnings.
        return (
            "series"
            if 2 * sum(_is_series(path, columns, has_classes) for path in asked) > len(asked)
            else "events"
        )


def _is_series(path: Path, columns: tuple[str, ...], has_classes: bool) -> bool:
    if has_events(columns) and "z" not in columns:
        return False
    try:
        table = series_files.read_series(path, columns)
        numeric = [k for k in range(len(table.names)) if table.is_numeric(k)]
        fractions = sum(_has_fractions(table, k) for k in numeric)
    except ValueError:
        return False
    if has_events(table.names) and "z" in map(key_of, table.names):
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
    return bool((table.rows(slice(_ROWS_ASKED)).numbers(column) % 1 > 0).any())


def _lists_numbers(items: list[Item], settings: Settings) -> bool:
    names = finding.listed_numbers(items[0], settings)
    return bool(names) and (not items[0].label or not _are_classes(_listed(items, names)))


def _listed(items: list[Item], names: tuple[str, ...]) -> Columns:
    cells = [np.array([finding.listed_cell(item, name) for item in items], object) for name in names]
    return Columns(list(names), cells, np.arange(len(items)), delimiter=",")


def _are_classes(table: Columns) -> bool:
    if len(table.names) > 1:
        return False
    labels = set(table.texts(0)) - {""}
    is_code = all(label.removeprefix("-").isdigit() for label in labels)
    return not table.is_numeric(0) or (
        is_code and (len(labels) <= _MOST_CODES or key_of(table.names[0]) in ("label", "class"))
    )


def _target_type(path: Path, items: list[Item], settings: Settings) -> str:
    """Looks for the targets as numbers, and where that finds none or finds labels, takes them as classes."""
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


def with_windows(items: list[Item], settings: Settings, given: dict[str, Any]) -> Settings:
    """Reads everything once, so that a fault is named now, and cuts recordings that are long."""
    found = reading.read(list(finding.by_group(items, settings)), settings, fit=settings.is_series)
    window = given.get("window_steps", _STEP_WINDOW if settings.per_step else _CLASS_WINDOW)
    is_whole = settings.target_type == "numbers" and not settings.per_step  # One number may need all of it.
    if settings.targets_from != "list" and not settings.per_step and "window_steps" not in given:
        window = min(window, max(int(np.median(found.steps)) // 2, 1))
    elif "window_steps" not in given and (is_whole or np.median(found.steps) < 2 * window):
        window = 0
    stride = min(max(sum(found.steps) // _TRAINING_WINDOWS, window // 8, 1), window)
    cut = {"window_steps": window, "stride": stride, "whole": settings.per_step and window > 0}
    return dataclasses.replace(settings, dt=found.settings.dt, **{k: given.get(k, v) for k, v in cut.items()})
