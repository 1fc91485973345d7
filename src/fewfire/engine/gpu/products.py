"""The three products of events and weights, over a whole span."""

from typing import Any

import torch
from torch import Tensor

from fewfire.engine.call import running
from fewfire.engine.gpu import device, tuning
from fewfire.engine.gpu.kernels import rows as kernels
from fewfire.events import Events, Lists, from_lists, lists


def currents(events: Events, weight: Tensor, lengths: Tensor | None) -> Tensor:
    """`events.to_dense() @ weight`, without the entries that lie past a sample's length."""
    offsets, indices, values = lists(events)
    if lengths is not None:
        values = values.where(running(lengths, len(events)).flatten()[lists(events).rows()], 0)
    return _Currents.apply(values, weight, offsets, indices, events.shape)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):  # A backward pass may be called under autocast.
        return a @ b


def check_first_order() -> None:
    if torch.is_grad_enabled():  # Which it is in a backward pass only if that is itself recorded.
        raise NotImplementedError('for create_graph=True, run the model under fewfire.backend("reference")')


class _Currents(torch.autograd.Function):
    """Saves only the lists, even where it multiplies densely."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weight: Tensor, offsets: Tensor, indices: Tensor, shape: torch.Size
    ) -> Tensor:
        ctx.save_for_backward(values, weight, offsets, indices)
        ctx.shape, ctx.dense = shape, tuning.dense_is_faster(len(indices), shape.numel())
        if ctx.dense:
            return matmul(from_lists(offsets, indices, values, shape).to_dense(), weight)
        return _sum_rows(Lists(offsets, indices, values), weight).view(*shape[:2], weight.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order()
        values, weight, offsets, indices = ctx.saved_tensors
        entries, grad = Lists(offsets, indices, values), grad.flatten(0, 1)
        grad_values = grad_weight = None
        if ctx.needs_input_grad[0]:
            if ctx.dense:
                grad_values = matmul(grad, weight.T)[entries.rows(), indices]
            else:
                grad_values = _dot_rows(entries, weight, grad)
        if ctx.needs_input_grad[1]:
            if ctx.dense:
                grad_weight = matmul(from_lists(*entries, ctx.shape).to_dense().flatten(0, 1).T, grad)
            else:
                grad_weight = weight_gradient(entries.rows(), indices, values, grad, len(weight))
        return grad_values, grad_weight, None, None, None


def weight_gradient(rows: Tensor, indices: Tensor, values: Tensor, grad: Tensor, sources: int) -> Tensor:
    """dW[index] += value grad[row], over the entries that are not zero.

    Sorting the entries by source turns this into the forward product. Atomic additions would spare the
    sort, but add in a different order each time.
    """
    narrow = torch.int16 if sources < 2**15 else torch.int32  # A radix sort takes a pass for each byte.
    keys, order = indices.to(narrow).masked_fill(values == 0, sources).sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(sources + 1, dtype=narrow, device=keys.device))
    return _sum_rows(Lists(offsets, rows[order], values[order]), grad)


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
