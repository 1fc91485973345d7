"""The differentiable exchanges between the shards of a layer.

Every rank builds the same graph, so autograd reaches these in the same order on each.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fewfire.distributed._channel import Peers
from fewfire.events import Events, from_lists, lists, with_values


def assemble(part: Events, peers: Peers, *, summed: bool) -> Events:
    """Every rank's events, side by side.

    If `summed`, each rank's use of the result is a share of the whole, and its partial sums for the listed
    entries go back to their owners. Otherwise all ranks do the same with it, and nothing goes back.
    """
    if peers.size == 1:
        return part
    parts = peers.gather(part.detach().to("cpu"))
    if len({each.shape[:2] for each in parts}) > 1:
        shapes = [list(each.shape[:2]) for each in parts]
        raise ValueError(f"expected the same steps and batch on every rank of a sharded layer, got {shapes}")
    starts = [lists(each).offsets.numpy() for each in parts]
    offsets = np.sum(starts, axis=0)
    indices, values = np.empty(offsets[-1], np.int32), lists(parts[0]).values.new_empty(offsets[-1])
    places, filled, width = [], offsets[:-1].copy(), 0
    for each, start in zip(parts, starts, strict=True):
        counts = np.diff(start)
        place = np.repeat(filled - start[:-1], counts)
        place += np.arange(len(place))
        indices[place] = lists(each).indices.numpy() + width
        places.append(torch.from_numpy(place))
        values.scatter_(0, places[-1], lists(each).values)
        filled += counts
        width += each.shape[2]
    return from_lists(
        torch.from_numpy(offsets).to(part.device),
        torch.from_numpy(indices).to(part.device),
        _Assembled.apply(lists(part).values, values, places, peers, summed),
        (*part.shape[:2], width),
    )


class _Assembled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, own: Tensor, whole: Tensor, places: list[Tensor], peers: Peers, summed: bool
    ) -> Tensor:
        ctx.places, ctx.peers, ctx.summed = places, peers, summed
        return whole.to(own.device).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        on_host = grad.cpu()
        if ctx.summed:
            own = _total(ctx.peers.exchange([on_host.index_select(0, place) for place in ctx.places]))
        else:
            own = on_host.index_select(0, ctx.places[ctx.peers.rank])
        return own.to(grad.device), None, None, None, None


def shared(x: Any, peers: Peers) -> Any:
    """A tensor or events that every rank has, and uses for its own share: their gradients are added up."""
    if not x.requires_grad or peers.size == 1:
        return x
    if isinstance(x, Events):
        return with_values(x, _Shared.apply(lists(x).values, peers))
    return _Shared.apply(x, peers)


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        return x.view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _total(ctx.peers.gather(grad.cpu())).to(grad.device), None


def side_by_side(part: Tensor, peers: Peers) -> Tensor:
    """Every rank's `[B, n]` tensor as one, for a use that is the same on all."""
    parts = peers.gather(part.detach())
    return torch.cat([part if r == peers.rank else other.to(part.device) for r, other in enumerate(parts)], 1)


def _total(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])  # In order of rank, so that it rounds the same way everywhere.
