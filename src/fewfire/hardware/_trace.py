"""The operands of the three products, taken from a model's training step.

Each Delta layer is run again as a plain loop over one matrix, whose columns are [bias, inputs, hidden units].
The bias is the weight of an input that goes from 0 to 1 at the first step, so the core needs nothing for it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fewfire.cells import RECURRENCES
from fewfire.events import Events
from fewfire.hardware._fixed_point import Formats, Rounded
from fewfire.nn import DeltaBase, check_lengths


class Trace:
    """One of a module's stacked layers over one batch. Tensors are `[T, B, ...]`."""

    def __init__(self, module: DeltaBase, layer: int, lengths: Tensor, formats: Formats | None) -> None:
        self.module, self.lengths, self.formats = module, lengths, formats
        self.recurrence = RECURRENCES[module._recurrence]
        weight_ih, weight_hh, *biases = module._weights(f"_l{layer}")
        bias_ih, bias_hh = (weight_ih.new_zeros(len(weight_ih)) if b is None else b for b in biases)
        self.inputs = 1 + weight_ih.shape[1]
        from_inputs = pad(torch.column_stack([bias_ih, weight_ih]), (0, module.hidden_size))
        from_hidden = torch.column_stack([bias_hh, torch.zeros_like(weight_ih), weight_hh])
        self.weight = torch.cat(
            list(self.recurrence.preactivations(from_inputs.T, from_hidden.T)), 1
        ).T.detach()
        # A GRU's candidate has rows for the inputs and rows for the hidden units; the rest of those is zero.
        ones = torch.ones_like(from_inputs.T)
        column = torch.arange(len(ones), device=ones.device)[:, None]
        parts = self.recurrence.preactivations(
            ones * (column < self.inputs), ones * ((column == 0) | (column >= self.inputs))
        )
        self.is_parameter = torch.cat(list(parts), 1).T > 0
        self.is_parameter[:, 0] = module.bias
        self._changes: list[Tensor] = []

    def run(self, x: Tensor, lists: Tensor | None = None) -> Tensor:
        """The layer's output. With formats, all that enters or leaves a product is rounded to 16 bits.

        `lists` takes the place of the thresholds.
        """
        module, formats, (steps, batch, _) = self.module, self.formats, x.shape
        weight = Rounded.apply(self.weight, formats and formats.weight, None)
        thresholds = x.new_full(weight.shape[1:], module.hidden_threshold)
        thresholds[: self.inputs] = module.input_threshold
        running = torch.arange(steps, device=x.device)[:, None, None] < self.lengths[:, None]

        hidden: Sequence[Tensor] = [x.new_zeros(batch, module.hidden_size)] * len(self.recurrence.hidden)
        held = x.new_zeros(batch, weight.shape[1]).requires_grad_()
        total = x.new_zeros(batch, len(weight))
        masks, deltas, sums, outputs = [], [], [], []
        for t in range(steps):
            change = torch.cat([x.new_ones(batch, 1), x[t], hidden[0]], 1) - held
            listed = ~(change.abs() < thresholds)
            listed[:, 0] = module.bias and t == 0
            masks.append(listed & running[t] if lists is None else lists[t])
            delta = Rounded.apply(change * masks[-1], formats and formats.deltas, formats and formats.errors)
            held = held + delta
            deltas.append(delta)
            self._changes.append(delta @ weight.T)
            total = total + Rounded.apply(self._changes[-1], None, formats and formats.gradients)
            sums.append(Rounded.apply(total, formats and formats.sums, None))
            hidden = self.recurrence.update(sums[-1].split(module.hidden_size, 1), hidden)
            outputs.append(hidden[0] * running[t])
        self.listed = torch.stack(masks)
        self.deltas, self.sums = torch.stack(deltas).detach(), torch.stack(sums).detach()
        return torch.stack(outputs)

    def differentiate(self, loss: Tensor) -> None:
        """Finds G, the gradient of what each step adds to the running sums M, which all later steps keep."""
        gradients = torch.autograd.grad(loss, self._changes, retain_graph=True, materialize_grads=True)
        self.gradients = torch.stack(gradients)
        self._changes = []

    def sample_gradients(self) -> Tensor:
        """Each sequence's weight gradient, `[B, rows, columns]`."""
        return torch.einsum("tbr,tbc->brc", self.gradients, self.deltas)

    def fit_formats(self) -> Formats:
        return Formats.fit(
            weight=self.weight,
            deltas=self.deltas,
            gradients=self.gradients,
            sums=self.sums,
            errors=self.gradients @ self.weight * self.listed,
            weight_gradient=self.sample_gradients(),
        )


def trace(
    model: torch.nn.Module,
    loss: Callable[[], Tensor],
    formats: Sequence[Formats] = (),
    lists: Sequence[Tensor] = (),
) -> list[Trace]:
    """Calls `loss`, and traces each Delta layer of `model` that runs, with its formats and lists if given."""
    traces: list[Trace] = []

    def substitute(module: DeltaBase, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        given = dict(zip(("x", "state"), args, strict=False)) | kwargs
        x = _time_first(module, given)
        lengths = check_lengths(given.get("lengths"), x)
        if lengths is None:
            lengths = torch.full(x.shape[1:2], len(x), device=x.device)
        for layer in range(module.num_layers):
            k = len(traces)
            traces.append(Trace(module, layer, lengths, formats[k] if formats else None))
            x = traces[k].run(x, lists[k] if lists else None)
        return x.transpose(0, 1) if module.batch_first else x, output[1]

    layers = [module for module in model.modules() if isinstance(module, DeltaBase)]
    hooks = [layer.register_forward_hook(substitute, with_kwargs=True) for layer in layers]
    try:
        with torch.enable_grad():
            value = loss()
    finally:
        for hook in hooks:
            hook.remove()
    if not traces:
        raise ValueError(
            "the accelerator runs DeltaLSTM, DeltaGRU and DeltaRNN layers, and this model ran none"
        )
    for one in traces:
        one.differentiate(value)
    return traces


def _time_first(module: DeltaBase, given: dict[str, Any]) -> Tensor:
    x = given["x"]
    if module.bidirectional:
        raise ValueError("the accelerator's replay does not cover bidirectional layers")
    if module.training and module.dropout:
        raise ValueError("a replay runs the model several times, so dropout must be off: call model.eval()")
    if given.get("state") is not None or given.get("hx") is not None:
        raise ValueError("the accelerator starts each sequence from rest, so a replayed layer takes no state")
    if isinstance(x, Events):
        x = x.to_dense()
    elif not isinstance(x, Tensor) or x.dim() != 3:
        raise ValueError("a replayed layer needs a batch of sequences as one padded tensor, with lengths=")
    elif module.batch_first:
        x = x.transpose(0, 1)
    if not x.numel():
        raise ValueError(f"a replay needs at least one step and one sample, got shape {tuple(x.shape)}")
    return x
