"""What the sum of two `Events` lists, by merging their rows."""

import functools
from typing import NamedTuple

from torch import Tensor

from fewfire.engine.cpu.listwise.passes import MADE, Made, count_and_fill, launch_of, workers_for
from fewfire.engine.cpu.runtime.jobs import Turn, even_share
from fewfire.engine.cpu.runtime.memory import Memory
from fewfire.engine.cpu.runtime.rows import Unchecked, is_sound
from fewfire.engine.cpu.runtime.tasks import Launch
from fewfire.events import Events, lists


class Merge(NamedTuple):
    one: Unchecked
    other: Unchecked
    made: Made  # Its links give the place of each entry of the one, and then of the other.


def merge_rows(job: Merge, turn: Turn) -> None:
    first, last = even_share(turn.span.batch, turn.part, turn.parts)
    for row in range(first, last):
        if job.made.indices:
            _merge(job, row, job.made.offsets[row], True)
        elif is_sound(job.one, turn, row) and is_sound(job.other, turn, row):
            job.made.offsets[row + 1] = _merge(job, row, 0, False)


def _merge(job: Merge, row: int, at: int, fills: bool) -> int:
    """Both entries get each place in turn, and the one that moves on keeps it. That spares a branch."""
    one, other, made = job.one, job.other, job.made
    i, i_end, j, j_end = one.offsets[row], one.offsets[row + 1], other.offsets[row], other.offsets[row + 1]
    while i < i_end and j < j_end:
        a, b = one.indices[i], other.indices[j]
        if fills:
            made.indices[at], made.links[i], made.links[one.entries + j] = min(a, b), at, at
        i, j, at = i + (a <= b), j + (b <= a), at + 1
    if fills:
        for k in range(i_end - i):
            made.indices[at + k], made.links[i + k] = one.indices[i + k], at + k
        for k in range(j_end - j):
            made.indices[at + k], made.links[one.entries + j + k] = other.indices[j + k], at + k
    return at + (i_end - i) + (j_end - j)


def union(one: Events, other: Events) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets and indices of the sum, and the place in it of each entry of both."""
    entries = len(lists(one).values) + len(lists(other).values)
    layout = _layout(one.shape[0] * one.shape[1], one.shape[2], workers_for(one, other))
    return count_and_fill(*layout, {"one": one, "other": other}, lambda _: entries)


@functools.lru_cache(maxsize=256)
def _layout(rows: int, units: int, workers: int) -> tuple[Memory, Launch]:
    memory = Memory()
    job = Merge(Unchecked.named(memory, "one", units), Unchecked.named(memory, "other", units), MADE)
    return memory, launch_of(memory, merge_rows, job, rows, workers)
