"""The integer model: the core's results, bit for bit, as three matrix products."""

import numpy as np

from fewfire.hardware._config import DATA_MAX, DATA_MIN
from fewfire.hardware._workload import Results, Workload


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # NumPy has no BLAS for integers. float64 is exact for up to 2^22 terms of at most 2^30 each.
    terms = 1 << 22
    total = np.zeros((a.shape[0], b.shape[1]), np.int64)
    for start in range(0, len(b), terms):
        part = slice(start, start + terms)
        total += (a[:, part].astype(np.float64) @ b[part].astype(np.float64)).astype(np.int64)
    return total


def compute(workload: Workload) -> Results:
    """Gives the core's results bit for bit, with the integer model.

    The sums are exact. They are then rounded to the nearest, with ties going up, and saturated.

    Args:
        workload: The sequence.

    Returns:
        The `Results` of the three products.

    Example:
        >>> workload = ff.hardware.Workload.random(rows=32, columns=16, steps=10, sparsity=0.8)
        >>> ff.hardware.compute(workload).sums.shape
        (10, 32)
    """
    exact = (
        _product(workload.deltas, workload.weight.T).cumsum(0),
        _product(workload.gradients, workload.weight) * workload.listed,
        _product(workload.gradients.T, workload.deltas),
    )
    rounded = [(x + (1 << shift >> 1)) >> shift for x, shift in zip(exact, workload.shifts, strict=True)]
    sums, errors, weight_gradient = (x.clip(DATA_MIN, DATA_MAX).astype(np.int16) for x in rounded)
    saturated = any(x.min() < DATA_MIN or x.max() > DATA_MAX for x in rounded)
    return Results(sums, errors, weight_gradient, saturated)
