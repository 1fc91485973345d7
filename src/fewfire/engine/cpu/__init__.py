"""The CPU backend: one shared time loop, with each cell compiled into it.

docs/how-it-works/developing.md explains it.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fewfire.cells import Cell, Currents, Emission, Step
from fewfire.connections import Connection
from fewfire.engine.call import Call, Footprint, Result
from fewfire.engine.cpu import bands
from fewfire.engine.cpu.listwise import pool_events, union
from fewfire.engine.cpu.passes import function
from fewfire.engine.cpu.passes.dropout import dropout_scale
from fewfire.engine.cpu.passes.footprint import footprint as stack_footprint
from fewfire.engine.cpu.products import PRODUCTS
from fewfire.engine.incoming import missed_by_kernels
from fewfire.events import UNIONS, Events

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

NAME = "cpu"
UNIONS["cpu"] = union  # Until a layer has loaded this backend, sums are sorted, with the same result.
_SPARSE_ENOUGH = 0.25  # The share of non-zeros below which listing them beats a matrix product.


def declines(dtype: torch.dtype, device: torch.device) -> Exception | None:
    if dtype != torch.float32 or device.type != "cpu":
        return TypeError(f"the cpu backend expected torch.float32 on the CPU, got {dtype} on {device}")
    return missed_by_kernels(NAME)


def has_products(connection: Connection) -> bool:
    return type(connection) in PRODUCTS or type(connection) in bands.KINDS


def fuses(call: Call) -> bool:
    return _stacks(call) or bands.fuses(call)


def _stacks(call: Call) -> bool:
    return call.norm is None and all(type(connection) in PRODUCTS for connection in call.connections)


def run(calls: Sequence[Call]) -> list[Result]:
    if bands.fuses(calls[0]):
        return [bands.run(calls[0])]
    return function.run(list(itertools.takewhile(_stacks, calls)))


def footprint(calls: Sequence[Call]) -> Footprint:
    return bands.footprint(calls[0]) if bands.fuses(calls[0]) else stack_footprint(calls)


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
    return run([Call(_LISTER, {}, inputs.shape[2], inputs, {})])[0].output()
