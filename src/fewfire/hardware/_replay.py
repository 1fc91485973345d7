"""A real training step, as the accelerator would run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fewfire.hardware import _left_out
from fewfire.hardware._config import Config, Memory
from fewfire.hardware._cycles import estimate
from fewfire.hardware._fixed_point import Formats, to_int16
from fewfire.hardware._integer import compute
from fewfire.hardware._trace import Trace, trace
from fewfire.hardware._workload import Cost, Workload


@dataclass(frozen=True, kw_only=True)
class Replay:
    """One batch. The core runs its sequences one at a time, and costs are their totals.

    Args:
        workloads: one for each layer and sequence.
        dense_workloads: the same, with every input and hidden unit listed at every step.
        sparse, dense: their costs, from the cycle model.
        gate_cycles, update_cycles: estimates for what the core leaves out.
        product_error: |core - float| / |float| for the batch's weight gradient, when the core is given
            the floating-point step's deltas and G.
        step_error: the same when all three products of the whole step are in fixed point.
        saturated: whether the core clips any result of `workloads`.
    """

    workloads: list[Workload]
    dense_workloads: list[Workload]
    sparse: Cost
    dense: Cost
    gate_cycles: int
    update_cycles: int
    product_error: float
    step_error: float
    saturated: bool


def _workloads(layer: Trace, formats: Formats) -> list[Workload]:
    weight, listed = to_int16(layer.weight, formats.weight), layer.listed.cpu().numpy()
    deltas, gradients = to_int16(layer.deltas, formats.deltas), to_int16(layer.gradients, formats.gradients)
    return [
        Workload(
            weight=weight,
            deltas=deltas[:length, sample],
            listed=listed[:length, sample],
            gradients=gradients[:length, sample],
            inputs=layer.inputs,
            shifts=formats.shifts,
        )
        for sample, length in enumerate(layer.lengths.tolist())
        if length
    ]


def _dense(workload: Workload) -> Workload:
    listed = workload.listed.copy()
    listed[:, 1:] = True  # The bias is still added once.
    return replace(workload, listed=listed)


def _core_gradient(layers: Sequence[Trace], formats: Sequence[Formats]) -> tuple[Tensor, bool]:
    """The batch's gradient from the integer model, flattened, and whether anything saturated."""
    gradients, saturated = [], False
    for layer, own in zip(layers, formats, strict=True):
        total = np.zeros(layer.weight.shape, np.int64)
        for results in map(compute, _workloads(layer, own)):
            total += results.weight_gradient
            saturated |= results.saturated
        gradients.append(torch.from_numpy(total * 2.0**-own.weight_gradient)[layer.is_parameter.cpu()])
    return torch.cat(gradients), saturated


def replay(
    model: torch.nn.Module,
    loss: Callable[[], Tensor],
    config: Config | None = None,
    memory: Memory | None = None,
) -> Replay:
    """Replays the Delta layers of `model` through the cycle model and the integer model.

    `loss()` runs the model on one batch and returns a scalar. It is called twice and must do the same
    each time. No parameter or `.grad` changes.
    """
    config = config or Config()
    layers = trace(model, loss)
    formats = [layer.fit_formats() for layer in layers]
    exact = torch.cat([layer.sample_gradients().sum(0)[layer.is_parameter] for layer in layers]).cpu()
    if not exact.any():
        raise ValueError("the loss gives the Delta layers no gradient, so there is nothing to replay")
    from_products, saturated = _core_gradient(layers, formats)
    from_step, _ = _core_gradient(trace(model, loss, formats), formats)

    batches = [(layer, _workloads(layer, own)) for layer, own in zip(layers, formats, strict=True)]
    batches = [(layer, batch) for layer, batch in batches if batch]
    workloads = [workload for _, batch in batches for workload in batch]
    dense_workloads = [_dense(workload) for workload in workloads]
    return Replay(
        workloads=workloads,
        dense_workloads=dense_workloads,
        sparse=sum((estimate(workload, config, memory) for workload in workloads), Cost()),
        dense=sum((estimate(workload, config, memory) for workload in dense_workloads), Cost()),
        gate_cycles=sum(_left_out.gate_cycles(b, layer.recurrence.gates, config) for layer, b in batches),
        update_cycles=sum(_left_out.update_cycles(batch, config) for _, batch in batches),
        product_error=float((from_products - exact).norm() / exact.double().norm()),
        step_error=float((from_step - exact).norm() / exact.double().norm()),
        saturated=saturated,
    )
