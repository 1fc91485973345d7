"""For kernels that take the rows of `Events` one by one: checking a row, and dividing its indices."""

from typing import NamedTuple

import torch

from fewfire.engine.cpu.compiler.language import Ints, Longs
from fewfire.engine.cpu.compiler.vectors import lanes, load
from fewfire.engine.cpu.runtime.jobs import Turn
from fewfire.engine.cpu.runtime.memory import Memory, Name, Symbol, number
from fewfire.engine.cpu.runtime.workspace import Workspace
from fewfire.events import Events, lists


class Unchecked(NamedTuple):
    """Lists that come from outside."""

    offsets: Longs
    indices: Ints
    entries: int
    units: int
    damaged: Longs  # A report, under the name of the lists.

    @classmethod
    def named(cls, memory: Memory, name: Name, units: int) -> "Unchecked":
        given = Symbol((name, "offsets")), Symbol((name, "indices")), number((name, "entries"))
        return cls(*given, units, memory.report(name))


def bind_lists(space: Workspace, name: Name, x: Events) -> None:
    offsets, indices, values = lists(x)
    space.bind((name, "offsets"), offsets, (x.shape[0] * x.shape[1] + 1,), torch.int64)
    space.bind((name, "indices"), indices, (len(values),), torch.int32)
    space.numbers[name, "entries"] = len(values)


def has_sound_offsets(x: Unchecked, turn: Turn, row: int) -> bool:
    rows, begin, end = turn.span.steps * turn.span.batch, x.offsets[row], x.offsets[row + 1]
    is_whole = x.offsets[0] == 0 and x.offsets[rows] == x.entries
    return is_whole and 0 <= begin <= end <= x.entries and end - begin <= x.units


def is_sound(x: Unchecked, turn: Turn, row: int) -> bool:
    """Whether its indices rise and are within range. If not, the damage is reported."""
    begin, end, faults = x.offsets[row], x.offsets[row + 1], 1
    if has_sound_offsets(x, turn, row):
        faults = 0
        for k in range(begin, end - 1, lanes()):
            count = min(end - 1 - k, lanes())
            rises = load(x.indices + k, lanes(), count) < load(x.indices + (k + 1), lanes(), count)
            faults |= rises ^ (1 << count) - 1
        if begin < end:  # Vectors compare without a sign, so a negative index could only be the last.
            faults |= not 0 <= x.indices[end - 1] < x.units
    if faults:
        x.damaged[0] = 1
    return not faults


class Divisor(NamedTuple):
    """Divides by a multiplication, which is exact for any number below 2**31."""

    size: int
    factor: int
    shift: int

    @classmethod
    def of(cls, size: int) -> "Divisor":
        shift = 31 + (size - 1).bit_length()
        return cls(size, -(-(1 << shift) // size), shift)


def divided(dividend: int, by: Divisor) -> tuple[int, int]:
    """As `divmod`."""
    quotient = dividend * by.factor >> by.shift
    return quotient, dividend - quotient * by.size
