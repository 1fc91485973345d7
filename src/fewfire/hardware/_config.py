"""The sizes of the core, and the memory that it is attached to."""

from dataclasses import dataclass, fields
from numbers import Integral

DATA_BITS = 16
DATA_MIN, DATA_MAX = -(1 << DATA_BITS - 1), (1 << DATA_BITS - 1) - 1
SHIFT_BITS = 5
MAX_SHIFT = (1 << SHIFT_BITS) - 1
ADDRESS_BITS = 32

_LIMITS = {
    "lanes": (1, 256),
    "rows": (1, 1 << 16),
    "columns": (2, 1 << 13),
    "entries": (2, 1 << 18),
    "gradient_words": (2, 1 << 16),
    "prefetch": (4, 1 << 12),
}


def check_integer(name: str, value: object, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be a whole number from {low:,} to {high:,}, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class Config:
    """The sizes of a core. Only `lanes` and `prefetch` change its timing; the rest are capacities.

    Args:
        lanes: The processing elements, and the 16-bit values in a memory word; at most 256.
        rows: The most rows of W, which are gates x hidden units; at most 65,536.
        columns: The most columns of W, which are inputs + hidden units + 1 for the bias; at most 8,192.
        entries: The list entries of one sequence that fit on the chip; at most 262,144.
        gradient_words: The words of G that fit on the chip; at most 65,536. A sequence needs steps x
            ceil(rows / lanes).
        prefetch: The reads that may be under way, from 4 to 4,096. They hide a latency of up to
            `prefetch - 3` cycles.

    Example:
        >>> ff.hardware.Config(lanes=32).blocks(100)
        4
    """

    lanes: int = 16
    rows: int = 512
    columns: int = 256
    entries: int = 16384
    gradient_words: int = 4096
    prefetch: int = 64

    def __post_init__(self) -> None:
        for field in fields(self):
            check_integer(field.name, getattr(self, field.name), *_LIMITS[field.name])

    @property
    def accumulator_bits(self) -> int:
        """A width that no sequence which fits the core can overflow, as a product is at most 2^30."""
        return 2 * DATA_BITS - 1 + max(self.entries, self.rows).bit_length()

    def blocks(self, rows: int) -> int:
        """Counts the memory words of one column of W.

        Args:
            rows: The rows of W.

        Returns:
            ceil(rows / lanes).
        """
        return -(-rows // self.lanes)


@dataclass(frozen=True, kw_only=True)
class Memory:
    """A memory that takes at most one read or write a cycle, and answers reads in order.

    Args:
        latency: The cycles from an accepted read to its word, from 0 to 10,000.
        stall: The chance that it refuses a request in any one cycle, from 0 to 0.99.

    Example:
        >>> memory = ff.hardware.Memory(latency=100, stall=0.2)
    """

    latency: int = 40
    stall: float = 0.0

    def __post_init__(self) -> None:
        check_integer("latency", self.latency, 0, 10_000)
        if not 0 <= self.stall <= 0.99:
            raise ValueError(f"stall must be a probability from 0 to 0.99, got {self.stall!r}")
