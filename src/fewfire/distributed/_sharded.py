"""A layer whose neurons are split across ranks."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fewfire import engine, nn
from fewfire._eager import eager
from fewfire._torch import own_parameters
from fewfire.cells import ACTIVITY
from fewfire.distributed import _exchange, _recurrence
from fewfire.distributed._channel import Group, Peers
from fewfire.events import Events, from_lists, lists, with_values
from fewfire.nn import Lengths, State
from fewfire.surrogate import Surrogate, tensors_of


class Sharded(nn.SequenceModule):
    """Holds this rank's neurons of a layer, with their weights, gradients and state.

    It is called as a layer is, and every rank makes the same calls. The input is either the whole input,
    which is the same on each rank, or this rank's part of it from a `Sharded` with `gather=False`.

    Args:
        layer: A whole layer, of which this copies its part. Or, so that no rank ever holds the whole, a
            function that makes a layer of n neurons, such as `lambda n: LIF(700, n, recurrent=True)`.
        out_features: The neurons on all ranks together, if `layer` is a function.
        gather: Whether to return the whole layer's events, with which every rank must then do the same.
            Otherwise it returns those of this rank's neurons, for another `Sharded` to read.
        group: The process group, if it is not the default one.

    Attributes:
        layer: This rank's part, as a plain layer.
        neurons: The `range` of the whole layer's neurons that this rank holds.

    Example:
        >>> with ff.distributed.join():
        ...     wide = ff.distributed.Sharded(lambda n: ff.nn.LIF(8, n), 64)
        ...     spikes, state = wide(torch.ones(5, 2, 8))  # [5, 2, 64] on every rank
        ...     potentials = wide.whole(state["u"])  # [2, 64]
        ...     assert torch.equal(wide.own(potentials), state["u"])
        ...     plain = wide.whole_layer()
    """

    def __init__(
        self,
        layer: nn.Layer | Callable[[int], nn.Layer],
        out_features: int | None = None,
        *,
        gather: bool = True,
        group: Group = None,
    ) -> None:
        super().__init__()
        self.gather, self._peers = gather, Peers(group)
        rank, ranks = self._peers.rank, self._peers.size
        if isinstance(layer, torch.nn.Module):
            if out_features not in (None, _checked(layer).out_features):
                raise ValueError(
                    f"expected no out_features with a layer, which has its own, got {out_features}"
                )
            out_features = _checked(layer).out_features
        self.out_features = units = nn.check_size("out_features", out_features)
        if units < 2 * ranks:
            raise ValueError(f"expected at least two neurons for each of the {ranks} ranks, got {units}")
        self._widths = [(r + 1) * units // ranks - r * units // ranks for r in range(ranks)]
        self.neurons = range(rank * units // ranks, (rank + 1) * units // ranks)
        if isinstance(layer, nn.Layer):
            self.layer = _resized(layer, self.own, len(self.neurons))
            self.train(layer.training)
        else:
            self.layer = self._made(layer)
        self.register_buffer("place", torch.tensor([self.neurons.start, self.neurons.stop, units]))
        self.register_load_state_dict_pre_hook(_check_place)

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank has sent so far."""
        return self._peers.sent

    def own(self, whole: Tensor) -> Tensor:
        """Cuts out this rank's neurons.

        Args:
            whole: A weight, constant or state of the whole layer, whose last axis is gates x neurons.

        Returns:
            This rank's columns of it. A value that all the neurons share is returned as it is.
        """
        if not is_per_neuron(whole):
            return whole
        return whole.unflatten(-1, (-1, self.out_features))[
            ..., self.neurons.start : self.neurons.stop
        ].flatten(-2)

    def whole(self, own: Tensor) -> Tensor:
        """Joins the parts of all ranks, as the inverse of `own`. Every rank must call it.

        Args:
            own: This rank's columns of a weight, constant or state.

        Returns:
            The whole layer's tensor, without history.
        """
        if not is_per_neuron(own):
            return own.detach()
        parts = zip(self._peers.gather(own.detach().cpu()), self._widths, strict=True)
        return (
            torch.cat([part.unflatten(-1, (-1, width)) for part, width in parts], -1)
            .flatten(-2)
            .to(own.device)
        )

    def whole_layer(self) -> nn.Layer:
        """Joins the parts of all ranks into one layer. Every rank must call it.

        Returns:
            A copy of the plain layer.
        """
        return _resized(self.layer, self.whole, self.out_features)

    def initial_state(self, batch: int) -> State:
        """Makes the state that a call begins with.

        Args:
            batch: The number of samples.

        Returns:
            A dict of new `[batch, ...]` tensors for this rank's neurons.

        Example:
            >>> with ff.distributed.join():
            ...     state = ff.distributed.Sharded(lambda n: ff.nn.LIF(8, n), 64).initial_state(2)
        """
        return {name: value for name, value in self.layer.initial_state(batch).items() if name != ACTIVITY}

    @eager
    def forward(
        self, x: Events | Tensor, state: State | None = None, *, lengths: Lengths = None
    ) -> tuple[Events, State]:
        layer = self.layer
        if isinstance(state, Mapping) and ACTIVITY in state:
            state = {**state, ACTIVITY: self.own(state[ACTIVITY])}
        call, state = layer._prepare(self._whole_input(x), state, lengths)
        result = engine.run(self._across_ranks(call))
        if (events := result.events) is None:
            raise ValueError("Sharded expected a cell that emits events")
        nn.check_backward_hooks(self, events)
        if call.dropout is not None:
            events = self._dropped_out(events, call.dropout)
        state = layer._finish(call, result, state, len(x))
        if ACTIVITY in state:  # Whole, so that `rate_penalty` is that of one process.
            state[ACTIVITY] = _exchange.side_by_side(state[ACTIVITY], self._peers)
        return _exchange.assemble(events, self._peers, summed=False) if self.gather else events, state

    def extra_repr(self) -> str:
        return f"neurons={self.neurons} of {self.out_features}, gather={self.gather}"

    def _whole_input(self, x: Any) -> Any:
        if isinstance(x, Events) and x.shape[2] != self.layer.in_features:
            return _exchange.assemble(x, self._peers, summed=True)
        return _exchange.shared(x, self._peers) if isinstance(x, Events | Tensor) else x

    def _across_ranks(self, call: engine.Call) -> engine.Call:
        constants = dict(call.constants)
        for name, value in constants.items():
            if isinstance(value, Tensor) and value.requires_grad and value.stride(0) == 0:  # One for all.
                constants[name] = _exchange.shared(value[:1], self._peers).expand_as(value)
        if engine.UNIT in constants:  # Its neurons draw the noise that they would in the whole layer.
            constants[engine.UNIT] = constants[engine.UNIT] + self.neurons.start
        call = call._replace(constants=constants, dropout=None)
        if call.recurrent is None:
            return call
        assemble = functools.partial(_exchange.assemble, peers=self._peers, summed=True)
        return call._replace(recurrent=_recurrence.exchanged(call, assemble), owner=None)

    def _dropped_out(self, events: Events, dropout: engine.Dropout) -> Events:
        """Numbers the neurons as the whole layer does, so that the same ones are dropped."""
        offsets, indices, values = lists(events)
        placed = from_lists(
            offsets, indices + self.neurons.start, values, (*events.shape[:2], self.out_features)
        )
        return with_values(events, lists(engine.dropout(placed, dropout, self)).values)

    def _made(self, make: Callable[[int], nn.Layer]) -> nn.Layer:
        seed = int(torch.randint(2**31, ()))
        with torch.random.fork_rng(devices=[]):  # Ranks with one seed must not draw the same neurons.
            torch.default_generator.manual_seed(seed + self._peers.rank)
            layer = _checked(make(len(self.neurons)))
            if layer.out_features != len(self.neurons):
                raise ValueError(f"expected a layer of {len(self.neurons)} neurons, got {layer.out_features}")
            if (weight := layer.recurrent_weight) is not None:
                layer.recurrent_weight = torch.nn.Parameter(
                    weight.new_empty(self.out_features, weight.shape[1])
                )
                inputs = layer.input_weight, layer.bias
                layer.input_weight = layer.bias = None  # Draws the new matrix alone.
                layer.reset_parameters()
                layer.input_weight, layer.bias = inputs
        return layer


def is_per_neuron(tensor: Tensor) -> bool:
    """Of a layer's tensors, those that are not have one value, which every rank holds."""
    return tensor.dim() > 0 and tensor.shape[-1] > 1


def _checked(layer: Any) -> nn.Layer:
    if not isinstance(layer, nn.Layer) or isinstance(layer, nn.Readout):
        raise TypeError(f"Sharded expected a spiking layer, an EGRU or a Layer, got {type(layer).__name__}")
    if not isinstance(own_parameters(layer).get("input_weight"), Tensor):
        raise ValueError("Sharded expected a layer whose input_weight is a plain parameter")
    if layer._connections or layer._has_norm:
        raise ValueError(
            "Sharded expected a layer whose connections are plain matrices, without a norm; "
            "split a model with convolutions, delays or norms by its layers, with a Pipeline"
        )
    if layer.bidirectional:
        raise ValueError(
            "Sharded expected a layer of one direction; split a bidirectional model with a Pipeline"
        )
    if layer.cap is not None:
        raise ValueError("Sharded expected a layer without a cap, which would need all the ranks to choose")
    return layer


def _resized(layer: nn.Layer, convert: Callable[[Tensor], Tensor], units: int) -> nn.Layer:
    """A copy of the layer with each tensor converted."""
    values = [getattr(layer, name) for name in layer._constant_names]
    constants = [value for value in values if isinstance(value, Tensor)]
    constants += [tensor for value in values if isinstance(value, Surrogate) for tensor in tensors_of(value)]
    copies: dict[int, Any] = {}
    for tensor in [*layer.parameters(), *layer.buffers(), *constants]:
        if id(tensor) not in copies:
            new = convert(tensor.detach()).clone(memory_format=torch.contiguous_format)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            copies[id(tensor)] = torch.nn.Parameter(new, tensor.requires_grad) if is_parameter else new
    resized = copy.deepcopy(layer, copies)
    resized.out_features = units
    return resized


def _check_place(module: Sharded, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    own = [module.neurons.start, module.neurons.stop, module.out_features]
    if (saved := state.get(prefix + "place")) is not None and saved.tolist() != own:
        raise ValueError(
            "expected the state of neurons {} to {} of {}, got that of {} to {} of {}".format(
                *own, *saved.tolist()
            )
        )
