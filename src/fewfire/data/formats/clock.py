"""The time column of a table: which one it is, and what it says."""

import datetime
import re
from typing import NamedTuple

import numpy as np

from fewfire.data._settings import TICKS_PER_SECOND
from fewfire.data.formats.columns import Columns
from fewfire.data.formats.recording import UNIT_NAMES
from fewfire.data.formats.tables import key_of
from fewfire.data.formats.units import time_unit_in, words_of

# One lost row doubles the step. Times that were rounded, as 2.5 ms is to 2 or 3, differ by up to a half.
GAP = 1.75
_TIME = re.compile(
    r"(unix|utc|local|sample|sensor|host|device|system|rel(ative)?|abs(olute)?|elapsed)?"
    r"(t|ts|time|times|time ?stamps?|date ?time|date|epoch|elapsed|clock|zeit)(in|utc|unix)?"
)
_COUNTER = re.compile(r"|index|idx|id|n|no|nr|row|frame|step|sample|count(er)?|seq(uence)?|unnamed0")
_LEAST_RISING = 20  # A signal may well rise for fewer rows than these.
_TIME_OF_DAY = re.compile(r"([0-9]{1,3}):([0-9]{2}):([0-9]{2}([.,][0-9]+)?)")


class Clock(NamedTuple):
    times: np.ndarray  # In the file's own unit.
    ticks: float = 0  # In a second; 0 if the unit is not known.

    @property
    def period(self) -> float:
        """The usual time from one row to the next; 0 for a single row."""
        steps = np.diff(self.times)
        return float(np.median(steps)) if len(steps) else 0.0

    def in_unit_of(self, other: "Clock") -> np.ndarray:
        """Two clocks of which one states no unit are taken to have the same."""
        return self.times * (other.ticks / self.ticks) if self.ticks and other.ticks else self.times


def clocks_and_counters(table: Columns) -> list[int]:
    """The columns that tell time or count rows, the best clock first. None of them is a signal."""
    ranked = []
    for column, name in enumerate(table.names):
        words = words_of(name)
        bare = "".join(word for word in words if word not in UNIT_NAMES)
        says_time = bool(_TIME.fullmatch(bare) or (words and not bare))
        if not table.is_numeric(column) or (says_time and len(bare) > 2):
            if says_time:  # A date alone is the same in many rows.
                ranked.append((3 if bare == "date" else 0, column))
            continue
        # "T" may be a temperature and "n" a force, so the values decide.
        try:
            values = table.rows(slice(1000)).numbers(column)
        except ValueError:
            continue
        steps = np.diff(values[~np.isnan(values)])
        rises = len(steps) > 0 and (steps > 0).mean() > 0.9
        is_regular = (
            len(steps) >= _LEAST_RISING and rises and bool(np.allclose(steps, steps[0], rtol=1e-3, atol=0))
        )
        leads = column == 0 and len(steps) >= _LEAST_RISING and bool((steps > 0).all())
        if says_time and rises:
            ranked.append((1, column))
        elif is_regular or (rises and _COUNTER.fullmatch(key_of(name))) or (leads and not table.named):
            ranked.append((2, column))
    return [column for _, column in sorted(ranked)]


def clock_of(table: Columns, column: int, unit: str = "") -> Clock:
    """`unit` is for a file that states none. Every row must have a time."""
    name = table.names[column]
    first = next((cell for cell in table.values[column][:100] if cell != ""), "")
    if isinstance(first, str) and re.search(r"[0-9]:[0-9]|^[0-9]+[-/][0-9]+[-/]", first):
        return Clock(np.array([_moment(table, column, row) for row in range(len(table))]), 1)
    times = table.numbers(column)
    if len(missing := np.flatnonzero(np.isnan(times))):
        raise ValueError(f"{table.place(missing[0])} has no value for {name!r}")
    stated = time_unit_in(table.units[column] if table.units else "") or time_unit_in(name)
    return Clock(times, TICKS_PER_SECOND.get(stated or unit, 0))


def _moment(table: Columns, column: int, row: int) -> float:
    """In seconds. One without a zone is read as UTC, so that no machine's own zone makes a gap."""
    text = table.values[column][row]
    if parts := _TIME_OF_DAY.fullmatch(text):
        return 3600 * int(parts[1]) + 60 * int(parts[2]) + float(parts[3].replace(",", "."))
    try:
        moment = datetime.datetime.fromisoformat(text.replace("/", "-"))
    except ValueError:
        raise ValueError(
            f"{table.place(row)}: expected a number or a time like 2025-03-31 14:05:00.25 for "
            f'{table.names[column]!r}, got {text[:40]!r}; time_column = "none" takes the rows as they come'
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
