"""Fits the mean and deviation of each column. Only training data is ever passed here."""

from collections.abc import Sequence

import numpy as np

_DIGITS = 6  # Of the deviation. A recipe stays readable, and loses nothing that float32 would keep.


def fit_columns(
    parts: Sequence[np.ndarray], names: Sequence[str]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Of `[rows, columns]` arrays, in which NaN is skipped. A column that never changes is only shifted."""
    counts = sum(np.count_nonzero(~np.isnan(part), axis=0) for part in parts) + np.zeros(len(names))
    if not counts.all():
        raise ValueError(f"the training data has no value for {names[int(counts.argmin())]!r}")
    means = sum(np.nansum(part, axis=0) for part in parts) / counts
    deviations = np.sqrt(sum(np.nansum(np.square(part - means), axis=0) for part in parts) / counts)
    if not np.isfinite(deviations).all():
        raise ValueError(
            f"the values of {names[int(np.isfinite(deviations).argmin())]!r} are too large to scale"
        )
    deviations[deviations <= 1e-12 * np.abs(means)] = 1  # What is left there is the rounding of the mean.
    places = [_DIGITS - 1 - int(np.floor(np.log10(deviation))) for deviation in deviations]
    return tuple(map(round, means.tolist(), places)), tuple(map(round, deviations.tolist(), places))


def standardised(values: np.ndarray, mean: Sequence[float], deviation: Sequence[float]) -> np.ndarray:
    """The subtraction is in float64, so that a pressure of 101,325.12 keeps its last digits."""
    return ((values.reshape(-1, len(mean)) - mean) / deviation).astype(np.float32)
