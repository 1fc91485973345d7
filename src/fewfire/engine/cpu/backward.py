"""The backward pass, a block at a time from the last, so that the currents' gradient stays in cache."""

import array
import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from fewfire.engine.cpu import jobs, threads
from fewfire.engine.cpu.jobs import TILE
from fewfire.engine.cpu.plan import Plan
from fewfire.engine.cpu.workspace import Checked, Workspace, round_up
from fewfire.engine.tracing import Slot
from fewfire.events import Lists

# One tile of a block's gradients fits in cache. It sets the order of summation, so it ignores the threads.
BLOCK_ROWS = 1024


class Saved(NamedTuple):
    """What the forward pass left."""

    inputs: Lists | None
    events: Lists | None
    lengths: Tensor | None
    input_weight: Tensor | None
    recurrent_weight: Tensor | None
    emitted: Tensor | None  # From before the call.
    cell: Tensor
    params: list[Tensor]


class Incoming(NamedTuple):
    """The gradients of the results; None is zero."""

    values: Tensor | None
    emitted: Tensor | None
    outputs: tuple[Tensor | None, ...]
    state: tuple[Tensor | None, ...]


def backward(
    space: Workspace, plan: Plan, saved: Saved, incoming: Incoming, needed: tuple[bool, ...]
) -> list[Tensor | None]:
    """The gradients of the input, both weights and `emitted`, as `needed`; then of the state and params."""
    needs_input, needs_input_weight, needs_recurrent_weight, needs_emitted = needed
    batch, width = plan.batch, plan.width
    block_steps, span = plan.block_steps(BLOCK_ROWS), space.span(plan.steps, batch, saved.lengths)
    block_rows = block_steps * batch
    cell, grad_state, grad_params = _cell_call(space, plan, saved, incoming)
    job = jobs.BackwardSteps(threads.workers(32 * block_rows * width, batch), span, cell)
    job.rows_stride = round_up(plan.units)
    job.rows = space.scratch(job.workers * job.rows_stride)
    products = jobs.BackwardProducts(threads.workers(32 * block_rows * width, block_rows), span)
    tasks = array.array("q", [0])
    products.tasks = space.share(tasks)

    grad_input = None
    whole_currents = saved.inputs is None and needs_input
    if whole_currents:
        grad_input = space.empty(plan.steps, batch, width)
        job.grad_input = jobs.Table(space.own(grad_input), width, TILE, block_rows, width)
    else:
        job.grad_input = space.block(block_rows, width)
    job.grad_recurrent = space.block(block_rows, width) if plan.program.recurrent_apart else job.grad_input

    weights: list[_WeightGradient | None] = [None, None]
    if saved.inputs is not None and saved.input_weight is not None:
        inputs = space.lists(saved.inputs, plan.rows, plan.sources)
        if needs_input_weight:
            weights[0] = _WeightGradient(space, products.input, saved.input_weight, width)
            weights[0].sort(inputs, span, block_steps, delay=0)
        if needs_input:
            grad_input = space.empty(inputs.entries)
            products.inputs = jobs.Lists(inputs.lists.offsets, inputs.lists.indices, space.own(grad_input))
            products.weight = space.table(
                saved.input_weight, plan.sources, width, inputs.entries >= 4 * plan.sources
            )
            products.room = space.dot_room(inputs, products.weight, plan.rows, products.workers)
    if saved.events is not None:
        events = space.lists(saved.events, plan.rows, plan.units)
        job.events = events.lists
        job.events.values = _address_or_zeros(space, incoming.values, events.entries)
        if saved.recurrent_weight is not None:
            job.weight = space.table(
                saved.recurrent_weight, plan.units, width, batch >= 8 and events.entries >= 4 * plan.units
            )
            job.room = space.dot_room(events, job.weight, batch, job.workers)
            job.pending = space.scratch(batch * plan.units)
            if incoming.emitted is not None:
                job.grad_emitted = space.address(incoming.emitted, (batch, plan.units))
            if needs_recurrent_weight:
                weights[1] = _WeightGradient(space, products.recurrent, saved.recurrent_weight, width)
                weights[1].sort(events, span, block_steps, delay=1)

    for start in reversed(range(0, plan.steps if batch else 0, block_steps)):
        job.span.start, job.span.stop = start, min(start + block_steps, plan.steps)
        if whole_currents:
            assert grad_input is not None
            job.grad_input.data = grad_input.data_ptr() + 4 * start * batch * width
            if not plan.program.recurrent_apart:
                job.grad_recurrent = job.grad_input
        space.launch("backward_steps", job)
        products.span, tasks[0] = job.span, 0
        products.input.grad_currents, products.recurrent.grad_currents = job.grad_input, job.grad_recurrent
        for weight in filter(None, weights):
            weight.select(start // block_steps)
        space.launch("backward_products", products)
        products.accumulate = 1

    grad_weights = [weight and weight.finish(written=plan.rows > 0) for weight in weights]
    grad_emitted = None
    if saved.emitted is not None and saved.recurrent_weight is not None:
        # The carried events are dense, and so is the product that they fed at the first step.
        first = saved.emitted.new_zeros(batch, width)
        if plan.rows:
            first = _view(job.grad_recurrent, batch)
        if grad_weights[1] is not None:
            grad_weights[1].addmm_(_without_empty(saved.emitted, plan, saved.lengths).T, first)
        if needs_emitted:
            grad_emitted = first @ saved.recurrent_weight.T
            if incoming.emitted is not None:
                grad_emitted += incoming.emitted - _without_empty(incoming.emitted, plan, saved.lengths)
    return [
        grad_input,
        *grad_weights,
        grad_emitted,
        *grad_state,
        *(g if g is None else g.sum(0) for g in grad_params),
    ]


def _view(table: jobs.Table, rows: int) -> Tensor:
    """The first rows of a block, while its workspace lasts."""
    memory = (ctypes.c_float * (rows * table.row_stride)).from_address(table.data.value)
    return torch.frombuffer(memory, dtype=torch.float32).view(rows, -1)[:, : table.width]


def _without_empty(rows: Tensor, plan: Plan, lengths: Tensor | None) -> Tensor:
    """Zeroes the samples that took no step."""
    if lengths is None:
        return rows if plan.steps else torch.zeros_like(rows)
    return rows.where(lengths[:, None] > 0, 0)


def _address_or_zeros(space: Workspace, gradient: Tensor | None, count: int) -> int:
    if gradient is None:
        return space.own(space.empty(count).zero_())
    return space.address(gradient, (count,))


def _cell_call(
    space: Workspace, plan: Plan, saved: Saved, incoming: Incoming
) -> tuple[jobs.CellCall, list[Tensor], list[Tensor | None]]:
    """Also returns the tensors in which the cell sums each sample's gradients of state and params."""
    shape, stride = (plan.batch, plan.units), 4 * plan.units
    streams = plan.shared_streams(space, saved.cell, saved.params)

    def running_sum(slot: Slot, start: Tensor | None) -> Tensor:
        if start is None:
            total = saved.cell.new_zeros(shape, dtype=torch.float32)
        else:
            total = start.clone(memory_format=torch.contiguous_format)
        streams[slot] = space.address(total, shape), stride
        return total

    state = [running_sum(Slot("grad_state", k), gradient) for k, gradient in enumerate(incoming.state)]
    params = [
        running_sum(Slot("grad_param", k), None) if k in plan.program.learned else None
        for k in range(len(saved.params))
    ]
    for number, gradient in enumerate(incoming.outputs):
        if gradient is None or (plan.rows and gradient.stride()[:2] == (0, 0)):  # One row serves every step.
            row = _address_or_zeros(space, None if gradient is None else gradient[0, 0], plan.units)
            streams[Slot("grad_output", number)] = row, 0
        else:
            streams[Slot("grad_output", number)] = space.address(gradient, (plan.steps, *shape)), stride
    functions = plan.functions
    return (
        space.cell_call(functions.backward, functions.backward_streams, streams, plan.scalars, plan.units),
        state,
        params,
    )


class _WeightGradient:
    def __init__(self, space: Workspace, job: jobs.WeightGradient, weight: Tensor, width: int) -> None:
        self.space, self.job, self.sources, self.width = space, job, weight.shape[0], width
        self.transposed = not weight.is_contiguous()
        self.gradient = space.empty(self.sources, width)
        job.grad_weight = jobs.Table(space.own(self.gradient), width, TILE, self.sources, width)

    def sort(self, checked: Checked, span: jobs.Span, block_steps: int, delay: int) -> None:
        space, blocks, entries = self.space, -(-span.stop // block_steps), checked.entries
        self.starts = space.scratch(2 * blocks * (self.sources + 2))
        self.job.columns = jobs.Lists(self.starts, space.scratch(entries, True), space.scratch(entries, True))
        if span.stop and span.batch:
            workers = threads.workers(16 * entries, blocks)
            scratch = space.worker_lists(checked, block_steps * span.batch, workers)
            job = jobs.Columns(
                workers, span, block_steps, delay, checked.lists, self.sources, self.job.columns, scratch
            )
            space.launch("list_columns", job)

    def select(self, block: int) -> None:
        self.job.columns.offsets = self.starts + 8 * block * (self.sources + 2)

    def finish(self, written: bool) -> Tensor:
        """The gradient in the weight's own layout, so that autograd keeps it without a copy."""
        if not written:
            self.gradient.zero_()
        if not self.transposed:
            return self.gradient
        flipped = self.space.empty(self.width, self.sources)
        target = jobs.Table(self.space.own(flipped), self.sources, TILE, self.width, self.sources)
        self.space.pack(self.gradient.data_ptr(), True, target)
        return flipped.T
