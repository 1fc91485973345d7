"""Shards a whole model, and puts it back together."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from fewfire import nn
from fewfire.distributed._channel import Group
from fewfire.distributed._sharded import Sharded, is_per_neuron


def shard(model: nn.Sequential, *, group: Group = None) -> nn.Sequential:
    """Splits each layer of a model that emits events among the ranks.

    Args:
        model: A `fewfire.nn.Sequential`, which must have the same weights on every rank.
        group: The process group, if it is not the default one.

    Returns:
        A model with a `Sharded` in the place of each such layer. The other modules, such as the readout, are
        shared with `model` and run whole on every rank.

    Example:
        >>> generator = torch.manual_seed(0)  # Every rank draws the same weights.
        >>> with ff.distributed.join():
        ...     model = ff.distributed.shard(ff.nn.Sequential(ff.nn.LIF(8, 16), ff.nn.Readout(16, 3)))
        ...     logits, state = model(torch.ones(5, 2, 8))
    """
    if not isinstance(model, nn.Sequential):
        raise TypeError(
            f"expected a fewfire.nn.Sequential, got {type(model).__name__}; Sharded takes one layer"
        )
    splits = [isinstance(module, nn.Layer) and not isinstance(module, nn.Readout) for module in model]
    if not any(splits):
        raise ValueError("expected a model with a spiking layer or an EGRU to shard")
    if len(list(model.parameters())) < sum(len(list(module.parameters())) for module in model):
        raise ValueError("cannot shard a model whose layers share parameters")
    modules: OrderedDict[str, Any] = OrderedDict(model._modules)
    for name, split, next_is_split in zip(list(modules), splits, [*splits[1:], False], strict=True):
        if split:
            modules[name] = Sharded(modules[name], gather=not next_is_split, group=group)
    return nn.Sequential(modules)


def unshard(model: nn.Sequential) -> nn.Sequential:
    """Joins a sharded model again. Every rank must call it.

    Args:
        model: A `fewfire.nn.Sequential` with `Sharded` layers.

    Returns:
        The plain model, with whole copies of the sharded layers.

    Example:
        >>> with ff.distributed.join():
        ...     model = ff.distributed.shard(ff.nn.Sequential(ff.nn.LIF(8, 16), ff.nn.Readout(16, 3)))
        ...     weights = ff.distributed.unshard(model).state_dict()
    """
    modules: Any = model._modules.items()
    return nn.Sequential(
        OrderedDict((n, m.whole_layer() if isinstance(m, Sharded) else m) for n, m in modules)
    )


def gradient_norm(model: torch.nn.Module) -> Tensor:
    """Gives the norm of a sharded model's whole gradient. Every rank must call it.

    Torch's own functions would see only this rank's part.

    Args:
        model: Any module that holds `Sharded` layers, after a backward pass.

    Returns:
        The Euclidean norm as a scalar tensor, which is the same on every rank.

    Example:
        >>> norm = ff.distributed.gradient_norm(model)
        >>> torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm)
    """
    shards = [module for module in model.modules() if isinstance(module, Sharded)]
    split = {p for module in shards for p in module.parameters() if is_per_neuron(p)}
    norms = [_norm([p for p in model.parameters() if p not in split])]
    for module in shards:
        norms += module._peers.gather(_norm([p for p in module.parameters() if p in split]))
    return torch.stack(norms).norm()


def _norm(parameters: list[Any]) -> Tensor:
    return torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None]).cpu()
