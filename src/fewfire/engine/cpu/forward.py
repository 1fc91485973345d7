"""The forward pass. Python steps through blocks of a few thousand rows, so Ctrl-C is never kept waiting."""

import array
import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from fewfire.engine.cpu import jobs, threads
from fewfire.engine.cpu.plan import Plan
from fewfire.engine.cpu.workspace import CACHE_FLOATS, Workspace, padded_stride, round_up
from fewfire.engine.tracing import Slot
from fewfire.events import Lists

BLOCK_ROWS = 1024  # For each thread: enough for a tile of weights to be reused once it is in cache.
_BLOCK_FLOATS = 1 << 20  # For each thread, unless that would be under 128 rows.


class Forward(NamedTuple):
    events: Lists | None
    outputs: list[Tensor]
    state: list[Tensor]
    emitted: Tensor | None
    dropped: Tensor | None
    saved: Tensor


def forward(
    space: Workspace,
    plan: Plan,
    inputs: Lists | Tensor,
    lengths: Tensor | None,
    input_weight: Tensor | None,
    recurrent_weight: Tensor | None,
    emitted: Tensor | None,
    state: list[Tensor],
    params: list[Tensor],
) -> Forward:
    program = plan.program
    steps, batch, units, width = plan.steps, plan.batch, plan.units, plan.width
    block_steps = plan.block_steps(
        min(BLOCK_ROWS, max(_BLOCK_FLOATS // width, 128)) * torch.get_num_threads()
    )
    block_rows, span = block_steps * batch, space.span(steps, batch, lengths)

    saved = space.empty(plan.saved_bytes(), dtype=torch.uint8)
    streams = plan.shared_streams(space, saved, params)
    state = [tensor.clone(memory_format=torch.contiguous_format) for tensor in state]
    for number, tensor in enumerate(state):
        streams[Slot("state", number)] = space.address(tensor, (batch, units)), 4 * units
    outputs = [_dense_output(space, plan, zero=lengths is not None) for _ in range(program.outputs)]
    for number, tensor in enumerate(outputs):
        streams[Slot("output", number)] = space.own(tensor), 4 * units
    cell = space.cell_call(
        plan.functions.forward, plan.functions.forward_streams, streams, plan.scalars, units
    )

    workers = threads.workers(16 * block_rows * width, batch)
    job = jobs.ForwardSteps(workers, span, cell)
    # Taking tiles in turn for many samples pays once the recurrent weights outgrow the cache.
    job.group = (
        min(-(-batch // workers), 32) if recurrent_weight is not None and units * width > CACHE_FLOATS else 1
    )
    job.rows_stride = padded_stride(width)
    job.rows = space.scratch(workers * (job.group + 2) * job.rows_stride)
    collector = _Collector(space, job, plan, block_rows)
    if recurrent_weight is not None:
        emitted = (
            recurrent_weight.new_zeros(batch, units) if emitted is None else emitted.contiguous().clone()
        )
        job.emitted = space.address(emitted, (batch, units))
        job.weight = space.table(recurrent_weight, units, width, tiled=job.group >= 8 and plan.rows >= 256)
        job.active_stride = round_up(units + 8, 16) | 16
        entries = batch * job.active_stride
        job.active = jobs.Lists(space.scratch(16 * batch), space.scratch(entries), space.scratch(entries))
    dropped = None
    if plan.cap is not None:
        dropped = torch.zeros(batch, 2, dtype=torch.int64, device="cpu")
        job.cap, job.dropped, job.keys = (
            plan.cap.limit,
            space.own(dropped),
            space.scratch(2 * workers * units),
        )
        job.seed, job.step = (space.address(tensor, (batch,), torch.int64) for tensor in plan.cap[1:])

    sums = None
    if isinstance(inputs, Tensor):
        currents = space.address(inputs, (steps, batch, width))
        job.currents = jobs.Table(currents, width, jobs.TILE, block_rows, width)
    else:
        assert input_weight is not None
        checked = space.lists(inputs, plan.rows, plan.sources)
        workers = threads.workers(
            (checked.entries * block_steps // max(steps, 1) + block_rows) * width, width
        )
        job.currents = space.block(block_rows, width)
        weight = space.table(input_weight, plan.sources, width, tiled=checked.entries >= 4 * plan.sources)
        scratch = space.worker_lists(checked, block_rows, workers)
        sums = jobs.InputSums(workers, span, checked.lists, weight, job.currents, scratch)

    for start in range(0, steps if batch else 0, block_steps):
        job.span.start, job.span.stop = start, min(start + block_steps, steps)
        if sums is None:
            job.currents.data = currents + 4 * start * batch * width
        else:
            sums.span = job.span
            space.launch("input_sums", sums)
        space.launch("forward_steps", job)
        collector.collect()
    return Forward(collector.finish(), outputs, state, emitted, dropped, saved)


def _dense_output(space: Workspace, plan: Plan, zero: bool) -> Tensor:
    output = space.empty(plan.steps, plan.batch, plan.units)
    return output.zero_() if zero else output


class _Collector:
    """Gathers each block's lists into one set, whose size is known only at the end."""

    def __init__(self, space: Workspace, job: jobs.ForwardSteps, plan: Plan, block_rows: int) -> None:
        self.space, self.job, self.plan = space, job, plan
        self.totals = array.array("q", [0]) * job.workers
        job.totals, job.staged.offsets = space.share(self.totals), space.scratch(2 * block_rows)
        if plan.program.emits:
            job.staged.indices = space.scratch(block_rows * plan.units + 16 * job.workers, sparse=True)
            job.staged.values = space.scratch(block_rows * plan.units + 16 * job.workers, sparse=True)
            self.offsets = space.empty(plan.rows + 1, dtype=torch.int64)
            job.events.offsets = space.own(self.offsets)
            ctypes.c_int64.from_address(self.offsets.data_ptr()).value = 0
        self.room: list[Tensor] = []
        self.used = 0

    def collect(self) -> None:
        if not self.plan.program.emits:
            return
        span = self.job.span
        first, last = span.start * span.batch, span.stop * span.batch
        needed = self.used + sum(self.totals)
        if not self.room or needed > self.room[0].numel():
            # The steps to come are expected to be a little busier than this block's.
            expected = (needed - self.used) * (self.plan.rows - last) * 5 // (4 * (last - first))
            self._resize(needed + (max(expected, needed // 2) if last < self.plan.rows else 0))
        self.space.launch("collect_lists", self.job)
        self.used = needed

    def _resize(self, entries: int) -> None:
        old, self.room = (
            self.room,
            [self.space.empty(entries, dtype=dtype) for dtype in (torch.int32, torch.float32)],
        )
        for source, target in zip(old, self.room, strict=False):
            target[: self.used] = source[: self.used]
            self.space.release(source)
        self.job.events.indices, self.job.events.values = map(self.space.own, self.room)

    def finish(self) -> Lists | None:
        if not self.plan.program.emits:
            return None
        if not self.room or self.room[0].numel() > 2 * self.used:
            self._resize(self.used)
        if self.room[0].numel() == self.used:
            return Lists(self.offsets, *self.room)
        # Through NumPy, the storage ends where the entries do, so that saving them writes no stale bytes.
        return Lists(self.offsets, *(torch.from_numpy(tensor.numpy()[: self.used]) for tensor in self.room))
