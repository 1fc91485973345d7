"""Delimited text as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

MAX_BYTES = 2**30
# Among all the world's code pages, a short file would be read as a different one from case to case.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Titles and notes above a header are searched this far. A longer search slows the refusal of a wrong file.
_HEADER_LINES, _HEADER_CHARACTERS = 100, 2**20
_LONGEST_HEADER = 2**16  # The csv module refuses a field of twice this length.
DELIMITERS = "\t;,| "
_END = "\0"  # Appended as a last row. If it arrives inside another cell, a quote was never closed.
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"))


def decode(raw: bytes) -> tuple[str, str]:
    """The text in UTF-8, UTF-16, UTF-32 or Windows-1252 bytes, and Python's name for that encoding."""
    import chardet

    # One control code, such as the Ctrl-Z with which DOS ends a text, would make a short one pass for binary.
    shown = raw.translate(bytes.maketrans(bytes(range(1, 32)), b" " * 31))
    found = chardet.detect(shown, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS, compat_names=False)
    if not (encoding := found["encoding"]):
        raise ValueError("is not text: it holds zero bytes")
    try:
        # Windows leaves five bytes of its code page undefined.
        return raw.decode(encoding, "replace" if encoding == "cp1252" else "strict"), encoding
    except UnicodeDecodeError as error:
        raise ValueError(f"is truncated or not text: byte {error.start:,} is not {encoding}") from None


def read_text(path: Path) -> str:
    """The file's text with plain line ends, and without characters that nobody can see."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"has {size:,} bytes, and the limit for text is {MAX_BYTES:,}")
    raw = path.read_bytes()
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError("is a workbook or an archive, not text; unpack it or save it as CSV")
    text, encoding = decode(raw)
    if "\0" in text:
        raise ValueError("is not text: it holds zero bytes")
    if encoding == "cp1252" and not text.isascii():
        warnings.warn(f"{path} is not UTF-8, so it was read as Windows-1252", stacklevel=2)
    if not text.isascii() or "\x1a" in text:
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def key_of(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


@dataclass(frozen=True)
class Table:
    """`body` is the text from line `first_line` on. `header` is the first row, which may be data."""

    header: list[str]
    delimiter: str
    body: str
    first_line: int

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Line numbers and cells, without empty rows, comments and repeats of the header."""
        reader = reader_of(io.StringIO(f"{self.body}\n{_END}"), self.delimiter)
        line = self.first_line - 1
        try:
            for row in reader:
                if row and row[-1].endswith(_END):
                    if row != [_END]:
                        raise ValueError(f"line {line + 1} opens a quote that is never closed")
                    return
                line, cells = self.first_line + reader.line_num - 1, _trimmed(row)
                if not cells or cells == self.header or _is_comment(cells, self.header):
                    continue
                if len(cells) > len(self.header):
                    raise ValueError(
                        f"line {line} has {len(cells)} values and the first row {len(self.header)}; "
                        f"a value that holds {self.delimiter!r} needs quotes"
                    )
                yield line, cells + [""] * (len(self.header) - len(cells))
        except csv.Error as error:
            raise ValueError(f"line {self.first_line + reader.line_num - 1}: {error}") from None


def find_tables(text: str, is_first_row: Callable[[list[str]], bool]) -> Iterator[Table]:
    """A table from each of the first lines that `is_first_row` accepts with some delimiter."""
    start = 0
    for number, line in enumerate(text[:_HEADER_CHARACTERS].split("\n", _HEADER_LINES)[:_HEADER_LINES], 1):
        start += len(line) + 1
        for delimiter in DELIMITERS if len(line) < _LONGEST_HEADER else ():
            cells = cells_of(line, delimiter)
            if len(cells) > 1 and is_first_row(cells):
                yield Table(cells, delimiter, text[start:], number + 1)
                break


def find_table(text: str, is_first_row: Callable[[list[str]], bool]) -> Table | None:
    """Skips titles and notes, up to the first row that `is_first_row` accepts."""
    return next(find_tables(text, is_first_row), None)


def read_columns(path: Path, names: Sequence[str]) -> tuple[Table, list[tuple[int, dict[str, str]]]]:
    """A table that must have these columns, and each row's line number and cells by `key_of` their column."""
    table = find_table(read_text(path), lambda cells: set(map(key_of, names)) <= set(map(key_of, cells)))
    if table is None:
        raise ValueError(f"expected the columns {', '.join(names)}")
    keys = list(map(key_of, table.header))
    if repeated := [name for name in names if keys.count(key_of(name)) > 1]:
        raise ValueError(f"has two columns named {repeated[0]!r}")
    return table, [(line, dict(zip(keys, cells, strict=True))) for line, cells in table.rows()]


def cells_of(line: str, delimiter: str, trim: bool = True) -> list[str]:
    """With `trim`, without the empty cells with which a spreadsheet pads a short row."""
    try:
        row: list[str] = next(reader_of(iter([line]), delimiter), [])
    except csv.Error:  # One field is too long, so this is not its delimiter.
        return []
    return _trimmed(row) if trim else row


def reader_of(lines: Iterator[str], delimiter: str, strict: bool = False) -> Any:
    if delimiter == " ":
        lines = (line.strip() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _trimmed(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_comment(cells: list[str], header: list[str]) -> bool:
    return cells[0].startswith(("#", "%")) and len(cells) != len(header)


_PLAIN = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_SPACED = re.compile(r"(?<=[0-9])[ '\u2019\u00a0\u202f\u2009](?=[0-9]{3}(?![0-9]))")
ROUNDED = re.compile(r"(?<![0-9.,])[0-9]([.,][0-9]{1,5})?E\+(0[6-9]|[1-9][0-9])")  # As in 1.23E+09.


def numbers(cells: Sequence[str], lines: Sequence[int], name: str, delimiter: str) -> np.ndarray:
    """One column as int64 or float64. The column as a whole decides what its points and commas mean."""
    plain = [_SPACED.sub("", cell).replace("\u2212", "-") for cell in cells]
    for mark, other in (",.", ".,"):
        marked = [i for i, cell in enumerate(plain) if mark in cell]
        grouped = re.compile(rf"[-+]?[1-9][0-9]{{0,2}}(\{mark}[0-9]{{3}})+(\{other}[0-9]*)?")
        if not marked or not all(grouped.fullmatch(plain[i]) for i in marked):
            continue
        if any(plain[i].count(mark) > 1 or other in plain[i] for i in marked):
            plain = [cell.replace(mark, "") for cell in plain]
        elif mark == "," or delimiter == ";":
            raise ValueError(
                f"line {lines[marked[0]]}: {cells[marked[0]]!r} in {name!r} could hold a decimal or a "
                "thousands separator; save the file with decimal points, and commas between columns"
            )
    plain = [cell.replace(",", ".") for cell in plain]
    for line, cell, text in zip(lines, cells, plain, strict=True):
        if not cell:
            raise ValueError(f"line {line} has no value for {name!r}; is the file truncated?")
        if not _PLAIN.fullmatch(text):
            raise ValueError(f"line {line}: expected a number for {name!r}, got {cell[:40]!r}")
        if ROUNDED.match(text):
            raise ValueError(f"line {line}: a spreadsheet has rounded {cell!r}; save it with all its digits")
    try:
        return np.array([int(text) for text in plain], np.int64)
    except (ValueError, OverflowError):
        return np.array([float(text) for text in plain])
