"""The three products of events and weights, over a whole span."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fewfire.engine.gpu import device, tuning
from fewfire.engine.gpu.kernels import entries as entry_kernels
from fewfire.engine.gpu.kernels import rows as kernels
from fewfire.engine.lowering import without_padding
from fewfire.events import Events, Lists, lists


def currents(events: Events, weight: Tensor, lengths: Tensor | None) -> Tensor:
    """`events.to_dense() @ weight`, without the entries that lie past a sample's length."""
    entries = lists(events)._replace(values=within(events, lengths))
    densely = tuning.dense_is_faster(entries.indices.numel(), events.shape.numel())
    return of_lists(entries, events.shape, weight, densely)


def within(events: Events, lengths: Tensor | None) -> Tensor:
    """The values, with zeros past each sample's length."""
    return lists(without_padding(events, lengths)).values


def of_lists(entries: Lists, shape: Sequence[int], weight: Tensor, densely: bool) -> Tensor:
    """Unless they are multiplied `densely`, the lists may be in any order and hold an index several times."""
    return _Currents.apply(entries.values, weight, entries.offsets, entries.indices, shape, densely)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out=a.new_empty(a.shape[0], b.shape[1]))  # With `out`, autocast leaves it alone.


class _Currents(torch.autograd.Function):
    """Saves only the lists, even where it multiplies densely."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weight: Tensor, offsets: Tensor, indices: Tensor, shape: Any, densely: bool
    ) -> Tensor:
        ctx.save_for_backward(values, weight, offsets, indices)
        entries = Lists(offsets, indices, values)
        ctx.dense = densely
        sums = matmul(dense(entries, shape[2]), weight) if ctx.dense else _sum_rows(entries, weight)
        return sums.view(*shape[:2], weight.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, offsets, indices = ctx.saved_tensors
        entries, grad = Lists(offsets, indices, values), grad.flatten(0, 1)
        grad_values = grad_weight = None
        if ctx.needs_input_grad[0]:
            if ctx.dense:
                grad_values = values.new_empty(values.shape)
                _exchange(matmul(grad, weight.T), entries._replace(values=grad_values), gather=True)
            else:
                grad_values = _dot_rows(entries, weight, grad)
        if ctx.needs_input_grad[1]:
            if ctx.dense:
                grad_weight = matmul(dense(entries, weight.shape[0]).T, grad)
            else:
                grad_weight = weight_gradient(entries, grad, weight.shape[0])
        return grad_values, grad_weight, None, None, None, None


def weight_gradient(entries: Lists, grad: Tensor, sources: int, lengths: Tensor | None = None) -> Tensor:
    """dW[index] += value grad[row], over the entries that are not zero. `lengths` marks a recurrent weight.

    Sorting the entries by source turns this into the forward product. Atomic additions would spare the
    sort, but add in a different order each time.
    """
    narrow = torch.int16 if sources < 2**15 else torch.int32  # A radix sort takes a pass for each byte.
    keys, rows = (entries.indices.new_empty(entries.indices.shape, dtype=t) for t in (narrow, torch.int64))
    arguments = keys, rows, *entries, lengths, 0 if lengths is None else lengths.numel(), sources
    device.launch(entry_kernels.sort_keys, grad.shape[:1], *arguments, TILE=tuning.WARP_TILE, num_warps=1)
    keys, order = keys.sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(sources + 1, dtype=narrow, device=keys.device))
    return _sum_rows(Lists(offsets, rows.index_select(0, order), entries.values.index_select(0, order)), grad)


def dense(entries: Lists, width: int) -> Tensor:
    matrix = entries.values.new_zeros(entries.offsets.numel() - 1, width)
    _exchange(matrix, entries, gather=False)
    return matrix


def _exchange(dense: Tensor, entries: Lists, gather: bool) -> None:
    sizes = {"GATHER": gather, "TILE": tuning.WARP_TILE, "num_warps": 1}
    device.launch(entry_kernels.exchange, dense.shape[:1], dense, *entries, dense.shape[1], **sizes)


def _sum_rows(entries: Lists, matrix: Tensor) -> Tensor:
    count, width, tile = len(entries.offsets) - 1, matrix.shape[1], tuning.WARP_TILE
    sums = matrix.new_empty(count, width)
    # Neighbouring programs share a tile of columns, which can then stay in their cache.
    grid = count, -(-width // tile)
    sizes = {"WIDTH": width, "TILE": tile, "IN_FLIGHT": tuning.ROWS_IN_FLIGHT}
    device.launch(kernels.sum_rows, grid, sums, *entries, matrix, **sizes, num_warps=1)
    return sums


def _dot_rows(entries: Lists, weight: Tensor, grad: Tensor) -> Tensor:
    dots = weight.new_empty(len(entries.indices))
    sizes = {"WIDTH": weight.shape[1], "DEPTH": tuning.DOTS_PER_WARP, "TILE": tuning.WARP_TILE}
    arguments = dots, entries.offsets, entries.indices, weight, grad
    device.launch(kernels.dot_rows, (len(grad),), *arguments, **sizes, num_warps=1)
    return dots
