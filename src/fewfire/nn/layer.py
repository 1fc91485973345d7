"""A cell with its connections and constants."""

import copy
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewfire import engine
from fewfire._eager import eager
from fewfire.cells import Cell, options
from fewfire.connections import Connection, Matrix, Shape
from fewfire.events import Events
from fewfire.nn import base, directions
from fewfire.nn.base import REVERSE, Lengths, State
from fewfire.nn.constants import Learned, fixed, for_each_neuron, per_unit, with_decays
from fewfire.nn.norm import Norm
from fewfire.nn.traces import deliver, probes_for, run_weight_hooks
from fewfire.surrogate import Surrogate, tensors_of

_RESERVED = {"emitted", "seed", "step", "dropped", options.ACTIVITY}
_OF_BOTH_DIRECTIONS = "cell", "dropout", "cap", "track_activity"
_PLAIN = float, str
_NOT_GIVEN: Any = object()
# Initial weights are scaled for this share of active sources, and for no fewer than so many of them.
_ASSUMED_RATE, _FEWEST_ACTIVE = 0.02, 0.6
_GAINS = {"input": 1.0, "recurrent": 0.15}  # A weak recurrence leaves the initial activity to the input.
_matrix = functools.cache(Matrix)


def shape_of(in_features: Any, size: Any, recurrent: Any = False) -> Shape:
    """Of the units of a layer with these arguments. With a convolution, its size counts channels."""
    size = base.check_size("out_features", size)
    shape = in_features.out_shape(size) if isinstance(in_features, Connection) else (size,)
    if not isinstance(recurrent, Connection):
        return shape
    own = recurrent.in_shape
    if len(shape) == 1 and size in (own[0], recurrent.sources):
        shape = own
    if recurrent.sources != math.prod(shape) or (len(own) > 1 and own != shape):
        wanted = f"the shape {shape}" if len(shape) > 1 else f"{size} units"
        raise ValueError(f"expected a recurrent connection from {wanted}, got {recurrent}")
    if len(own) > 1 and recurrent.out_shape(own[0]) != own:
        raise ValueError(f"expected a recurrence to keep the shape {own}, got {recurrent.out_shape(own[0])}")
    return shape


class Layer(base.SequenceModule):
    """Runs any cell over time. The built-in neurons are this class with their own cell and constants.

    Weights are `[in, out]`, unlike a `Linear`'s, so torch's initialisers would take the wrong fan-in. Give
    them the transpose, as in `torch.nn.init.kaiming_normal_(layer.input_weight.T)`. A convolution's weight
    has torch's own layout, and needs no transpose.

    Args:
        cell: One step of the neuron, as a `fewfire.cells.Cell`.
        in_features: The width of the input, or one of `fewfire.connections`. With None the layer has no input
            weights, and takes `[T, B, gates * out_features]` currents.
        out_features: The number of neurons, or with a convolution the number of channels. The attribute of
            this name always counts neurons.
        recurrent: Feeds each step's events back in, through `recurrent_weight`. It may be a connection. True
            is a matrix, or after a convolution one with a kernel of 3.
        bias: Adds a learned current to each gate and channel.
        norm: "batch" normalises each channel of the input currents, before the bias and the recurrence. By
            default there is no norm.
        dropout: In training, the share of output events to zero. The rest are scaled up, and the recurrence
            sees them all.
        cap: The most entries in a step's list. Spikes come first, and the excess is dropped at random and
            counted in `state["dropped"]`. This makes results inexact.
        track_activity: Sums what each neuron emits in `state["activity"]`, for `rate_penalty`.
        bidirectional: Adds `reverse`, a layer with its own weights and constants that reads each sample from
            its end. Its events follow this layer's as further units, so `out_shape` has twice the channels.
            Its state is `state["reverse"]`. Assigning a constant or a surrogate sets it for both.
        **constants: What the cell reads. Each is a number, a tensor or array of one value for each channel or
            neuron, a `Learned`, a parameter, a surrogate or a setting. Each becomes an attribute that can be
            assigned anew.

    Attributes:
        input_weight: `[in_features, gates * out_features]`, or None.
        recurrent_weight: `[out_features, gates * out_features]`, or None.
        out_shape: How the units lie, such as `(channels, height, width)` after a convolution.

    Example:
        >>> def integrate(state, currents, p):
        ...     u = state.u + currents.total()
        ...     spike = ff.cells.fire(u - p.threshold, p.surrogate)
        ...     return ff.cells.Step({"u": u * (1 - spike.value.detach())}, spike)
        >>> cell = ff.cells.Cell(integrate, state=("u",))
        >>> layer = ff.nn.Layer(cell, 8, 16, threshold=1.0, surrogate=ff.surrogate.Boxcar())
        >>> spikes, state = layer(torch.rand(5, 2, 8), lengths=[5, 3])
        >>> spikes.shape, state["u"].shape
        (torch.Size([5, 2, 16]), torch.Size([2, 16]))
        >>> layer.reset_parameters()
    """

    input_weight: torch.nn.Parameter | None  # [in_features, gates * out_features]
    recurrent_weight: torch.nn.Parameter | None  # [out_features, gates * out_features]
    bias: torch.nn.Parameter | None
    _connections: Mapping[str, Connection] = {}  # By role, where it is not a plain matrix.
    _map_shape: Shape = ()  # Of its units, if they have more than one axis.
    _has_norm = False
    _is_built = True
    bidirectional = False
    reverse: "Layer"  # The other direction, if it is bidirectional.
    _decays: Mapping[str, str] = {}  # The names under which the cell reads time constants, as decays.
    _quiet_cell: Cell | None = None  # A built-in one, which is known to draw no noise.
    # The cell and settings that were last tried, and whether they drew noise.
    _tried: tuple[Any, bool] = None, False

    def __init__(
        self,
        cell: Cell,
        in_features: int | Connection | None,
        out_features: int,
        *,
        recurrent: bool | Connection = False,
        bias: bool = False,
        norm: str | None = _NOT_GIVEN,
        dropout: float = 0.0,
        cap: int | None = None,
        track_activity: bool = False,
        bidirectional: bool = False,
        **constants: Any,
    ) -> None:
        super().__init__()
        self._is_built = False
        if not isinstance(cell, Cell):
            raise TypeError(f"expected a fewfire.cells.Cell, got {cell!r}")
        if _RESERVED & set(cell.state):
            raise ValueError(f"expected the cell's state to avoid the names {sorted(_RESERVED)}")
        self.cell = cell
        shape = shape_of(in_features, out_features, recurrent)
        if recurrent and isinstance(in_features, Connection) and not isinstance(recurrent, Connection):
            recurrent = in_features.recurrence(shape[0]) or True
        given = {"input": in_features, "recurrent": recurrent}
        self._connections = {role: each for role, each in given.items() if isinstance(each, Connection)}
        sources = in_features.sources if isinstance(in_features, Connection) else in_features
        self.in_features = None if sources is None else base.check_size("in_features", sources)
        self.out_features = base.check_size("out_features", math.prod(shape))
        self._map_shape = shape if len(shape) > 1 else ()
        self.dropout = base.check_dropout(dropout)
        self.cap = None if cap is None else base.check_size("cap", cap)
        self.track_activity = track_activity
        width, channels = cell.gates * self.out_features, cell.gates * shape[0]
        for role, wanted in [("input", in_features is not None), ("recurrent", recurrent)]:
            self.register_parameter(f"{role}_weight", None)
            for name, size in self._connection(role).parameters(width).items() if wanted else ():
                self.register_parameter(f"{role}_{name}", torch.nn.Parameter(torch.empty(size)))
            for name, value in self._connection(role).buffers().items():
                self.register_buffer(f"{role}_{name}", torch.tensor(value))
        self.register_parameter("bias", torch.nn.Parameter(torch.empty(channels)) if bias else None)
        if isinstance(norm, str) and norm == "batch":
            self.norm, self._has_norm = Norm(channels), True
        elif norm is not _NOT_GIVEN:  # A user's cell may have a constant of this name.
            constants["norm"] = norm
        self._constant_names = tuple(constants)
        for name, value in constants.items():
            if hasattr(self, name):
                raise ValueError(f"a constant cannot be named {name!r}, which the layer already uses")
            if isinstance(value, Tensor | np.ndarray) and not isinstance(value, torch.nn.Parameter):
                self.register_buffer(name, fixed(name, value))
            else:
                setattr(self, name, value)
        self._is_built = True
        if bidirectional:
            # A surrogate's tensors stay shared, so that a change in place reaches both directions.
            shared = {
                id(each): each for each in (cell, *constants.values()) if isinstance(each, Cell | Surrogate)
            }
            self.reverse = copy.deepcopy(self, shared)
            self.bidirectional = True
        self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        constants = vars(self).get("_constant_names", ())
        for time, decay in self._decays.items():
            for wrong, right in (time, decay), (decay, time):
                if name == wrong and right in constants and name not in constants:
                    raise AttributeError(
                        f"this {type(self).__name__} was given {right}, so assigning {name} does nothing; "
                        f"assign {right}, where {decay} = exp(-1 / {time})"
                    )
        super().__setattr__(name, value)
        if self.bidirectional and (name in constants or name in _OF_BOTH_DIRECTIONS):
            setattr(self.reverse, name, value)

    def __getattr__(self, name: str) -> Any:
        """These are no properties, so that a cell's constant may have one of their names."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in _DERIVED or not self._is_built:
                raise
        return _DERIVED[name](self)

    @property
    def _shape(self) -> Shape:
        return self._map_shape or (self.out_features,)

    @property
    def _out_shape(self) -> Shape:
        return (2 * self._shape[0], *self._shape[1:]) if self.bidirectional else self._shape

    def _connection(self, role: str) -> Connection:
        inputs = self.in_features or self.cell.gates * self.out_features
        return self._connections.get(role) or _matrix(inputs if role == "input" else self.out_features)

    def _synapses(self, role: str) -> engine.Synapses | None:
        if (weight := getattr(self, role + "_weight")) is None:
            return None
        connection, parameters = self._connection(role), {"weight": weight}
        if role in self._connections:
            names = {*connection.parameters(self.cell.gates * self.out_features), *connection.buffers()}
            parameters |= {name: getattr(self, f"{role}_{name}") for name in sorted(names - {"weight"})}
        return engine.Synapses(connection, parameters)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the weights and any delays anew, and resets the bias and the norm. The constants stay."""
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
        if self._has_norm:
            self.norm.reset_parameters()
        if self.bidirectional:
            self.reverse.reset_parameters()

    def _draw_weight(self, role: str, weight: Tensor, fan_in: float) -> None:
        """Under these weights, the potential's fluctuations reach the threshold."""
        weight.normal_(std=_GAINS[role] / math.sqrt(max(fan_in * _ASSUMED_RATE, _FEWEST_ACTIVE)))
        connection, constants = self._connection(role), self.constants()
        size = self._shape[0] if len(connection.out_shape(1)) > 1 else self.out_features
        for name, value in constants.items():  # A convolution's weights are for a whole channel.
            if isinstance(value, Tensor) and len(value) != size:
                by_channel = value.view(self._shape[0], -1).mean(1)
                constants[name] = by_channel.repeat_interleave(size // len(by_channel))
        connection.balance(weight, self._firing_current(constants))

    def _firing_current(self, constants: Mapping[str, Any]) -> Tensor | float:
        """The deviation of a white-noise current that makes this neuron fire now and then."""
        return 0.35

    def constants(self) -> dict[str, Any]:
        """Gives the constants as the cell sees them, with the present values of the learned ones.

        Returns:
            The constants by name. A tensor is `[out_features]`, or `[channels]` if it is the same throughout
            each channel of a map. A time constant appears as its decay.

        Example:
            >>> ff.nn.LIF(8, 16, learn="beta").constants()["beta"].shape
            torch.Size([16])
        """
        constants, has_times = {}, False
        for name in self._constant_names:
            has_times = has_times or name in self._decays
            value = getattr(self, name)
            if type(value) in _PLAIN:
                constants[name] = value
                continue
            if isinstance(value, Surrogate):
                if next(tensors_of(value), None) is not None:
                    value = for_each_neuron(value, self._shape, self._like())
            elif isinstance(value, Learned):
                value = value()
            elif isinstance(value, np.ndarray):  # Assigned in the place of a number.
                value = fixed(name, value).to(next(self.parameters(), torch.empty(0)))
            if isinstance(value, Tensor):
                value = per_unit(name, value, self._shape)
            elif isinstance(value, numbers.Real) and not isinstance(value, bool):
                value = float(value)
            constants[name] = value
        return with_decays(constants, self._decays) if has_times else constants

    def _draws(self, constants: Mapping[str, Any]) -> bool:
        """Whether the cell draws noise, which may depend on the settings that it branches on."""
        if self.cell is self._quiet_cell:
            return False
        key = self.cell, [value for value in constants.values() if isinstance(value, str | int | None)]
        if key != self._tried[0]:
            like = self._like(torch.empty(0)).new_zeros(1, self.out_features)
            self._tried = key, engine.draws_noise(self.cell, constants, like)
        return self._tried[1]

    def _like(self, default: Any = None) -> Any:
        """A tensor of the type and on the device that it computes with, if it has any."""
        for name in ("input_weight", "recurrent_weight", *self._constant_names):
            if isinstance(value := getattr(self, name), Tensor | Learned):
                return value.raw if isinstance(value, Learned) else value
        return default

    def initial_state(self, batch: int) -> dict[str, Any]:
        """Makes the state that a call begins with, as `SequenceModule.initial_state` does.

        Args:
            batch: The number of samples.

        Returns:
            A dict of new `[batch, ...]` tensors.

        Example:
            >>> ff.nn.LIF(8, 16).initial_state(2)["u"].shape
            torch.Size([2, 16])
        """
        x = self._like(torch.empty(0)).new_empty(0, base.check_size("batch", batch), 0)
        self._draws(self.constants())  # The layout depends on the answer.
        defaults, state = self._initial_state(x), {}
        for name, (shape, dtype) in self._state_layout(batch, x.dtype).items():
            if name != "seed":
                start = defaults[name]
                state[name] = (
                    x.new_zeros(shape, dtype=dtype) if start is None else start.expand(shape).clone()
                )
        return {**state, REVERSE: self.reverse.initial_state(batch)} if self.bidirectional else state

    @eager
    def forward(
        self, x: Events | Tensor, state: State | None = None, *, lengths: Lengths = None
    ) -> tuple[Any, State]:
        """Runs the layer over a sequence, or over the next piece of one.

        Args:
            x: `Events` or a tensor of `[T, B, in_features]`. A convolution also takes a tensor with the axes
                of its map, such as `[T, B, channels, height, width]`.
            state: What an earlier call returned, or any part of it. What it lacks starts at zero, and one
                row, `[N]`, stands for all samples.
            lengths: The steps that each sample has in this call, as `[B]` integers from 0 to T. Past its
                length a sample emits nothing, and its state stands still.

        Returns:
            The output and the new state. The output is the cell's `Events`, `[T, B, out_features]`, or its
            dense output if it emits none. The state is a dict of `[B, ...]` tensors.
        """
        if self.bidirectional:
            return directions.forward(self, self._checked_input(x, self._like()), state, lengths)
        return self._forward(x, state, lengths)

    def _forward(self, x: Events | Tensor, state: Any, lengths: Lengths) -> tuple[Any, State]:
        call, state = self._prepare(x, state, lengths)
        result = engine.run(call)
        base.check_backward_hooks(self, result.events)
        state = self._finish(call, result, state, len(x))
        return self._output(call, result, state, len(x)), state

    @eager
    def trace(
        self,
        x: Events | Tensor,
        state: State | None = None,
        *,
        lengths: Lengths = None,
        gradients: bool = False,
    ) -> tuple[Any, State, State]:
        """Runs the layer as a call does, and also returns each state variable at every step.

        Args:
            x: The input, as in `forward`.
            state: The state to start from.
            lengths: The steps that each sample has in this call, as `[B]` integers from 0 to T.
            gradients: Whether a backward pass leaves in each trace's `grad` all of the gradient that reached
                that variable at each step.

        Returns:
            The output, the traces and the new state. The traces are `[T, B, N]` tensors by name, and a loss
            may use them.

        Example:
            >>> spikes, traces, state = ff.nn.LIF(8, 16).trace(torch.rand(5, 2, 8), gradients=True)
            >>> spikes[-1].sum().backward()
            >>> traces["u"].grad.shape
            torch.Size([5, 2, 16])
        """
        x = self._checked_input(x, self._like())
        probes = probes_for(self.cell.state, x, math.prod(self._out_shape)) if gradients else {}
        run = directions.trace if self.bidirectional else Layer._trace
        y, traces, state = run(self, x, state, lengths, list(probes.values()))
        deliver(probes, traces)
        return y, traces, state

    def _trace(
        self, x: Events | Tensor, state: Any, lengths: Lengths, probes: Sequence[Tensor]
    ) -> tuple[Any, State, State]:
        run_weight_hooks(self, x)
        call, state = self._prepare(x, state, lengths, traces=True)
        result = engine.run(call._replace(probes=tuple(probes)))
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
        if self.dropout or self.cap is not None or self._tried[1]:
            layout |= {"seed": counter, "step": counter}
        if self.cap is not None:
            layout["dropped"] = ((batch, 2), torch.int64)
        for role, connection in self._connections.items():
            shapes = connection.state(self.cell.gates * self.out_features)
            layout |= {f"{role}_{name}": ((batch, *shape), dtype) for name, shape in shapes.items()}
        return layout

    def _initial_state(self, x: Events | Tensor) -> dict[str, Any]:
        """None stands for zeros, which the engine need not be given."""
        return dict.fromkeys(self._state_layout(x.shape[1], x.dtype))

    def _checked_state(self, given: Any, x: Events | Tensor) -> dict[str, Any]:
        """With the defaults for what it lacks."""
        layout = self._state_layout(x.shape[1], x.dtype)
        state = base.check_state(type(self).__name__, given, layout, x.device)
        return state if layout.keys() <= state.keys() else self._initial_state(x) | state

    def _checked_input(self, x: Any, like: Tensor | None) -> Events | Tensor:
        who = type(self).__name__
        if self._connections:
            x = base.flattened(who, x, self._connection("input").in_shape)
        return base.check_input(who, x, self.in_features or self.cell.gates * self.out_features, like)

    def _start(self, given: Any, x: Events | Tensor, draws: bool) -> dict[str, Any]:
        """Noise is drawn anew in evaluation too, as torch's own is."""
        state = self._initial_state(x) if given is None else self._checked_state(given, x)
        if "seed" in state:
            if state["seed"] is None:
                state["seed"] = base.new_seeds(x.shape[1], x.device, self.training or draws)
            if state["step"] is None:
                state["step"] = torch.zeros_like(state["seed"])
        return state

    def _prepare(
        self, x: Events | Tensor, state: Any, lengths: Lengths, traces: bool = False, follows: bool = False
    ) -> tuple[engine.Call, dict[str, Any]]:
        """Checks the arguments, and returns the call for the engine and the state that it starts from.

        If this layer `follows` another in a stack, x and the lengths are those of the stack's first call.
        """
        constants, gates = self.constants(), self.cell.gates
        bias: Tensor | None = self.bias
        input, recurrent = self._synapses("input"), self._synapses("recurrent")
        synapses = input or recurrent
        like = synapses.parameters["weight"] if synapses else self._like()
        x = (
            base.check_input(type(self).__name__, x, x.shape[2], like)
            if follows
            else self._checked_input(x, like)
        )
        checked: Any = lengths if follows else base.check_lengths(lengths, x)
        draws = self._draws(constants)
        state = self._start(state, x, draws)

        for each in (input, recurrent) if self._connections and self.training else ():
            if each is not None:
                each.connection.constrain(each.parameters)

        norm = gain = None
        if self._has_norm:
            rows = x.shape[0] * x.shape[1] if checked is None else int(engine.on_host(checked).sum())
            if (norm := self.norm.by_batch(rows * math.prod(self._shape[1:]))) is None:
                input, gain, bias = self._folded(input)
        for name_of, whole in (options.gain_name, gain), (options.bias_name, bias):
            if whole is not None:
                parts = whole.chunk(gates) if gates > 1 else [whole]
                constants |= {name_of(gate): part for gate, part in enumerate(parts)}
        cell = options.extend(
            self.cell,
            gain=gain is not None,
            bias=bias is not None,
            activity=self.track_activity,
            traces=traces,
        )
        cap = dropout = None
        if self.cap is not None:
            cap = engine.Cap(self.cap, state["seed"], base.clock(state))
        if self.dropout and self.training:
            dropout = engine.Dropout.of(self.dropout, state["seed"], base.clock(state))
        operands = None if follows else x, state, input, recurrent, state.get("emitted"), checked
        call = engine.Call(cell, constants, self.out_features, *operands, cap, dropout, owner=self, norm=norm)
        if draws:
            cell, index, counter = engine.with_noise(cell, state["seed"], base.clock(state), call.units)
            call = call._replace(
                cell=cell, constants=constants | index, state=state | counter, unwanted=frozenset(counter)
            )
        return call, state

    def _folded(self, input: engine.Synapses | None) -> tuple[engine.Synapses | None, Tensor | None, Tensor]:
        """The input connection, the cell's gain and its bias that do what the norm does in evaluation."""
        scale, shift = self.norm.folded()
        bias = shift if self.bias is None else shift + self.bias
        # Currents that are on their way must mean the same in a later call, which may be in training.
        if input is None or input.connection.state(self.cell.gates * self.out_features):
            return input, scale, bias
        weight = input.connection.scaled(input.parameters["weight"], scale)
        return input._replace(parameters={**input.parameters, "weight": weight}), None, bias

    def _finish(
        self, call: engine.Call, result: engine.Result, state: Mapping[str, Any], steps: int
    ) -> State:
        """The state after the call."""
        new = {**state, **result.state}
        if call.unwanted:
            new = {name: value for name, value in new.items() if name not in call.unwanted}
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
        recurrent = self._connections.get("recurrent", self.recurrent_weight is not None)
        extras = {"recurrent": recurrent, "bias": self.bias is not None}
        extras |= {
            name: getattr(self, name) for name in ("dropout", "cap", "track_activity", "bidirectional")
        }
        settings |= {name: value for name, value in extras.items() if value}
        sizes = f"{self._connections.get('input', self.in_features)}, {self._shape[0]}"
        # A constant that was a float32, as in a converted model, would otherwise read 0.8999999761581421.
        shown = {k: float(f"{v:.7g}") if isinstance(v, float) else v for k, v in settings.items()}
        return ", ".join([sizes, *(f"{k}={v!r}" for k, v in shown.items())])


def _connection_of(role: str) -> Callable[[Layer], Connection | None]:
    return lambda layer: None if getattr(layer, f"{role}_weight") is None else layer._connection(role)


_DERIVED: dict[str, Callable[[Layer], Any]] = {
    "in_shape": lambda layer: layer._connection("input").in_shape,
    "out_shape": lambda layer: layer._out_shape,
    "channels": lambda layer: layer._shape[0],
    "norm": lambda layer: None,
    "input_connection": _connection_of("input"),
    "recurrent_connection": _connection_of("recurrent"),
}
