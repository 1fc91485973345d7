"""The time loop as one autograd node, which runs a traced cell's two programs in torch's operators."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire.engine.incoming import plain_gradients
from fewfire.engine.portable import operators
from fewfire.engine.portable.operators import EMIT, LISTED
from fewfire.engine.portable.stages import Pass, Stages
from fewfire.engine.tracing import Program, Slot

_GRAD_EMIT = Slot("grad_emit")


class Plan(NamedTuple):
    """The arguments that take no gradient."""

    program: Program
    scalars: Tensor
    live: Tensor | None  # [T, B, 1]: whether a step lies within its sample's length.
    shortest: int  # Before this step all samples are live, and nothing needs a mask.

    def within_lengths(self, x: Tensor) -> Tensor:
        return x if self.live is None else x & self.live if x.dtype == torch.bool else x.where(self.live, 0)

    def carry(self, t: int, old: dict[Slot, Tensor], new: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
        if self.live is None or t < self.shortest:
            return {slot: new[slot] for slot in old}
        live = self.live[t]
        return {slot: torch.where(live, new[slot], value) for slot, value in old.items()}


@functools.lru_cache(maxsize=512)
def _forward_stages(program: Program, recurrent: bool) -> tuple[Stages, bool]:
    kernel, fires = operators.forward(program.forward)
    return Stages(kernel, ["state", "recurrent"], ["state", "emit"] if recurrent else ["state"]), fires


@functools.lru_cache(maxsize=512)
def _backward_stages(program: Program, recurrent: bool) -> Stages:
    assert program.backward is not None
    carried, awaited = ["grad_state"], ["grad_state"]
    if recurrent:
        carried, awaited = [*carried, "grad_emit"], [*awaited, _fed_back(program)]
    return Stages(operators.backward(program.backward), carried, awaited)


def _fed_back(program: Program) -> str:
    return "grad_recurrent" if program.recurrent_apart else "grad_input"


def _slots(kind: str, count: int) -> list[Slot]:
    return [Slot(kind, number) for number in range(count)]


def _joined(values: Mapping[Slot, Tensor], gates: list[Slot]) -> Tensor:
    return values[gates[0]] if len(gates) == 1 else torch.cat([values[gate] for gate in gates], -1)


class Loop(torch.autograd.Function):
    """Returns what the cell emits and lists, or two Nones, then its final state, then its outputs."""

    @staticmethod
    def forward(
        ctx: Any,
        plan: Plan,
        currents: Tensor,  # [T, B, gates * N], with at least one step
        weight: Tensor | None,  # [N, gates * N]
        emitted: Tensor | None,  # [B, N], if there is a weight
        *tensors: Tensor,  # The state, as [B, N], then the params.
    ) -> tuple[Tensor | None, ...]:
        program = plan.program
        stages, fires = _forward_stages(program, weight is not None)
        inputs, params = currents.chunk(program.gates, 2), tensors[program.states :]
        given: dict[str, Any] = {"input": inputs, "param": params, "scalar": plan.scalars}
        run = Pass(stages, lambda slot: given[slot.kind][slot.number], inputs[0].shape, currents.device)
        state = dict(zip(_slots("state", program.states), tensors, strict=False))
        gates, sent = _slots("recurrent", program.gates), emitted
        for t in range(len(currents)):
            if weight is None or sent is None:
                new = run.step(t, state)
            else:
                product = torch.mm(sent, weight)
                parts = [product] if len(gates) == 1 else product.chunk(len(gates), 1)
                new = run.step(t, state | dict(zip(gates, parts, strict=True)))
                sent = new[EMIT]
            state = plan.carry(t, state, new)
        found = run.finish(last_first=False)

        emit = listed = None
        if program.emits:
            emit, listed = (
                _own(plan.within_lengths(found[EMIT]), currents),
                plan.within_lengths(found[LISTED]),
            )
            ctx.mark_non_differentiable(listed)
        outputs = [_own(plan.within_lengths(found[s]), currents) for s in _slots("output", program.outputs)]
        saved = [found[s] for s in (*_slots("saved", program.saved), *_slots("flag", program.flags))]
        ctx.plan, ctx.shape = plan, inputs[0].shape
        ctx.set_materialize_grads(False)
        # A spike's gradient needs no mask, since the surrogate's slope is zero outside the list.
        masks = None if weight is None else emit, None if fires else listed
        ctx.save_for_backward(weight, emitted, *masks, *saved, *params)
        final = [value.clone(memory_format=torch.contiguous_format) for value in state.values()]
        return emit, listed, *final, *outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        with torch.autocast(ctx.plan.scalars.device.type, enabled=False):
            return _backward(ctx, *plain_gradients(grads))


def _own(result: Tensor, currents: Tensor) -> Tensor:
    """Autograd lets nobody change a view that such a node returns, and a constant result has one row."""
    is_shared = result.untyped_storage().data_ptr() == currents.untyped_storage().data_ptr()
    return result.clone() if is_shared or not result.is_contiguous() else result.detach()


def _backward(ctx: Any, grad_emit: Tensor | None, _: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    plan: Plan = ctx.plan
    program, shape = plan.program, ctx.shape
    weight, emitted, emit, listed, *tensors = ctx.saved_tensors
    zeros = plan.scalars.new_zeros(()).expand(shape)
    grad_emit = zeros if grad_emit is None else grad_emit
    params = tensors[program.saved + program.flags :]
    given = {
        "saved": tensors,
        "flag": tensors[program.saved :],
        "param": params,
        "scalar": plan.scalars,
        "grad_output": [zeros if grad is None else grad for grad in grads[program.states :]],
        "grad_emit": [grad_emit if listed is None or weight is not None else grad_emit.where(listed, 0)],
    }
    stages = _backward_stages(program, weight is not None)
    run = Pass(stages, lambda slot: given[slot.kind][slot.number], shape, zeros.device)
    state = {
        slot: zeros[0] if grad is None else grad
        for slot, grad in zip(_slots("grad_state", program.states), grads, strict=False)
    }
    gates, later = _slots(_fed_back(program), program.gates), None
    if weight is not None:
        transposed, from_outside = weight.T, grad_emit.unbind(0)
    for t in reversed(range(shape[0])):
        if weight is None:
            new = run.step(t, state)
        else:
            grad = from_outside[t] if later is None else torch.addmm(from_outside[t], later, transposed)
            new = run.step(t, state | {_GRAD_EMIT: grad if listed is None else grad.where(listed[t], 0)})
            later = _joined(new, gates)
            if plan.live is not None and t >= plan.shortest:
                later = later.where(plan.live[t], 0)
        state = plan.carry(t, state, new)
    found = run.finish(last_first=True)

    grad_currents = plan.within_lengths(_joined(found, _slots("grad_input", program.gates)))
    grad_weight = grad_emitted = None
    if ctx.needs_input_grad[2]:  # One product for all steps, where autograd would take one for each.
        fed_back = plan.within_lengths(_joined(found, gates)) if program.recurrent_apart else grad_currents
        first = torch.mm(emitted.T, fed_back[0])
        grad_weight = first.addmm_(emit[:-1].flatten(0, 1).T, fed_back[1:].flatten(0, 1))
    if ctx.needs_input_grad[3] and later is not None:
        grad_emitted = torch.mm(later, transposed)
    grad_params = [
        plan.within_lengths(found[slot]).sum((0, 1)) if slot in found else None
        for slot in _slots("grad_param", len(params))
    ]
    return None, grad_currents, grad_weight, grad_emitted, *state.values(), *grad_params
