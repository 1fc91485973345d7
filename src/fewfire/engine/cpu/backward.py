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


class Needed(NamedTuple):
    input: bool
    input_weight: bool
    recurrent_weight: bool
    emitted: bool


class Backward:
    def __init__(
        self, space: Workspace, plan: Plan, saved: Saved, incoming: Incoming, needed: Needed
    ) -> None:
        self.space, self.plan, self.saved, self.incoming, self.needed = space, plan, saved, incoming, needed
        self.block_steps = plan.block_steps(BLOCK_ROWS)
        self.span, rows = space.span(plan.steps, plan.batch, saved.lengths), self.block_steps * plan.batch
        cell, self.grad_state, self.grad_params = _cell_call(space, plan, saved, incoming)
        self.steps = jobs.BackwardSteps(threads.workers(32 * rows * plan.width, plan.batch), self.span, cell)
        self.steps.rows_stride = round_up(plan.units)
        self.steps.rows = space.scratch(self.steps.workers * self.steps.rows_stride)
        self.products = jobs.BackwardProducts(threads.workers(32 * rows * plan.width, rows), self.span)

        self.grad_input: Tensor | None = None
        self.weights: dict[str, _WeightGradient] = {}
        if saved.inputs is None and needed.input:  # The currents' gradient is itself the result.
            self.grad_input = space.empty(plan.steps, plan.batch, plan.width)
            self.steps.grad_input = jobs.Table(space.own(self.grad_input), plan.width, TILE, rows, plan.width)
        else:
            self.steps.grad_input = space.block(rows, plan.width)
        if plan.program.recurrent_apart:
            self.steps.grad_recurrent = space.block(rows, plan.width)
        if saved.inputs is not None and saved.input_weight is not None:
            self._prepare_input(space.lists(saved.inputs, plan.rows, plan.sources), saved.input_weight)
        if saved.events is not None:
            events = space.lists(saved.events, plan.rows, plan.units)
            self.steps.events = events.lists
            self.steps.events.values = _address_or_zeros(space, incoming.values, events.entries)
            if saved.recurrent_weight is not None:
                self._prepare_recurrence(events, saved.recurrent_weight)

    def _prepare_input(self, inputs: Checked, weight: Tensor) -> None:
        space, plan, products = self.space, self.plan, self.products
        if self.needed.input_weight:
            self.weights["input"] = _WeightGradient(space, products.input, weight, plan.sources, plan.width)
            self.weights["input"].sort(inputs, self.span, self.block_steps, delay=0)
        if self.needed.input:
            self.grad_input = space.empty(inputs.entries)
            products.inputs = jobs.Lists(
                inputs.lists.offsets, inputs.lists.indices, space.own(self.grad_input)
            )
            products.weight = space.table(
                weight, plan.sources, plan.width, inputs.entries >= 4 * plan.sources
            )
            products.room = space.dot_room(inputs, products.weight, plan.rows, products.workers)

    def _prepare_recurrence(self, events: Checked, weight: Tensor) -> None:
        space, plan, steps = self.space, self.plan, self.steps
        tiled = plan.batch >= 8 and events.entries >= 4 * plan.units
        steps.weight = space.table(weight, plan.units, plan.width, tiled)
        steps.room = space.dot_room(events, steps.weight, plan.batch, steps.workers)
        steps.pending = space.scratch(plan.batch * plan.units)
        if self.incoming.emitted is not None:
            steps.grad_emitted = space.address(self.incoming.emitted, (plan.batch, plan.units))
        if self.needed.recurrent_weight:
            self.weights["recurrent"] = _WeightGradient(
                space, self.products.recurrent, weight, plan.units, plan.width
            )
            self.weights["recurrent"].sort(events, self.span, self.block_steps, delay=1)

    def run(self) -> list[Tensor | None]:
        """The gradients in the order of `Needed`, then those of the state and the params."""
        plan, steps, products = self.plan, self.steps, self.products
        tasks = array.array("q", [0])
        products.tasks = self.space.share(tasks)
        for start in reversed(range(0, plan.steps if plan.batch else 0, self.block_steps)):
            steps.span.start, steps.span.stop = start, min(start + self.block_steps, plan.steps)
            if self.saved.inputs is None and self.grad_input is not None:
                steps.grad_input.data = self.grad_input.data_ptr() + 4 * start * plan.batch * plan.width
            if not plan.program.recurrent_apart:
                steps.grad_recurrent = steps.grad_input
            self.space.launch("backward_steps", steps)
            products.span, tasks[0] = steps.span, 0
            products.input.grad_currents, products.recurrent.grad_currents = (
                steps.grad_input,
                steps.grad_recurrent,
            )
            for weight in self.weights.values():
                weight.select(start // self.block_steps)
            self.space.launch("backward_products", products)
            products.accumulate = 1

        weights = {name: weight.finish(written=plan.rows > 0) for name, weight in self.weights.items()}
        grad_emitted = self._first_product(weights.get("recurrent"))
        params = [None if by_sample is None else by_sample.sum(0) for by_sample in self.grad_params]
        return [
            self.grad_input,
            weights.get("input"),
            weights.get("recurrent"),
            grad_emitted,
            *self.grad_state,
            *params,
        ]

    def _first_product(self, grad_weight: Tensor | None) -> Tensor | None:
        """The carried events are dense, and so is the product that they fed. Returns their gradient."""
        emitted, weight, final = self.saved.emitted, self.saved.recurrent_weight, self.incoming.emitted
        if emitted is None or weight is None:
            return None
        if not self.plan.rows:
            return final
        table, lengths = self.steps.grad_recurrent, self.saved.lengths
        memory = (ctypes.c_float * (self.plan.batch * table.row_stride)).from_address(table.data.value)
        first = torch.frombuffer(memory, dtype=torch.float32).view(self.plan.batch, -1)[:, : table.width]
        empty = None if lengths is None else lengths[:, None] == 0
        if grad_weight is not None:
            grad_weight.addmm_((emitted if empty is None else emitted.masked_fill(empty, 0)).T, first)
        if not self.needed.emitted:
            return None
        gradient = torch.mm(first, weight.T, out=torch.empty_like(emitted))  # With `out`, autocast keeps off.
        return gradient if empty is None or final is None else torch.where(empty, final, gradient)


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
    def __init__(
        self, space: Workspace, job: jobs.WeightGradient, weight: Tensor, sources: int, width: int
    ) -> None:
        self.space, self.job, self.sources, self.width = space, job, sources, width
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
