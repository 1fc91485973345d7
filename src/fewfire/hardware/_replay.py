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
from fewfire.hardware._simulation import Simulator, grown_to_hold, simulate
from fewfire.hardware._trace import Trace, trace
from fewfire.hardware._workload import Cost, Results, Workload

_Costs = Callable[[Sequence[Workload]], list[Cost]]


@dataclass(frozen=True, kw_only=True)
class Replay:
    """What `replay` finds for one batch. The core runs its sequences in turn, and costs are their totals.

    Attributes:
        workloads: One `Workload` for each layer and sequence.
        sparse: Their cost, from the cycle model.
        dense: The cost with every input and hidden unit listed at every step.
        simulated: The sparse and the dense cost from the core itself, if a simulator was named.
        gate_cycles: An estimate for the gates' arithmetic, which the core leaves out.
        update_cycles: An estimate for the update of the weights, which it also leaves out.
        product_error: `norm(core - float) / norm(float)` for the batch's weight gradient, when the core is
            given the floating-point step's deltas and G.
        step_error: The same when all three products of the whole step are in fixed point, on the same lists.
        free_error: The same when that step also makes its own lists, so that rounding can move a change
            across the threshold.
        saturated: Whether the core clips any result of `workloads`.

    Example:
        >>> rnn, x = ff.nn.DeltaGRU(8, 16), torch.randn(5, 2, 8)
        >>> found = ff.hardware.replay(rnn, lambda: rnn(x)[0].square().mean())
        >>> len(found.workloads)
        2
    """

    workloads: list[Workload]
    sparse: Cost
    dense: Cost
    simulated: tuple[Cost, Cost] | None
    gate_cycles: int
    update_cycles: int
    product_error: float
    step_error: float
    free_error: float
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


def _totals(batches: Sequence[Sequence[Workload]], costs_of: _Costs) -> tuple[Cost, Cost]:
    """Sparse and dense. A layer's dense cost depends only on a sequence's length, so one of each is run."""
    sparse = dense = Cost()
    for batch in batches:
        lengths = {workload.steps: workload for workload in batch}
        by_length = dict(zip(lengths, costs_of([_dense(one) for one in lengths.values()]), strict=True))
        dense = sum((by_length[workload.steps] for workload in batch), dense)
        sparse = sum(costs_of(batch), sparse)
    return sparse, dense


def _dense(workload: Workload) -> Workload:
    listed = workload.listed.copy()
    listed[:, 1:] = True  # The bias is still added once.
    return replace(workload, listed=listed)


def _equal(a: Results, b: Results) -> bool:
    return a.saturated == b.saturated and all(map(np.array_equal, a[:3], b[:3]))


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
    *,
    simulator: Simulator | None = None,
) -> Replay:
    """Replays the Delta layers of a model on one batch, through the cycle model and the integer model.

    No parameter or `.grad` changes.

    Args:
        model: Any module that holds Delta layers.
        loss: `loss()` runs the model on the batch and returns a scalar. It is called three times, and must do
            the same in each.
        config: The core. The default is `Config()`.
        memory: The memory. The default is `Memory()`.
        simulator: With "verilator" or "amaranth", the batch also runs on the core, enlarged where needed, and
            every result is compared with the integer model.

    Returns:
        A `Replay`, with the costs and the fixed-point errors.

    Example:
        >>> rnn, x = ff.nn.DeltaGRU(8, 16, threshold=0.2), torch.randn(5, 2, 8)
        >>> found = ff.hardware.replay(rnn, lambda: rnn(x)[0].square().mean())
        >>> found.sparse.words < found.dense.words
        True
    """
    config = config or Config()
    layers = trace(model, loss)
    formats = [layer.fit_formats() for layer in layers]
    exact = torch.cat([layer.sample_gradients().sum(0)[layer.is_parameter] for layer in layers]).cpu()
    if not exact.any():
        raise ValueError("the loss gives the Delta layers no gradient, so there is nothing to replay")
    from_products, saturated = _core_gradient(layers, formats)
    from_step, _ = _core_gradient(trace(model, loss, formats, [layer.listed for layer in layers]), formats)
    from_free, _ = _core_gradient(trace(model, loss, formats), formats)

    def modelled(workloads: Sequence[Workload]) -> list[Cost]:
        return [estimate(workload, config, memory) for workload in workloads]

    def simulated(workloads: Sequence[Workload]) -> list[Cost]:
        assert simulator is not None
        outcomes = simulate(workloads, grown_to_hold(workloads, config), memory, simulator=simulator)
        for workload, (results, _) in zip(workloads, outcomes, strict=True):
            if not _equal(results, compute(workload)):
                raise RuntimeError("the core differs from the integer model")
        return [cost for _, cost in outcomes]

    batches = [_workloads(layer, own) for layer, own in zip(layers, formats, strict=True)]
    sparse, dense = _totals(batches, modelled)
    return Replay(
        workloads=[workload for batch in batches for workload in batch],
        sparse=sparse,
        dense=dense,
        simulated=_totals(batches, simulated) if simulator else None,
        gate_cycles=sum(
            _left_out.gate_cycles(batch, layer.recurrence.gates, config)
            for layer, batch in zip(layers, batches, strict=True)
        ),
        update_cycles=sum(_left_out.update_cycles(batch, config) for batch in batches),
        product_error=float((from_products - exact).norm() / exact.norm()),
        step_error=float((from_step - exact).norm() / exact.norm()),
        free_error=float((from_free - exact).norm() / exact.norm()),
        saturated=saturated,
    )
