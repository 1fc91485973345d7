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
from fewfire.cells import delta, options
from fewfire.cells.protocol import hold
from fewfire.events import Events, split_steps

REFRESH_STEPS = 1024  # The most steps over which a running sum can drift.
_DENSE_ELEMENTS = 1 << 18  # How much of an event input is made dense at a time.

# Each is told (pass, weight, held values, product, steps covered) after a dense product.
dense_observers: list[Callable[[Any, Tensor, Tensor, Tensor, int], None]] = []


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

    def run(self, x: Events | Tensor, carry: Carry, lengths: Tensor | None) -> tuple[Tensor, Carry]:
        hidden, held_input, held_hidden, _ = carry
        continues = held_input is not None and held_hidden is not None
        if len(x) == 1 and lengths is None and continues and not self.layer.track_activity:
            frame = x.to_dense() if isinstance(x, Events) else x
            return self.one_step(frame, hidden, held_input, held_hidden)  # type: ignore[arg-type]
        if len(x) <= REFRESH_STEPS:
            return self._span(x, carry, lengths)
        outputs = []
        for span, left in _spans(x, lengths, REFRESH_STEPS):
            y, carry = self._span(span, carry, left)
            outputs.append(y)
        return torch.cat(outputs), carry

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

    def _span(self, x: Events | Tensor, carry: Carry, lengths: Tensor | None) -> tuple[Tensor, Carry]:
        layer, recurrence, batch = self.layer, self.recurrence, x.shape[1]
        zeros = self.weight_hh.new_zeros(batch, layer.hidden_size)
        hidden = [h[0] for h in carry.hidden] or [zeros] * len(recurrence.hidden)
        held_input = None if carry.held_input is None else carry.held_input[0]
        held = None
        if carry.hidden:
            held = hold(
                hidden[0],
                zeros if carry.held_hidden is None else carry.held_hidden[0],
                layer.hidden_threshold,
            )
        sums = recurrence.preactivations(
            self._start(held_input, self.weight_ih, self.bias_ih, batch),
            self._start(held, self.weight_hh, self.bias_hh, batch),
        )

        changes, held_input = self._encode(
            x, zeros.new_zeros(x.shape[1:]) if held_input is None else held_input, lengths
        )
        cell = options.extend(recurrence.cell, activity=layer.track_activity)
        state = dict(
            zip(recurrence.cell.state, (*hidden, zeros if held is None else held, *sums), strict=True)
        )
        if layer.track_activity:
            state[options.ACTIVITY] = zeros if carry.activity is None else carry.activity[0]
        constants = {"threshold": layer.hidden_threshold}
        call = engine.Call(cell, constants, changes, state, self.weight_ih.T, self.weight_hh.T, None, lengths)
        result = engine.run(call, self)
        return result.outputs[0], Carry(
            [result.state[name][None] for name in recurrence.hidden],
            held_input[None],
            result.state["held"][None],
            result.state[options.ACTIVITY][None] if layer.track_activity else None,
        )

    def _encode(self, x: Events | Tensor, held: Tensor, lengths: Tensor | None) -> tuple[Events, Tensor]:
        """The input's changes and new held values. They need the zeros of events, a few steps at a time."""
        steps = max(_DENSE_ELEMENTS // max(held.numel(), 1), 1) if isinstance(x, Events) else len(x)
        constants, parts = {"threshold": self.layer.input_threshold}, []
        for span, left in _spans(x, lengths, steps):
            result = engine.run(engine.Call(delta.ENCODER, constants, span, {"held": held}, lengths=left))
            assert result.events is not None
            parts.append(result.events)
            held = result.state["held"]
        return parts[0] if len(parts) == 1 else Events.cat(parts), held

    def _start(self, held: Tensor | None, weight: Tensor, bias: Tensor | None, batch: int) -> Tensor:
        if held is not None:
            return self._product(held, weight, bias, steps=0)
        return weight.new_zeros(batch, len(weight)) if bias is None else bias.expand(batch, -1)

    def _product(self, held: Tensor, weight: Tensor, bias: Tensor | None, steps: int) -> Tensor:
        if torch.is_grad_enabled() or (product := linear(held, weight, bias)).dtype != weight.dtype:
            product = engine.dense_product(held, weight.T, bias)  # Slower, but autocast cannot reach it.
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
        yield span, None if lengths is None else (lengths - k * steps).clamp(0, len(span))
