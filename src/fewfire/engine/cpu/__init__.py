"""The CPU backend: one shared time loop, with each cell compiled into it. docs/engine.md explains it."""

from typing import Any

import torch
from torch import Tensor

from fewfire.cells import Cell, Currents, Emission, Step
from fewfire.engine.call import Call
from fewfire.engine.cpu.dropout import dropout_scale
from fewfire.engine.cpu.function import run
from fewfire.events import Events

__all__ = ["dropout_scale", "prepare_dense", "run"]

_SPARSE_ENOUGH = 0.25  # The share of non-zeros below which listing them beats a matrix product.


def _list_nonzeros(state: Any, currents: Currents, constants: Any) -> Step:
    return Step({}, Emission(currents.input[0], currents.input[0] != 0))


_LISTER = Cell(_list_nonzeros, state=())


def prepare_dense(inputs: Tensor) -> Events | Tensor:
    """Lists a tensor of spikes, judged by a few of its steps, unless its zeros need a gradient."""
    if inputs.requires_grad and torch.is_grad_enabled():
        return inputs
    sample = inputs[:: len(inputs) // 8 + 1, :8]
    if sample.count_nonzero() > _SPARSE_ENOUGH * sample.numel():
        return inputs
    events = run(Call(_LISTER, {}, inputs, {})).events
    assert events is not None
    return events
