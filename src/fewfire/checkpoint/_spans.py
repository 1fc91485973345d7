"""Sequences, a span at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewfire._torch import pytree
from fewfire.events import Events, lists


@dataclass(frozen=True)
class Spans:
    """An input for `fewfire.nn.Checkpointed` that is made a span of time at a time, when it is needed.

    Each span is read two or three times, in no fixed order, and must be the same each time.

    Args:
        read: `read(start, stop)` returns those steps, as `Events`, a tensor or a NumPy array of the shape
            `[stop - start, B, N]`.
        steps: The length of the whole input.

    Example:
        >>> def wave(start, stop):
        ...     return torch.arange(start, stop).sin().view(-1, 1, 1).expand(-1, 2, 8)
        >>> long = ff.nn.Checkpointed(ff.nn.Readout(8, 3), ff.checkpoint.Standard(chunk=10))
        >>> y, state = long(ff.checkpoint.Spans(wave, steps=30))
    """

    read: Callable[[int, int], Any]
    steps: int

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, span: slice) -> Any:
        start, stop, _ = span.indices(self.steps)
        return self.read(start, stop)


def time_axis(sequence: Any, batch_first: bool) -> int:
    """Events, and tensors without a batch, are always time first."""
    return int(batch_first and isinstance(sequence, Tensor) and sequence.dim() > 2)


def count_steps(x: Any, batch_first: bool) -> int:
    sliceable = hasattr(x, "__len__") and hasattr(x, "__getitem__")
    if not sliceable or isinstance(x, tuple | list | dict | str) or (isinstance(x, Tensor) and x.dim() == 0):
        raise TypeError(
            "Checkpointed expected Events, a tensor, or an object with len(x) and x[start:stop] such as "
            f"fewfire.checkpoint.Spans, got {type(x).__name__}"
        )
    if batch_first and len(getattr(x, "shape", ())) > 2 and not isinstance(x, Tensor | Events):
        raise TypeError(
            "Checkpointed cuts an array along its first axis, which is not time for batch_first=True; "
            "pass a tensor or fewfire.checkpoint.Spans"
        )
    return x.shape[1] if time_axis(x, batch_first) else len(x)


def read_span(x: Any, start: int, stop: int, batch_first: bool, device: torch.device) -> Events | Tensor:
    if isinstance(x, Tensor | Events):
        return x[:, start:stop] if time_axis(x, batch_first) else x[start:stop]
    span = x[start:stop]
    if isinstance(span, np.ndarray):
        span = torch.from_numpy(np.array(span))  # A copy, since a mapped file may be read-only.
    if not isinstance(span, Tensor | Events):
        raise TypeError(f"expected a span to be Events, a tensor or an array, got {type(span).__name__}")
    if count_steps(span, batch_first) != stop - start:
        raise ValueError(
            f"expected {stop - start} steps for the span {start}:{stop}, got the shape {list(span.shape)}"
        )
    return span.to(device)


def sequences(y: Any) -> tuple[list[Any], pytree.TreeSpec]:
    """The tensors and events of an output."""
    return pytree.tree_flatten(y, is_leaf=lambda node: isinstance(node, Events))


def values(sequence: Events | Tensor) -> Tensor:
    """The part of a sequence that takes part in autograd."""
    return lists(sequence).values if isinstance(sequence, Events) else sequence


def span_of(gradient: Tensor, sequence: Any, start: int, stop: int, batch_first: bool) -> Tensor:
    """The part of the gradient of `values(sequence)` that belongs to a span."""
    if isinstance(sequence, Events):
        offsets, batch = lists(sequence).offsets, sequence.shape[1]
        return gradient[int(offsets[start * batch]) : int(offsets[stop * batch])]
    return gradient.narrow(time_axis(gradient, batch_first), start, stop - start)
