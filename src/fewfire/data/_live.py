"""Encodes raw input as it arrives, in chunks of any size, into the steps that `load` makes of a whole file.

Each encoder checks all of a chunk before it takes any of it, so a chunk that is refused changes nothing.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fewfire._binning import bins_of
from fewfire.data._settings import MAX_STEPS, TICKS_PER_SECOND, Settings
from fewfire.data.encoding.binning import ticks_in_step, units_of
from fewfire.data.encoding.causal import check_causal, front_end
from fewfire.data.encoding.features import features_of
from fewfire.data.formats.recording import recording_of
from fewfire.data.series.scaling import standardised
from fewfire.sound import follow

_FULL_SCALE = 2**15
_IN_MICROSECONDS = ("digits", "nmnist", "dvs-gesture")  # Their files say so, and their settings need not.


class LiveAudio:
    def __init__(self, settings: Settings) -> None:
        self._analysis = front_end(settings).start()

    def push(self, chunk: Any) -> Iterable[np.ndarray]:
        samples = np.asarray(chunk)
        samples = samples[:, 0] if samples.shape[1:] == (1,) else samples
        if samples.ndim != 1:
            raise ValueError(f"expected mono samples in one dimension, got shape {list(samples.shape)}")
        if samples.dtype.str[1:] == "i2":
            return self._analysis.push(samples / np.float32(_FULL_SCALE))
        if samples.dtype.kind != "f":
            raise TypeError(f"expected samples as floats from -1 to 1, or as int16, got {samples.dtype}")
        return self._analysis.push(_finite("samples", samples).astype(np.float32, copy=False))


class LiveEvents:
    """Counts events into the present step, which ends when a later time is seen."""

    def __init__(self, settings: Settings, time_unit: str = "") -> None:
        check_causal(settings)
        if time_unit and time_unit not in TICKS_PER_SECOND:
            raise ValueError(f"expected time_unit to be one of {list(TICKS_PER_SECOND)}, got {time_unit!r}")
        self._settings, self._given_unit, self._unit = settings, time_unit, ""
        self._origin: float | None = 0 if settings.origin == "zero" else None
        self._step, self._counts = 0, np.zeros(settings.inputs, np.float32)

    def push(self, chunk: Any, until: float | None = None) -> Iterable[np.ndarray]:
        """Each step is valid until the next is asked for, and all must be taken before the next chunk."""
        times, units, unit = self._read(chunk)
        origin = times.min().item() if self._origin is None and len(times) else self._origin
        if until is not None and not math.isfinite(until):
            raise ValueError(f"expected until to be a finite time, got {until!r}")
        if origin is None or (until is None and not len(times)):
            return ()
        if not unit:
            raise ValueError(
                'the unit of the times is not stated; pass one, as in Stream(run, time_unit="us")'
            )
        dt = ticks_in_step(self._settings.dt, unit)
        steps = bins_of(times, dt, origin).astype(np.int64)
        reached = steps if until is None else np.append(steps, bins_of(np.array([until]), dt, origin))
        if len(steps) and steps.min() < self._step:
            raise ValueError(
                f"the time {times.min()} lies before the present step, which began at "
                f"{origin + self._step * dt} {unit}; give chunks in the order of time"
            )
        if (last := int(reached.max())) - self._step > MAX_STEPS:
            raise ValueError(
                f"this chunk would take {last - self._step:,} steps of {dt:g} {unit}, and the limit is "
                f"{MAX_STEPS:,}; check the time unit, and that step 0 starts at the time {origin}"
            )
        self._origin, self._unit, order = origin, unit, np.argsort(steps, kind="stable")
        return self._steps(steps[order], units[order], last)

    def _read(self, chunk: Any) -> tuple[np.ndarray, np.ndarray, str]:
        settings = self._settings
        usual = settings.time_unit or "us" * (settings.source in _IN_MICROSECONDS)
        if not (isinstance(chunk, Mapping) or getattr(getattr(chunk, "dtype", None), "names", None)):
            if isinstance(chunk, list | tuple | np.ndarray) and not len(chunk):
                return np.empty(0, np.int64), np.empty(0, np.int64), self._unit or self._given_unit or usual
            raise TypeError(
                "expected events as a structured array or a dict of arrays, with the fields t, x and perhaps "
                "y and p; step takes those that are already counted into a step"
            )
        recording = recording_of(chunk, self._given_unit or usual)
        if self._unit and recording.unit != self._unit:
            raise ValueError(f"expected times in {self._unit}, as before, got {recording.unit or 'no unit'}")
        try:
            return recording.t, units_of(recording, settings.sensor, settings.resize)[0], recording.unit
        except ValueError as error:  # Its advice is about the files of a data set.
            raise ValueError(str(error).partition(";")[0]) from None

    def _steps(self, steps: np.ndarray, units: np.ndarray, last: int) -> Iterator[np.ndarray]:
        start = 0
        for stop in np.searchsorted(steps, np.arange(self._step, last + 1), "right"):
            np.add.at(self._counts, units[start:stop], np.float32(1))
            if self._step < last:
                yield self._counts
                self._counts.fill(0)
                self._step, start = self._step + 1, stop


class LiveSeries:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._held = settings, np.zeros(settings.shape[1], np.float32)
        self._before = np.zeros((max(settings.lags, default=0), len(settings.signals)), np.float32)

    def push(self, chunk: Any) -> Iterable[np.ndarray]:
        settings, signals = self._settings, self._settings.signals
        names = chunk.dtype.names if isinstance(chunk, np.ndarray) else getattr(chunk, "keys", tuple)()
        if names is not None and len(names):  # A table, whose columns may be in any order.
            if missing := [name for name in signals if name not in names]:
                raise ValueError(f"expected the columns {list(signals)}, and found no {missing[0]!r}")
            chunk = np.column_stack([chunk[name] for name in signals])
        rows = np.asarray(chunk, np.float64)
        if rows.shape[1:] != (len(signals),) and not (
            rows.ndim == 1 and (len(signals) == 1 or not len(rows))
        ):
            raise ValueError(f"expected [rows, {len(signals)}] of {list(signals)}, got {list(rows.shape)}")
        values = standardised(_finite("signals", rows), settings.signal_mean, settings.signal_deviation)
        features = features_of(values, settings, self._before)
        self._before = np.concatenate([self._before, values])[len(values) :]
        if settings.encoding == "dense":
            return features
        return follow(features / np.float32(settings.threshold), self._held)


def _finite(what: str, values: np.ndarray) -> np.ndarray:
    """One NaN would stay in a model's state for ever."""
    if not np.isfinite(values).all():
        raise ValueError(f"expected finite {what}, got {values[~np.isfinite(values)][0]}")
    return values


Live = LiveAudio | LiveEvents | LiveSeries


def live(settings: Settings, time_unit: str = "") -> Live:
    """Raises a `ValueError` that names the setting, if one needs the whole recording."""
    if settings.is_series:
        return LiveSeries(settings)
    return LiveAudio(settings) if settings.is_audio else LiveEvents(settings, time_unit)
