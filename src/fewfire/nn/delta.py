"""Delta RNNs, which stand in for torch's RNN, GRU and LSTM."""

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fewfire import engine
from fewfire._eager import eager
from fewfire._torch import has_backward_hooks
from fewfire.cells import ACTIVITY, RECURRENCES
from fewfire.events import Events, reversed_in_time
from fewfire.nn import base, delta_state
from fewfire.nn.base import Lengths, State
from fewfire.nn.delta_pass import Carry, DeltaPass
from fewfire.nn.traces import deliver, probes_for, run_weight_hooks

_STREAM_MEMORY = {"held_input_l0", "held_hidden_l0"}


class DeltaBase(base.SequenceModule):
    """What `DeltaLSTM`, `DeltaGRU` and `DeltaRNN` share: torch's arguments, forms of input and state."""

    _recurrence: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        threshold: float | tuple[float, float] = 0.1,
        input_threshold: float | None = None,
        hidden_threshold: float | None = None,
        track_activity: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_size = base.check_size("input_size", input_size)
        self.hidden_size = base.check_size("hidden_size", hidden_size)
        self.num_layers = base.check_size("num_layers", num_layers)
        self.bias, self.batch_first, self.bidirectional = bias, batch_first, bidirectional
        self.dropout = base.check_dropout(dropout)
        self.track_activity = track_activity
        self.threshold = threshold
        if input_threshold is not None:
            self.input_threshold = input_threshold
        if hidden_threshold is not None:
            self.hidden_threshold = hidden_threshold

        rows = RECURRENCES[self._recurrence].gates * hidden_size
        directions = ("", "_reverse") if bidirectional else ("",)
        self._input_widths: dict[str, int] = {}  # By the suffix of each layer and direction.
        for layer in range(num_layers):
            width = len(directions) * hidden_size if layer else input_size
            shapes: dict[str, tuple[int, ...]] = {
                "weight_ih": (rows, width),
                "weight_hh": (rows, hidden_size),
            }
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {}
            for direction in directions:
                self._input_widths[f"_l{layer}{direction}"] = width
                for name, shape in shapes.items():
                    parameter = torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
                    self.register_parameter(f"{name}_l{layer}{direction}", parameter)
        self.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("input_threshold", "hidden_threshold"):
            if not (isinstance(value, numbers.Real | Tensor) and 0 <= float(value) < math.inf):
                raise ValueError(f"expected a finite threshold of 0 or more, got {value!r}")
            value = float(value)
        super().__setattr__(name, value)

    @property
    def threshold(self) -> float | tuple[float, float]:
        """The threshold, or (input, hidden) where they differ. Setting it sets both."""
        both = self.input_threshold, self.hidden_threshold
        return both[0] if both[0] == both[1] else both

    @threshold.setter
    def threshold(self, value: float | tuple[float, float]) -> None:
        self.input_threshold, self.hidden_threshold = value if isinstance(value, tuple) else (value, value)

    def reset_parameters(self) -> None:
        """Draws the weights and biases anew, as torch's layers do.

        Example:
            >>> ff.nn.DeltaGRU(8, 16).reset_parameters()
        """
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Does nothing; programs written for torch's layers call it."""

    def initial_state(self, batch: int) -> Any:
        """Makes the state that a call begins with, as `SequenceModule.initial_state` does.

        Args:
            batch: The number of samples.

        Returns:
            Torch's `h` or `(h, c)`, each as zeros of `[layers * directions, batch, hidden_size]`.

        Example:
            >>> ff.nn.DeltaGRU(8, 16).initial_state(2).shape
            torch.Size([1, 2, 16])
        """
        shape = len(self._input_widths), base.check_size("batch", batch), self.hidden_size
        hidden = tuple(self._weights("_l0")[0].new_zeros(shape) for _ in RECURRENCES[self._recurrence].hidden)
        return hidden if len(hidden) > 1 else hidden[0]

    @eager
    def trace(
        self, x: Any, state: Any = None, *, lengths: Lengths = None, gradients: bool = False
    ) -> tuple[Any, State, Any]:
        """Runs the layer as a call does, and also returns its hidden variables at every step.

        Args:
            x: The input, as in `forward`.
            state: The state to start from.
            lengths: The steps that each sample has in this call, as `[B]` integers from 0 to T.
            gradients: Whether a backward pass fills each trace's `grad`, as in `Layer.trace`.

        Returns:
            The output, the traces and the new state. The traces are "h" and an LSTM's "c", or with several
            layers "h_l0", "h_l1" and so on. Each is `[T, B, N]` whatever the input's layout, with both
            directions side by side as in the output.

        Example:
            >>> y, traces, state = ff.nn.DeltaLSTM(8, 16).trace(torch.randn(5, 2, 8))
            >>> sorted(traces)
            ['c', 'h']
        """
        run_weight_hooks(self, x)
        traces: State = {}
        y, state = self._call(
            x, state, lengths, functools.partial(self._run, traces=traces, gradients=gradients)
        )
        return y, traces, state

    @eager
    def forward(
        self,
        x: Tensor | Events | PackedSequence,
        state: Any = None,
        *,
        lengths: Lengths = None,
        hx: Any = None,
    ) -> tuple[Any, Any]:
        """Runs the layer over a sequence, or over the next piece of one.

        Args:
            x: A tensor of `[T, B, input_size]`, or `[B, T, input_size]` with `batch_first`, or
                `[T, input_size]` for one sample. It may also be a `PackedSequence`, or `Events`, which are
                always time first.
            state: What an earlier call returned. A plain `h` or `(h, c)` is accepted too, as a state from
                which nothing has been sent. None stands for zeros.
            lengths: The steps that each sample has in this call, as `[B]` integers from 0 to T.
            hx: Torch's name for `state`.

        Returns:
            The dense output of the last layer, `[T, B, directions * hidden_size]` or in the input's own
            layout, and the new state. That reads as torch's `h` or `(h, c)`, each
            `[layers * directions, B, hidden_size]`. It also holds the values last sent, so pieces equal the
            whole.
        """
        if hx is not None:
            if state is not None:
                raise TypeError("expected state or hx, which are the same argument, but got both")
            state = hx
        if isinstance(state, Tensor) and has_backward_hooks(self) and torch.is_grad_enabled():
            warnings.warn(
                f"a backward hook makes torch replace the state of {type(self).__name__} by a plain tensor, "
                "which has no held values, so pieces will differ from the whole; hook its output instead",
                stacklevel=2,
            )
        return self._call(x, state, lengths, self._run)

    def _call(
        self, x: Any, state: Any, lengths: Lengths, run: Callable[..., tuple[Tensor, Any]]
    ) -> tuple[Any, Any]:
        """Brings each of torch's forms of input to `run`, and its output back."""
        if isinstance(x, PackedSequence):
            if lengths is not None:
                raise ValueError("expected no lengths with a PackedSequence, which has its own")
            padded, lengths = pad_packed_sequence(x)
            y, state = run(padded, state, lengths, batched=True)
            if x.sorted_indices is not None:
                y, lengths = y[:, x.sorted_indices], lengths[x.sorted_indices.cpu()]
            return x._replace(data=pack_padded_sequence(y, lengths).data), state
        if isinstance(x, Events):  # Always time first.
            y, state = run(x, state, lengths, batched=True)
            return y.transpose(0, 1) if self.batch_first else y, state
        if isinstance(x, Tensor) and x.dim() == 2:
            y, state = run(x.unsqueeze(1), state, lengths, batched=False)
            return y.squeeze(1), state
        if self.batch_first and isinstance(x, Tensor) and x.dim() == 3:
            if x.shape[2] != self.input_size:
                raise ValueError(
                    f"{type(self).__name__} expected input of shape [batch, steps, {self.input_size}], "
                    f"got {list(x.shape)}"
                )
            y, state = run(x.transpose(0, 1), state, lengths, batched=True)
            return y.transpose(0, 1), state
        return run(x, state, lengths, batched=True)

    def _run(
        self,
        x: Any,
        state: Any,
        lengths: Lengths,
        batched: bool,
        traces: State | None = None,
        gradients: bool = False,
    ) -> tuple[Tensor, Any]:
        """Fills `traces`, if it is given."""
        if lengths is None and batched and traces is None and (streamed := self._next_frame(x, state)):
            return streamed
        x = base.check_input(type(self).__name__, x, self.input_size, self._weights("_l0")[0])
        lengths = base.check_lengths(lengths, x)
        hidden, memory = self._unpack_state(state, x, batched)
        new_memory, carries, recurrence = dict(memory), [], RECURRENCES[self._recurrence]
        outputs: list[Sequence[Tensor]] = []  # Of this layer's directions: the output, and then any traces.
        units, probes = self.hidden_size, {}
        for k, suffix in enumerate(self._input_widths):
            own = [h if len(h) == 1 else h[k : k + 1] for h in hidden]
            carry = Carry(own, *(memory.get(name + suffix) for name in Carry._fields[1:]))
            backwards = suffix.endswith("reverse")
            if gradients and not backwards:
                probes = probes_for(recurrence.hidden, x, units * (1 + self.bidirectional))
            given = [x, *(probe.split(units, 2)[backwards] for probe in probes.values())]
            given = [reversed_in_time(each, lengths) for each in given] if backwards else given
            ys, carry = DeltaPass(self, k, recurrence, *self._weights(suffix)).run(
                given[0], carry, lengths, None if traces is None else given[1:]
            )
            carries.append(carry)
            new_memory |= {
                n + suffix: v for n, v in zip(Carry._fields[1:], carry[1:], strict=True) if v is not None
            }
            outputs.append([reversed_in_time(y, lengths) for y in ys] if backwards else ys)
            if backwards or not self.bidirectional:
                ys = [torch.cat(both, 2) for both in zip(*outputs, strict=True)] if backwards else ys
                x, outputs = ys[0], []
                if traces is not None:
                    deliver(probes, found := dict(zip(recurrence.hidden, ys[1:], strict=True)))
                    ending = suffix.removesuffix("_reverse") if self.num_layers > 1 else ""
                    traces |= {name + ending: trace for name, trace in found.items()}
                if self.dropout and self.training and k + 1 < len(self._input_widths):
                    noise = engine.Dropout.of(self.dropout, memory["seed"] + (k << 32), base.clock(memory))
                    x = engine.dropout(x, noise, self)
        if "step" in memory:
            new_memory["step"] = memory["step"] + (len(x) if lengths is None else lengths)
        # Joining makes copies. Torch could not detach views in place, as `h.detach_()` asks it to.
        hidden = [
            torch.cat(parts if batched else [part[0] for part in parts])
            for parts in zip(*(carry.hidden for carry in carries), strict=True)
        ]
        return x, delta_state.join(tuple(hidden), new_memory)

    def _next_frame(self, x: Any, state: Any) -> tuple[Tensor, Any] | None:
        """One step of a single layer that continues a stream, without the general bookkeeping."""
        hidden, memory = delta_state.split(state)
        if memory.keys() != _STREAM_MEMORY or self.track_activity or len(self._input_widths) > 1:
            return None
        recurrence, weights = RECURRENCES[self._recurrence], self._weights("_l0")
        held_input, held_hidden = memory["held_input_l0"], memory["held_hidden_l0"]
        if not (
            isinstance(x, Tensor)
            and len(hidden) == len(recurrence.hidden)
            and x.shape == held_input.shape == (1, held_hidden.shape[1], self.input_size)
            and hidden[0].shape == held_hidden.shape == (1, held_input.shape[1], self.hidden_size)
            and hidden[-1].shape == hidden[0].shape
            and x.dtype == held_input.dtype == hidden[-1].dtype == weights[0].dtype
            and x.device == held_input.device == weights[0].device
        ):
            return None
        y, carry = DeltaPass(self, 0, recurrence, *weights).one_step(x, hidden, held_input, held_hidden)
        memory = {"held_input_l0": carry[1], "held_hidden_l0": carry[2]}  # type: ignore[dict-item]
        return y, delta_state.join(tuple(carry.hidden), memory)

    def _weights(self, suffix: str) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        weights = getattr(self, "weight_ih" + suffix), getattr(self, "weight_hh" + suffix)
        if not self.bias:
            return (*weights, None, None)
        return (*weights, getattr(self, "bias_ih" + suffix), getattr(self, "bias_hh" + suffix))

    def _unpack_state(self, state: Any, x: Events | Tensor, batched: bool) -> tuple[Sequence[Tensor], State]:
        """Checks the state. Returns `[passes, B, N]` hidden tensors, if any, and the memory."""
        who, names, batch = type(self).__name__, RECURRENCES[self._recurrence].hidden, x.shape[1]
        hidden, memory = ((), {}) if state is None else delta_state.split(state)
        if state is not None and len(hidden) != len(names):
            raise TypeError(f"{who} expected the state ({', '.join(names)}), got {len(hidden)} item(s)")
        shape = (len(self._input_widths), *((batch,) if batched else ()), self.hidden_size)
        dtype, device = x.dtype, x.device
        if any(h is None for h in hidden):
            hidden = tuple(torch.zeros(shape, dtype=dtype, device=device) if h is None else h for h in hidden)
        for name, value in zip(names, hidden, strict=False):
            base.check_state_tensor(who, name, value, shape, dtype, device)
        for name, value in memory.items():
            if name in ("seed", "step", base.EARLIER_STEPS):
                base.check_state_tensor(who, name, value, (batch,), torch.int64, device)
            else:
                width = self._input_widths.get(name.removeprefix("held_input"), self.hidden_size)
                base.check_state_tensor(who, name, value, (1, batch, width), dtype, device)
        if (self.dropout or self.track_activity) and "step" not in memory:
            memory = {**memory, "step": torch.zeros(batch, dtype=torch.int64, device=device)}
        if self.dropout and "seed" not in memory:
            memory = {**memory, "seed": base.new_seeds(batch, device, self.training)}
        return hidden if batched else [h.unsqueeze(1) for h in hidden], memory

    def extra_repr(self) -> str:
        defaults = {"num_layers": 1, "bias": True, "batch_first": False, "dropout": 0, "bidirectional": False}
        changed = [
            f"{name}={getattr(self, name)}" for name, v in defaults.items() if getattr(self, name) != v
        ]
        return ", ".join([f"{self.input_size}, {self.hidden_size}", *changed, f"threshold={self.threshold}"])


class DeltaLSTM(DeltaBase):
    """An LSTM that multiplies only the inputs and hidden units that have changed enough.

    It takes the arguments, state-dict keys and inputs of `torch.nn.LSTM`, except `proj_size`, and equals it
    at threshold 0. It turns `[T, B, input_size]` into a dense `[T, B, hidden_size]`.

    Args:
        input_size: The width of the input.
        hidden_size: The number of units in each layer and direction.
        num_layers: How many layers are stacked.
        bias: Whether the layers have biases.
        batch_first: Whether tensors are `[B, T, N]`. Otherwise they are `[T, B, N]`.
        dropout: In training, the share of outputs to zero between the stacked layers.
        bidirectional: Whether each layer also reads each sample from its end.
        threshold: The least change that is sent, in the units of its signal, or a pair for the input and the
            hidden units. It is also an attribute, and can change after training.
        input_threshold: Overrides it for the input of each layer.
        hidden_threshold: Overrides it for the hidden units.
        track_activity: Whether to sum the size of the hidden changes in the state, for `delta_penalty`.
        device: The device of the weights.
        dtype: Their type.

    Example:
        >>> rnn = ff.nn.DeltaLSTM(8, 16, threshold=0.1)
        >>> rnn.load_state_dict(torch.nn.LSTM(8, 16).state_dict())
        <All keys matched successfully>
        >>> y, (h, c) = rnn(torch.randn(5, 2, 8))
        >>> y.shape, h.shape
        (torch.Size([5, 2, 16]), torch.Size([1, 2, 16]))
    """

    _recurrence = "lstm"


class DeltaGRU(DeltaBase):
    """A GRU that multiplies only the inputs and hidden units that have changed enough.

    It takes the arguments, state-dict keys and inputs of `torch.nn.GRU`, and equals it at threshold 0. It
    turns `[T, B, input_size]` into a dense `[T, B, hidden_size]`.

    Args:
        input_size: The width of the input.
        hidden_size: The number of units in each layer and direction.
        num_layers: How many layers are stacked.
        bias: Whether the layers have biases.
        batch_first: Whether tensors are `[B, T, N]`. Otherwise they are `[T, B, N]`.
        dropout: In training, the share of outputs to zero between the stacked layers.
        bidirectional: Whether each layer also reads each sample from its end.
        threshold: The least change that is sent, in the units of its signal, or a pair for the input and the
            hidden units. It is also an attribute, and can change after training.
        input_threshold: Overrides it for the input of each layer.
        hidden_threshold: Overrides it for the hidden units.
        track_activity: Whether to sum the size of the hidden changes in the state, for `delta_penalty`.
        device: The device of the weights.
        dtype: Their type.

    Example:
        >>> rnn, state = ff.nn.DeltaGRU(8, 16, threshold=0.1), None
        >>> for piece in torch.randn(10, 2, 8).split(5):
        ...     y, state = rnn(piece, state)
    """

    _recurrence = "gru"


class DeltaRNN(DeltaBase):
    """A plain RNN that multiplies only the inputs and hidden units that have changed enough.

    It takes the arguments, state-dict keys and inputs of `torch.nn.RNN`, and equals it at threshold 0. It
    turns `[T, B, input_size]` into a dense `[T, B, hidden_size]`.

    Args:
        input_size: The width of the input.
        hidden_size: The number of units in each layer and direction.
        num_layers: How many layers are stacked.
        nonlinearity: "tanh" or "relu".
        *args: `bias`, `batch_first`, `dropout` and `bidirectional`, as in `DeltaLSTM`.
        **kwargs: The same by name, and the other keywords of `DeltaLSTM`, such as `threshold`.

    Example:
        >>> y, h = ff.nn.DeltaRNN(8, 16, nonlinearity="relu", threshold=0.05)(torch.randn(5, 2, 8))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"DeltaRNN expected nonlinearity to be 'tanh' or 'relu', got {nonlinearity!r}")
        self._recurrence = nonlinearity
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)

    @property
    def nonlinearity(self) -> str:
        """The activation that the layer was made with, "tanh" or "relu"."""
        return self._recurrence


@eager
def delta_penalty(state: Any) -> Tensor:
    """A loss that makes Delta layers send less.

    Args:
        state: The state of a Delta layer with `track_activity=True`, or of a model that holds some.

    Returns:
        The mean size of the hidden changes that were sent, for each unit and step, summed over layers, as a
        scalar tensor.

    Example:
        >>> y, state = ff.nn.DeltaGRU(8, 16, track_activity=True)(torch.randn(5, 2, 8))
        >>> loss = y.square().mean() + 0.1 * ff.nn.delta_penalty(state)
    """
    means = [
        total.sum() / (memory["step"].sum().clamp(min=1) * total.shape[-1])
        for memory in _memories(state)
        for name, total in memory.items()
        if name.startswith(ACTIVITY)
    ]
    if not means:
        raise ValueError("delta_penalty expected the state of Delta layers with track_activity=True")
    return torch.stack(means).sum()


def _memories(state: Any) -> Iterator[State]:
    kinds = delta_state.PairState, delta_state.SingleState
    return (part.memory for part in base.parts_of(state, lambda part: isinstance(part, kinds)))
