"""The time loop as one autograd node: its buffers, and a launch in each direction."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire.engine.call import Cap
from fewfire.engine.gpu import codegen, device, products, tuning
from fewfire.engine.gpu.kernels.backward import backward_loop
from fewfire.engine.gpu.kernels.entries import pack
from fewfire.engine.gpu.kernels.forward import forward_loop
from fewfire.engine.incoming import plain_gradients
from fewfire.engine.tracing import Program
from fewfire.events import Lists


class Plan(NamedTuple):
    """The arguments that take no gradient."""

    program: Program
    loop: tuning.Loop
    scalars: Tensor
    lengths: Tensor | None
    cap: Cap | None

    @property
    def flag_bytes(self) -> int:
        return -(-self.program.flags // codegen.FLAGS_PER_BYTE)

    def sizes(self, params: Tensor) -> dict[str, int]:
        """What both loops are compiled for."""
        return {
            "UNITS": params.shape[1],
            "SPAN": self.loop.span,
            "TILE": self.loop.tile,
            "GATES": self.program.gates,
            "STATES": self.program.states,
            "OUTPUTS": self.program.outputs,
            "SAVED": self.program.saved,
            "FLAGS": self.flag_bytes,
            "PARAMS": len(params),
            "SCALARS": len(self.scalars),
            "num_warps": self.loop.warps,
            # Left alone, the assembler spills to fit two programs on a multiprocessor, which gets only one.
            "maxnreg": min(tuning.REGISTERS // (32 * self.loop.warps), 255),
        }

    def over_time(self, like: Tensor, *shape: int) -> Tensor:
        """A buffer that the loop fills up to each sample's length, and that is zero after it."""
        return like.new_empty(shape) if self.lengths is None else like.new_zeros(shape)


class Scan(torch.autograd.Function):
    """Returns (state, outputs, emitted, values, indices, offsets, dropped); None where a layer has none."""

    @staticmethod
    def forward(
        ctx: Any,
        plan: Plan,
        currents: Tensor,  # [T, B, gates * N]
        state: Tensor,  # [states, B, N]
        params: Tensor,  # [params, N]
        weight: Tensor | None,  # [N, gates * N]
        emitted: Tensor | None,  # [B, N]
    ) -> tuple[Tensor | None, ...]:
        program, loop, cap, new = plan.program, plan.loop, plan.cap, currents.new_empty
        steps, batch, units = *currents.shape[:2], params.shape[1]
        lengths = new(batch, dtype=torch.int64).fill_(steps) if plan.lengths is None else plan.lengths
        states = torch.stack([state, state])
        outputs = plan.over_time(currents, program.outputs, steps, batch, units)
        saved = new(steps, batch, program.saved, units)
        flags = new(steps, batch, plan.flag_bytes, units, dtype=torch.uint8)

        # A list's length is not known beforehand, so each gets room for all its neurons until it is packed.
        counts = roomy_indices = roomy_values = None
        parts = steps * batch * loop.segments
        if program.emits:
            counts = currents.new_zeros(1 + parts, dtype=torch.int64)
            roomy_indices, roomy_values = new(parts, loop.span, dtype=torch.int32), new(parts, loop.span)
        last = sent_indices = sent_values = None
        if weight is not None:
            last = new(batch, units).zero_() if emitted is None else new(batch, units).copy_(emitted)
            sent_indices, sent_values = new(batch, 2, units, dtype=torch.int32), new(batch, 2, units)
        dropped = ranks = candidates = None
        if cap is not None:
            dropped = new(batch, 2, dtype=torch.int64)
            ranks, candidates = new(batch, units, dtype=torch.int64), new(batch, units)

        device.launch(
            forward_loop,
            (batch, loop.segments),
            *(currents, states, params, plan.scalars, lengths, outputs, saved, flags),
            *(counts, roomy_indices, roomy_values),
            *(weight, last, sent_indices, sent_values),
            *(cap or (0, None, None)),
            *(dropped, ranks, candidates),
            steps,
            STEP=codegen.forward(program),
            IN_FLIGHT=loop.rows_in_flight,
            **plan.sizes(params),
        )

        state = states[0].clone()
        segments = offsets = indices = values = None
        if counts is not None:
            segments = counts.cumsum(0)
            total = int(segments[-1])  # The one wait for the device.
            indices, values = new(total, dtype=torch.int32), new(total)
            arguments = segments, roomy_indices, roomy_values, indices, values
            sizes = {"SPAN": loop.span, "TILE": tuning.WARP_TILE}
            device.launch(pack, (parts,), *arguments, **sizes, num_warps=1)
            offsets = segments if loop.segments == 1 else segments[:: loop.segments].contiguous()

        ctx.plan, ctx.shape = plan, currents.shape
        ctx.set_materialize_grads(False)
        fed_back = None if weight is None else values
        ctx.save_for_backward(params, weight, emitted, lengths, saved, flags, segments, indices, fed_back)
        return state, outputs, last, values, indices, offsets, dropped

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        grad_state, grad_outputs, grad_last, grad_values, *_ = plain_gradients(grads)
        params, weight, emitted, lengths, saved, flags, segments, indices, values = ctx.saved_tensors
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
        grad_emit = zeros(batch, 2, units) if program.emits else None
        if program.emits and grad_values is None:
            grad_values = zeros(len(indices))
        if weight is not None and grad_last is None:
            grad_last = zeros(batch, units)

        device.launch(
            backward_loop,
            (batch, loop.segments),
            *(grad_currents, carried, params, plan.scalars, lengths, grad_outputs, saved, flags),
            *(segments, indices, grad_values, grad_emit),
            *(weight, grad_recurrent, grad_last),
            steps,
            STEP=codegen.backward(program),
            LEARNED=len(program.learned),
            APART=program.recurrent_apart,
            DEPTH=loop.dots_per_warp,
            WARPS=loop.warps,
            COLUMNS=tuning.WARP_TILE,
            **plan.sizes(params),
        )

        grad_params = grad_weight = grad_emitted = None
        if program.learned:
            shares = dict(zip(program.learned, carried[0, program.states :].sum(1), strict=True))
            unused = zeros(units)
            grad_params = torch.stack([shares.get(number, unused) for number in range(len(params))])
        if ctx.needs_input_grad[4]:
            fed_back = Lists(segments, indices, values)
            grad_weight = products.weight_gradient(fed_back, grad_recurrent.flatten(0, 1), units, lengths)
        if emitted is not None:
            first = grad_recurrent[:1].sum(0)  # Zeros if there are no steps.
            if grad_weight is not None:
                grad_weight += products.matmul(emitted.T, first)
            if ctx.needs_input_grad[5]:
                assert grad_last is not None
                grad_emitted = products.matmul(first, weight.T).where(lengths[:, None] > 0, grad_last)
        grad_start = carried[0, : program.states] if ctx.needs_input_grad[2] else None
        return None, grad_currents, grad_start, grad_params, grad_weight, grad_emitted
