"""A small model for each built-in cell and connection. The sizes fill no vector and no warp."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fewfire import nn
from fewfire.connections import Conv1d, Conv2d, Delays
from fewfire.surrogate import ATan, Cutoff, Sigmoid, SuperSpike, Triangle

INPUTS, UNITS = 45, 70
_MAP = 3, 7, 6


class Case(NamedTuple):
    build: Callable[[], torch.nn.Module]
    inputs: int = INPUTS
    listed: float | None = 0.2  # The share of its input that is listed as events, or None for a tensor.
    steps: int = 10
    batch: int = 4


def _of(layer: Callable[..., torch.nn.Module], **options: Any) -> Callable[[], torch.nn.Module]:
    return lambda: layer(INPUTS, UNITS, **options)


def _stack() -> nn.Sequential:
    first = nn.LIF(200, 150, recurrent=True, dropout=0.2)
    return nn.Sequential(first, nn.LIF(150, UNITS, recurrent=True), nn.Readout(UNITS, 5))


def _pooled(pool: Any, **options: Any) -> Callable[[], torch.nn.Module]:
    def build() -> nn.Sequential:
        layer = nn.LIF(Conv2d(_MAP, kernel=(3, 2), padding=1), 5, **options)
        return nn.Sequential(layer, pool(layer.out_shape, 2))

    return build


def _delayed(per: str) -> Callable[[], torch.nn.Module]:
    return lambda: nn.LIF(Delays(200, 4, per), UNITS, recurrent=Delays(UNITS, 3, per))


CASES = {
    "LIF": Case(_of(nn.LIF)),
    "LIF, recurrent, learned constants": Case(
        _of(nn.LIF, recurrent=True, learn=True, bias=True, surrogate=ATan()), listed=None
    ),
    "LIF, capped": Case(_of(nn.LIF, recurrent=True, cap=5, reset="zero", surrogate=Cutoff(SuperSpike()))),
    "LIF, batch norm": Case(_of(nn.LIF, norm="batch")),
    "CubaLIF": Case(_of(nn.CubaLIF, surrogate=Sigmoid())),
    "ALIF": Case(_of(nn.ALIF, recurrent=True, surrogate=Triangle())),
    "AdLIF": Case(_of(nn.AdLIF, recurrent=True)),
    "EGRU": Case(_of(nn.EGRU)),
    "DeltaRNN": Case(_of(nn.DeltaRNN), listed=None),
    "DeltaGRU": Case(_of(nn.DeltaGRU), listed=None),
    "DeltaLSTM": Case(_of(nn.DeltaLSTM), listed=None),
    **{f"Readout, {how}": Case(_of(nn.Readout, reduce=how)) for how in ("mean", "max", "last", "softmax")},
    "Conv2d, batch norm, MaxPool2d": Case(_pooled(nn.MaxPool2d, norm="batch"), math.prod(_MAP)),
    "Conv2d, recurrent, AvgPool2d": Case(_pooled(nn.AvgPool2d, recurrent=True), math.prod(_MAP)),
    "Conv1d": Case(lambda: nn.LIF(Conv1d((4, 11), kernel=3, stride=2, groups=2), 6), 44),
    "Delays for each synapse": Case(_delayed("synapse"), 200, listed=0.015),
    "Delays for each source": Case(_delayed("source"), 200, listed=0.015),
    # This one has enough work for several threads, and rare enough inputs for a GPU to follow their lists.
    "A stack with dropout": Case(_stack, 200, listed=0.03, steps=24, batch=24),
}
