"""Admits what torch hands to compiled kernels."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fewfire._torch import has_storage, is_implicit_zero, under_func_transform, under_tracer


def missed_by_kernels(backend: str) -> Exception | None:
    """Transforms see only torch's operators. They would miss kernels, or give them tensors with no memory."""
    if under_func_transform():
        return NotImplementedError(
            f'the {backend} backend does not support torch.func; run it under fewfire.backend("reference")'
        )
    if under_tracer():
        return NotImplementedError(
            f"the {backend} backend cannot be traced or run on fake tensors; to deploy a network, use NIR"
        )
    return None


def plain_gradients(gradients: Iterable[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Dense tensors that have memory behind them, or None for zeros."""
    if torch.is_grad_enabled():  # Which it is in a backward pass only if that is itself recorded.
        raise NotImplementedError('for create_graph=True, run the model under fewfire.backend("reference")')
    return tuple([None if each is None or is_implicit_zero(each) else _plain(each) for each in gradients])


def _plain(gradient: Tensor) -> Tensor:
    if gradient.layout != torch.strided:
        return gradient.to_dense()
    if not has_storage(gradient):
        raise NotImplementedError(
            "for batched gradients, as from vectorize=True or is_grads_batched=True, "
            'run the model under fewfire.backend("reference")'
        )
    return gradient
