"""Times one workload on fewfire and as a dense loop."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fewfire import Events, backend, profile
from fewfire.bench import dense
from fewfire.bench.timing import Timing, measure
from fewfire.bench.workloads import Workload, training_step


class Activity(NamedTuple):
    firing: float  # Means over the layers.
    listed: float
    operations: int  # Effective, forward and backward.


class Comparison(NamedTuple):
    workload: Workload
    firing: float
    listed: float
    sparse: Timing
    dense: Timing

    @property
    def speedup(self) -> float:
        return self.dense.median / self.sparse.median

    def to_dict(self) -> dict[str, Any]:
        times = {
            "fewfire_ms": self.sparse._asdict(),
            "dense_ms": self.dense._asdict(),
            "speedup": self.speedup,
        }
        return vars(self.workload) | {"firing": self.firing, "listed": self.listed} | times


def activity(model: torch.nn.Module, step: Callable[[], object]) -> Activity:
    with profile(model) as counted:
        step()
    layers = [layer for layer in counted.layers.values() if layer.firing_rate is not None]
    return Activity(
        statistics.mean(layer.firing_rate or 0 for layer in layers),
        statistics.mean(layer.listed_share or 0 for layer in layers),
        counted.forward.effective + counted.backward.effective,
    )


def compare(workload: Workload, device: torch.device | str = "cpu", on: str = "auto") -> Comparison:
    """`on` names fewfire's backend."""
    model, x, labels = workload.build()
    model, x, labels = model.to(device), x.to(device), labels.to(device)
    events, neuron = Events.from_dense(x), dense.neuron_step(workload)
    parameters: list[torch.Tensor] = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=0.0, fused=True)  # All the work, with the activity held.
    sparse_step = training_step(lambda: model(events)[0], parameters, labels)
    dense_step = training_step(lambda: dense.dense_logits(model, x, neuron), parameters, labels)

    def finished(step: Callable[[], Any]) -> None:
        optimizer.step(step)
        parameters[-1].view(-1)[0].item()  # Reading a new weight waits for the device.

    with backend(on):
        seen = activity(model, sparse_step)
        timings = measure({"sparse": lambda: finished(sparse_step), "dense": lambda: finished(dense_step)})
    return Comparison(workload, seen.firing, seen.listed, timings["sparse"], timings["dense"])
