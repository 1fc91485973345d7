"""One sequence as the core sees it, and what running it gives and costs."""

from dataclasses import astuple, dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fewfire.hardware._config import DATA_MAX, DATA_MIN, MAX_SHIFT, check_integer


@dataclass(frozen=True, kw_only=True, eq=False)
class Workload:
    """The operands of one sequence's three products, as NumPy arrays.

    Args:
        weight: W, as int16 `[rows, columns]`.
        deltas: The changes, as int16 `[steps, columns]`. They are zero wherever `listed` is false.
        listed: Booleans of `[steps, columns]`, true for the columns that a step uses.
        gradients: G, as int16 `[steps, rows]`.
        inputs: How many leading columns are known in advance. The others are recurrent, so their deltas wait
            for the previous step's sums, and the previous step's G waits for their errors.
        shifts: The bits that the sums, the errors and the weight gradient drop on leaving the core.

    Example:
        >>> workload = ff.hardware.Workload.random(rows=32, columns=16, steps=10, sparsity=0.8)
        >>> int(workload.listed.sum()), int(workload.dense().listed.sum())
        (32, 160)
    """

    weight: np.ndarray
    deltas: np.ndarray
    listed: np.ndarray
    gradients: np.ndarray
    inputs: int = 0
    shifts: tuple[int, int, int] = (16, 16, 16)

    def __post_init__(self) -> None:
        for name in ("weight", "deltas", "listed", "gradients"):
            array, dtype = getattr(self, name), np.dtype(bool if name == "listed" else np.int16)
            if not isinstance(array, np.ndarray) or array.dtype != dtype or array.ndim != 2 or not array.size:
                raise ValueError(f"{name} must be a two-dimensional, non-empty NumPy array of {dtype}")
        for name, width in (("deltas", self.columns), ("listed", self.columns), ("gradients", self.rows)):
            if (shape := getattr(self, name).shape) != (self.steps, width):
                raise ValueError(f"{name} must have shape {(self.steps, width)}, got {shape}")
        if self.deltas[~self.listed].any():
            raise ValueError("deltas must be zero wherever listed is false")
        check_integer("inputs", self.inputs, 0, self.columns)
        if len(self.shifts) != 3:
            raise ValueError(f"shifts must hold one number for each of the three products, got {self.shifts}")
        for shift in self.shifts:
            check_integer("a shift", shift, 0, MAX_SHIFT)

    @classmethod
    def random(
        cls, rows: int, columns: int, steps: int, *, sparsity: float, inputs: int = 0, seed: int = 0
    ) -> Self:
        """Draws random operands.

        Args:
            rows: The rows of W.
            columns: The columns of W.
            steps: The length of the sequence.
            sparsity: The exact share of the deltas that is not listed. They are chosen uniformly.
            inputs: How many leading columns are known in advance.
            seed: Decides all the draws.

        Returns:
            A workload whose shifts keep its results in range.
        """
        if not 0 <= sparsity <= 1:
            raise ValueError(f"sparsity must be from 0 to 1, got {sparsity!r}")
        random = np.random.default_rng(seed)

        def draw(*shape: int) -> np.ndarray:
            return random.integers(DATA_MIN, DATA_MAX, shape, dtype=np.int16, endpoint=True)

        listed = random.permutation(steps * columns).reshape(steps, columns) >= sparsity * steps * columns
        # A sum of n random products grows as sqrt(n); these shifts keep it in range.
        forward, backward, weight = (16 + (n.bit_length() + 1) // 2 for n in (steps * columns, rows, steps))
        return cls(
            weight=draw(rows, columns),
            deltas=draw(steps, columns) * listed,
            listed=listed,
            gradients=draw(steps, rows),
            inputs=inputs,
            shifts=(forward, backward, weight),
        )

    def dense(self) -> Self:
        """Lists every column at every step, for comparison.

        Returns:
            A workload with the same operands.
        """
        return replace(self, listed=np.ones_like(self.listed))

    @property
    def rows(self) -> int:
        """The rows of W."""
        return self.weight.shape[0]

    @property
    def columns(self) -> int:
        """The columns of W."""
        return self.weight.shape[1]

    @property
    def steps(self) -> int:
        """The length of the sequence."""
        return self.deltas.shape[0]


class StepCounts(NamedTuple):
    """The length of each step's list, by kind of entry, in the order in which they are sent."""

    inputs: np.ndarray
    recurrent: np.ndarray
    blank: np.ndarray


def count_entries(workload: Workload) -> StepCounts:
    inputs = workload.listed[:, : workload.inputs].sum(1)
    recurrent = workload.listed[:, workload.inputs :].sum(1)
    # A step's last entry carries its end mark. Inputs are sent before anyone knows whether a recurrent
    # entry will follow, so when none does, a blank entry carries the mark.
    closing = recurrent if workload.inputs < workload.columns else inputs
    return StepCounts(inputs, recurrent, (closing == 0).astype(np.int64))


class Results(NamedTuple):
    """What leaves the core, as NumPy arrays of int16.

    Attributes:
        sums: M after each step, `[steps, rows]`.
        errors: W^T G at the listed columns and zero elsewhere, `[steps, columns]`.
        weight_gradient: The sum over steps of G delta^T, `[rows, columns]`.
        saturated: Whether any of those values was clipped.

    Example:
        >>> workload = ff.hardware.Workload.random(rows=32, columns=16, steps=10, sparsity=0.8)
        >>> ff.hardware.compute(workload).weight_gradient.shape
        (32, 16)
    """

    sums: np.ndarray  # M after each step, [steps, rows]
    errors: np.ndarray  # W^T G at the listed columns and zero elsewhere, [steps, columns]
    weight_gradient: np.ndarray  # the sum of G delta^T, [rows, columns]
    saturated: bool  # whether any of those values was clipped


@dataclass(frozen=True)
class Cost:
    """The cycles of each product, and the words that cross the memory port. Costs add with `+`.

    Attributes:
        forward: The cycles of the forward product.
        backward: The cycles of the product that gives the errors.
        weight_gradient: The cycles of the weight gradient.
        words_read: The words of W that are read.
        words_written: The words of its gradient that are written.

    Example:
        >>> (ff.hardware.Cost(forward=10, backward=12) + ff.hardware.Cost(forward=5)).cycles
        27
    """

    forward: int = 0
    backward: int = 0
    weight_gradient: int = 0
    words_read: int = 0
    words_written: int = 0

    @property
    def cycles(self) -> int:
        """The cycles of all three products."""
        return self.forward + self.backward + self.weight_gradient

    @property
    def words(self) -> int:
        """The words read and written."""
        return self.words_read + self.words_written

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))
