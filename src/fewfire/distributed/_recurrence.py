"""The recurrence of one shard of a layer, whose ranks exchange their events after every step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import embedding_bag

from fewfire import engine
from fewfire.connections import Matrix, Tensors
from fewfire.events import Events, lists


def exchanged(call: engine.Call, assemble: Callable[[Events], Events]) -> engine.Synapses:
    """In the place of the call's recurrence, whose weight has a row for each neuron of the whole layer."""
    assert call.recurrent is not None and call.inputs is not None
    weight, (steps, batch, _) = call.recurrent.parameters["weight"], call.inputs.shape
    heard: list[Events] = []
    probes = _Probe.apply(weight, heard, (steps, batch, call.width)).split(1)
    return engine.Synapses(
        _Exchanged(len(weight), False, assemble, probes, heard), {"weight": weight.detach()}
    )


@dataclass(frozen=True)
class _Exchanged(Matrix):
    """No backend has products for this kind, so the engine asks it for one step's currents at a time."""

    assemble: Any = None
    probes: tuple[Tensor, ...] = ()
    heard: list[Events] = field(default_factory=list)

    def currents(
        self, x: Events | Tensor, parameters: Tensors, state: Tensors, lengths: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        if len(x) == 0:
            return parameters["weight"].new_zeros(self.probes[0].shape), state
        probe, whole = self.probes[len(self.heard)], self.assemble(x)
        self.heard.append(whole.detach())
        offsets, indices, values = lists(whole)
        sums = embedding_bag(
            indices.long(), parameters["weight"], offsets[:-1], mode="sum", per_sample_weights=values
        )
        return sums + probe, state


class _Probe(torch.autograd.Function):
    """Zeros to add to the recurrent currents, which collect those currents' gradients.

    The weight's gradient is then one product over the whole span. Left to autograd, each step would
    make and add a dense matrix.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, heard: list[Events], shape: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.heard, ctx.backend = heard, engine.requested_backend()
        return weight.new_zeros(()).expand(shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        weight = ctx.saved_tensors[0].detach().requires_grad_()
        synapses = engine.Synapses(Matrix(len(weight)), {"weight": weight})
        with torch.enable_grad(), engine.backend(ctx.backend):
            product = engine.Call(engine.CURRENT, {}, weight.shape[1], Events.cat(ctx.heard), {}, synapses)
            return torch.autograd.grad(engine.run(product).outputs[0], weight, grad)[0], None, None
