"""Runs a kernel over the rows twice: once to count the entries of each, and once to write them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire.engine.cpu.compiler.language import Ints, Longs
from fewfire.engine.cpu.passes.given import damage
from fewfire.engine.cpu.runtime import threads
from fewfire.engine.cpu.runtime.jobs import Span
from fewfire.engine.cpu.runtime.memory import Memory, Symbol
from fewfire.engine.cpu.runtime.rows import bind_lists
from fewfire.engine.cpu.runtime.tasks import Launch, Tasks, Work
from fewfire.engine.cpu.runtime.workspace import Workspace
from fewfire.events import Events, lists

VALUES = "values"
_ENTRY_COST = 200  # In multiply-adds.
_PARTS_A_WORKER = 4


class Made(NamedTuple):
    """The result. While counting, a row's count goes one place on in `offsets`, and the others are null."""

    offsets: Longs
    indices: Ints
    links: Longs  # Between the given entries and these. Each kernel says how.


MADE = Made(*(Symbol(("made", field)) for field in Made._fields))


def workers_for(*given: Events) -> int:
    entries = sum(len(lists(x).values) for x in given)
    return threads.workers(_ENTRY_COST * entries, max(given[0].shape[0] * given[0].shape[1], 1))


def launch_of(memory: Memory, kernel: Any, job: Any, rows: int, workers: int) -> Launch:
    tasks = Tasks(memory, Span(1, rows, 1, 1, False, 0), workers)
    tasks.add([Work(kernel, job)], parts=workers * _PARTS_A_WORKER if workers > 1 else 1)
    return tasks.finish()


def count_and_fill(
    memory: Memory, launch: Launch, given: Mapping[str, Events], links: Callable[[int], int]
) -> tuple[Tensor, Tensor, Tensor]:
    """The tensors of `Made`. `links` gives their number from that of the result's entries."""
    first = next(iter(given.values()))
    with Workspace(memory, {}) as space:
        for name, x in given.items():
            bind_lists(space, name, x)
        if VALUES in launch.names:
            space.bind(VALUES, lists(first).values, (len(lists(first).values),))
        offsets = space.make(("made", "offsets"), (first.shape[0] * first.shape[1] + 1,), torch.int64).zero_()
        space.numbers["made", "indices"] = space.numbers["made", "links"] = 0
        space.launch(launch)
        for name, x in given.items():
            if space.reported(name):
                raise damage(*lists(x)[:2], x.shape[2])
        entries = int(offsets.cumsum_(0)[-1])
        indices = space.make(("made", "indices"), (entries,), torch.int32)
        found = space.make(("made", "links"), (links(entries),), torch.int64)
        if entries:
            space.launch(launch)
        else:
            found.zero_()
    return offsets, indices, found
