"""Writes CSV in which a user's text stays text."""

import csv
import re
from collections.abc import Iterable
from typing import Any, TextIO

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


def write_csv(stream: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    """A text that a spreadsheet would run as a formula gets an apostrophe, which marks it as text."""
    csv.writer(stream, lineterminator="\n").writerows(map(_inert, row) for row in rows)


def _inert(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
