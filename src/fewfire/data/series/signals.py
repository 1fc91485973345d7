"""One table as evenly spaced steps of its signals."""

from typing import NamedTuple

import numpy as np

from fewfire.data._settings import Settings
from fewfire.data.formats.clock import GAP, Clock, clock_of
from fewfire.data.formats.columns import Columns
from fewfire.data.series.finding import NO_CLOCK

_RATE_TOLERANCE = 0.1  # Clocks drift and times are rounded. The next usual rate is a fifth away or more.
_MOST_FILLED = 10  # Times the rows that a table has. More than that is a wrong time, and no gap.
_REMEDY = 'gaps = "fill" repeats the last value there'


class Signals(NamedTuple):
    values: np.ndarray  # [steps, signals]
    table: Columns
    rows: np.ndarray  # The row of `table` that each step is, or -1 for a step that fills a gap.
    clock: Clock | None  # Of the steps.

    @property
    def dt(self) -> float:
        """In seconds, or in the time column's own unit if that is not known; 0 without one."""
        return self.clock.period / (self.clock.ticks or 1) if self.clock else 0.0


def signals_of(table: Columns, settings: Settings, needs_clock: bool = True) -> Signals:
    """A file that is only to be predicted may lack the time column, and so `needs_clock` is false."""
    columns = [table.index(name) for name in settings.signals]
    find = table.index if needs_clock else table.find
    time = None if settings.time_column in ("", NO_CLOCK) else find(settings.time_column)
    if time is not None or settings.gaps == "join":  # If rows are missing there, the clock will show it.
        table = table.rows(~table.blank())
    values = np.stack([_held(table, column, settings) for column in columns], axis=1)
    if time is None:
        return Signals(values, table, np.arange(len(table)), None)
    clock = clock_of(table, time, settings.time_unit)
    repeats = _steps_of_rows(table, clock, settings)
    source, firsts = np.repeat(np.arange(len(table)), repeats), repeats.cumsum() - repeats
    rows = np.full(len(source), -1)
    rows[firsts] = np.arange(len(table))
    times = np.interp(np.arange(len(source)), firsts, clock.times)
    signals = Signals(values[source], table, rows, clock._replace(times=times))
    if settings.dt and signals.dt and abs(signals.dt / settings.dt - 1) > _RATE_TOLERANCE:
        raise ValueError(
            f"its rows are {signals.dt:.4g} apart in {settings.time_column!r}, and dt is {settings.dt:g}; "
            "resample it, set time_unit, or list it in exclude"
        )
    return signals


def _held(table: Columns, column: int, settings: Settings) -> np.ndarray:
    """A missing value is the one before it, so that no step looks ahead. Only the first take a later one."""
    values, name = table.numbers(column), table.names[column]
    missing = np.isnan(values)
    if not missing.any():
        return values
    if missing.all():
        raise ValueError(f"has no value at all for {name!r}")
    if settings.gaps == "refuse":
        more = f", like {missing.sum() - 1:,} more rows" if missing.sum() > 1 else ""
        raise ValueError(f"{table.place(int(missing.argmax()))} has no value for {name!r}{more}; {_REMEDY}")
    return values[np.maximum.accumulate(np.where(missing, missing.argmin(), np.arange(len(values))))]


def _steps_of_rows(table: Columns, clock: Clock, settings: Settings) -> np.ndarray:
    """How many steps each row stands for: one, and those that are missing after it."""
    steps, period, repeats = np.diff(clock.times), clock.period, np.ones(len(table), np.int64)
    if settings.gaps == "join" or not len(steps):
        return repeats

    def passage(row: int) -> str:
        before, after = (table.values[table.index(settings.time_column)][k] for k in (row, row + 1))
        return f"{table.place(row + 1)}: {settings.time_column!r} goes from {before} to {after}"

    if len(back := np.flatnonzero(steps <= 0)):
        raise ValueError(
            f"{passage(back[0])}, and should rise. If the file joins the rows of several people, set group "
            'to their column; gaps = "join" takes the rows as they come'
        )
    gaps = np.flatnonzero(steps > GAP * period)
    filled = np.round(steps[gaps] / period)
    if len(gaps) and (settings.gaps == "refuse" or filled.sum() > _MOST_FILLED * len(table)):
        worst = gaps[0] if settings.gaps == "refuse" else gaps[filled.argmax()]
        remedy = _REMEDY if settings.gaps == "refuse" else "that is too long to fill, so cut the file there"
        raise ValueError(
            f"{passage(worst)}, a gap of {steps[worst] / period:,.0f} steps"
            + f" (the file has {len(gaps):,} gaps)" * (len(gaps) > 1)
            + f'; {remedy}, and gaps = "join" takes the rows as they come'
        )
    repeats[gaps] = filled
    return repeats
