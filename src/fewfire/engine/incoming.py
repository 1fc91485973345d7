"""Admits the gradients that autograd hands to a compiled backward pass."""

from collections.abc import Iterable

import torch
from torch import Tensor


def plain_gradients(gradients: Iterable[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Dense tensors that have memory behind them, or None for zeros."""
    if torch.is_grad_enabled():  # Which it is in a backward pass only if that is itself recorded.
        raise NotImplementedError('for create_graph=True, run the model under fewfire.backend("reference")')
    return tuple([None if each is None or each._is_zerotensor() else _plain(each) for each in gradients])


def _plain(gradient: Tensor) -> Tensor:
    if gradient.layout != torch.strided:
        return gradient.to_dense()
    if not torch._C._has_storage(gradient):
        raise NotImplementedError(
            "for batched gradients, as from vectorize=True or is_grads_batched=True, "
            'run the model under fewfire.backend("reference")'
        )
    return gradient
