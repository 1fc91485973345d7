"""The calling convention that all layers share, and the checks of its arguments."""

import math
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fewfire import engine
from fewfire._torch import has_backward_hooks, pytree
from fewfire.cells import ACTIVITY
from fewfire.events import Events

State = dict[str, Tensor]
Lengths = Tensor | Sequence[int] | None
Tree = TypeVar("Tree")

EARLIER_STEPS = "earlier_steps"  # Those before the last restart, in a state that draws random numbers.
REVERSE = "reverse"  # In a bidirectional layer's state, that of its other direction.
_ACTIVITIES = rf"{ACTIVITY}(_l\d+(_reverse)?)?"  # A Delta layer has one for each of its passes.
_READOUT_STATES = {"u", "total", "rounding", "step"}, {"u", "peak", "step"}, {"u", "total"}


class SequenceModule(torch.nn.Module):
    """The base of modules that are called as `y, state = module(x, state=None, *, lengths=None)`.

    `Sequential` passes state and lengths to these, and treats any other module as acting on each step alone.
    Subclass it for a module of your own that has state, or that holds layers.

    Example:
        >>> class Residual(ff.nn.SequenceModule):
        ...     def __init__(self, width):
        ...         super().__init__()
        ...         self.block = ff.nn.LIF(width, width)
        ...
        ...     def forward(self, x, state=None, *, lengths=None):
        ...         y, state = self.block(x, state, lengths=lengths)
        ...         return x + y, state
        >>> y, state = ff.nn.Sequential(ff.nn.LIF(8, 16), Residual(16))(torch.rand(5, 2, 8))
    """

    @property
    def reduces_time(self) -> bool:
        """Whether the output is a `[B, N]` summary of all steps so far, rather than `[T, B, N]`."""
        return False

    def initial_state(self, batch: int) -> Any:
        """Makes the state that a call begins with, in new tensors to change or to learn.

        It holds no seeds, so each call from it still draws its own dropout and noise.

        Args:
            batch: The number of samples.

        Returns:
            The state, in the form that a call returns. A module of your own gives None, unless it overrides
            this.

        Example:
            >>> model = ff.nn.Sequential(ff.nn.LIF(8, 16), ff.nn.Readout(16, 3))
            >>> state = model.initial_state(2)
            >>> state[0]["u"] += 0.5
            >>> logits, state = model(torch.rand(5, 2, 8), state)
        """
        return None


def detach(state: Tree, *, restart: bool = False) -> Tree:
    """Cuts the history off a state, for truncated backpropagation through time.

    Args:
        state: The state of any layer or model.
        restart: Whether to start the readout's reduction and the penalties' totals afresh, while the neurons
            keep their state. Otherwise those cover every step since the state began, so each new chunk counts
            for less in them.

    Returns:
        A state of the same form, without history.

    Example:
        >>> model, state = ff.nn.Sequential(ff.nn.LIF(8, 16), ff.nn.Readout(16, 3)), None
        >>> for chunk in torch.rand(10, 2, 8).split(5):
        ...     logits, state = model(chunk, state)
        ...     logits.sum().backward()
        ...     state = ff.nn.detach(state, restart=True)
    """
    state = pytree.tree_map_only(Tensor, Tensor.detach, state)
    if restart:
        _restart(state)
    return state


def _restart(part: Any) -> None:
    """Changes the dicts of a state in place, and none of its tensors."""
    if isinstance(memory := getattr(part, "memory", None), dict):  # That of a Delta layer.
        part = memory
    if isinstance(part, dict):
        totals = ["step", "dropped", *(name for name in part if re.fullmatch(_ACTIVITIES, str(name)))]
        if part.keys() in _READOUT_STATES:
            totals += "total", "rounding"
            if "peak" in part:
                part["peak"] = torch.full_like(part["peak"], torch.finfo(part["peak"].dtype).min)
        elif len(totals) == 2 and "seed" not in part:  # It counts nothing of ours, whatever its keys.
            totals = []
        if "seed" in part and "step" in part:
            part[EARLIER_STEPS] = clock(part)
        part |= {name: torch.zeros_like(part[name]) for name in totals if name in part}
    if isinstance(part, dict | tuple | list):
        for inner in part.values() if isinstance(part, dict) else part:
            _restart(inner)


def clock(state: Mapping[str, Tensor]) -> Tensor:
    """The steps that each sample has ever taken. They key its random numbers, so a restart repeats none."""
    return state["step"] + state[EARLIER_STEPS] if EARLIER_STEPS in state else state["step"]


def check_backward_hooks(module: torch.nn.Module, y: Any) -> None:
    """Torch attaches them to the tensors that a module returns, so on events they would never fire."""
    if has_backward_hooks(module) and isinstance(y, Events) and y.requires_grad:
        raise NotImplementedError(
            f"a backward hook on {type(module).__name__} would never fire, because it returns Events. Put a "
            "torch.nn.Identity() after the layer in a Sequential and hook that: it sees the dense gradient"
        )


def parts_of(state: Any, wanted: Callable[[Any], bool]) -> Iterator[Any]:
    """The wanted parts of a model's state, however deeply it is nested."""
    if wanted(state):
        yield state
    elif isinstance(state, Mapping | tuple | list):
        for part in state.values() if isinstance(state, Mapping) else state:
            yield from parts_of(part, wanted)


def check_size(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"expected {name} to be a positive integer, got {value!r}")
    if not 0 < int(value) < 2**31:
        raise ValueError(f"expected {name} to be a positive integer below 2**31, got {value!r}")
    return int(value)


def check_dropout(p: float) -> float:
    if not 0 <= p < 1:
        raise ValueError(f"expected dropout from 0 up to, but not including, 1, got {p!r}")
    return p


def flattened(who: str, x: Any, shape: tuple[int, ...]) -> Any:
    """A module that reads a map of this shape also takes it as a tensor with those axes."""
    if len(shape) == 1 or not isinstance(x, Events | Tensor) or x.shape[2:] == (units := math.prod(shape),):
        return x
    if x.shape[2:] != shape:
        raise ValueError(
            f"{who} expected input of shape [steps, batch, {', '.join(map(str, shape))}], or flat as "
            f"[steps, batch, {units}], got {list(x.shape)}"
        )
    return x.flatten(2)


def check_input(who: str, x: Any, width: int, like: Tensor | None) -> Events | Tensor:
    """Returns x as `[T, B, width]` floats of the type of `like`, a tensor of the layer's."""
    if not isinstance(x, Events | Tensor):
        hint = (
            "; a layer returns (output, state), so pass on the output alone" if isinstance(x, tuple) else ""
        )
        raise TypeError(f"{who} expected Events or a tensor, got {type(x).__name__}{hint}")
    if isinstance(x, Tensor) and x.layout != torch.strided:
        raise TypeError(f"{who} expected Events or a dense tensor, got a tensor in {x.layout}")
    if len(x.shape) != 3 or x.shape[2] != width:
        raise ValueError(f"{who} expected input of shape [steps, batch, {width}], got {list(x.shape)}")
    if like is not None and x.device != like.device:
        raise ValueError(f"{who} expected input on its own device, {like.device}, got input on {x.device}")
    if x.dtype == (torch.float32 if like is None else like.dtype):
        return x
    counts = not (x.dtype.is_floating_point or x.dtype.is_complex)
    if counts or (x.dtype.itemsize == 2 and torch.is_autocast_enabled(x.device.type)):
        return x.to(torch.get_default_dtype() if like is None else like.dtype)
    if like is None and x.dtype.is_floating_point:
        return x
    expected = "real numbers" if like is None else like.dtype
    raise TypeError(f"{who} expected input of type {expected}, got {x.dtype}; convert one of them with .to()")


def check_lengths(lengths: Lengths, x: Events | Tensor) -> Tensor | None:
    if lengths is None:
        return None
    steps, batch, _ = x.shape
    lengths = lengths if isinstance(lengths, Tensor) else torch.as_tensor(lengths, device="cpu")
    if batch and (lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool):
        raise TypeError(f"expected lengths to be integers, got {lengths.dtype}")
    if lengths.shape != (batch,):
        raise ValueError(
            f"expected lengths of shape [{batch}], one for each sample, got {list(lengths.shape)}"
        )
    lengths = engine.on_host(lengths).long()
    shortest, longest = map(int, lengths.aminmax()) if batch else (0, 0)
    if shortest < 0 or longest > steps:
        raise ValueError(
            f"expected lengths from 0 to the {steps} steps of this call, "
            f"got {shortest if shortest < 0 else longest}"
        )
    return engine.to_device(lengths, x.device)


def check_state(
    who: str, given: Any, layout: Mapping[str, tuple[tuple[int, ...], torch.dtype]], device: torch.device
) -> State:
    """The tensors of a layer's state, which may be partial. One row of floats stands for all samples."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{who} expected its state as a dict of {list(layout)}, got {type(given).__name__}")
    if "seed" in layout and EARLIER_STEPS in given:
        layout = {**layout, EARLIER_STEPS: layout["step"]}
    if not given.keys() <= layout.keys():
        raise ValueError(f"{who} expected a state with keys among {list(layout)}, got {list(given)}")
    state = {}
    for name, (shape, dtype) in layout.items():
        if (value := given.get(name)) is not None:
            if isinstance(value, Tensor) and value.dim() < len(shape) and dtype.is_floating_point:
                value = value.expand(shape) if value.shape == shape[1:] else value
            check_state_tensor(who, name, value, shape, dtype, device)
            state[name] = value
    return state


def check_state_tensor(
    who: str, name: str, value: Any, shape: Sequence[int], dtype: Any, device: Any
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{who} expected state {name!r} to be a tensor, got {type(value).__name__}")
    if value.shape != shape:
        raise ValueError(f"{who} expected state {name!r} of shape {list(shape)}, got {list(value.shape)}")
    if value.dtype != dtype:
        raise TypeError(f"{who} expected state {name!r} of type {dtype}, got {value.dtype}")
    if value.device != device:
        raise ValueError(f"{who} expected state {name!r} on {device}, got it on {value.device}")


def new_seeds(batch: int, device: torch.device, training: bool) -> Tensor:
    """Drawn from torch's generator in training. Zero in evaluation, whose results must be repeatable."""
    if not training:
        return torch.zeros(batch, dtype=torch.int64, device=device)
    return engine.to_device(torch.randint(2**62, (batch,), device="cpu"), device)
