"""A cell with its weights and constants."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fewfire import engine
from fewfire._eager import eager
from fewfire._torch import forward_pre_hooks
from fewfire.cells import Cell, options
from fewfire.events import Events
from fewfire.nn import base
from fewfire.nn.base import Lengths, State
from fewfire.nn.constants import Learned, fixed, per_unit

_RESERVED = {"emitted", "seed", "step", "dropped", options.ACTIVITY}
_WEIGHT_HOOKS = BasePruningMethod, SpectralNorm, WeightNorm
_ASSUMED_RATE = 0.02  # The share of active inputs for which the initial weights are scaled.


class Layer(base.SequenceModule):
    """Runs any cell over time. The built-in neurons are this class with their own cell and constants.

    Args:
        cell: one step of the neuron.
        in_features: the input's width, or None to take `[T, B, gates * out_features]` currents.
        out_features: the number of neurons.
        recurrent: feeds each step's events back in, through `recurrent_weight`.
        bias: adds a learned current to each gate.
        dropout: in training, the share of output events to zero. The recurrence sees them all.
        cap: the most entries in a step's list. Spikes come first, and the excess is dropped at random
            and counted in `state["dropped"]`. This makes results inexact.
        track_activity: sums what each neuron emits in `state["activity"]`, for `rate_penalty`.
        constants: passed to the cell. Each is a number, a tensor or array of one value for each neuron,
            a `Learned`, a parameter, a surrogate or a setting, and is an attribute that can be reassigned.
    """

    input_weight: torch.nn.Parameter | None  # [in_features, gates * out_features]
    recurrent_weight: torch.nn.Parameter | None  # [out_features, gates * out_features]
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        cell: Cell,
        in_features: int | None,
        out_features: int,
        *,
        recurrent: bool = False,
        bias: bool = False,
        dropout: float = 0.0,
        cap: int | None = None,
        track_activity: bool = False,
        **constants: Any,
    ) -> None:
        super().__init__()
        if not isinstance(cell, Cell):
            raise TypeError(f"expected a fewfire.cells.Cell, got {cell!r}")
        if _RESERVED & set(cell.state):
            raise ValueError(f"expected the cell's state to avoid the names {sorted(_RESERVED)}")
        self.cell = cell
        self.in_features = None if in_features is None else base.check_size("in_features", in_features)
        self.out_features = base.check_size("out_features", out_features)
        self.dropout = base.check_dropout(dropout)
        self.cap = None if cap is None else base.check_size("cap", cap)
        self.track_activity = track_activity
        width = cell.gates * out_features
        for name, shape, wanted in [
            ("input_weight", (in_features, width), in_features is not None),
            ("recurrent_weight", (out_features, width), recurrent),
            ("bias", (width,), bias),
        ]:
            self.register_parameter(name, torch.nn.Parameter(torch.empty(shape)) if wanted else None)  # type: ignore[arg-type]
        self._constant_names = tuple(constants)
        for name, value in constants.items():
            if hasattr(self, name):
                raise ValueError(f"a constant cannot be named {name!r}, which the layer already uses")
            if isinstance(value, Tensor | np.ndarray) and not isinstance(value, torch.nn.Parameter):
                self.register_buffer(name, fixed(name, value))
            else:
                setattr(self, name, value)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws weights under which the potential's fluctuations reach the threshold."""
        current = self._firing_current(self.constants())
        for weight, gain in [(self.input_weight, 1.0), (self.recurrent_weight, 0.15)]:
            if weight is not None:
                weight.normal_(std=gain / math.sqrt(max(len(weight) * _ASSUMED_RATE, 0.6)))
                if len(weight) > 1:  # A net weight would keep a neuron always on or always off.
                    weight.sub_(weight.mean(0))
                weight.mul_(current)
        if self.bias is not None:
            self.bias.zero_()

    def _firing_current(self, constants: Mapping[str, Any]) -> Tensor | float:
        """The deviation of a white-noise current that makes this neuron fire now and then."""
        return 0.35

    def constants(self) -> dict[str, Any]:
        """The constants as the cell sees them, with the present values of the learned ones."""
        constants = {}
        for name in self._constant_names:
            value = getattr(self, name)
            if isinstance(value, Learned):
                value = value()
            elif isinstance(value, np.ndarray):  # Assigned in the place of a number.
                value = fixed(name, value).to(next(self.parameters(), torch.empty(0)))
            if isinstance(value, Tensor):
                value = per_unit(name, value, self.out_features)
            elif isinstance(value, numbers.Real) and not isinstance(value, bool):
                value = float(value)
            constants[name] = value
        return constants

    @eager
    def forward(
        self, x: Events | Tensor, state: State | None = None, *, lengths: Lengths = None
    ) -> tuple[Any, State]:
        """Returns the cell's events, or its dense output if it emits none, and the new state."""
        result, state = self._run(x, state, lengths)
        base.check_backward_hooks(self, result.events)
        return self._output(result, state, lengths), state

    @eager
    def trace(
        self, x: Events | Tensor, state: State | None = None, *, lengths: Lengths = None
    ) -> tuple[Any, State, State]:
        """As a call, but returns (output, traces, state), with each state variable as `[T, B, N]`."""
        for hook in forward_pre_hooks(self):  # Without these, the weights would be the last call's.
            if isinstance(hook, _WEIGHT_HOOKS):
                hook(self, (x,))
        result, state = self._run(x, state, lengths, traces=True)
        own = len(result.outputs) - len(self.cell.state)
        traces = dict(zip(self.cell.state, result.outputs[own:], strict=True))
        return self._output(result._replace(outputs=result.outputs[:own]), state, lengths), traces, state

    def _output(self, result: engine.Result, state: State, lengths: Lengths) -> Events | Tensor:
        if result.events is None and not result.outputs:
            raise ValueError("expected the cell to emit events or to return a dense output")
        return result.outputs[0] if result.events is None else result.events

    def _state_layout(self, batch: int, dtype: torch.dtype) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        dense, counter = ((batch, self.out_features), dtype), ((batch,), torch.int64)
        layout: dict[str, tuple[tuple[int, ...], torch.dtype]] = dict.fromkeys(self.cell.state, dense)
        if self.recurrent_weight is not None:
            layout["emitted"] = dense
        if self.track_activity:
            layout |= {options.ACTIVITY: dense, "step": counter}
        if self.dropout or self.cap is not None:
            layout |= {"seed": counter, "step": counter}
        if self.cap is not None:
            layout["dropped"] = ((batch, 2), torch.int64)
        return layout

    def _initial_state(self, x: Events | Tensor) -> State:
        layout, device = self._state_layout(x.shape[1], x.dtype), x.device
        state = {
            name: torch.zeros(*shape, dtype=dtype, device=device) for name, (shape, dtype) in layout.items()
        }
        if "seed" in state:
            state["seed"] = base.new_seeds(x.shape[1], device, self.training)
        return state

    def _check_state(self, state: Any, x: Events | Tensor) -> None:
        who, layout = type(self).__name__, self._state_layout(x.shape[1], x.dtype)
        if not isinstance(state, Mapping):
            raise TypeError(
                f"{who} expected its state as a dict of {list(layout)}, got {type(state).__name__}"
            )
        if "seed" in layout and base.EARLIER_STEPS in state:
            layout[base.EARLIER_STEPS] = layout["step"]
        if state.keys() != layout.keys():
            raise ValueError(f"{who} expected a state with the keys {list(layout)}, got {list(state)}")
        for name, (shape, dtype) in layout.items():
            base.check_state_tensor(who, name, state[name], shape, dtype, x.device)

    def _run(
        self, x: Events | Tensor, state: State | None, lengths: Lengths, traces: bool = False
    ) -> tuple[engine.Result, State]:
        constants = self.constants()
        input_weight, recurrent_weight, bias = self.input_weight, self.recurrent_weight, self.bias
        if bias is not None:
            constants |= {options.bias_name(g): part for g, part in enumerate(bias.chunk(self.cell.gates))}
        like = next(
            (t for t in (input_weight, recurrent_weight, *constants.values()) if torch.is_tensor(t)), None
        )
        x = base.check_input(
            type(self).__name__, x, self.in_features or self.cell.gates * self.out_features, like
        )
        lengths = base.check_lengths(lengths, x)
        if state is None:
            state, emitted = self._initial_state(x), None
        else:
            self._check_state(state, x)
            emitted = state.get("emitted")

        cell = options.extend(self.cell, bias=bias is not None, activity=self.track_activity, traces=traces)
        cap = None if self.cap is None else engine.Cap(self.cap, state["seed"], base.clock(state))
        cell_state = {name: state[name] for name in cell.state}
        call = engine.Call(
            cell, constants, x, cell_state, input_weight, recurrent_weight, emitted, lengths, cap
        )
        result = engine.run(call, self)

        if self.dropout and self.training:
            noise = (self.dropout, state["seed"], base.clock(state))
            if result.events is not None:
                result = result._replace(events=engine.dropout(result.events, *noise))
            else:
                result = result._replace(
                    outputs=(engine.dropout(result.outputs[0], *noise), *result.outputs[1:])
                )
        state = {**state, **result.state}
        if result.emitted is not None:
            state["emitted"] = result.emitted
        if result.dropped is not None:
            state["dropped"] = state["dropped"] + result.dropped
        if "step" in state:
            state["step"] = state["step"] + (len(x) if lengths is None else lengths)
        return result, state

    def extra_repr(self) -> str:
        settings = {name: getattr(self, name) for name in self._constant_names}
        settings = {
            name: value for name, value in settings.items() if not isinstance(value, Tensor | Learned)
        }
        extras = {"recurrent": self.recurrent_weight is not None, "bias": self.bias is not None}
        extras |= {name: getattr(self, name) for name in ("dropout", "cap", "track_activity")}
        settings |= {name: value for name, value in extras.items() if value}
        return ", ".join(
            [f"{self.in_features}, {self.out_features}", *(f"{k}={v!r}" for k, v in settings.items())]
        )
