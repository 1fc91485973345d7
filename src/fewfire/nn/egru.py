"""The event-based GRU."""

import math
from typing import Unpack

import torch

from fewfire.cells import egru
from fewfire.connections import Connection
from fewfire.nn.constants import Constant, Learned
from fewfire.nn.layer import shape_of
from fewfire.nn.spiking import Firing, Learn, Options
from fewfire.surrogate import Surrogate, Triangle

_SURROGATE = Triangle(width=0.6, height=0.7)


class EGRU(Firing):
    """A GRU whose units send their value only when it passes a threshold.

    With the input x and the previous step's output y, a step is::

        r, z = sigmoid(W x + b + V y)
        g = tanh(W x + b + r V y)
        c = z c + (1 - z) g
        e = [c > threshold]
        y = e c
        c = c - threshold e

    It turns `[T, B, in_features]` into graded `Events` of `[T, B, out_features]`, and its state is `c`. The
    weights hold the gates in the order r, z, g.

    Args:
        in_features: The width of the input, or one of `fewfire.connections`, or None to take currents.
        out_features: The number of neurons, or with a convolution the number of channels.
        threshold: The value above which a unit sends, from 0 to 1. By default each unit draws its own, from
            0.05 to 0.4.
        surrogate: The slope that stands in for that of a spike, from `fewfire.surrogate`.
        learn: Whether the thresholds are trained.
        **options: `recurrent`, `bias`, `norm`, `dropout`, `cap`, `track_activity` and `bidirectional`, as in
            `Layer`. Here `recurrent` and `bias` are on by default.

    Example:
        >>> layer = ff.nn.EGRU(8, 16)
        >>> y, state = layer(torch.randn(5, 2, 8))
        >>> y.shape, layer.input_weight.shape
        (torch.Size([5, 2, 16]), torch.Size([8, 48]))
    """

    def __init__(
        self,
        in_features: int | Connection | None,
        out_features: int,
        *,
        threshold: Constant | Learned | None = None,
        surrogate: Surrogate = _SURROGATE,
        learn: Learn = True,
        **options: Unpack[Options],
    ) -> None:
        if threshold is None:
            channels = shape_of(in_features, out_features, options.get("recurrent"))[0]
            threshold = torch.empty(channels).uniform_(0.05, 0.4)
        ranged = {"threshold": (threshold, (0.0, 1.0))}
        chosen = {"recurrent": True, "bias": True, **options}
        super().__init__(egru.EGRU, in_features, out_features, chosen, learn, ranged, surrogate=surrogate)

    def _draw_weight(self, role: str, weight: torch.Tensor, fan_in: float) -> None:
        gain = 3.0 if role == "input" else 1.0  # It is high because a layer below sends few and small values.
        weight.normal_(std=min(gain / math.sqrt(fan_in), 0.4))
