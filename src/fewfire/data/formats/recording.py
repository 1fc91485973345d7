"""Raw events, whatever file they came from."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fewfire.data._settings import TICKS_PER_SECOND

MAX_EVENTS = 2**29
FRAME = "frame"  # The unit of a recording that is already binned.

_FIELDS = {
    "t": "t ts time times timestamp timestamps spiketime spiketimes",
    "x": "x xs xpos unit units channel channels ch neuron neurons neuronid address addr",
    "y": "y ys ypos",
    "p": "p ps pol polarity polarities on",
}
_UNITS = {
    "s": "s sec secs second seconds",
    "ms": "ms msec millis millisecond milliseconds",
    "us": "us µs μs usec micros microsecond microseconds",
    "ns": "ns nsec nanos nanosecond nanoseconds",
}
FIELD_NAMES = {name: field for field, names in _FIELDS.items() for name in names.split()}
UNIT_NAMES = {name: unit for unit, names in _UNITS.items() for name in names.split()}


class Recording(NamedTuple):
    """Events in any order. `x` is the channel where there is no `y`. `unit` is empty if the file has none.

    `sensor` is the size that the file states, if any, in the form of `Settings.sensor`. Where the unit is
    `FRAME`, the file held `frames` frames: `t` is then the frame of an entry that is not zero, and `values`
    is what it holds.
    """

    t: np.ndarray
    x: np.ndarray
    y: np.ndarray | None = None
    p: np.ndarray | None = None
    unit: str = ""
    sensor: tuple[int, ...] = ()
    values: np.ndarray | None = None
    frames: int = 0

    def take(self, kept: np.ndarray | slice) -> "Recording":
        y, p, values = (None if column is None else column[kept] for column in (self.y, self.p, self.values))
        return self._replace(t=self.t[kept], x=self.x[kept], y=y, p=p, values=values)


def check_count(events: int) -> None:
    if events > MAX_EVENTS:
        raise ValueError(f"holds more than the limit of {MAX_EVENTS:,} events; cut it into clips")


def check_bytes(size: int) -> None:
    """For arrays whose events cannot be counted yet. An event takes at most four fields of eight bytes."""
    check_count(size // 32)


def field_of(name: str) -> tuple[str, str]:
    """The field that a column's name stands for, and any time unit in it: "Time [ms]" gives ("t", "ms")."""
    words = re.findall(r"[^\W_]+", name[:100].lower())
    if words and words[-1] in UNIT_NAMES and FIELD_NAMES.get("".join(words[:-1]).removesuffix("in")) == "t":
        return "t", UNIT_NAMES[words[-1]]
    return FIELD_NAMES.get("".join(words), ""), ""


def recording_of(columns: np.ndarray | Mapping[str, np.ndarray], unit: str = "") -> Recording:
    """Finds the fields among named columns, and checks them."""
    names = list(columns.dtype.names or ()) if isinstance(columns, np.ndarray) else list(columns)
    found: dict[str, str] = {}
    for name in names:
        field, stated = field_of(name)
        if field in found:
            raise ValueError(f"both {found[field]!r} and {name!r} could be the events' {field}; rename one")
        if field:
            found[field], unit = name, stated or unit
    if "t" not in found or "x" not in found:
        raise ValueError(f"expected fields named t, x, y and p, or t and channel, got {names[:12]}")
    fields = {field: _column(name, np.asarray(columns[name]), field) for field, name in found.items()}
    if len({len(column) for column in fields.values()}) > 1:
        sizes = {found[field]: len(column) for field, column in fields.items()}
        raise ValueError(f"expected fields of one length, got {sizes}")
    return Recording(fields["t"], fields["x"], fields.get("y"), fields.get("p"), unit)


def _column(name: str, values: np.ndarray, field: str) -> np.ndarray:
    if values.ndim == 2 and 1 in values.shape:  # MATLAB has no vectors.
        values = values.ravel()
    if values.ndim != 1 or values.dtype.kind not in ("iuf" if field == "t" else "biuf"):
        raise ValueError(
            f"expected {name!r} to be one number for each event, got {values.dtype} {values.shape}"
        )
    if values.dtype.kind == "f":
        wrong = ~np.isfinite(values) if field == "t" else ~np.isfinite(values) | (values != np.floor(values))
        if wrong.any():
            what = "finite" if field == "t" else "whole"
            raise ValueError(f"expected {what} numbers in {name!r}, got {values[wrong][0]}")
    if field == "p" and len(values):
        low, high = int(values.min()), int(values.max())
        if low < -1 or high > 1 or (low == -1 and high == 1 and not values.all()):
            raise ValueError(f"expected polarities 0 and 1, or -1 and 1, got {name!r} from {low} to {high}")
    return values


def missing_unit(recording: Recording) -> str:
    span = float(recording.t.max()) - float(recording.t.min()) if len(recording.t) else 0
    choices = ", ".join(f'"{unit}" ({span / ticks:.3g} s)' for unit, ticks in TICKS_PER_SECOND.items())
    return f"the unit of its times is not stated; set time_unit to the one that gives its duration: {choices}"
