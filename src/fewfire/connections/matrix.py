"""The connection of every source to every current."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fewfire._torch import under_forward_mode, under_func_transform
from fewfire.connections.dense import dense_product
from fewfire.connections.protocol import Connection, Shapes, Tensors
from fewfire.events import Events, Lists, as_dense, lists

_GATHERED_FLOATS = 1 << 22  # Bounds the memory of a gradient, which takes a weight row for each entry.


@dataclass(frozen=True)
class Matrix(Connection):
    """currents = x @ weight. A `transposed` weight is `[width, sources]`, as in torch's own layers."""

    transposed: bool = False

    def parameters(self, width: int) -> Shapes:
        return {"weight": (width, self.sources) if self.transposed else (self.sources, width)}

    def currents(
        self, x: Events | Tensor, parameters: Tensors, state: Tensors, lengths: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        weight = self.by_source(parameters)
        if isinstance(x, Events) and not (under_func_transform() or under_forward_mode()):
            return _SumOfRows.apply(*lists(x), weight).view(*x.shape[:2], weight.shape[1]), state
        # Torch's transforms have no rule for a sum over lists.
        return dense_product(as_dense(x), weight), state

    def fan_out(self, width: int) -> int:
        return width

    def balance(self, weight: Tensor, scale: Tensor | float) -> None:
        weight = self.by_source({"weight": weight})
        if len(weight) > 1:  # A net weight would keep a neuron always on or always off.
            weight.sub_(weight.mean(0))
        weight.mul_(scale)

    def by_source(self, parameters: Tensors) -> Tensor:
        return parameters["weight"].T if self.transposed else parameters["weight"]


class _SumOfRows(torch.autograd.Function):
    """Torch's `embedding_bag`, with gradients that can be differentiated again, as its own cannot."""

    @staticmethod
    def forward(ctx: Any, offsets: Tensor, indices: Tensor, values: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(offsets, indices, values, weight)
        return torch.nn.functional.embedding_bag(
            indices.long(), weight.contiguous(), offsets[:-1], mode="sum", per_sample_weights=values
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        offsets, indices, values, weight = ctx.saved_tensors
        dots, grad_weight = [], torch.zeros_like(weight)
        entries = max(_GATHERED_FLOATS, weight.numel()) // weight.shape[1]
        pieces = (part.split(entries) for part in (Lists(offsets, indices, values).rows(), indices, values))
        for rows, sources, factors in zip(*pieces, strict=True):
            gathered = grad.index_select(0, rows)
            if ctx.needs_input_grad[2]:
                dots.append((gathered * weight.index_select(0, sources)).sum(1))
            if ctx.needs_input_grad[3]:
                grad_weight = grad_weight.index_add(0, sources.long(), gathered * factors[:, None])
        return None, None, torch.cat(dots) if dots else None, grad_weight
