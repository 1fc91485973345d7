"""Turns time stamps and unit numbers into lists for each step."""

import math
import numbers
import warnings
from typing import Any

import numpy as np
import torch

MAX_STEPS = 100_000_000
MAX_UNITS = 2**31 - 1


def bin_events(
    times: Any, units: Any, size: int, dt: float, t0: float, steps: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the offsets, unit indices and counts of each step's list."""
    times, units = _vector("times", times), _vector("units", units)
    dt, t0 = _number("dt", dt, as_typed=True), _number("t0", t0)
    if len(times) != len(units):
        raise ValueError(f"expected one unit for each time, got {len(times)} times and {len(units)} units")
    if not isinstance(size, numbers.Integral) or not 0 < size <= MAX_UNITS:
        raise ValueError(f"expected size to be an integer from 1 to {MAX_UNITS:,}, got {size!r}")
    if not (math.isfinite(dt) and dt > 0 and math.isfinite(t0)):
        raise ValueError(f"expected a finite t0 and a positive, finite dt, got t0={t0!r} and dt={dt!r}")
    if steps is not None and not (isinstance(steps, numbers.Integral) and 0 <= steps <= MAX_STEPS):
        raise ValueError(f"expected steps to be an integer from 0 to {MAX_STEPS:,}, got {steps!r}")
    if units.dtype.kind == "f":  # In a narrow float, the comparison would round the size.
        units = units.astype(np.float64)
    wrong = (units < 0) | (units >= size) | (units != np.floor(units))
    if wrong.any():
        raise ValueError(f"expected whole unit indices from 0 to {size - 1}, got {units[wrong][0]}")

    bins = bins_of(times, dt, t0)
    if steps is None:
        steps = max(int(bins.max(initial=-1)) + 1, 0)
        if steps > MAX_STEPS:
            raise ValueError(
                f"the time {times.max()} with dt={dt} and t0={t0} implies {steps:,} steps, and the limit is "
                f"{MAX_STEPS:,}; check that times and dt have the same unit, or pass t0 or steps"
            )
    kept = (bins >= 0) & (bins < steps)
    if not kept.all():
        warnings.warn(
            f"cropped {len(kept) - kept.sum()} of {len(kept)} events that lie outside "
            f"the {steps} steps from t0={t0}",
            stacklevel=3,
        )
    return count_events(bins[kept], units[kept], int(size), int(steps))


def count_events(
    bins: np.ndarray, units: np.ndarray, size: int, steps: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same, for events that are known to lie within the steps and the size."""
    keys, counts = np.unique(bins.astype(np.int64) * size + units.astype(np.int64), return_counts=True)
    rows = keys // size
    return np.searchsorted(rows, np.arange(steps + 1)), (keys - rows * size).astype(np.int32), counts


def _array(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return (values.double() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def _number(name: str, value: Any, as_typed: bool = False) -> float:
    """`as_typed` reads a narrow float as its shortest decimal: a step's error would grow with each step."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and (array := _array(value)).ndim == 0:
        value = float(str(array)) if as_typed and array.dtype.kind == "f" else array.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"expected {name} to be a number, got {value!r}")
    return value  # type: ignore[return-value]


def _vector(name: str, values: Any) -> np.ndarray:
    array = _array(values)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"expected {name} to be integers or floats, got {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"expected {name} to have one dimension, got shape {list(array.shape)}")
    if not np.isfinite(array).all():
        raise ValueError(f"expected finite {name}, got {array[~np.isfinite(array)][0]}")
    return array


def bins_of(times: np.ndarray, dt: float, t0: float) -> np.ndarray:
    """floor((t - t0) / dt), where a time that rounding left just short of an edge is on the edge."""
    if times.dtype.kind != "f" and dt == int(dt) and t0 == int(t0):
        if max(int(times.max(initial=0)), -int(times.min(initial=0)), abs(t0), dt) >= 2**62:
            raise ValueError("expected integer times, t0 and dt below 2**62")
        return (times.astype(np.int64) - int(t0)) // int(dt)
    exact = times.astype(np.float64)
    slack = 2 * np.finfo(np.float64).eps * (np.abs(exact) + abs(t0))
    # float16 is taken at face value: its spacing is a large part of a bin, so slack would move real events.
    if times.dtype == np.float32:
        slack += float(np.finfo(np.float32).eps) * np.abs(exact)
    with np.errstate(over="ignore"):
        return np.floor((exact - t0 + np.minimum(slack, dt / 16)) / dt).clip(-1, 2.0**62)
