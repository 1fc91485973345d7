"""A workload as the test benches feed it to the ports, and their recordings as results."""

from typing import NamedTuple

import numpy as np

from fewfire.hardware._config import Config
from fewfire.hardware._workload import Cost, Results, Workload, count_entries

DELTA_FIELDS = ("index", "value", "blank", "last", "final")


class Stimulus(NamedTuple):
    """Words are rows of `lanes` int16 values. W lies at address 0, and its gradient right after it."""

    blocks: int
    shifts: tuple[int, int, int]
    weights: np.ndarray  # words
    deltas: np.ndarray  # [entries, DELTA_FIELDS]
    deltas_after: np.ndarray  # for each entry, the words of sums that must have left before it is known
    gradients: np.ndarray  # words, last step first
    gradients_after: np.ndarray  # for each word, the errors that must have left before it is known

    @property
    def patience(self) -> int:
        """A core that makes no memory request for this many cycles has hung."""
        return 20_000 + 100 * self.blocks * len(self.deltas)


class Recording(NamedTuple):
    cost: Cost
    saturated: bool
    sums: np.ndarray  # words
    errors: np.ndarray  # [entries, (index, value)]
    weight_gradient: np.ndarray  # words


def _to_words(vectors: np.ndarray, config: Config) -> np.ndarray:
    padding = -vectors.shape[1] % config.lanes
    return np.pad(vectors, ((0, 0), (0, padding))).reshape(-1, config.lanes)


def prepare(workload: Workload, config: Config) -> Stimulus:
    blocks, counts = config.blocks(workload.rows), count_entries(workload)
    loop = workload.inputs < workload.columns

    step, index = np.column_stack([workload.listed, counts.blank]).nonzero()
    blank = index == workload.columns
    deltas_after = np.where(loop & (index >= workload.inputs), step * blocks, 0)
    index = np.minimum(index, workload.columns - 1)  # The core must ignore a blank's index and value.
    value = np.where(blank, -1, workload.deltas[step, index])
    last = np.diff(step, append=workload.steps) > 0
    final = last & (step == workload.steps - 1)

    # A step's G needs the recurrent errors of all later steps. Within a step those leave first.
    inputs, recurrent = counts.inputs[::-1], counts.recurrent[::-1]
    needed = np.maximum.accumulate(np.where(recurrent > 0, np.cumsum(inputs + recurrent) - inputs, 0))
    return Stimulus(
        blocks=blocks,
        shifts=workload.shifts,
        weights=_to_words(workload.weight.T, config),
        deltas=np.column_stack([index, value, blank, last, final]),
        deltas_after=deltas_after,
        gradients=_to_words(workload.gradients[::-1], config),
        gradients_after=np.repeat(np.append(0, needed[:-1]), blocks),
    )


def to_results(recording: Recording, workload: Workload) -> Results:
    step, index = workload.listed.nonzero()
    reported_index, value = recording.errors[::-1].T
    if not np.array_equal(reported_index, index):
        raise RuntimeError("the core reported errors for other columns than the listed ones")
    errors = np.zeros_like(workload.deltas)
    errors[step, index] = value
    return Results(
        sums=recording.sums.reshape(workload.steps, -1)[:, : workload.rows],
        errors=errors,
        weight_gradient=recording.weight_gradient.reshape(workload.columns, -1)[:, : workload.rows].T,
        saturated=recording.saturated,
    )
