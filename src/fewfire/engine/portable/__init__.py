"""The torch backend: traced cells in torch's own operators, for devices that have no kernels of ours.

All its products are dense, so it gains nothing from sparsity. It is meant to cost what a good loop costs.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fewfire.cells import Cell
from fewfire.connections import Matrix
from fewfire.engine import lowering, reference, tracing
from fewfire.engine.call import Call, Footprint, Result, running
from fewfire.engine.incoming import missed_by_kernels
from fewfire.engine.lengths import on_host, to_device
from fewfire.engine.portable.loop import Loop, Plan
from fewfire.engine.reference import dropout_scale, fuses, has_products, pool_events, prepare_dense
from fewfire.events import as_dense, from_mask

__all__ = [
    "NAME",
    "declines",
    "dropout_scale",
    "footprint",
    "fuses",
    "has_products",
    "pool_events",
    "prepare_dense",
    "run",
]

NAME = "torch"
_WORKING_VALUES = 6  # For each neuron and step, beside the currents: about what a pass holds at its peak.


def declines(dtype: torch.dtype, device: torch.device) -> Exception | None:
    if dtype != torch.float32:
        return TypeError(f"the torch backend expected torch.float32, got {dtype}")
    return missed_by_kernels(NAME)


def footprint(calls: Sequence[Call]) -> Footprint:
    assert calls[0].inputs is not None
    floats = calls[0].inputs.shape[1] * max(call.width + _WORKING_VALUES * call.units for call in calls)
    return Footprint(entry=8, passing_entry=24, passing_step=4 * floats)


def run(calls: Sequence[Call]) -> list[Result]:
    """Between layers the spikes stay dense, since listing them would make the host wait for the device."""
    results: list[Result] = []
    x = calls[0].inputs
    assert x is not None
    for call in calls:
        call = call.by_unit()._replace(inputs=x)
        if (program := _program(call)) is None:
            return [*results, *reference.run([call])]
        emit, listed, result = _run(call, program)
        if call.dropout is not None or len(results) + 1 == len(calls):
            return [*results, result._replace(events=None if emit is None else from_mask(emit, listed))]
        results.append(result)
        x = result.output() if emit is None else emit
    return results


def _program(call: Call) -> tracing.Program | None:
    """None for a call that is left to the reference backend."""
    assert call.inputs is not None
    # A single step, as a recurrent convolution takes, would not repay the preparation.
    if call.cap is not None or len(call.inputs) < 2 or not call.inputs.shape[1]:
        return None
    signature = tracing.split_constants(call.constants).signature
    return _traced(call.cell, signature, call.recurrent is not None, torch.is_grad_enabled())


@functools.lru_cache(maxsize=512)
def _traced(cell: Cell, signature: Any, recurrent: bool, differentiable: bool) -> tracing.Program | None:
    try:
        return tracing.program(cell, signature, recurrent, differentiable)
    except tracing.UnsupportedOperator:
        return None


def _run(call: Call, program: tracing.Program) -> tuple[Tensor | None, Tensor, Result]:
    assert call.inputs is not None
    x, lengths, constants = as_dense(call.inputs), call.lengths, tracing.split_constants(call.constants)
    steps, batch, _ = x.shape
    currents = x if call.input is None else lowering.currents(call, "input", x)[0]
    shortest = steps if lengths is None else int(on_host(lengths).min())
    live = None if lengths is None or shortest == steps else running(lengths, steps)[..., None]
    scalars = to_device(torch.tensor(constants.scalars, dtype=torch.float32, device="cpu"), x.device)
    weight = emitted = None
    if call.recurrent is not None:
        if not program.emits:
            raise ValueError("expected the cell of a recurrent layer to emit events")
        assert isinstance(call.recurrent.connection, Matrix)
        weight = call.recurrent.connection.by_source(call.recurrent.parameters)
        emitted = x.new_zeros(batch, call.units) if call.emitted is None else call.emitted
    tensors = *call.full_state().values(), *constants.params
    emit, listed, *rest = Loop.apply(
        Plan(program, scalars, live, shortest), currents, weight, emitted, *tensors
    )
    if emitted is not None and lengths is not None and live is not None:
        ends = (lengths - 1).clamp(min=0)[None, :, None].expand(1, batch, call.units)
        emitted = emit.gather(0, ends)[0].where(live[0], emitted)
    elif emitted is not None:
        emitted = emit[-1].clone()
    state = dict(zip(call.cell.state, rest, strict=False))
    return emit, listed, Result(None, tuple(rest[program.states :]), state, emitted, None)
