"""Batch norm of a layer's input currents."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from fewfire import engine

# One for the process, since a device's backward pass recomputes layers on a thread of autograd's own.
_open_promises: list[None] = []


class Norm(torch.nn.BatchNorm1d):
    """Holds the parameters and running statistics of `norm="batch"`. The engine does the arithmetic."""

    def folded(self) -> tuple[Tensor, Tensor]:
        """The scale and the shift of each channel, which are all that it does in evaluation."""
        assert self.running_mean is not None and self.running_var is not None
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return scale, self.bias - self.running_mean * scale

    def by_batch(self, values: int) -> engine.Norm | None:
        """For a call with so many values in each channel. None if the running statistics are to be used."""
        if not self.training or not values:
            return None
        if values == 1:
            raise ValueError(
                'norm="batch" expected more than one value for each channel in training; call eval() first'
            )
        distributed = torch.distributed
        has_ranks = distributed.is_available() and distributed.is_initialized()
        if has_ranks and distributed.get_world_size() > 1 and not _open_promises:
            raise ValueError(
                'norm="batch" cannot train on several ranks, each of which would take its statistics from '
                "its own part of the batch. Train in one process or in a Pipeline, or freeze the statistics "
                "with layer.norm.eval()"
            )
        assert not (self.running_mean is None or self.running_var is None or self.num_batches_tracked is None)
        self.num_batches_tracked.add_(1)
        momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        return engine.Norm(self.weight, self.bias, self.running_mean, self.running_var, momentum, self.eps)


@contextlib.contextmanager
def whole_batches() -> Iterator[None]:
    """Says that this rank sees all of each batch, as a pipeline's stage does."""
    _open_promises.append(None)
    try:
        yield
    finally:
        _open_promises.pop()


@contextlib.contextmanager
def keeping_statistics(model: torch.nn.Module) -> Iterator[None]:
    """For passes that only measure something, and must leave the running statistics as they were."""
    buffers = [
        buffer for module in model.modules() if isinstance(module, Norm) for buffer in module.buffers()
    ]
    before = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, before, strict=True):
            buffer.copy_(value)
