"""Reads labelled stretches of time: a start, an end and a label in each row."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewfire.data._settings import TICKS_PER_SECOND
from fewfire.data.formats.clock import Clock, clock_of
from fewfire.data.formats.columns import Columns
from fewfire.data.formats.event_files import TEXT_SUFFIXES
from fewfire.data.formats.recording import UNIT_NAMES
from fewfire.data.formats.tables import Table, find_table, key_of, read_text
from fewfire.data.formats.units import is_number, without_units

_ENDING = rf"(time|stamp|timestamp|sample|row|index|step|frame)?({'|'.join(UNIT_NAMES)})?"
_ROLES = {
    "start": re.compile(rf"(t|time)?(start|begin|onset|from){_ENDING}"),
    "end": re.compile(rf"(t|time)?(end|stop|offset|to){_ENDING}"),
    "duration": re.compile(rf"duration{_ENDING}"),
}
LABEL_NAMES = "label class classname activity category state stage gesture annotation trialtype event word"


class Intervals(NamedTuple):
    """Each holds the times from its start up to, but not including, its end."""

    starts: Clock
    ends: Clock
    labels: list[str]
    lines: list[int]
    source: Path
    in_steps: bool = False  # The names of the columns say that they count rows, and not time.


def _role(names: Sequence[str], role: str) -> int | None:
    return next((k for k, name in enumerate(names) if _ROLES[role].fullmatch(key_of(name))), None)


def names_intervals(names: Sequence[str]) -> bool:
    return _role(names, "start") is not None and (_role(names, "end"), _role(names, "duration")) != (
        None,
        None,
    )


def read_intervals(path: Path, label: str = "", unit: str = "") -> Intervals | None:
    """None if the file is some other table. An empty one has no intervals."""
    if path.suffix.lower() not in TEXT_SUFFIXES:
        return None
    text = read_text(path)
    table = find_table(text, names_intervals) or _without_header(text)
    if table is None:
        return None if text.strip() else Intervals(Clock(np.zeros(0)), Clock(np.zeros(0)), [], [], path)
    table, units = without_units(table)
    return intervals_in(table, list(table.rows()), path, label, unit, units)


def _without_header(text: str) -> Table | None:
    """Audacity's and TIMIT's label files: two times and a text."""
    first = text.lstrip("\n").split("\n", 1)[0]
    table = find_table(first, lambda cells: list(map(is_number, cells)) == [True, True, False])
    return table and Table(["start", "end", "label"], table.delimiter, text, 1)


def intervals_in(
    table: Table,
    rows: list[tuple[int, list[str]]],
    source: Path,
    label: str,
    unit: str,
    units: Sequence[str] = (),
) -> Intervals:
    """`label` names the column of labels, if its name is none of the usual ones."""
    names, lines = table.header, [line for line, _ in rows]
    values = np.array([cells for _, cells in rows], object).reshape(len(rows), len(names))
    columns = Columns(names, list(values.T), np.array(lines or [table.first_line]), units, table.delimiter)
    start, end, duration = (_role(names, role) for role in _ROLES)
    assert start is not None
    others = [k for k in range(len(names)) if k not in (start, end, duration)]
    usual = [k for name in LABEL_NAMES.split() for k in others if key_of(names[k]) == name]
    if not label and not usual and len(others) != 1:
        raise ValueError(f'expected a column "label" beside the times, or its name in targets, got {names}')
    labels = columns.texts(columns.index(label) if label else (usual or others)[0])
    starts, ends = (
        clock_of(columns, k, unit) for k in (start, duration if end is None else end) if k is not None
    )
    starts = starts._replace(ticks=starts.ticks or ends.ticks)
    ends = Clock(ends.in_unit_of(starts) + (starts.times if end is None else 0), starts.ticks)
    for line, first, last, name in zip(lines, starts.times, ends.times, labels, strict=True):
        if not name or last < first:
            raise ValueError(
                f"line {line} " + (f"ends at {last:g}, before it starts" if name else "has no label")
            )
    in_steps = bool(re.search("sample|row|index|step|frame", key_of(names[start])))
    return Intervals(
        starts, ends, labels, lines, source, in_steps and starts.ticks in (0, TICKS_PER_SECOND.get(unit))
    )
