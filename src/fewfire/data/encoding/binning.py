"""Counts raw events into steps."""

import numpy as np

from fewfire._binning import bins_of, count_events
from fewfire.data._settings import MAX_STEPS, TICKS_PER_SECOND, Settings
from fewfire.data._sparse import Sparse, float_type
from fewfire.data.formats.recording import FRAME, Recording, missing_unit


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
    units, size = units_of(recording, sensor, resize)
    if t0 is None:
        t0 = t.min().item() if len(t) else 0
    if not steps and len(t) and (implied := (t.max().item() - t0) / dt) >= MAX_STEPS:
        raise ValueError(
            f"times from {t0} to {t.max()} in steps of {dt:g} make {implied:,.0f} steps, and the limit is "
            f"{MAX_STEPS:,}; check the time unit, the origin and dt, set steps, or list the file in exclude"
        )
    bins = bins_of(t, dt, t0)
    steps = steps or max(int(bins.max(initial=0)) + 1, 1)  # A model needs a step to answer, even to silence.
    kept = (bins >= 0) & (bins < steps)
    sample = Sparse(*count_events(bins[kept], units[kept], size, steps))
    return sample, len(t) - int(kept.sum())


def encode_recording(recording: Recording, settings: Settings) -> tuple[Sparse, int]:
    if recording.unit == FRAME:
        return _encode_frames(recording, settings)
    if settings.frames:
        return _cut_into_frames(recording, settings), 0
    unit = recording.unit or settings.time_unit
    if not unit:
        raise ValueError(missing_unit(recording))
    dt = ticks_in_step(settings.dt, unit)
    t0 = 0 if settings.origin == "zero" else None
    return bin_recording(recording, settings.sensor, dt, t0, settings.steps, settings.resize)


def ticks_in_step(seconds: float, unit: str) -> float:
    dt = seconds * TICKS_PER_SECOND[unit]
    return round(dt) if abs(dt - round(dt)) < 1e-12 * dt else dt  # 0.0041 * 10**6 is not quite 4100.


def _cut_into_frames(recording: Recording, settings: Settings) -> Sparse:
    """Every event is kept, and the first and the last bound the frames, so `origin` plays no part."""
    t, frames = recording.t, settings.frames
    units, size = units_of(recording, settings.sensor, settings.resize)
    bins = np.zeros(len(t), np.int64)
    if len(t) and settings.frames_by == "count":
        bins[np.argsort(t, kind="stable")] = np.arange(len(t)) * frames // len(t)
    elif len(t) and t.max() > t.min():
        # Whole times are subtracted as such, since a clock's readings may not fit a double.
        times = t.astype(np.float64 if t.dtype.kind == "f" else np.int64)
        elapsed = (times - times.min()).astype(np.float64)
        bins = np.minimum(elapsed * frames // elapsed.max(), frames - 1).astype(np.int64)
    return Sparse(*count_events(bins, units, size, frames))


def _encode_frames(recording: Recording, settings: Settings) -> tuple[Sparse, int]:
    """One step for each frame. Pooling adds values up, as it does counts.

    The values are integers if all are counts that fit 16 bits, and else of torch's default type.
    """
    assert recording.values is not None
    steps, t = settings.frames or settings.steps or recording.frames, recording.t
    if settings.frames:  # The file's own frames are shared out evenly, and added up.
        t = t.astype(np.int64) * steps // max(recording.frames, 1)
    kept = t < steps
    units, size = units_of(recording, settings.sensor, settings.resize)
    if (*recording.sensor, 1)[:2] != (*settings.sensor, 1)[:2]:
        raise ValueError(
            f"its frames are for the sensor {list(recording.sensor)}, but sensor = {list(settings.sensor)}; "
            "change sensor, or list the file in exclude"
        )
    places, entry = np.unique(t[kept] * size + units[kept], return_inverse=True)
    sums = np.bincount(entry, recording.values[kept], len(places))
    are_counts = ((sums > 0) & (sums < 2**16) & (sums == np.floor(sums))).all()
    offsets = np.searchsorted(places, np.arange(steps + 1) * size)
    values: np.ndarray = sums.astype(np.int64 if are_counts else float_type())
    return Sparse(offsets, (places % size).astype(np.int32), values), len(kept) - int(kept.sum())


def units_of(
    recording: Recording, sensor: tuple[int, ...], resize: tuple[int, ...]
) -> tuple[np.ndarray, int]:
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
