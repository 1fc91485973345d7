"""Reads events from text, with a row for each event."""

import contextlib
import dataclasses
import io
import itertools
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fewfire.data.formats.recording import UNIT_NAMES, Recording, field_of, recording_of
from fewfire.data.formats.tables import ROUNDED, Table, find_table, find_tables, numbers, read_text
from fewfire.data.formats.units import time_unit_in, without_units

NAME_COLUMNS = 'name them, or give their order in the setting columns, such as ["t", "x", "y", "p"]'
_TRUTH = {"true": "1", "on": "1", "+": "1", "false": "0", "off": "0", "-": "0"}
_COMMENT = ("#", "%")
_AFTER_A_SIZE = ["t", "x", "y", "p"]  # The order in files that start with the sensor's width and height.


def has_events(names: Iterable[str]) -> bool:
    return {"t", "x"} <= {field_of(name)[0] for name in names}


def read_table(path: Path, columns: tuple[str, ...]) -> Recording:
    """The columns are named by a header, or else by `columns`, a sentence, or `_AFTER_A_SIZE`."""
    text = read_text(path).replace("\u00a0", " ")
    named = [_under_units(_uncommented(table)) for table in find_tables(text, has_events)]
    if table := next(filter(_is_header, named), None):
        return _events_in(table)
    rows = list(itertools.islice(find_tables(text, lambda cells: all(map(_is_value, cells))), 2))
    size = _stated_size(rows)
    width = len(rows[bool(size)].header) if rows else 0
    told = _told_columns(text.split("\n", rows[0].first_line - 2)[:-1], width) if rows else []
    names = _with_unit(list(columns), told) or told or (_AFTER_A_SIZE if size and width == 4 else [])
    if names:
        recording = _events_in(_from_first_row(text, names, rows[0].first_line if size else 1))
        return _with_size(recording, size, rows[0].first_line - 1) if size else recording
    if named and all(field_of(name)[0] for name in named[0].header):
        return _events_in(named[0])  # It has no rows, or says what is wrong with the first.
    raise ValueError(f"has no row that names its columns, as t,x,y,p or time,channel does; {NAME_COLUMNS}")


def _is_value(cell: str) -> bool:
    return cell.lower() in _TRUTH or bool(re.fullmatch(r"[-+]?[.,]?[0-9][-+0-9.,eE]*", cell))


def _uncommented(table: Table) -> Table:
    """NumPy writes a header as a comment."""
    is_marked = table.delimiter == " " and table.header[0] in _COMMENT
    return dataclasses.replace(table, header=table.header[1:]) if is_marked else table


def _under_units(table: Table) -> Table:
    """Without a row of units, whose unit of time joins the time column's name."""
    table, units = without_units(table)
    header = list(table.header)
    for index, (name, text) in enumerate(zip(table.header, units, strict=False)):
        (field, named), stated = field_of(name), time_unit_in(text)
        if field == "t" and stated:
            if named not in ("", stated):
                raise ValueError(f"the column {name!r} has the unit {text!r} under it; which is right?")
            header[index] = f"t_{stated}"
    return dataclasses.replace(table, header=header)


def _is_header(table: Table) -> bool:
    """Tells a row of names from a title or comment that mentions them, by whether the data lies under it."""
    if table.delimiter != " " and not table.header[0].startswith(_COMMENT):
        return True
    start = dataclasses.replace(table, body=_without_comments(table.body[: 2**16]))
    try:
        _, cells = next(start.rows(), (0, []))
    except ValueError:
        return False
    fields = [cell for name, cell in zip(table.header, cells, strict=False) if field_of(name)[0]]
    return any(map(_is_value, fields)) and bool(cells[-1]) and not table.header[0].endswith(":")


def _without_comments(body: str) -> str:
    """A comment could pass for a row of words. A space must follow its mark, so that #N/A stays a cell."""
    return re.sub(r"(?m)^[#%] .*", "", body)


def _stated_size(rows: list[Table]) -> tuple[int, ...]:
    """A width and height, if the first row of numbers has just those and the next has more."""
    if len(rows) < 2 or len(rows[0].header) != 2 or len(rows[1].header) < 3:
        return ()
    is_size = all(re.fullmatch(r"[1-9][0-9]{0,4}", cell) for cell in rows[0].header)
    return tuple(map(int, rows[0].header)) if is_size else ()


def _told_columns(lines: list[str], width: int) -> list[str]:
    """The fields that a sentence lists one after another, as in "time (float s), x, y and polarity"."""
    for line in lines:
        run: list[str] = []
        for word, remark in [*re.findall(r"(\w+)\s?(\([^()]*\)|\[[^][]*\])?", line[:1000]), ("", "")]:
            field, unit = field_of(word)
            if field and field not in {field_of(name)[0] for name in run}:
                units = [UNIT_NAMES[each] for each in re.findall(r"\w+", remark) if each in UNIT_NAMES]
                # A remark such as "(10 us ticks)" holds a unit, but not that of the times.
                unit = unit or (units[0] if len(units) == 1 and not re.search(r"\d", remark) else "")
                run.append(f"t_{unit}" if field == "t" and unit else field)
            elif word != "and":
                if len(run) == width and has_events(run):
                    return run
                run = []
    return []


def _with_unit(columns: list[str], told: list[str]) -> list[str]:
    """`columns` with the unit of time that the file states, if they have none."""
    time = next((name for name in told if field_of(name)[1]), None)
    return [time if time and field_of(name) == ("t", "") else name for name in columns]


def _from_first_row(text: str, names: list[str], first_line: int) -> Table:
    text = text.split("\n", first_line - 1)[-1]
    table = find_table(text, lambda cells: len(cells) == len(names) and all(map(_is_value, cells)))
    if table is None:
        raise ValueError(f"has no row of {len(names)} numbers, as the setting columns promises")
    *skipped, body = text.split("\n", table.first_line - 2)
    for number, line in enumerate(skipped, first_line):
        if re.fullmatch(r"[^\w#%]*[0-9][\W0-9]*", line):
            raise ValueError(f"line {number} does not have {len(names)} numbers")
    return Table(names, table.delimiter, body, first_line + len(skipped))


def _with_size(recording: Recording, size: tuple[int, ...], line: int) -> Recording:
    if recording.y is None or recording.x.max() >= size[0] or recording.y.max() >= size[1]:
        raise ValueError(
            f"line {line} has two numbers, but the events do not lie on a sensor of {size[0]} by {size[1]}; "
            "if it is no width and height, remove it, or check the setting columns"
        )
    return recording._replace(sensor=(*size, 1 if recording.p is None else 2))


def _events_in(table: Table) -> Recording:
    wanted = {name: index for index, name in enumerate(table.header) if field_of(name)[0]}
    if repeated := [name for name in wanted if table.header.count(name) > 1]:
        raise ValueError(f"has two columns named {repeated[0]!r}")
    if (plain := _plain_numbers(table)) is not None:
        return recording_of({name: plain[:, index] for name, index in wanted.items()})
    rows = list(dataclasses.replace(table, body=_without_comments(table.body)).rows())
    lines, values = [line for line, _ in rows], {}
    for name, index in wanted.items():
        cells = [row[index] for _, row in rows]
        if field_of(name)[0] == "p":
            cells = [_TRUTH.get(cell.lower(), cell) for cell in cells]
        values[name] = numbers(cells, lines, name, table.delimiter)
    return recording_of(values)


def _plain_numbers(table: Table) -> np.ndarray | None:
    """The quick way, for a table that a program wrote; None if anything in it needs a closer look."""
    body = table.body
    if (
        not body.strip()
        or (table.delimiter == ";" and "." in body)
        or ("E+" in body and ROUNDED.search(body))
    ):
        return None
    delimiter = None if table.delimiter == " " else table.delimiter
    # Asked for integers, NumPy before 2.3 silently cuts off a fraction, and misreads "nan" and "inf".
    is_whole = not any(mark in body for mark in ".eEnN")
    for dtype in (np.int64, np.float64) if is_whole else (np.float64,):
        with contextlib.suppress(ValueError):
            values = np.loadtxt(io.StringIO(body), dtype, comments=None, delimiter=delimiter, ndmin=2)
            return values if values.shape[1] == len(table.header) and np.isfinite(values).all() else None
    return None
