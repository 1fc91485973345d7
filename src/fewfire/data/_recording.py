"""Raw events, whatever file they came from, and their binning into steps."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fewfire._binning import _bins, bin_events
from fewfire.data._settings import MAX_STEPS, TICKS_PER_SECOND, Settings
from fewfire.data._sparse import Sparse, float_type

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


def bin_recording(
    recording: Recording,
    sensor: tuple[int, ...],
    dt: float,
    t0: float | None,
    steps: int | None,
    resize: tuple[int, ...] = (),
) -> tuple[Sparse, int]:
    """Counts events into steps, with `dt` and `t0` in the recording's unit. Also gives the number cropped."""
    t = recording.t
    units, size = _units(recording, sensor, resize)
    if t0 is None:
        t0 = t.min().item() if len(t) else 0
    if not steps and len(t) and (implied := (t.max().item() - t0) / dt) >= MAX_STEPS:
        raise ValueError(
            f"times from {t0} to {t.max()} in steps of {dt:g} make {implied:,.0f} steps, and the limit is "
            f"{MAX_STEPS:,}; check the time unit, the origin and dt, set steps, or list the file in exclude"
        )
    bins = _bins(t, dt, t0)
    steps = steps or max(int(bins.max(initial=0)) + 1, 1)  # A model needs a step to answer, even to silence.
    kept = (bins >= 0) & (bins < steps)
    sample = Sparse(*bin_events(bins[kept].astype(np.int64), units[kept], size, 1, 0, steps))
    return sample, len(t) - int(kept.sum())


def encode_recording(recording: Recording, settings: Settings) -> tuple[Sparse, int]:
    if recording.unit == FRAME:
        return _encode_frames(recording, settings)
    unit = recording.unit or settings.time_unit
    if not unit:
        raise ValueError(missing_unit(recording))
    dt = settings.dt * TICKS_PER_SECOND[unit]
    if abs(dt - round(dt)) < 1e-12 * dt:  # 0.0041 * 10**6 is not quite 4100.
        dt = round(dt)
    t0 = 0 if settings.origin == "zero" else None
    return bin_recording(recording, settings.sensor, dt, t0, settings.steps, settings.resize)


def _encode_frames(recording: Recording, settings: Settings) -> tuple[Sparse, int]:
    """One step for each frame. Pooling adds values up, as it does counts.

    The values are integers if all are counts that fit 16 bits, and else of torch's default type.
    """
    assert recording.values is not None
    steps = settings.steps or recording.frames
    kept = recording.t < steps
    units, size = _units(recording, settings.sensor, settings.resize)
    if (*recording.sensor, 1)[:2] != (*settings.sensor, 1)[:2]:
        raise ValueError(
            f"its frames are for the sensor {list(recording.sensor)}, but sensor = {list(settings.sensor)}; "
            "change sensor, or list the file in exclude"
        )
    places, entry = np.unique(recording.t[kept] * size + units[kept], return_inverse=True)
    sums = np.bincount(entry, recording.values[kept], len(places))
    are_counts = ((sums > 0) & (sums < 2**16) & (sums == np.floor(sums))).all()
    offsets = np.searchsorted(places, np.arange(steps + 1) * size)
    values: np.ndarray = sums.astype(np.int64 if are_counts else float_type())
    return Sparse(offsets, (places % size).astype(np.int32), values), len(kept) - int(kept.sum())


def missing_unit(recording: Recording) -> str:
    span = float(recording.t.max()) - float(recording.t.min()) if len(recording.t) else 0
    choices = ", ".join(f'"{unit}" ({span / ticks:.3g} s)' for unit, ticks in TICKS_PER_SECOND.items())
    return f"the unit of its times is not stated; set time_unit to the one that gives its duration: {choices}"


def _units(recording: Recording, sensor: tuple[int, ...], resize: tuple[int, ...]) -> tuple[np.ndarray, int]:
    """unit = (polarity * height + y) * width + x, the order of a flattened [P, H, W] frame."""
    extents = (*sensor, 1, 1)[:3]
    units, size = np.zeros(len(recording.t), np.int64), 1
    for axis, (name, values) in enumerate([("x", recording.x), ("y", recording.y)]):
        extent = extents[axis]
        pooled = resize[axis] if axis < len(resize) else extent
        if values is None and extent > 1:
            raise ValueError(f"the events have no y, but the sensor is {list(sensor)}")
        if values is not None and len(values):
            if values.min() < 0 or int(values.max()) >= extent:
                raise ValueError(
                    f"{name} runs from {values.min()} to {values.max()}, outside the sensor {list(sensor)}; "
                    "widen sensor, or list the file in exclude"
                )
            place = values.astype(np.int64)
            units += (place if pooled == extent else place * pooled // extent) * size
        size *= pooled
    if extents[2] == 2:
        if recording.p is None:
            raise ValueError(f"the events have no polarity, but the sensor is {list(sensor)}")
        units += (recording.p > 0) * size
    return units, size * extents[2]
