"""The event-based GRU."""

import math
from typing import Unpack

import torch

from fewfire.cells import egru
from fewfire.nn.base import check_size
from fewfire.nn.constants import Constant, Learned
from fewfire.nn.spiking import Firing, Learn, Options
from fewfire.surrogate import Surrogate, Triangle

_SURROGATE = Triangle(width=0.6, height=0.7)


class EGRU(Firing):
    """A GRU whose units send their value only when it passes a threshold. Returns graded `Events`.

        r, z = sigmoid(W x + V y + b);   g = tanh(W x + b + r V y);   c = z c + (1 - z) g
        e = [c > threshold];             y = e c;                     c = c - threshold e

    Weights hold the gates in the order r, z, g. Thresholds are learned within (0, 1), and start spread
    from 0.05 to 0.4 unless given. Takes the options of `Layer`, with `recurrent` and `bias` on by default.
    """

    def __init__(
        self,
        in_features: int | None,
        out_features: int,
        *,
        threshold: Constant | Learned | None = None,
        surrogate: Surrogate = _SURROGATE,
        learn: Learn = True,
        **options: Unpack[Options],
    ) -> None:
        if threshold is None:
            threshold = torch.empty(check_size("out_features", out_features)).uniform_(0.05, 0.4)
        ranged = {"threshold": (threshold, (0.0, 1.0))}
        chosen = {"recurrent": True, "bias": True, **options}
        super().__init__(egru.EGRU, in_features, out_features, chosen, learn, ranged, surrogate=surrogate)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        # The input gain is high because a layer below sends few and small values.
        for weight, gain in [(self.input_weight, 3.0), (self.recurrent_weight, 1.0)]:
            if weight is not None:
                weight.normal_(std=min(gain / math.sqrt(len(weight)), 0.4))
        if self.bias is not None:
            self.bias.zero_()
