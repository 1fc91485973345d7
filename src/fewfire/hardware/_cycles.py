"""The cycle model: the core's timing from the lengths of its lists, with no simulator.

A beat is one word of one column. Beat k is issued to memory, and later loaded into the array, at

    issue[k] = max(issue[k - 1] + 1, load[k - prefetch] + 1, when its delta is known) + refused cycles
    load[k]  = max(load[k - 1] + 1, issue[k] + latency + QUEUE, when its G is known)

With a memory that never stalls this is exact. Random stalls enter as their mean.
"""

import numba
import numpy as np

from fewfire.hardware._config import Config, Memory
from fewfire.hardware._workload import Cost, Workload, count_entries

# Cycles spent in the core's registers.
_START = 2  # from a command to its first entry
_LISTS = 2  # from reading an entry to issuing its first beat
_QUEUE = 2  # through the prefetcher
_ARRAY = 4  # from loading a beat to offering its result; a dot product takes one more


@numba.njit(nogil=True)
def _streaming_cycles(runs: np.ndarray, backward: bool, prefetch: int, latency: int, refused: float) -> float:
    """The forward or backward product, as runs of (beats, reads W, waits, feeds).

    A run that waits needs the results of the last run that feeds the recurrence, which are `known` at that
    cycle. `loads` is a ring of the cycles at which the last `prefetch` beats were loaded.
    """
    loads = np.full(prefetch, -np.inf)
    oldest = 0
    issue = _START + _LISTS - backward - 1.0  # Forward, an entry is first written to the lists.
    load = known = -np.inf
    for length, reads, waits, feeds in runs:
        if waits and backward:
            load = max(load, known - 1)
        elif waits:
            issue = max(issue, known + _LISTS)
        for _ in range(length):
            issue = max(issue, loads[oldest]) + 1 + reads * refused
            load = max(load + 1, issue + reads * latency + _QUEUE)
            loads[oldest] = load
            oldest = oldest + 1 if oldest + 1 < prefetch else 0
        if feeds:
            known = load + _ARRAY + backward + 1
    return load + _ARRAY + backward + 2


def _runs(*kinds: tuple[np.ndarray, bool, bool, bool]) -> np.ndarray:
    """Each step's runs in turn, without the empty ones."""
    runs = np.stack([np.stack(np.broadcast_arrays(*kind), 1) for kind in kinds], 1).reshape(-1, 4)
    return np.ascontiguousarray(runs[runs[:, 0] > 0], np.int64)


def estimate(workload: Workload, config: Config | None = None, memory: Memory | None = None) -> Cost:
    """Counts the cycles and memory words of one sequence with the cycle model.

    It equals the simulation to the cycle if the memory never stalls, and gives the mean if it does.

    Args:
        workload: The sequence.
        config: The core, whose capacities are ignored. The default is `Config()`.
        memory: The memory. The default is `Memory()`.

    Returns:
        The `Cost` of the three products.

    Example:
        >>> workload = ff.hardware.Workload.random(rows=256, columns=256, steps=64, sparsity=0.9)
        >>> sparse, dense = ff.hardware.estimate(workload), ff.hardware.estimate(workload.dense())
        >>> round(dense.cycles / sparse.cycles)
        10
    """
    config, memory = config or Config(), memory or Memory()
    blocks = config.blocks(workload.rows)
    counts = count_entries(workload)
    inputs, recurrent, blank = (blocks * count for count in counts)
    loop = workload.inputs < workload.columns
    refused = memory.stall / (1 - memory.stall)

    timing = (config.prefetch, memory.latency, refused)
    listed = (inputs, True, False, False), (recurrent, True, loop, True)
    # A blank entry gives sums, which the next step waits for, but no error.
    forward = _runs(*listed, (blank, False, loop, True))
    backward = _runs(*listed, (blank, False, loop, False))[::-1].copy()

    words_written = blocks * int(workload.listed.any(0).sum())
    beats = int((inputs + recurrent + blank).sum())
    return Cost(
        forward=round(_streaming_cycles(forward, False, *timing)),
        backward=round(_streaming_cycles(backward, True, *timing)),
        weight_gradient=round(_START + _LISTS + _QUEUE + beats + _ARRAY + words_written * refused),
        words_read=2 * int((inputs + recurrent).sum()),
        words_written=words_written,
    )
