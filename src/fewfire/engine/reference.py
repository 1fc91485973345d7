"""The reference backend: the cell in a Python loop under autograd, for any float type and device."""

from typing import Any

import torch
from torch import Tensor

from fewfire._torch import under_forward_mode, under_func_transform
from fewfire.cells import Currents
from fewfire.engine import noise
from fewfire.engine.call import Call, Cap, Result, map_numbers, running
from fewfire.engine.dense import dense_product
from fewfire.events import Events, Lists, from_mask, lists, with_values

_GATHERED_FLOATS = 1 << 22  # Bounds the memory of a gradient, which takes a weight row for each entry.


def prepare_dense(inputs: Tensor) -> Events | Tensor:
    """The form in which a dense input is best multiplied by the input weight."""
    return inputs


def run(call: Call) -> Result:
    steps, batch, _ = call.inputs.shape
    currents, lengths = _input_currents(call), call.lengths
    if steps == 0:  # One frozen step shows what the cell returns.
        currents = torch.cat([currents, currents.new_zeros(1, *currents.shape[1:])])
        lengths = torch.zeros(batch, dtype=torch.int64, device=currents.device)
    constants = {name: map_numbers(value, currents.new_tensor) for name, value in call.constants.items()}
    state, weight = dict(call.state), call.recurrent_weight
    silence = currents.new_zeros(batch, call.units)
    emitted = silence if call.emitted is None else call.emitted
    dropped = torch.zeros(batch, 2, dtype=torch.int64, device=currents.device)
    values, masks, outputs = [], [], []

    for t, current in enumerate(currents.unbind(0)):
        live = None if lengths is None else (t < lengths)[:, None]
        recurrent = (
            (silence,) * call.cell.gates if weight is None else _gates(dense_product(emitted, weight), call)
        )
        step = call.cell(state, Currents(_gates(current, call), recurrent), constants)
        state = {name: _where(live, step.state[name], old) for name, old in state.items()}
        outputs.append([_where(live, output, silence) for output in step.outputs])
        if step.emit is None:
            continue
        value, listed = step.emit.value, step.emit.listed if live is None else step.emit.listed & live
        if call.cap is not None:
            lost = listed & ~_within_cap(value, listed, call.cap, t)
            dropped = dropped + torch.stack([(lost & (value != 0)).sum(1), (lost & (value == 0)).sum(1)], 1)
            listed = listed & ~lost
        values.append(value.where(listed, 0))
        masks.append(listed)
        emitted = _where(live, values[-1], emitted)

    return Result(
        from_mask(torch.stack(values)[:steps], torch.stack(masks)[:steps]) if values else None,
        tuple(torch.stack(output)[:steps] for output in zip(*outputs, strict=True)),
        state,
        None if weight is None else emitted,
        None if call.cap is None else dropped,
    )


def dropout_scale(x: Events | Tensor, p: float, seed: Tensor, step: Tensor) -> Tensor:
    """0 or 1 / (1 - p), for each listed entry of events or each element of a tensor."""
    row_keys = noise.row_keys(seed, step + torch.arange(len(x), device=x.device)[:, None])
    if isinstance(x, Events):
        keys = noise.unit_keys(row_keys.flatten()[lists(x).rows()], lists(x).indices.long())
    else:
        keys = noise.unit_keys(row_keys[..., None], torch.arange(x.shape[2], device=x.device))
    return (keys >= round(p * noise.KEYS)).to(x.dtype) * (1 / (1 - p))


def _input_currents(call: Call) -> Tensor:
    steps, batch, _ = call.inputs.shape
    live = None if call.lengths is None else running(call.lengths, steps)
    if isinstance(call.inputs, Tensor):
        return call.inputs if live is None else call.inputs.where(live[..., None], 0)
    assert call.input_weight is not None
    offsets, indices, values = lists(call.inputs)
    if live is not None:
        values = values.where(live.flatten()[lists(call.inputs).rows()], 0)
    if under_func_transform() or under_forward_mode():  # These have no rule for a sum over lists.
        return dense_product(with_values(call.inputs, values).to_dense(), call.input_weight)
    sums = _SumOfRows.apply(offsets, indices, values, call.input_weight)
    return sums.view(steps, batch, call.input_weight.shape[1])


class _SumOfRows(torch.autograd.Function):
    """Torch's `embedding_bag`, with gradients that can be differentiated again, as its own cannot."""

    @staticmethod
    def forward(ctx: Any, offsets: Tensor, indices: Tensor, values: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(offsets, indices, values, weight)
        return torch.nn.functional.embedding_bag(
            indices.long(), weight.contiguous(), offsets[:-1], mode="sum", per_sample_weights=values
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        offsets, indices, values, weight = ctx.saved_tensors
        dots, grad_weight = [], torch.zeros_like(weight)
        entries = max(_GATHERED_FLOATS, weight.numel()) // weight.shape[1]
        pieces = (part.split(entries) for part in (Lists(offsets, indices, values).rows(), indices, values))
        for rows, sources, factors in zip(*pieces, strict=True):
            gathered = grad.index_select(0, rows)
            if ctx.needs_input_grad[2]:
                dots.append((gathered * weight.index_select(0, sources)).sum(1))
            if ctx.needs_input_grad[3]:
                grad_weight = grad_weight.index_add(0, sources.long(), gathered * factors[:, None])
        return None, None, torch.cat(dots) if dots else None, grad_weight


def _gates(currents: Tensor, call: Call) -> tuple[Tensor, ...]:
    return (currents,) if call.cell.gates == 1 else currents.split(call.units, dim=1)


def _where(live: Tensor | None, new: Tensor, old: Tensor) -> Tensor:
    return new.expand_as(old) if live is None else torch.where(live, new, old)


def _within_cap(value: Tensor, listed: Tensor, cap: Cap, t: int) -> Tensor:
    units = torch.arange(value.shape[1], device=value.device)
    keys = noise.unit_keys(noise.row_keys(cap.seed, cap.step + t)[:, None], units)
    # NaN first, so that a cap never hides one; then non-zeros; then entries that only take a gradient.
    tier = torch.where(listed, (~value.isnan()).long() + (value == 0).long(), 3)
    return (tier * noise.KEYS + keys).argsort(1).argsort(1) < cap.limit
