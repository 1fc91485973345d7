"""The matrix product of a dense input, at the precision of its operands in both directions."""

import functools
from typing import Any

import torch
from torch import Tensor


def dense_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight + bias`, out of the reach of autocast, whose half precision would flip spikes."""
    device = x.device.type
    if not torch.amp.is_autocast_available(device):
        return x @ weight if bias is None else x @ weight + bias
    if torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return dense_product(x, weight, bias)
    rows = x.flatten(0, -2)
    product = rows @ weight if bias is None else torch.addmm(bias, rows, weight)
    return at_full_precision(product).view(*x.shape[:-1], weight.shape[1])


def at_full_precision(product: Tensor) -> Tensor:
    """Keeps autocast from the gradient of the operator that has just made this tensor."""
    if product.grad_fn is not None and torch.amp.is_autocast_available(product.device.type):
        product.grad_fn.register_prehook(functools.partial(_without_autocast, product.device.type))
    return product


def _without_autocast(device: str, _: Any) -> None:
    # Autograd gives each node the modes of the thread that called backward(), and restores its own after the
    # node. So this reaches the product's gradient alone, and leaves torch's own formula, with its second
    # derivative and its rules for torch.func, in place.
    torch.set_autocast_enabled(device, False)
