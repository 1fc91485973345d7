"""One layer and direction of a Delta RNN, over one span of time.

The running sums M = W held + b are not carried between calls. Each call computes them afresh from the held
values, so they follow the weights through an update and their rounding errors cannot pile up.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from fewfire import engine
from fewfire.cells import delta, hold, options
from fewfire.connections import Matrix, dense_product
from fewfire.events import Events, as_dense, split_steps

REFRESH_STEPS = 1024  # The most steps over which a running sum can drift.
_DENSE_ELEMENTS = 1 << 18  # How much of an event input is made dense at a time.

# Each is told (pass, weight, held values, product, steps covered) after a dense product.
dense_observers: list[Callable[[Any, Tensor, Tensor, Tensor, int], None]] = []
_matrix = functools.cache(functools.partial(Matrix, transposed=True))


@functools.lru_cache(maxsize=64)
def _as_tensor(threshold: float, dtype: torch.dtype) -> Tensor:
    """Comparing with a Python float would build this anew at each step."""
    return torch.tensor(threshold, dtype=dtype, device="cpu")


class Carry(NamedTuple):
    """Tensors of shape `[1, B, width]`. What is missing is zero."""

    hidden: Sequence[Tensor]
    held_input: Tensor | None
    held_hidden: Tensor | None
    activity: Tensor | None


class DeltaPass(NamedTuple):
    layer: Any
    number: int  # Among the layer's passes.
    recurrence: delta.Recurrence
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None

    def run(
        self, x: Events | Tensor, carry: Carry, lengths: Tensor | None, probes: Sequence[Tensor] | None = None
    ) -> tuple[Sequence[Tensor], Carry]:
        """Gives h at every step. With `probes`, even none, the traces of the hidden variables follow it."""
        hidden, held_input, held_hidden, _ = carry
        continues = held_input is not None and held_hidden is not None and probes is None
        if len(x) == 1 and lengths is None and continues and not self.layer.track_activity:
            frame = as_dense(x)
            y, carry = self.one_step(frame, hidden, held_input, held_hidden)  # type: ignore[arg-type]
            return [y], carry
        if len(x) <= REFRESH_STEPS:
            return self._span(x, carry, lengths, probes)
        outputs, pieces = [], [probe.split(REFRESH_STEPS) for probe in probes or ()]
        for k, (span, left) in enumerate(_spans(x, lengths, REFRESH_STEPS)):
            ys, carry = self._span(span, carry, left, probes and [piece[k] for piece in pieces])
            outputs.append(ys)
        return [torch.cat(each) for each in zip(*outputs, strict=True)], carry

    def one_step(
        self, x: Tensor, hidden: Sequence[Tensor], held_input: Tensor, held_hidden: Tensor
    ) -> tuple[Tensor, Carry]:
        """Lets the fresh sums include the step. In torch's layout, skipping columns would save no reads."""
        held_input = hold(x, held_input, _as_tensor(self.layer.input_threshold, x.dtype))
        held_hidden = hold(hidden[0], held_hidden, _as_tensor(self.layer.hidden_threshold, x.dtype))
        sums = self.recurrence.preactivations(
            self._product(held_input, self.weight_ih, self.bias_ih, steps=1),
            self._product(held_hidden, self.weight_hh, self.bias_hh, steps=1),
        )
        hidden = self.recurrence.update(sums, hidden)
        return hidden[0].clone(), Carry(hidden, held_input, held_hidden, None)

    def _span(
        self, x: Events | Tensor, carry: Carry, lengths: Tensor | None, probes: Sequence[Tensor] | None
    ) -> tuple[Sequence[Tensor], Carry]:
        layer, recurrence, units = self.layer, self.recurrence, self.layer.hidden_size
        hidden = [h[0] for h in carry.hidden]
        held_input, held, activity = (None if each is None else each[0] for each in carry[1:])
        if hidden:
            held = hold(
                hidden[0], torch.zeros_like(hidden[0]) if held is None else held, layer.hidden_threshold
            )
        sums = recurrence.preactivations(
            self._start(held_input, self.weight_ih, self.bias_ih),
            self._start(held, self.weight_hh, self.bias_hh),
        )
        state = dict(zip((*recurrence.sums, *recurrence.hidden), (*sums, *hidden), strict=False))
        call = engine.Call(
            options.extend(recurrence.cell, activity=layer.track_activity, traces=probes is not None),
            {"threshold": layer.hidden_threshold},
            units,
            None,
            {**state, "held": held, options.ACTIVITY: activity},
            engine.Synapses(_matrix(x.shape[2]), {"weight": self.weight_ih}),
            engine.Synapses(_matrix(units), {"weight": self.weight_hh}),
            lengths=lengths,
            unwanted=frozenset([*recurrence.sums, "emitted", "events"]),
            owner=self,
            module=self.layer,
            probes=tuple(probes or ()),
        )
        if isinstance(x, Events) and x.shape.numel() > _DENSE_ELEMENTS:
            changes, held_input = self._encode(x, held_input, lengths)
            result = engine.run(call._replace(inputs=changes))
        else:
            encoded, result = engine.run_stack([self._encoding(x, held_input, lengths), call])
            held_input = encoded.state["held"]
        return result.outputs[: 1 + len(recurrence.hidden)], Carry(
            [result.state[name].unsqueeze(0) for name in recurrence.hidden],
            held_input.unsqueeze(0),
            result.state["held"].unsqueeze(0),
            result.state[options.ACTIVITY].unsqueeze(0) if layer.track_activity else None,
        )

    def _encoding(self, x: Events | Tensor, held: Tensor | None, lengths: Tensor | None) -> engine.Call:
        """The call that emits the input's changes, and has the new held values for its state."""
        constants = {"threshold": self.layer.input_threshold}
        state = {"held": held}
        return engine.Call(delta.ENCODER, constants, x.shape[2], x, state, lengths=lengths, module=self.layer)

    def _encode(self, x: Events, held: Any, lengths: Tensor | None) -> tuple[Events, Tensor]:
        """Changes need the zeros of events too, so a long input is made dense a few steps at a time."""
        parts: list[Any] = []
        for span, left in _spans(x, lengths, max(_DENSE_ELEMENTS // x.shape[1:].numel(), 1)):
            result = engine.run(self._encoding(span, held, left))
            parts.append(result.events)
            held = result.state["held"]
        return Events.cat(parts), held

    def _start(self, held: Tensor | None, weight: Tensor, bias: Tensor | None) -> Tensor:
        """With nothing held, it is one row for all samples."""
        if held is not None:
            return self._product(held, weight, bias, steps=0)
        return weight.new_zeros(len(weight)) if bias is None else bias

    def _product(self, held: Tensor, weight: Tensor, bias: Tensor | None, steps: int) -> Tensor:
        if torch.is_grad_enabled() or (product := linear(held, weight, bias)).dtype != weight.dtype:
            product = dense_product(held, weight.T, bias)  # Slower, but autocast cannot reach it.
        for observe in dense_observers:
            observe(self, weight, held, product, steps)
        return product


def module_and_pass(owner: Any) -> tuple[Any, int]:
    """Who made a call that an observer is told of. Only a Delta layer can have several passes."""
    return (owner.layer, owner.number) if isinstance(owner, DeltaPass) else (owner, 0)


def _spans(
    x: Events | Tensor, lengths: Tensor | None, steps: int
) -> Iterator[tuple[Events | Tensor, Tensor | None]]:
    """At least one span of at most so many steps, each with the lengths that are left for it."""
    if len(x) <= steps:
        yield x, lengths
        return
    spans: Sequence[Events | Tensor] = split_steps(x, steps) if isinstance(x, Events) else x.split(steps)
    for k, span in enumerate(spans):
        start = k * steps
        yield span, None if lengths is None else engine.lengths_within(lengths, start, start + len(span))
