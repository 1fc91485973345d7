"""What a step of a series gives the model beside its own signals: lengths of vectors, and earlier rows."""

import functools

import numpy as np

from fewfire.data._settings import Settings


def features_of(values: np.ndarray, settings: Settings, before: np.ndarray | None = None) -> np.ndarray:
    """From `[steps, signals]` standardised values: those, then the magnitudes, then the row of each lag.

    `before` holds the `max(lags)` rows that came earlier. Without it they are zero, which is the mean.
    """
    if not (settings.magnitudes or settings.lags):
        return values
    parts = [values]
    if settings.magnitudes:
        raw = values * np.array(settings.signal_deviation) + np.array(settings.signal_mean)
        parts.append(np.sqrt(np.square(raw) @ magnitude_weights(settings)) - 2)
    if settings.lags:
        longest = max(settings.lags)
        before = np.zeros((longest, values.shape[1]), values.dtype) if before is None else before
        rows = np.arange(longest, longest + len(values))[:, None] - np.array(settings.lags)
        parts.append(np.concatenate([before, values])[rows].reshape(-1, len(settings.lags) * values.shape[1]))
    return np.concatenate(parts, axis=1, dtype=np.float32)


@functools.lru_cache(maxsize=8)
def magnitude_weights(settings: Settings) -> np.ndarray:
    """`[signals, vectors]`, such that sqrt(raw^2 @ weights) - 2 is 2 (length / its root mean square - 1).

    That is about standardised, and needs no fitted number besides the signals' means and deviations.
    """
    squares = np.square(settings.signal_mean) + np.square(settings.signal_deviation)
    weights = np.zeros((len(settings.signals), len(settings.vectors)))
    for vector, columns in enumerate(map(list, settings.vectors)):
        weights[columns, vector] = 4 / squares[columns].sum()
    return weights
