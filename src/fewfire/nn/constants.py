"""A cell's per-neuron constants, fixed or learned within a range."""

import math
import numbers
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewfire.surrogate import Surrogate, detached, map_tensors

Constant = float | Tensor | np.ndarray
Range = tuple[float, float]

DECAY: Range = (0.0, 1.0)
POSITIVE: Range = (0.0, math.inf)
TIME: Range = (1e-3, math.inf)  # In steps.


class Default(float):
    """A decay that the caller did not give, and that a time constant may therefore replace."""


class Learned(torch.nn.Module):
    """A learnable constant that no update can move out of its range. Call it for its value.

    The parameter is `raw`. The value is `low + (high - low) sigmoid(raw)`, or `low + softplus(raw)` without
    an upper bound. A value on a bound starts just inside it, where it has a gradient. The range is saved as
    `bounds`, and loaded with `raw`.

    Args:
        value: The first value. A number is one value for the whole layer. For one in each neuron or channel,
            give a tensor or an array of that many.
        low: The lower bound, which is finite.
        high: The upper bound.

    Example:
        >>> layer = ff.nn.LIF(8, 16, tau=ff.nn.Learned(10.0, low=1, high=100))
        >>> round(layer.tau().item())
        10
    """

    def __init__(self, value: Constant, low: float = 0.0, high: float = math.inf) -> None:
        super().__init__()
        if not (math.isfinite(low) and low < high):
            raise ValueError(f"expected a finite low below high, got {low} and {high}")
        check_range("a learned constant", value, (low, high))
        self.low, self.high = low, high
        above = as_double(value) - low
        if high == math.inf:
            above = above.clamp(min=1e-4)
            raw = above + torch.log(-torch.expm1(-above))
        else:
            raw = torch.logit(above / (high - low), eps=1e-4)
        self.raw = torch.nn.Parameter(raw.to(torch.get_default_dtype()))

    def forward(self) -> Tensor:
        if self.high == math.inf:
            return self.low + torch.nn.functional.softplus(self.raw)
        return self.low + (self.high - self.low) * self.raw.sigmoid()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "bounds"] = torch.tensor(
            [self.low, self.high], dtype=torch.float64, device="cpu"
        )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """`raw` means nothing without its range. A state dict that has none gets this module's."""
        if (bounds := state.pop(prefix + "bounds", None)) is not None:
            if bounds.shape != (2,) or not -math.inf < bounds[0] < bounds[1]:
                raise ValueError(f"expected {prefix}bounds to be a finite low and a high, got {bounds}")
            if prefix + "raw" in state:
                self.low, self.high = bounds.tolist()
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        return f"{list(self.raw.shape)}, low={self.low}, high={self.high}"


def as_double(value: Constant) -> Tensor:
    if isinstance(value, np.ndarray):  # Torch takes no array that runs backwards or is read-only.
        value = value.astype(np.float64, order="C", casting="same_kind")
    return torch.as_tensor(value, dtype=torch.float64).detach()


def fixed(name: str, value: Tensor | np.ndarray) -> Tensor:
    """A copy for the layer to keep."""
    if isinstance(value, Tensor) and value.requires_grad:
        warnings.warn(
            f"{name} requires grad, but a layer keeps a copy of its present value, so what it was computed "
            f"from will never be trained. To train {name} itself, pass fewfire.nn.Learned(value, low, high). "
            f"To train its source, assign layer.{name} = ... before each call. To keep it fixed, detach it",
            stacklevel=3,
        )
    tensor = as_double(value) if isinstance(value, np.ndarray) else value.detach()
    return tensor.to(torch.get_default_dtype(), copy=True)


def check_range(name: str, value: Any, bounds: Range) -> None:
    is_numeric = isinstance(value, numbers.Real | Tensor | np.ndarray)
    if isinstance(value, bool) or not is_numeric:
        raise TypeError(f"expected {name} to be a number or a tensor, got {value!r}")
    if isinstance(value, Tensor) and value.is_meta:
        return
    with torch.device("cpu"):
        values = as_double(value.cpu() if isinstance(value, Tensor) else value)
    wrong = ~((values >= bounds[0]) & (values <= bounds[1]) & values.isfinite())
    if wrong.any():
        limit = "any finite value" if bounds[1] == math.inf else bounds[1]
        raise ValueError(f"expected {name} from {bounds[0]} to {limit}, got {values[wrong][0].item()}")


def resolve(
    shape: tuple[int, ...], learn: bool | Collection[str], **constants: tuple[Any, Range]
) -> dict[str, Any]:
    """Checks each (value, range), and gives every channel its own copy of those that `learn` names."""
    names = {learn} if isinstance(learn, str) else set(constants if learn is True else learn or ())
    if not names <= constants.keys():
        raise ValueError(f"expected learn to name some of {list(constants)}, got {sorted(names)}")
    resolved = {}
    for name, (value, bounds) in constants.items():
        if isinstance(value, Learned):
            check_range(name, value(), bounds)
        else:
            check_range(name, value, bounds)
            if name in names:
                value = Learned(per_unit(name, as_double(value), shape), *bounds)
        resolved[name] = value
    return resolved


def drawn(name: str, value: Any, allowed: Range, channels: int) -> tuple[Any, Range]:
    """A value and its range, for `resolve`. A pair (low, high) is both, with a draw for each channel."""
    if not isinstance(value, tuple | list):
        return value, allowed
    if len(value) != 2 or not allowed[0] <= value[0] < value[1] < math.inf:
        raise ValueError(f"expected {name} as (low, high) with {allowed[0]} <= low < high, got {value}")
    return torch.empty(channels, dtype=torch.float64).uniform_(*value), (value[0], value[1])


def decay_or_time(channels: int, **given: Any) -> dict[str, tuple[Any, Range]]:
    """For `resolve`, whichever was given of a decay and its time constant, as in `beta=beta, tau=tau`."""
    (decay_name, decay), (time_name, time) = given.items()
    if time is None:
        return {decay_name: (float(decay) if isinstance(decay, Default) else decay, DECAY)}
    if not isinstance(decay, Default):
        raise TypeError(
            f"expected {decay_name} or {time_name}, but got both; {decay_name} = exp(-1 / {time_name})"
        )
    return {time_name: drawn(time_name, time, TIME, channels)}


def with_decays(constants: Mapping[str, Any], decays: Mapping[str, str]) -> dict[str, Any]:
    """Puts exp(-1 / tau) in the place of each time constant, under the name that `decays` has for it."""
    found = {}
    for name, value in constants.items():
        if name in decays:
            name, value = decays[name], (torch.exp if isinstance(value, Tensor) else math.exp)(-1 / value)
        found[name] = value
    return found


def for_each_neuron(surrogate: Surrogate, shape: tuple[int, ...], like: Tensor | None) -> Surrogate:
    """With a copy of each of its tensors as `[units]`, of the type and on the device of `like`."""

    def spread(owner: Surrogate, name: str, field: Tensor) -> Tensor:
        field = detached(owner, name, field)
        try:
            values = per_unit(f"the {name} of {type(owner).__name__}", field, shape)
        except ValueError:
            if type(owner).__module__ == Surrogate.__module__:
                raise
            return field  # A user's surrogate may hold any table, and then runs on the reference backend.
        values = values.repeat_interleave(math.prod(shape) // len(values))
        return values.to(torch.get_default_dtype()) if like is None else values.to(like)

    return map_tensors(surrogate, spread)


def per_unit(name: str, value: Tensor, shape: tuple[int, ...]) -> Tensor:
    """As `[channels]` or `[units]`, for a layer whose units have this shape."""
    channels, units = shape[0], math.prod(shape)
    if value.shape in ((channels,), (units,)):
        return value
    if value.shape in ((), (1,)):
        return value.expand(channels)
    if value.shape in (shape, (channels, *[1] * len(shape[1:]))):
        return value.flatten()
    others = f", {list(shape)} or [{units}]" if len(shape) > 1 else ""
    raise ValueError(
        f"expected {name} to be one number or of shape [{channels}]{others}, got {list(value.shape)}"
    )
