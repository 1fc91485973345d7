"""A table with a row for each step, whatever file it came from."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fewfire._schema import suggest
from fewfire.data.formats.tables import key_of, numbers
from fewfire.data.formats.units import is_number

MAX_COLUMNS = 2**14
# What programs and spreadsheets write for a value that they do not have.
MISSING = frozenset(["", "nan", "-nan", "na", "n/a", "#n/a", "null", "none", "?"])
_TRUTH = {"true": "1", "false": "0"}
_CELLS_ASKED = 200  # To tell a column of text from one of numbers with a few faults.


@dataclass(frozen=True)
class Columns:
    """Each column is an array of numbers, or of text that is converted only when it is asked for."""

    names: list[str]
    values: list[np.ndarray]
    lines: np.ndarray  # Of each row: its line in a text, or its index in an array.
    units: Sequence[str] = ()
    delimiter: str = ""  # Empty for an array.
    named: bool = True  # Whether the file gave the names, or they only count the columns.

    def __len__(self) -> int:
        return len(self.lines)

    def rows(self, chosen: slice | np.ndarray) -> "Columns":
        return dataclasses.replace(
            self, values=[each[chosen] for each in self.values], lines=self.lines[chosen]
        )

    def place(self, row: int) -> str:
        return f"{'line' if self.delimiter else 'row'} {self.lines[row]}"

    def find(self, name: str) -> int | None:
        """The column of this name. Case and punctuation count only where they tell two apart."""
        found = [k for k, each in enumerate(self.names) if each == name]
        found = found or [k for k, each in enumerate(self.names) if key_of(each) == key_of(name) != ""]
        if len(found) > 1:
            raise ValueError(f"has {len(found)} columns named {name!r}; rename all but one")
        return found[0] if found else None

    def index(self, name: str) -> int:
        if (found := self.find(name)) is None:
            where = f" in its header, above {self.place(0)}" if self.delimiter and self.named else ""
            raise ValueError(f"has no column {name!r}{where}; {suggest(name, self.names)}")
        return found

    def expanded(self, names: Sequence[str]) -> tuple[str, ...]:
        """Each name as the file spells it. That of a matrix stands for its columns NAME_0, NAME_1, ..."""
        spelt: list[str] = []
        for name in names:
            family = [each for each in self.names if re.fullmatch(rf"{re.escape(name)}_[0-9]+", each)]
            spelt += family if family and self.find(name) is None else [self.names[self.index(name)]]
        return tuple(spelt)

    def is_numeric(self, column: int) -> bool:
        if self.values[column].dtype != object:
            return True
        asked = self.values[column][:: max(len(self) // _CELLS_ASKED, 1)]
        filled = [cell for cell in asked if cell.lower() not in MISSING]
        return 2 * sum(is_number(cell) or cell.lower() in _TRUTH for cell in filled) >= len(filled)

    def numbers(self, column: int) -> np.ndarray:
        """As float64, with NaN where a value is missing. Anything else that is no number is an error."""
        cells, name = self.values[column], self.names[column]
        values = self._parsed(cells, name) if cells.dtype == object else cells.astype(np.float64)
        if len(wrong := np.flatnonzero(np.isinf(values))):
            raise ValueError(
                f"{self.place(wrong[0])}: expected a finite number for {name!r}, got {cells[wrong[0]]}"
            )
        return values

    def texts(self, column: int) -> list[str]:
        """As labels: 3.0 is "3", and a missing value is empty. "none" is a likely label, and stays one."""
        distinct, inverse = np.unique(self.values[column], return_inverse=True)
        spelt = [
            re.sub(r"^(-?[0-9]+)\.0+$", r"\1", " ".join(str(each).split())) for each in distinct.tolist()
        ]
        spelt = ["" if text.lower() in MISSING - {"none", "null"} else text for text in spelt]
        return [spelt[k] for k in inverse.tolist()]

    def blank(self) -> np.ndarray:
        """Which rows hold nothing at all."""
        if any(each.dtype != object for each in self.values):
            return np.zeros(len(self), bool)
        return np.logical_and.reduce([each == "" for each in self.values])

    def _parsed(self, cells: np.ndarray, name: str) -> np.ndarray:
        if self.delimiter != ";":  # There, 1.234 may be a thousand and more.
            with contextlib.suppress(ValueError):
                return cells.astype(np.float64)
        present = np.array([cell.lower() not in MISSING for cell in cells], bool)
        # With a small e, 1.5E+06 passes as the measurement that it is, and not for a rounded time stamp.
        given = [_TRUTH.get(cell.lower(), cell.replace("E+", "e+")) for cell in cells[present]]
        values = np.full(len(cells), np.nan)
        values[present] = numbers(given, self.lines[present].tolist(), name, self.delimiter)
        return values


def spells(given: Sequence[str], found: Sequence[str]) -> bool:
    """Whether these are the names that `Columns.expanded` makes of those."""
    with contextlib.suppress(ValueError):
        return Columns(list(found), [], np.zeros(0)).expanded(given) == tuple(found)
    return False


def counted_names(count: int, given: Sequence[str]) -> list[str]:
    """For a file that does not name its columns."""
    if given and len(given) != count:
        raise ValueError(f"has {count} columns, and the setting columns names {len(given)}")
    return list(given) or [str(k) for k in range(count)]
