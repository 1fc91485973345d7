"""The time loop of a layer with no recurrence and no cap, as one autograd node."""

from typing import Any

import torch
from torch import Tensor

from fewfire.engine.gpu import codegen, device, products, tuning
from fewfire.engine.gpu.kernels.entries import compact
from fewfire.engine.gpu.kernels.feedforward import backward_apart, forward_apart
from fewfire.engine.gpu.plan import Plan
from fewfire.engine.incoming import plain_gradients
from fewfire.events import Lists

_TILES_IN_A_PART = 8  # A wide layer's list is written in parts, each by a program of its own.


class FeedForward(torch.autograd.Function):
    """Returns (state, outputs, offsets, indices, values). The lists are None if the cell emits nothing."""

    @staticmethod
    def forward(
        ctx: Any,
        plan: Plan,
        currents: Tensor,  # [T, B, gates * N]
        state: Tensor,  # [states, B, N]
        params: Tensor,  # [params, N]
    ) -> tuple[Tensor | None, ...]:
        steps, batch, units = shape = *currents.shape[:2], params.shape[1]
        lengths, outputs, saved, flags = plan.buffers(currents, units)
        final, dense, listed = state.new_empty(state.shape), None, None
        if plan.program.emits:
            dense, listed = currents.new_empty(shape), plan.over_time(currents, *shape, dtype=torch.uint8)
        device.launch(
            forward_apart,
            (batch, plan.loop.tiles),
            *(currents, state, final, params, plan.scalars, lengths, outputs, saved, flags, dense, listed),
            steps,
            STEP=codegen.forward(plan.program),
            **plan.sizes(params),
        )
        offsets, indices, values = (None,) * 3 if dense is None or listed is None else _lists(dense, listed)
        ctx.plan, ctx.shape = plan, currents.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(params, lengths, saved, flags, offsets, indices)
        return final, outputs, offsets, indices, values

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        grad_final, grad_outputs, *_, grad_values = plain_gradients(grads)
        params, lengths, saved, flags, offsets, indices = ctx.saved_tensors
        plan: Plan = ctx.plan
        program, zeros = plan.program, params.new_zeros
        steps, batch, units = ctx.shape[0], ctx.shape[1], params.shape[1]
        grad_final = zeros(program.states, batch, units) if grad_final is None else grad_final
        grad_outputs = zeros(program.outputs, steps, batch, units) if grad_outputs is None else grad_outputs
        grad_emit = None
        if program.emits:
            grad_values = zeros(len(indices)) if grad_values is None else grad_values
            grad_emit = products.dense(Lists(offsets, indices, grad_values), units)
        grad_currents = plan.over_time(params, *ctx.shape)
        carried = params.new_empty(program.states + len(program.learned), batch, units)
        device.launch(
            backward_apart,
            (batch, plan.loop.tiles),
            *(grad_currents, grad_final, carried, params, plan.scalars, lengths, grad_outputs, saved, flags),
            grad_emit,
            steps,
            STEP=codegen.backward(program),
            LEARNED=len(program.learned),
            **plan.sizes(params),
        )
        grad_start = carried[: program.states] if ctx.needs_input_grad[2] else None
        return None, grad_currents, grad_start, plan.grad_params(carried, params)


def _lists(dense: Tensor, listed: Tensor) -> Lists:
    (steps, batch, units), span = dense.shape, _TILES_IN_A_PART * tuning.WARP_TILE
    grid = rows, parts = steps * batch, -(-units // span)
    sizes = {"SPAN": span, "TILE": tuning.WARP_TILE, "num_warps": 1}
    counts = dense.new_zeros(1 + rows * parts, dtype=torch.int64)
    device.launch(compact, grid, counts, listed, None, None, None, units, **sizes)
    starts = counts.cumsum(0)
    total = int(starts[-1])  # The one wait for the device.
    indices, values = dense.new_empty(total, dtype=torch.int32), dense.new_empty(total)
    device.launch(compact, grid, starts, listed, dense, indices, values, units, **sizes)
    return Lists(starts[::parts].contiguous(), indices, values)
