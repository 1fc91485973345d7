"""The time loop of a recurrent or capped layer as one autograd node: its buffers, and a launch each way."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fewfire.engine.gpu import codegen, delays, device, products, tuning
from fewfire.engine.gpu.kernels.backward import backward_loop
from fewfire.engine.gpu.kernels.entries import pack
from fewfire.engine.gpu.kernels.forward import forward_loop
from fewfire.engine.gpu.plan import Plan
from fewfire.engine.incoming import plain_gradients
from fewfire.events import Events, Lists, from_lists


class Scan(torch.autograd.Function):
    """Returns (state, outputs, offsets, indices, values, emitted, dropped); None where a layer has none."""

    @staticmethod
    def forward(
        ctx: Any,
        plan: Plan,
        currents: Tensor,  # [T, B, gates * N]
        state: Tensor,  # [states, B, N]
        params: Tensor,  # [params, N]
        weight: Tensor | None,  # [N, gates * N]
        emitted: Tensor | None,  # [B, N]
        # With delays, what earlier spikes add takes the place of `emitted`. The rest is a `delays.Window`.
        due: Tensor | None,
        first: Tensor | None,
        shares: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        program, loop, cap, new = plan.program, plan.loop, plan.cap, currents.new_empty
        steps, batch, units = *currents.shape[:2], params.shape[1]
        lengths, outputs, saved, flags = plan.buffers(currents, units)
        states = torch.stack([state, state])

        # A list's length is not known beforehand, so each gets room for all its neurons until it is packed.
        rows = steps * batch
        counts = currents.new_zeros(1 + rows, dtype=torch.int64)
        roomy_indices, roomy_values = new(rows, loop.span, dtype=torch.int32), new(rows, loop.span)
        last = sent_indices = sent_values = None
        if weight is not None:
            last = new(batch, units).zero_() if emitted is None else new(batch, units).copy_(emitted)
            sent_indices, sent_values = new(batch, 2, units, dtype=torch.int32), new(batch, 2, units)
        taps, slots = (0, 0) if due is None or shares is None else (len(shares), len(due))
        history = currents.new_zeros(batch, slots, units) if slots else None
        dropped = ranks = candidates = None
        if cap is not None:
            dropped = new(batch, 2, dtype=torch.int64)
            ranks, candidates = new(batch, units, dtype=torch.int64), new(batch, units)

        device.launch(
            forward_loop,
            (batch,),
            *(currents, states, params, plan.scalars, lengths, outputs, saved, flags),
            *(counts, roomy_indices, roomy_values),
            *(weight, last, sent_indices, sent_values),
            *(due, history, first, shares, taps, slots),
            *(cap or (0, None, None)),
            *(dropped, ranks, candidates),
            steps,
            STEP=codegen.forward(program),
            SPAN=loop.span,
            IN_FLIGHT=loop.rows_in_flight,
            **plan.sizes(params),
        )

        offsets = counts.cumsum(0)
        total = int(offsets[-1])  # The one wait for the device.
        indices, values = new(total, dtype=torch.int32), new(total)
        arguments = offsets, roomy_indices, roomy_values, indices, values
        device.launch(pack, (rows,), *arguments, SPAN=loop.span, TILE=tuning.WARP_TILE, num_warps=1)

        ctx.plan, ctx.shape, ctx.slots = plan, currents.shape, slots
        ctx.set_materialize_grads(False)
        fed_back = None if weight is None else values
        ctx.save_for_backward(
            params, weight, emitted, first, shares, lengths, saved, flags, offsets, indices, fed_back
        )
        return states[0].clone(), outputs, offsets, indices, values, last, dropped

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        grad_state, grad_outputs, _, _, grad_values, grad_last, _ = plain_gradients(grads)
        params, weight, emitted, first, shares, lengths, saved, flags, *lists = ctx.saved_tensors
        offsets, indices, values = lists
        plan: Plan = ctx.plan
        program, loop, zeros = plan.program, plan.loop, params.new_zeros
        steps, batch, units = ctx.shape[0], ctx.shape[1], params.shape[1]

        # Each sample's share of the constants' gradients travels back in time with that of its state.
        carried = zeros(2, program.states + len(program.learned), batch, units)
        if grad_state is not None:
            carried[:, : program.states] = grad_state
        if grad_outputs is None:
            grad_outputs = zeros(program.outputs, steps, batch, units)
        grad_currents = plan.over_time(params, *ctx.shape)
        grad_recurrent = plan.over_time(params, *ctx.shape) if program.recurrent_apart else grad_currents
        grad_emit = zeros(batch, 2, units)
        if grad_values is None:
            grad_values = zeros(len(indices))
        if weight is not None and grad_last is None:
            grad_last = zeros(batch, units)

        device.launch(
            backward_loop,
            (batch,),
            *(grad_currents, carried, params, plan.scalars, lengths, grad_outputs, saved, flags),
            *(offsets, indices, grad_values, grad_emit),
            *(weight, grad_recurrent, grad_last),
            *(first, shares, 0 if shares is None else len(shares)),
            steps,
            STEP=codegen.backward(program),
            LEARNED=len(program.learned),
            APART=program.recurrent_apart,
            # Through delays each dot product has a vector of its own, which takes as many registers again.
            DEPTH=loop.dots_per_warp if first is None else max(loop.dots_per_warp // 2, 1),
            WARPS=loop.warps,
            COLUMNS=tuning.WARP_TILE,
            SPAN=loop.span,
            **plan.sizes(params),
        )

        grad_start = carried[0, : program.states] if ctx.needs_input_grad[2] else None
        of_the_cell = None, grad_currents, grad_start, plan.grad_params(carried[0], params)
        if first is not None:
            events = from_lists(offsets, indices, values.detach(), (steps, batch, units))
            window = delays.Window(ctx.slots - 1, first, shares)
            later = pad(grad_recurrent, (0, 0, 0, 0, 0, ctx.slots))
            grad_synapses, grad_shares = _through_delays(events, window, weight, lengths, later[1:])
            return *of_the_cell, grad_synapses, None, later[: ctx.slots], None, grad_shares

        grad_weight = grad_emitted = None
        if weight is not None and ctx.needs_input_grad[4]:
            fed_back = Lists(offsets, indices, values)
            grad_weight = products.weight_gradient(fed_back, grad_recurrent.flatten(0, 1), units, lengths)
        if emitted is not None:
            opening = grad_recurrent[:1].sum(0)  # Zeros if there are no steps.
            if grad_weight is not None:
                grad_weight += products.matmul(emitted.T, opening)
            if ctx.needs_input_grad[5]:
                assert grad_last is not None
                grad_emitted = products.matmul(opening, weight.T).where(lengths[:, None] > 0, grad_last)
        return *of_the_cell, grad_weight, grad_emitted, None, None, None


def _through_delays(
    events: Events, window: delays.Window, weight: Tensor, lengths: Tensor, grad: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the weight and the shares. Once the events are known, they are like any input's."""
    weight, shares = weight.detach().requires_grad_(), window.shares.detach().requires_grad_()
    with torch.enable_grad():
        currents = delays.arriving(events, window._replace(shares=shares), weight, lengths - 1)
    return torch.autograd.grad(currents, (weight, shares), grad)
