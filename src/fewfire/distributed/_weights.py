"""Decides which version of a stage's weights each forward and backward pass reads."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fewfire import _torch


class _StandIn(torch.autograd.Function):
    """Tensors with the given values, whose gradients go to the parameters."""

    @staticmethod
    def forward(ctx: Any, values: Sequence[Tensor], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *grads


class Weights:
    """The trainable parameters of a module that is updated while some of its graphs are still alive."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.parameters = [p for p in module.parameters() if p.requires_grad]
        numbers = {id(p): k for k, p in enumerate(self.parameters)}
        self._slots = [
            (owner, name, numbers[id(p)])
            for owner in module.modules()
            for name, p in _torch.own_parameters(owner).items()
            if id(p) in numbers
        ]

    def version(self, predict: Callable[[Tensor], Tensor], lasting: bool) -> Sequence[Tensor]:
        """The weights for one forward pass. If `lasting`, later updates do not change them."""
        values = [predict(p) for p in self.parameters]
        shared = [value.data_ptr() == p.data_ptr() for value, p in zip(values, self.parameters, strict=True)]
        if not values or (all(shared) and not lasting):
            return self.parameters
        values = [value.clone() if same else value for value, same in zip(values, shared, strict=True)]
        return _StandIn.apply(values, *self.parameters)

    @contextlib.contextmanager
    def installed(self, version: Sequence[Tensor]) -> Iterator[None]:
        """Makes the module compute with `version`."""
        self._install(version)
        try:
            yield
        finally:
            self._install(self.parameters)

    def _install(self, version: Sequence[Any]) -> None:
        for owner, name, number in self._slots:
            _torch.own_parameters(owner)[name] = version[number]

    def refreshed(self, version: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
        """Makes backward passes read the newest weights, in place of those that their forward pass used.

        Whenever autograd saves a tensor of `version`, or a view such as its transpose, the same view of the
        parameter is saved instead. That one is exempt from the check for changes in place.
        """
        # Autograd keeps `pack` for as long as the graph, so it must not hold `version` itself.
        sources = {_memory(tensor): p for tensor, p in zip(version, self.parameters, strict=True)}
        copied = version is not self.parameters

        def pack(saved: Tensor) -> tuple[Tensor, int | None]:
            parameter = sources.get(_memory(saved))
            if parameter is None or saved.dtype != parameter.dtype or not saved.numel():
                return saved.detach(), _torch.version(saved)
            if not copied:
                return saved.detach(), None
            offset = parameter.storage_offset() + saved.storage_offset()
            return parameter.detach().as_strided(saved.shape, saved.stride(), offset), None

        return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)


def _memory(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


def _unpack(packed: tuple[Tensor, int | None]) -> Tensor:
    tensor, version = packed
    if version is not None and _torch.version(tensor) != version:  # Hooks switch off autograd's own check.
        raise RuntimeError(
            f"a tensor of shape {list(tensor.shape)} that the backward pass needs was modified in place"
        )
    return tensor
