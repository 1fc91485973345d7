"""A profile's counts as NeuroBench defines and names them.

Its operations differ from those that the engine does in three ways. A weight of zero costs nothing, nor does
a convolution's tap on padding, and whether a product only accumulates is decided for each step by itself.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fewfire import engine
from fewfire.connections import Connection
from fewfire.events import Events, lists


@dataclass
class _Traffic:
    """What has passed through one weight. A product is linear, so a count for each source is enough."""

    connection: Connection | None  # None for torch's [outputs, sources] matrix.
    parameters: Mapping[str, Tensor]
    width: int
    rows: int = 0  # Steps, summed over samples.
    active: Tensor | int = 0  # [2, sources]: how often each was not zero, in steps of spikes and in others.

    def operations(self, counts: Tensor, weight: Tensor) -> int:
        """`weight` is 1 for each synapse that counts, and `counts` says how often each source was active."""
        if self.connection is None:
            return round((weight.sum(0) @ counts).item())
        parameters = {name: each.detach().cpu().double() for name, each in self.parameters.items()}
        state = {
            name: counts.new_zeros(1, *shape) for name, shape in self.connection.state(self.width).items()
        }
        currents, pending = self.connection.currents(
            counts[None, None], parameters | {"weight": weight}, state, None
        )
        return round(sum(part.sum().item() for part in (currents, *pending.values())))


class Counts:
    def __init__(self, model: torch.nn.Module | None = None) -> None:
        self._model = torch.nn.Module() if model is None else model
        self._traffic: dict[object, _Traffic] = {}
        self._samples = 0

    def add_samples(self, model: torch.nn.Module, args: tuple[Any, ...]) -> None:
        """Before each call of the whole model."""
        if args and isinstance(x := args[0], PackedSequence):
            self._samples += int(x.batch_sizes[0])
        elif args and (shape := getattr(args[0], "shape", ())):
            self._samples += shape[0 if len(shape) < 3 or getattr(model, "batch_first", False) else 1]

    def add(
        self, key: object, synapses: engine.Synapses | Tensor, width: int, x: Events | Tensor, live: Tensor
    ) -> None:
        """`x` is `[T, B, sources]`, of which `live` marks the `[T, B]` rows that are no padding."""
        connection, parameters = (None, {"weight": synapses}) if isinstance(synapses, Tensor) else synapses
        traffic = self._traffic.setdefault(key, _Traffic(connection, parameters, width))
        traffic.rows += int(live.sum())
        traffic.active = traffic.active + _activity(x.detach(), live).cpu()

    def add_dense(self, key: object, weight: Tensor, rows: int, used: Tensor) -> None:
        """For a product of real values in which each source took part `used` times, over so many rows."""
        traffic = self._traffic.setdefault(key, _Traffic(None, {"weight": weight}, len(weight)))
        traffic.rows += rows
        traffic.active = traffic.active + torch.stack([torch.zeros_like(used), used]).cpu()

    def add_torch(
        self, module: torch.nn.Module, weights: Mapping[str, Tensor], x: Tensor, steps: int
    ) -> None:
        """The states within torch's recurrent layers are out of sight, and so count as dense."""
        rows = x.reshape(steps, -1, x.shape[-1]) if x.dim() > 2 else x.reshape(1, -1, x.shape[-1])
        for name, weight in weights.items():
            if name in ("weight", "weight_ih_l0", "weight_ih_l0_reverse"):
                live = torch.ones(rows.shape[:2], dtype=torch.bool, device=x.device)
                self.add((module, name), weight, len(weight), rows, live)
            else:
                count = rows.shape[:2].numel()
                self.add_dense((module, name), weight, count, torch.full(weight.shape[1:], count))

    def figures(self, activation_sparsity: float, executions: int | None) -> dict[str, Any]:
        executions = self._samples if executions is None else executions
        if executions < 1:
            raise ValueError(
                "the model itself was not called under the profile; call it, or pass executions="
            )
        totals, weights = dict.fromkeys(("Effective_MACs", "Effective_ACs", "Dense"), 0), []
        for traffic in self._traffic.values():
            weights.append(weight := (traffic.parameters["weight"] != 0).cpu().double())
            spikes, reals = torch.as_tensor(traffic.active).double()
            totals["Effective_MACs"] += traffic.operations(reals, weight)
            totals["Effective_ACs"] += traffic.operations(spikes, weight)
            totals["Dense"] += traffic.rows * traffic.operations(
                torch.ones_like(reals), torch.ones_like(weight)
            )
        stored = itertools.chain(self._model.parameters(), self._model.buffers())
        present, possible = sum(int(each.sum()) for each in weights), sum(each.numel() for each in weights)
        return {
            "Footprint": sum(tensor.nbytes for tensor in stored),
            "ParameterCount": sum(parameter.numel() for parameter in self._model.parameters()),
            "ConnectionSparsity": round(1 - present / possible, 4) if possible else 0.0,
            "ActivationSparsity": activation_sparsity,
            "SynapticOperations": {name: total / executions for name, total in totals.items()},
        }


def _activity(x: Events | Tensor, live: Tensor) -> Tensor:
    if isinstance(x, Tensor):
        sent = (x != 0) & live[..., None]
        is_real, counts = (sent & (x.abs() != 1)).flatten(1).any(1), sent.sum(1)
        return torch.stack([counts[~is_real].sum(0), counts[is_real].sum(0)])
    entries, (steps, batch, sources) = lists(x), x.shape
    rows = entries.rows()
    sent = live.flatten()[rows] & (entries.values != 0)
    step = rows[sent] // max(batch, 1)
    is_real = step[entries.values[sent].abs() != 1].bincount(minlength=steps) > 0
    return (is_real[step] * sources + entries.indices[sent]).bincount(minlength=2 * sources).view(2, sources)
