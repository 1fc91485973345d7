"""A recording's targets, from wherever they are, with one for each of its steps.

Numbers are `[steps, columns]` with NaN where one is missing. Classes are `[steps]` texts, with "".
"""

import numpy as np

from fewfire.data._files import naming
from fewfire.data._settings import Settings
from fewfire.data.formats.clock import GAP, Clock, clock_of, clocks_and_counters
from fewfire.data.formats.columns import Columns
from fewfire.data.formats.intervals import Intervals, read_intervals
from fewfire.data.formats.series_files import read_series
from fewfire.data.series.finding import listed_cell
from fewfire.data.series.signals import Signals
from fewfire.data.sources.items import Item

_ON_A_ROW = 1e-3  # Of a step. A time this near a row's is that row's, which rounding had moved.
# Events end with their last spike, and audio is framed, so their steps may miss the targets' by this share.
_LENGTH_TOLERANCE = 0.05


def listed_targets(item: Item, settings: Settings) -> np.ndarray:
    """`[columns]` numbers from the list of recordings."""
    cells = [np.array([listed_cell(item, name)], object) for name in settings.targets]
    _, line, _, file = item.listed.split(" ", 3)
    with naming(file):
        return _values(
            Columns(list(settings.targets), cells, np.array([int(line)]), delimiter=","), settings
        )[0]


def step_targets(item: Item, settings: Settings, clock: Clock, signals: Signals | None) -> np.ndarray:
    """`clock` has the time at which each step begins. `signals` is None for events and audio."""
    if settings.targets_from == "columns":
        assert signals is not None
        with naming(item.path):
            return _taken(_values(signals.table, settings), signals.rows)
    if item.intervals:
        with naming(item.intervals.source):
            return _from_intervals(item.intervals, clock, settings)
    assert item.second is not None
    with naming(item.second):
        if settings.targets_from == "file":
            return _from_file(read_series(item.second), item, settings, clock, signals)
        if not (
            intervals := read_intervals(item.second, next(iter(settings.targets), ""), settings.time_unit)
        ):
            raise ValueError("expected the columns start, end and label")
        return _from_intervals(intervals, clock, settings)


def _values(table: Columns, settings: Settings) -> np.ndarray:
    if settings.target_type == "numbers":
        return np.stack([table.numbers(table.index(name)) for name in settings.targets], axis=1)
    return np.array(table.texts(table.index(settings.targets[0])), object)


def _taken(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """With a missing target where the row is -1."""
    taken = values[rows]
    taken[rows < 0] = "" if values.dtype == object else np.nan
    return taken


def _from_file(
    table: Columns, item: Item, settings: Settings, clock: Clock, signals: Signals | None
) -> np.ndarray:
    times = [
        k for k in clocks_and_counters(table) if table.names[k] not in settings.targets and table.names[k]
    ]
    if times and (signals is None or signals.clock):
        table = table.rows(~table.blank())
        return _at_times(table, clock_of(table, times[0], settings.time_unit), clock, settings)
    steps, values = len(clock.times), _values(table, settings)
    if signals is not None:
        if len(table) != len(signals.table):
            raise ValueError(
                f"has {len(table):,} rows, and {item.name} has {len(signals.table):,}; expected a row for "
                "each, or a time column in both"
            )
        return _taken(values, signals.rows)
    if clock.times[0]:
        raise ValueError('has no time column, so its first row is at time 0; set origin = "zero"')
    if not settings.steps and abs(len(table) - steps) > max(_LENGTH_TOLERANCE * steps, 2):
        raise ValueError(
            f"has {len(table):,} rows, and {item.name} has {steps:,} steps of dt = {settings.dt:g} s; set "
            "dt to the time between its rows, or give it a time column"
        )
    return _taken(values, np.where(np.arange(steps) < len(table), np.arange(steps), -1))


def _at_times(table: Columns, own: Clock, steps: Clock, settings: Settings) -> np.ndarray:
    """Numbers are interpolated, and a class lasts until the next row. Neither reaches across a gap."""
    times, values = own.in_unit_of(steps), _values(table, settings)
    spacing = np.diff(times)
    if len(back := np.flatnonzero(spacing <= 0)):
        raise ValueError(f"{table.place(back[0] + 1)}: the time should rise from row to row")
    period = float(np.median(spacing)) if len(spacing) else steps.period or 1
    near = _ON_A_ROW * min(period, steps.period or period)
    rows = np.searchsorted(times, steps.times + near, side="right") - 1
    since, until = steps.times - times[rows], np.append(spacing, np.inf)[rows]
    if values.dtype == object:  # Labels may be written only when they change, so no spacing is a gap.
        found = _taken(values, np.where(np.isfinite(until) | (since < period - near), rows, -1))
    else:
        found = _taken(values, np.where((since <= near) | (until <= GAP * period), rows, -1))
        between = (since > near) & (until <= GAP * period) & (rows >= 0)
        share = (since / until)[between, None]
        found[between] += share * (values[rows[between] + 1] - found[between])
    if not 0 < (times[-1] - times[0] + period) / (
        steps.times[-1] - steps.times[0] + (steps.period or period)
    ) < 100 or (times[0] > steps.times[-1] or times[-1] < steps.times[0]):
        raise ValueError(_elsewhere(times[0], times[-1], steps))
    return found


def _from_intervals(intervals: Intervals, steps: Clock, settings: Settings) -> np.ndarray:
    if intervals.in_steps and settings.is_series:
        steps = Clock(np.arange(len(steps.times), dtype=np.float64))
    elif intervals.in_steps or (intervals.starts.ticks and not steps.ticks and not settings.dt):
        need = "times, and not counts of samples" if intervals.in_steps else "the recording's dt, in seconds"
        raise ValueError(f"to place these intervals, expected {need}")
    labels, owner = np.full(len(steps.times), settings.between, object), np.zeros(len(steps.times), np.int64)
    starts, ends = (each.in_unit_of(steps) for each in (intervals.starts, intervals.ends))
    early = steps.times + _ON_A_ROW * steps.period
    for line, label, start, end in zip(intervals.lines, intervals.labels, starts, ends, strict=True):
        if start > steps.times[-1] + steps.period or end < steps.times[0]:
            if settings.steps:  # The recording was cropped on request.
                continue
            raise ValueError(f"line {line}: {_elsewhere(start, end, steps)}")
        first, last = np.searchsorted(early, [start, end]).tolist()
        if start == end:  # A moment labels the step that it falls in.
            first = max(int(np.searchsorted(steps.times, start + _ON_A_ROW * steps.period, "right")) - 1, 0)
            last = first + 1
        span = slice(first, last)
        if len(clash := np.flatnonzero((owner[span] > 0) & (labels[span] != label))):
            raise ValueError(
                f"line {line} overlaps line {owner[span][clash[0]]}, and a step can have one label"
            )
        labels[span], owner[span] = label, line
    return labels


def _elsewhere(start: float, end: float, steps: Clock) -> str:
    return (
        f"its times run from {start:.10g} to {end:.10g}, and the recording's from {steps.times[0]:.10g} to "
        f"{steps.times[-1]:.10g}; state the unit in the column's name, as in time_ms, or check dt"
    )
