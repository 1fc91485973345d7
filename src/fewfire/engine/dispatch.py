"""The engine's entry points, with the work that all backends share."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from fewfire._torch import under_func_transform, under_tracer
from fewfire.engine import backends
from fewfire.engine.call import Call, Result, running
from fewfire.engine.dense import dense_product
from fewfire.events import Events, lists, with_values

Sequence = TypeVar("Sequence", Events, Tensor)

# Each is told (owner, backend, call, result) after every call.
observers: list[Callable[[object, str, Call, Result], None]] = []


def run(call: Call, owner: object = None) -> Result:
    """Runs a call. A backend gets events with an input weight, or currents without one."""
    dtype, device = call.inputs.dtype, call.inputs.device
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):  # Half precision would flip spikes.
            return run(call, owner)
    name = backends.choose(dtype, device)
    if name != "reference":
        _refuse_transforms(name)
    backend = backends.load(name)
    inputs, weight = call.inputs, call.input_weight
    if isinstance(inputs, Tensor) and weight is not None:
        inputs = backend.prepare_dense(inputs)
        call = call._replace(inputs=inputs)
    if isinstance(inputs, Events):
        result = backend.run(call if weight is not None else call._replace(inputs=inputs.to_dense()))
    elif weight is None:
        result = backend.run(call)
    else:
        if call.lengths is not None:  # A NaN in the padding must not reach the weight gradient.
            inputs = inputs.where(running(call.lengths, len(inputs))[..., None], 0)
        result = backend.run(call._replace(inputs=dense_product(inputs, weight), input_weight=None))
    for observe in observers:
        observe(owner, name, call, result)
    return result


def _refuse_transforms(backend: str) -> None:
    """They see only torch's operators, and would miss the kernels or hand them tensors with no memory."""
    if under_func_transform():
        raise NotImplementedError(
            f'the {backend} backend does not support torch.func; run it under fewfire.backend("reference")'
        )
    if under_tracer():
        raise NotImplementedError(
            f"the {backend} backend cannot be traced or run on fake tensors; to deploy a network, use NIR"
        )


def dropout(x: Sequence, p: float, seed: Tensor, step: Tensor) -> Sequence:
    """Zeroes the entries whose key is below p and rescales the rest. Dropped events stay listed."""
    backend = backends.load(backends.choose(x.dtype, x.device))
    # The complement keeps these draws apart from those of a cap with the same seed.
    scale = backend.dropout_scale(x, p, ~seed, step)
    return with_values(x, lists(x).values * scale) if isinstance(x, Events) else x * scale
