"""Delays for each source. They only move entries to later lists, and then the products are a matrix's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fewfire.connections import Delays, Tensors, dense_product
from fewfire.engine.gpu import products
from fewfire.events import Events, Lists, lists


class Window(NamedTuple):
    """The few taps of each source that have a share of its spikes, or a slope."""

    longest: int
    first: Tensor  # int32, [sources]: the steps after which the first of them arrives.
    shares: Tensor  # [taps, sources]


def window(connection: Delays, parameters: Tensors) -> Window:
    """They are the whole steps k with d - reach < k <= d + reach, as in `Delays.taps`."""
    reach, longest = 1 + float(parameters["spread"]), connection.longest  # This waits for the device.
    # A spread that was loaded from a damaged file must not make a kernel read outside the taps.
    count = math.ceil(2 * reach) if 1 <= reach < (longest + 1) / 2 else longest + 1
    delay = parameters["delay"].detach().clamp(0, longest)
    first = ((delay - reach).floor() + 1).nan_to_num(0).clamp(0, longest + 1 - count).long()
    taps = first + torch.arange(count, device=first.device)[:, None]
    return Window(longest, first.int(), connection.taps(parameters).gather(0, taps))


def arriving(x: Events, window: Window, weight: Tensor, lengths: Tensor | None) -> Tensor:
    """`[T + longest, B, width]`: the currents that the events before each length cause, now or later."""
    (steps, batch, sources), taps = x.shape, len(window.shares)
    entries = lists(x)
    lags = window.first.index_select(0, entries.indices)[:, None] + torch.arange(taps, device=x.device)
    # A stable sort keeps each row's entries in the order of their times, so its sum has one order.
    rows, order = (entries.rows()[:, None] + lags * batch).flatten().sort(stable=True)
    offsets = torch.searchsorted(rows, torch.arange((steps + window.longest) * batch + 1, device=x.device))
    # Unlike that of index_select, the gradient of indexing adds in the same order in every run.
    values = products.within(x, lengths)[:, None] * window.shares.T[entries.indices]
    moved = Lists(offsets, entries.indices[order // taps], values.flatten()[order])
    return products.of_lists(moved, (steps + window.longest, batch, sources), weight, densely=False)


def due(connection: Delays, parameters: Tensors, emitted: Tensor | None, pending: Tensor) -> Tensor:
    """`[longest + 1, B, width]`: what the spikes before a call add to its first recurrent currents."""
    earlier = pad(pending, (0, 0, 0, 1)).transpose(0, 1)
    if emitted is None:
        return earlier
    return earlier + dense_product(emitted * connection.taps(parameters)[:, None], parameters["weight"])


def joined(later: Tensor, sooner: Tensor) -> Tensor:
    """The sum of two runs of currents that start at the same step."""
    return later + pad(sooner, (0, 0, 0, 0, 0, len(later) - len(sooner)))


def pending(currents: Tensor, longest: int, steps: int, lengths: Tensor | None) -> Tensor:
    """`[B, longest, width]`: those that follow each sample's last step."""
    if lengths is None:
        return currents[steps : steps + longest].transpose(0, 1).clone(memory_format=torch.contiguous_format)
    later = lengths[:, None] + torch.arange(longest, device=lengths.device)
    return currents[later, torch.arange(len(lengths), device=lengths.device)[:, None]]
