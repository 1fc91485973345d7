"""Draws dropout's factors."""

import functools

import torch
from torch import Tensor

from fewfire.engine import noise
from fewfire.engine.cpu import jobs, threads
from fewfire.engine.cpu.layout import Launch, Scratch, Tasks, arguments
from fewfire.engine.cpu.operands import Copies, entry_limit, take
from fewfire.engine.cpu.workspace import Workspace, damage
from fewfire.events import Events, lists


def dropout_scale(x: Events | Tensor, p: float, seed: Tensor, step: Tensor) -> Tensor:
    steps, batch, units = x.shape
    listed = lists(x) if isinstance(x, Events) else None
    shape = x.shape if listed is None else listed.values.shape
    limit = entry_limit(shape.numel())
    scratch, check, draw = _layout(x.shape, listed is not None, limit, torch.get_num_threads())
    with Workspace(scratch) as space:
        scale = space.empty(shape)
        numbers = [*space.lists(listed, steps * batch), scale.data_ptr()]
        numbers += [space.address(tensor, (batch,), torch.int64) for tensor in (seed, step)]
        numbers += round(p * noise.KEYS), space.floats([1 / (1 - p)])
        if space.launch(check, numbers):
            raise damage((listed, units))
        space.launch(draw, numbers)
    return scale


@functools.lru_cache(maxsize=1024)
def _layout(
    shape: torch.Size, listed: bool, limit: int, thread_count: int
) -> tuple[Scratch, Launch | None, Launch | None]:
    rows, scratch = shape[0] * shape[1], Scratch()
    offsets, indices, values, entries, scale, *draws = take(arguments(), 9)
    check, tasks = Copies(scratch), Tasks("dropout", scratch)
    workers = threads.workers(16 * limit, rows)
    if listed:
        check.check(jobs.Lists(offsets, indices, values), rows, entries, shape[2], limit)
    tasks.add(
        "dropout_scale", jobs.Dropout(rows, *shape[1:], jobs.Lists(offsets, indices, scale), *draws), workers
    )
    return scratch, check.finish(), tasks.finish(workers)
