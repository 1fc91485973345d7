"""The memory of a pass, laid out once for all calls of the same shape.

Python is slow right after a kernel has emptied the caches, so a call should run little of it. A layout
therefore holds named symbols in the place of addresses, and a call only gives each name its number.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fewfire.engine.cpu.compiler import bounds
from fewfire.engine.cpu.runtime.jobs import Lists, Rows

Name = Hashable
Shape = tuple[int, ...]
# Scratch is for the rows of a block, or for copies of weights, or is room for the longest possible lists. Of
# that room little is touched, and only the touched pages should become resident.
Purpose = Literal["rows", "weights", "lists", "staging"]

DENSE, SPARSE, REPORTS = "dense scratch", "sparse scratch", "reports"
_SPARE_ENTRIES = 32  # Kernels read and write lists by the vector, and so beyond their ends.


@dataclass(frozen=True, slots=True)
class Symbol:
    """The number that a call will give this name, plus an offset. For an address, the offset is in bytes."""

    name: Name
    offset: int = 0

    def __add__(self, offset: int) -> "Symbol":
        return Symbol(self.name, self.offset + offset)


def number(name: Name) -> Any:
    """A symbol for a field of integer type."""
    return Symbol(name)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def padded(width: int) -> int:
    """An odd number of cache lines, so that the same columns of many rows spread over all sets of a cache."""
    return round_up(width, 16) | 16


class Memory:
    """Notes what a pass reads, makes and borrows. `present` names the tensors that its calls will give."""

    def __init__(self, present: Collection[Name] = ()) -> None:
        self.present = present
        self.operands: dict[Name, tuple[Shape, torch.dtype]] = {}
        self.results: dict[Name, tuple[Shape, torch.dtype]] = {}
        self.reports: dict[Name, int] = {}
        self.sizes = {DENSE: 0, SPARSE: 0}
        self.pieces: list[tuple[Symbol, int, Purpose]] = []

    def operand(self, name: Name, shape: Shape, dtype: torch.dtype = torch.float32) -> Any:
        """A tensor that the call gives, which is checked against this shape. Null if there is none."""
        if name not in self.present:
            return 0
        self.operands[name] = shape, dtype
        return Symbol(name)

    def result(self, name: Name, shape: Shape, dtype: torch.dtype = torch.float32) -> Symbol:
        """A tensor that is made for each call."""
        self.results[name] = shape, dtype
        return Symbol(name)

    def report(self, name: Name) -> Symbol:
        """An integer that starts each call at zero, for kernels to tell Python something."""
        return Symbol(REPORTS, 8 * self.reports.setdefault(name, len(self.reports)))

    def scratch(self, words: int, purpose: Purpose = "rows") -> Symbol:
        """Room for so many 4-byte words, while the call runs."""
        region = SPARSE if purpose in ("lists", "staging") else DENSE
        symbol = Symbol(region, self.sizes[region])
        self.pieces.append((symbol, 4 * words, purpose))
        self.sizes[region] += round_up(4 * words + 4096 * bounds.enabled, 64)  # A gap, for a check to notice.
        return symbol

    def rows(self, slots: int, steps: int, samples: int, width: int) -> Rows:
        """Scratch rows. With no slots there is one set, which all groups share."""
        stride = padded(width)
        size = steps * max(samples, 1) * stride
        data = self.scratch(max(slots, 1) * size)
        return Rows(data, steps, samples * stride, stride if samples > 1 else 0, size if slots else 0)

    def lists(self, slots: int, lists: int, entries: int) -> Lists:
        """Room in each slot for so many lists, with so many entries in all."""
        ends, entries = round_up(2 * lists, 8), padded(entries + _SPARE_ENTRIES)
        indices, values = self.scratch(slots * entries, "lists"), self.scratch(slots * entries, "lists")
        return Lists(self.scratch(2 * slots * ends), indices, values, ends, entries)
