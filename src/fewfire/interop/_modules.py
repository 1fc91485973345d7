"""The modules of a converted model that have no counterpart in `fewfire.nn`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fewfire.events import Events
from fewfire.nn import AvgPool2d, Lengths, SequenceModule


class SumPool2d(AvgPool2d):
    """The sum of each window. Scaling before the mean, and not after it, keeps a count of spikes exact."""

    def forward(self, x: Any, state: Any = None, *, lengths: Lengths = None) -> Any:
        return super().forward(x * math.prod(self.kernel), state, lengths=lengths)


class Vote(AvgPool2d):
    """The mean of each group of neighbouring units, as a tensor of scores."""

    def __init__(self, units: int, group: int) -> None:
        super().__init__((1, 1, units), (1, group))

    def forward(self, x: Events | Tensor, state: Any = None, *, lengths: Lengths = None) -> Any:
        return super().forward(x, state, lengths=lengths)[0].to_dense(), ()

    def extra_repr(self) -> str:
        return f"{self.in_features}, group={self.kernel[1]}"


class HeldDropout(SequenceModule):
    """Drops the same units of a sample at every step. The mask is its state, and events stay sparse.

    `channels` drops that many equal runs of units, each as a whole.
    """

    def __init__(self, p: float, channels: int | None = None) -> None:
        super().__init__()
        self.p, self.channels = p, channels

    def forward(self, x: Events | Tensor, state: Any = None, *, lengths: Lengths = None) -> Any:
        if not self.training or not self.p:
            return x, state or ()
        shape = x.shape[1], self.channels or x.shape[2:].numel()
        if not state:
            ones = torch.ones(shape, dtype=x.dtype if x.is_floating_point() else None, device=x.device)
            state = {"mask": torch.nn.functional.dropout(ones, self.p)}
        elif not isinstance(state, Mapping) or state["mask"].shape != shape:
            got = list(state["mask"].shape) if isinstance(state, Mapping) else type(state).__name__
            raise ValueError(f"HeldDropout expected a state with a mask of shape {list(shape)}, got {got}")
        mask = state["mask"].repeat_interleave(x.shape[2:].numel() // shape[1], 1)
        return x * mask.view(x.shape[1:]), state

    def extra_repr(self) -> str:
        return f"p={self.p}" + (f", channels={self.channels}" if self.channels else "")
