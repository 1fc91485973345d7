"""A cell with its connections and constants."""

import functools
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
from fewfire.connections import Connection, Matrix
from fewfire.events import Events
from fewfire.nn import base
from fewfire.nn.base import Lengths, State
from fewfire.nn.constants import Learned, fixed, per_unit

_RESERVED = {"emitted", "seed", "step", "dropped", options.ACTIVITY}
_PLAIN = float, str
_WEIGHT_HOOKS = BasePruningMethod, SpectralNorm, WeightNorm
# Initial weights are scaled for this share of active sources, and for no fewer than so many of them.
_ASSUMED_RATE, _FEWEST_ACTIVE = 0.02, 0.6
_GAINS = {"input": 1.0, "recurrent": 0.15}  # A weak recurrence leaves the initial activity to the input.
_matrix = functools.cache(Matrix)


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
    _connections: Mapping[str, Connection] = {}  # By role, where it is not a plain matrix.

    def __init__(
        self,
        cell: Cell,
        in_features: int | Connection | None,
        out_features: int,
        *,
        recurrent: bool | Connection = False,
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
        given = {"input": in_features, "recurrent": recurrent}
        self._connections = {role: each for role, each in given.items() if isinstance(each, Connection)}
        sources = in_features.sources if isinstance(in_features, Connection) else in_features
        self.in_features = None if sources is None else base.check_size("in_features", sources)
        self.out_features = base.check_size("out_features", out_features)
        self.dropout = base.check_dropout(dropout)
        self.cap = None if cap is None else base.check_size("cap", cap)
        self.track_activity = track_activity
        width = cell.gates * out_features
        if isinstance(recurrent, Connection) and recurrent.sources != out_features:
            raise ValueError(f"expected a recurrent connection from {out_features} units, got {recurrent}")
        for role, wanted in [("input", in_features is not None), ("recurrent", recurrent)]:
            self.register_parameter(f"{role}_weight", None)
            for name, shape in self._connection(role).parameters(width).items() if wanted else ():
                self.register_parameter(f"{role}_{name}", torch.nn.Parameter(torch.empty(shape)))
        self.register_parameter("bias", torch.nn.Parameter(torch.empty(width)) if bias else None)
        self._constant_names = tuple(constants)
        for name, value in constants.items():
            if hasattr(self, name):
                raise ValueError(f"a constant cannot be named {name!r}, which the layer already uses")
            if isinstance(value, Tensor | np.ndarray) and not isinstance(value, torch.nn.Parameter):
                self.register_buffer(name, fixed(name, value))
            else:
                setattr(self, name, value)
        self.reset_parameters()

    def _connection(self, role: str) -> Connection:
        inputs = self.in_features or self.cell.gates * self.out_features
        return self._connections.get(role) or _matrix(inputs if role == "input" else self.out_features)

    def _synapses(self, role: str) -> engine.Synapses | None:
        if (weight := getattr(self, role + "_weight")) is None:
            return None
        connection, parameters = self._connection(role), {"weight": weight}
        if role in self._connections:
            names = connection.parameters(self.cell.gates * self.out_features).keys() - parameters.keys()
            parameters |= {name: getattr(self, f"{role}_{name}") for name in sorted(names)}
        return engine.Synapses(connection, parameters)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        width = self.cell.gates * self.out_features
        for role in _GAINS:
            if (synapses := self._synapses(role)) is not None:
                connection, parameters = synapses
                connection.initialise(parameters, width)
                # A shard's matrix has more rows than the shard has units, so it is asked itself.
                fan_in = connection.fan_in(width) if role in self._connections else len(parameters["weight"])
                self._draw_weight(role, parameters["weight"], fan_in)
        if self.bias is not None:
            self.bias.zero_()

    def _draw_weight(self, role: str, weight: Tensor, fan_in: float) -> None:
        """Under these weights, the potential's fluctuations reach the threshold."""
        weight.normal_(std=_GAINS[role] / math.sqrt(max(fan_in * _ASSUMED_RATE, _FEWEST_ACTIVE)))
        self._connection(role).balance(weight, self._firing_current(self.constants()))

    def _firing_current(self, constants: Mapping[str, Any]) -> Tensor | float:
        """The deviation of a white-noise current that makes this neuron fire now and then."""
        return 0.35

    def constants(self) -> dict[str, Any]:
        """The constants as the cell sees them, with the present values of the learned ones."""
        constants = {}
        for name in self._constant_names:
            value = getattr(self, name)
            if type(value) in _PLAIN:
                constants[name] = value
                continue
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
        call, state = self._prepare(x, state, lengths)
        result = engine.run(call)
        base.check_backward_hooks(self, result.events)
        state = self._finish(call, result, state, len(x))
        return self._output(call, result, state, len(x)), state

    @eager
    def trace(
        self, x: Events | Tensor, state: State | None = None, *, lengths: Lengths = None
    ) -> tuple[Any, State, State]:
        """As a call, but returns (output, traces, state), with each state variable as `[T, B, N]`."""
        for hook in forward_pre_hooks(self):  # Without these, the weights would be the last call's.
            if isinstance(hook, _WEIGHT_HOOKS):
                hook(self, (x,))
        call, state = self._prepare(x, state, lengths, traces=True)
        result = engine.run(call)
        state = self._finish(call, result, state, len(x))
        own = len(result.outputs) - len(self.cell.state)
        traces = dict(zip(self.cell.state, result.outputs[own:], strict=True))
        return self._output(call, result._replace(outputs=result.outputs[:own]), state, len(x)), traces, state

    def _output(self, call: engine.Call, result: engine.Result, state: State, steps: int) -> Events | Tensor:
        return result.output()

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
        for role, connection in self._connections.items():
            shapes = connection.state(self.cell.gates * self.out_features)
            layout |= {f"{role}_{name}": ((batch, *shape), dtype) for name, shape in shapes.items()}
        return layout

    def _initial_state(self, x: Events | Tensor) -> dict[str, Any]:
        """None stands for zeros, which the engine need not be given."""
        batch = x.shape[1]
        state: dict[str, Any] = dict.fromkeys(self._state_layout(batch, x.dtype))
        if "seed" in state:
            state["seed"] = base.new_seeds(batch, x.device, self.training)
            state["step"] = torch.zeros_like(state["seed"])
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

    def _prepare(
        self, x: Events | Tensor, state: Any, lengths: Lengths, traces: bool = False, follows: bool = False
    ) -> tuple[engine.Call, dict[str, Any]]:
        """Checks the arguments, and returns the call for the engine and the state that it starts from.

        If this layer `follows` another in a stack, x and the lengths are those of the stack's first call.
        """
        constants, bias, gates = self.constants(), self.bias, self.cell.gates
        input, recurrent = self._synapses("input"), self._synapses("recurrent")
        if bias is not None:
            parts = bias.chunk(gates) if gates > 1 else [bias]
            constants |= {options.bias_name(gate): part for gate, part in enumerate(parts)}
        if synapses := input or recurrent:
            like: Tensor | None = synapses.parameters["weight"]
        else:
            like = next(filter(torch.is_tensor, constants.values()), None)
        sources = x.shape[2] if follows else self.in_features or gates * self.out_features
        x = base.check_input(type(self).__name__, x, sources, like)
        checked: Any = lengths if follows else base.check_lengths(lengths, x)
        if state is None:
            state = self._initial_state(x)
        else:
            self._check_state(state, x)

        cell = options.extend(self.cell, bias=bias is not None, activity=self.track_activity, traces=traces)
        cap = dropout = None
        if self.cap is not None:
            cap = engine.Cap(self.cap, state["seed"], base.clock(state))
        if self.dropout and self.training:
            dropout = engine.Dropout.of(self.dropout, state["seed"], base.clock(state))
        operands = None if follows else x, state, input, recurrent, state.get("emitted"), checked
        return engine.Call(cell, constants, self.out_features, *operands, cap, dropout, owner=self), state

    def _finish(
        self, call: engine.Call, result: engine.Result, state: Mapping[str, Any], steps: int
    ) -> State:
        """The state after the call."""
        new = {**state, **result.state}
        if result.emitted is not None:
            new["emitted"] = result.emitted
        if result.dropped is not None:
            new["dropped"] = result.dropped if state["dropped"] is None else state["dropped"] + result.dropped
        if "step" in state:
            if state["step"] is not None:
                new["step"] = state["step"] + (steps if call.lengths is None else call.lengths)
            elif call.lengths is not None:
                new["step"] = call.lengths.clone()
            else:
                like = next(iter(result.state.values()))
                new["step"] = torch.full(like.shape[:1], steps, dtype=torch.int64, device=like.device)
        return new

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
