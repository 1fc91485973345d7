"""Setting and penalising firing rates."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fewfire._eager import eager
from fewfire.cells import ACTIVITY
from fewfire.events import Events, lists
from fewfire.nn.base import REVERSE, Lengths, check_lengths, parts_of
from fewfire.nn.checkpointed import Checkpointed
from fewfire.nn.layer import Layer
from fewfire.nn.norm import keeping_statistics


@eager
def rate_penalty(source: Any, target: float = 0.0) -> Tensor:
    """A loss that draws each neuron's firing rate towards a target.

    Args:
        source: The `Events` of one layer, or the state of a model whose layers have `track_activity=True`.
            The state leaves out padding and dropout, and covers every call since it began.
        target: The rate to aim for, in spikes for each neuron and step.

    Returns:
        The mean over neurons of `(rate - target)^2`, summed over layers, as a scalar tensor.

    Example:
        >>> model = ff.nn.Sequential(ff.nn.LIF(8, 16, track_activity=True), ff.nn.Readout(16, 3))
        >>> logits, state = model(torch.rand(5, 2, 8))
        >>> loss = logits.square().mean() + ff.nn.rate_penalty(state, target=0.03)
    """
    if isinstance(source, Events):
        rates = [source.sum((0, 1)) / max(source.shape[0] * source.shape[1], 1)]
    else:
        rates = [state[ACTIVITY].sum(0) / state["step"].sum().clamp(min=1) for state in tracked(source)]
    if not rates:
        raise ValueError("rate_penalty expected Events, or the state of layers with track_activity=True")
    return torch.stack([(rate - target).square().mean() for rate in rates]).sum()


def tracked(state: Any) -> Iterator[Mapping[str, Tensor]]:
    for part in parts_of(state, lambda part: isinstance(part, Mapping) and ACTIVITY in part):
        yield part
        yield from tracked(part.get(REVERSE))


@torch.no_grad()
def calibrate(
    model: torch.nn.Module, x: Events | Tensor, rate: float = 0.05, *, lengths: Lengths = None
) -> dict[str, float]:
    """Rescales each firing layer's input weights, in order, until it fires at a given rate on one batch.

    A layer with a norm has that norm's weight rescaled instead, and keeps its running statistics.

    Args:
        model: A layer, or any module that holds layers. It is changed in place.
        x: A typical batch, `[T, B, N]`.
        rate: The share of neurons that should fire in a step.
        lengths: The steps that each sample has in this call, as `[B]` integers from 0 to T.

    Returns:
        The rate that each layer reached, by its name.

    Raises:
        ValueError: A layer cannot come within a factor of two of the rate, as when its input is silent.

    Example:
        >>> model = ff.nn.Sequential(ff.nn.LIF(8, 16), ff.nn.Readout(16, 3))
        >>> rates = ff.nn.calibrate(model, torch.rand(10, 32, 8) < 0.2, rate=0.05)
        >>> round(rates["0"], 2)
        0.05
    """
    if not 0 < rate < 1:
        raise ValueError(f"expected a rate between 0 and 1, got {rate}")
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, Layer)}
    for layer, name in names.items():
        if not isinstance(_gain(layer), torch.nn.Parameter | None):
            raise ValueError(
                f"calibrate cannot rescale layer {name or type(layer).__name__}, whose input_weight is "
                "computed anew for each call; calibrate before pruning or parametrising it"
            )
    reached: dict[str, float] = {}

    def rescale(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if names[layer] not in reached and (found := _rescale(layer, args, kwargs, rate)) is not None:
            reached[names[layer]] = found
            if not rate / 2 <= found <= rate * 2:
                raise ValueError(
                    f"layer {names[layer] or type(layer).__name__} cannot fire at {rate:.1%} on this batch: "
                    f"the nearest is {found:.2%}. Check that its input is not silent, or choose another rate"
                )

    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_statistics(model))
        for module in model.modules():
            if module in names:
                stack.enter_context(module.register_forward_pre_hook(rescale, with_kwargs=True))
            elif isinstance(module, Checkpointed):  # Its layers must see the whole batch, not a chunk.
                vars(module)["forward"] = module.module
                stack.callback(vars(module).pop, "forward")
        model(x) if lengths is None else model(x, lengths=lengths)
    return reached


def _gain(layer: Layer) -> Tensor | None:
    return layer.norm.weight if layer._has_norm else layer.input_weight


def _rescale(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any], target: float) -> float | None:
    """Bisects the logarithm of the gain. Leaves the weights as they were if it gets nowhere near."""
    if (weight := _gain(layer)) is None:
        return None
    lengths = check_lengths(kwargs.get("lengths"), args[0])
    steps = args[0].shape[0] * args[0].shape[1] if lengths is None else int(lengths.sum())
    original, low, high = weight.clone(), -10.0, 10.0
    tried: dict[float, float] = {}
    try:
        for _ in range(16):
            middle = (low + high) / 2
            weight.copy_(original * math.exp(middle))
            events, _ = layer.forward(*args, **kwargs)
            if not isinstance(events, Events):
                return None
            kept = 1 - layer.dropout * layer.training
            _, indices, values = lists(events)
            fired = values[indices < layer.out_features].count_nonzero()  # A reverse layer is rescaled apart.
            tried[middle] = int(fired) / max(steps * layer.out_features * kept, 1)
            if abs(tried[middle] - target) < 0.01 * target:
                break
            low, high = (middle, high) if tried[middle] < target else (low, middle)
    finally:
        weight.copy_(original)
    best = min(tried, key=lambda gain: abs(tried[gain] - target))
    if target / 2 <= tried[best] <= target * 2:
        weight.mul_(math.exp(best))
    return tried[best]
