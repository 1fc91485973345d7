"""The reference backend: the cell in a Python loop under autograd, for any float type and device."""

import torch
from torch import Tensor

from fewfire.cells import Currents
from fewfire.engine import noise
from fewfire.engine.call import Call, Cap, Result, map_numbers, running
from fewfire.events import Events, from_mask, lists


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
        recurrent = (silence,) * call.cell.gates if weight is None else _gates(emitted @ weight, call)
        step = call.cell(state, Currents(_gates(current, call), recurrent), constants)
        state = {name: _where(live, step.state[name], old) for name, old in state.items()}
        outputs.append([_where(live, output, silence) for output in step.outputs])
        if step.emit is None:
            continue
        value, listed = step.emit.value, step.emit.listed if live is None else step.emit.listed & live
        if call.cap is not None:
            lost = listed & ~_within_cap(value, listed, call.cap, t)
            dropped += torch.stack([(lost & (value != 0)).sum(1), (lost & (value == 0)).sum(1)], dim=1)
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
    sums = torch.nn.functional.embedding_bag(
        indices.long(), call.input_weight.contiguous(), offsets[:-1], mode="sum", per_sample_weights=values
    )
    return sums.view(steps, batch, call.input_weight.shape[1])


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
