"""Runs a bidirectional layer and its `reverse`, and puts what they return side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fewfire.events import Events, reversed_in_time
from fewfire.nn.base import REVERSE, Lengths, State, check_lengths


def forward(layer: Any, x: Events | Tensor, state: Any, lengths: Lengths) -> tuple[Any, State]:
    lengths, (state, other) = check_lengths(lengths, x), _split(state)
    y, state = layer._forward(x, state, lengths)
    backwards, other = layer.reverse(reversed_in_time(x, lengths), other, lengths=lengths)
    return _side_by_side(y, backwards, lengths), {**state, REVERSE: other}


def trace(
    layer: Any, x: Events | Tensor, state: Any, lengths: Lengths, probes: Sequence[Tensor]
) -> tuple[Any, State, State]:
    lengths, (state, other), units = check_lengths(lengths, x), _split(state), layer.out_features
    y, traces, state = layer._trace(x, state, lengths, [probe[..., :units] for probe in probes])
    x, *probes = (reversed_in_time(each, lengths) for each in (x, *(probe[..., units:] for probe in probes)))
    backwards, more, other = layer.reverse._trace(x, other, lengths, probes)
    traces = {name: _side_by_side(each, more[name], lengths) for name, each in traces.items()}
    return _side_by_side(y, backwards, lengths), traces, {**state, REVERSE: other}


def _split(state: Any) -> tuple[Any, Any]:
    if not isinstance(state, Mapping):
        return state, None
    return {name: value for name, value in state.items() if name != REVERSE}, state.get(REVERSE)


def _side_by_side(forwards: Any, backwards: Any, lengths: Tensor | None) -> Any:
    return torch.cat([forwards, reversed_in_time(backwards, lengths)], 2)
