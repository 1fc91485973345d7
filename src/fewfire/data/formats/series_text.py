"""Reads a text with a row for each step: finds its delimiter, its header and its units."""

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fewfire.data.formats.columns import MISSING, Columns, counted_names
from fewfire.data.formats.tables import DELIMITERS, cells_of, reader_of
from fewfire.data.formats.units import is_number, is_unit_row

_HEAD_LINES, _HEAD_CHARACTERS = 200, 2**22  # Titles, notes and the header must leave rows of data in these.
_COMMENT = re.compile(r"\s*(#(?!N/A|DIV|VALUE|NUM|REF|NAME)|%|//)")
_MOMENT = re.compile(r"[0-9]{1,4}([-/.:][0-9]{1,4}){2}")  # A date or a time of day.


def read_text_columns(text: str, given: Sequence[str]) -> Columns:
    """`given` names the columns of a text that has no header."""
    head = text[:_HEAD_CHARACTERS].split("\n")[:_HEAD_LINES]
    delimiter = _delimiter(head)
    header, units, start = _layout(head, delimiter)
    if header is not None and len(header) == 1 and delimiter == ",":  # One column, with decimal commas.
        delimiter = ";"
    names = header or counted_names(_width(head[start:], delimiter), given)
    body = "".join(text.split("\n", start)[start:]).rstrip()
    values, lines = _plain(body, delimiter, len(names), start) or _by_row(body, delimiter, names, start)
    units += [""] * (len(names) - len(units))
    return Columns(names, values, lines, units, delimiter, named=bool(header or given))


def _data_lines(lines: list[str]) -> list[str]:
    """The later half of the lines with a digit, where titles and notes have surely ended."""
    kept = [line for line in lines if not _COMMENT.match(line) and re.search("[0-9]", line)]
    kept = kept or [line for line in lines if line.strip()]  # Labels alone.
    return kept[len(kept) // 2 :]


def _delimiter(head: list[str]) -> str:
    """The first that splits most rows of data, or a tab for one column."""
    lines = _data_lines(head)
    for delimiter in DELIMITERS:
        rows = [cells_of(line, delimiter, trim=False) for line in lines]
        splits = [len(row) > 1 and (delimiter != " " or any(map(is_number, row[1:]))) for row in rows]
        if 2 * sum(splits) > len(lines):
            return delimiter
    return "\t"


def _width(lines: list[str], delimiter: str) -> int:
    widths = Counter(len(cells_of(line, delimiter)) for line in _data_lines(lines))
    return widths.most_common(1)[0][0] if widths else 0


def _layout(head: list[str], delimiter: str) -> tuple[list[str] | None, list[str], int]:
    """The header if there is one, the units, and the number of lines above the data."""
    width = _width(head, delimiter)
    if width == 0:
        raise ValueError("has no rows of numbers")
    body = [[*cells_of(line, delimiter), *[""] * width] for line in _data_lines(head)]
    numeric = [k for k in range(width) if 2 * sum(_is_value(row[k]) for row in body) > len(body)]
    rows = [cells_of(_COMMENT.sub("", line, 1) if _COMMENT.match(line) else line, delimiter) for line in head]

    def is_data(index: int) -> bool:
        cells = [*rows[index], *[""] * width]
        filled = [cells[k] for k in numeric if cells[k].lower() not in MISSING]
        counts = cells[:width] in ([str(k) for k in range(width)], ["", *map(str, range(width - 1))])
        if _COMMENT.match(head[index]) or (counts and width > 2 and index == 0):  # As pandas names columns.
            return False
        return bool(filled) and all(map(_is_value, filled))

    if not numeric:  # Nothing but labels, so only its place marks the header.
        first = next(index for index, row in enumerate(rows) if row and not _COMMENT.match(head[index]))
        return rows[first], [], first + 1
    first = next((index for index in range(len(rows)) if is_data(index)), len(rows))
    above = [index for index in range(first) if rows[index]]
    wordy = [i for i in above if not any(map(_is_value, rows[i]))]
    whole = [i for i in wordy if len(rows[i]) >= width]
    for index in whole:
        under = next((i for i in above if i > index), None)
        if under is not None and is_unit_row(rows[under]):
            return rows[index], rows[under], max(wordy) + 1
    plain = [i for i in whole if not _COMMENT.match(head[i])]
    # NumPy writes a header as a comment, and channels may be named by numbers. A header that is too short
    # is still the header, so that the first row is refused by its line and not read under other names.
    exact = [i for i in above[-1:] if len(rows[i]) == width]
    short = [i for i in wordy[-1:] if not _COMMENT.match(head[i]) and (len(rows[i]) > 1 or width == 2)]
    if found := plain[-1:] or exact or short:
        return rows[found[0]], [], found[0] + 1
    return None, [], first


def _is_value(cell: str) -> bool:
    return is_number(cell) or bool(_MOMENT.match(cell)) or cell.lower() in ("true", "false")


def _plain(body: str, delimiter: str, width: int, start: int) -> tuple[list[np.ndarray], np.ndarray] | None:
    """The quick way, for a table of numbers that a program wrote; None if anything needs a closer look."""
    if not body or delimiter == ";":
        return None
    with contextlib.suppress(ValueError):
        split = None if delimiter == " " else delimiter
        table = np.loadtxt(io.StringIO(body), np.float64, comments=None, delimiter=split, ndmin=2)
        if table.shape == (body.count("\n") + 1, width):
            return list(table.T), np.arange(len(table)) + start + 1
    return None


def _by_row(body: str, delimiter: str, names: list[str], start: int) -> tuple[list[np.ndarray], np.ndarray]:
    """An empty row between others is kept, as a step without values. A blank line is one only if alone."""
    reader, width = reader_of(io.StringIO(body), delimiter, strict=True), len(names)
    rows: list[list[str]] = []
    lines, line = [], start
    try:
        for row in reader:
            line, cells = start + reader.line_num, [cell.strip() for cell in row]
            is_blank_line = len(cells) <= 1 and not any(cells) and (width > 1 or not rows)
            if (
                is_blank_line
                or cells[:width] == names
                or (cells and _COMMENT.match(cells[0]) and len(cells) != width)
            ):
                continue
            if any(cells[width:]):
                raise ValueError(f"line {line} has {len(cells)} values, and the table {width} columns")
            rows.append([*cells, *[""] * width][:width])
            lines.append(line)
    except csv.Error as error:
        raise ValueError(f"line {line + 1}: {error}; is a quote never closed?") from None
    filled = [index for index, row in enumerate(rows) if any(row)]
    if not filled:
        raise ValueError("has no rows under its header")
    kept = slice(filled[0], filled[-1] + 1)
    return list(np.array(rows[kept], object).T), np.array(lines[kept])
