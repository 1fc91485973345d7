"""Keeps the host's copy of `lengths` that went to a device, since reading them back would wait for it."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fewfire._torch import version

# Only for tensors that were made here. A caller's own can change in ways that no version counts.
_host_copies = WeakTensorKeyDictionary()


def to_device(host: Tensor, device: torch.device) -> Tensor:
    """A few integers on a device, without a wait for its earlier work."""
    if device.type == "cpu":
        return host.contiguous()
    # A clone is not pinned, and CUDA has read memory of that kind by the time the copy returns.
    host = host.clone(memory_format=torch.contiguous_format)
    moved = host.to(device, non_blocking=device.type == "cuda")
    _host_copies[moved] = version(moved), host
    return moved


def on_host(lengths: Tensor) -> Tensor:
    """This waits for a device only if the tensor did not come from `to_device`."""
    if lengths.is_cpu:
        return lengths
    seen, host = _host_copies.get(lengths, (None, None))
    return host if seen == version(lengths) else lengths.cpu()


def lengths_within(lengths: Tensor, start: int, stop: int) -> Tensor:
    """The steps of each sample that lie in a span of time."""
    return to_device((on_host(lengths) - start).clamp(0, stop - start), lengths.device)
