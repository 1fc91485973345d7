"""Shares out the work on the steps of a stack. Samples do not interact, so each group of them is a chain."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fewfire.engine.cpu.passes.stack import LENGTHS, Stack
from fewfire.engine.cpu.runtime import threads
from fewfire.engine.cpu.runtime.jobs import Span
from fewfire.engine.cpu.runtime.memory import Memory, round_up
from fewfire.engine.cpu.runtime.tasks import Tasks, Work

LAUNCH_FLOATS = 12 << 20  # Of currents, after which Python gets control back, and can see Ctrl-C.
CELL_COST = 16  # A step of a cell, in multiply-adds for each current.
_GROUP = 32  # Samples. More would share each pass over the recurrent weights, but crowd the cache.
# With delays, a block is so many times as long as the longest, up to a limit. Its groups then shrink to keep
# so many rows.
_REACHES, _LONG_BLOCK, _GROUP_ROWS = 5, 128, 512
_MOST_GROUPS = 8  # For each worker. More would even them out no better, and lengthen the search for a task.
_LEAD = 4  # The rounds by which the first task of a pipeline may be ahead of the last. Each takes buffers.
_PART_COST = 4_000_000  # Multiply-adds that repay a second worker's fetching the same weights.


def span_of(stack: Stack, memory: Memory, block_steps: int, backwards: bool) -> Span:
    """Nearly equal blocks of at most so many steps. There is always one."""
    blocks = max(-(-stack.steps // max(block_steps, 1)), 1)
    steps = max(-(-stack.steps // blocks), 1)
    lengths = memory.operand(LENGTHS, (stack.batch,), torch.int64)
    return Span(stack.steps, stack.batch, steps, max(-(-stack.steps // steps), 1), backwards, lengths)


def least_block_steps(stack: Stack) -> int:
    """A sample's delayed currents stay in cache only while its steps follow one another."""
    return min(_REACHES * max(layer.reach for layer in stack.layers), _LONG_BLOCK, stack.steps)


def launch_rounds(stack: Stack, span: Span) -> int:
    floats = span.block_steps * stack.batch * sum(layer.width for layer in stack.layers)
    return min(max(LAUNCH_FLOATS // max(floats, 1), 1), span.blocks)


class Chain(NamedTuple):
    """With a group for every worker, one task takes a block through all the layers, in that worker's cache.

    With fewer samples than workers, each stretch of the chain is a task of its own. They then form a
    pipeline, in which the layers work on different blocks at once.
    """

    workers: int
    groups: int
    samples: int  # Of the largest group.

    @staticmethod
    def of(batch: int, cost: int, groups_a_worker: int = 1, least_steps: int = 0) -> "Chain":
        workers, group = threads.workers(cost, cost), min(_GROUP, _GROUP_ROWS // max(least_steps, 1))
        groups = max(round_up(-(-batch // group), workers), groups_a_worker * workers if workers > 1 else 1)
        groups = max(min(groups, _MOST_GROUPS * workers, batch), 1)
        return Chain(workers, groups, -(-batch // groups))

    @property
    def is_pipeline(self) -> bool:
        return self.groups < self.workers

    def lead(self, span: Span) -> int:
        return min(_LEAD, span.blocks)

    def slots(self, span: Span) -> int:
        """The buffers that one work needs, to hand its results to another."""
        return self.groups * self.lead(span) if self.is_pipeline else self.workers

    def schedule(self, tasks: Tasks, works: Sequence[Work]) -> None:
        if not self.is_pipeline:
            tasks.add(works, self.groups)
            return
        lead, most_parts = self.lead(tasks.span), self.workers // self.groups
        works[0].after.append((works[-1], lead))
        for earlier, later in itertools.pairwise(works):
            later.after.append((earlier, 0))
        for work in works:
            tasks.add([work], self.groups, min(max(work.cost // _PART_COST, 1), most_parts), lead)
