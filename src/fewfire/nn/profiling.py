"""Counts activity and operations, by layer, from the lists that ran."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fewfire import engine
from fewfire._torch import pytree
from fewfire.events import Events, lists
from fewfire.nn import delta_pass, neurobench


@dataclass
class Operations:
    """Totals of the weight products in one direction. Elementwise work is not counted."""

    dense: int = 0  # What a dense layer does: inputs x outputs a step forward, and twice that backward.
    accumulates: int = 0  # Done with activations that were all -1, 0 or 1.
    multiply_accumulates: int = 0
    weight_words: int = 0  # A weight row moves once in a step if any sample needs it.

    @property
    def effective(self) -> int:
        return self.accumulates + self.multiply_accumulates

    def __add__(self, other: Operations) -> Operations:
        return Operations(*map(sum, zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)))


@dataclass
class LayerProfile:
    """One module's totals. Rates are None for a module that emits no events."""

    kind: str
    backend: str = "torch"
    steps: int = 0  # Summed over samples, without padding.
    forward: Operations = field(default_factory=Operations)
    backward: Operations = field(default_factory=Operations)
    _slots: int = field(default=0, repr=False)
    _listed: int = field(default=0, repr=False)
    _fired: dict[int, Tensor] = field(default_factory=dict, repr=False)  # For each stacked pass, by unit.

    @property
    def firing_rate(self) -> float | None:
        """The share of outputs that were not zero. For a Delta layer, of hidden changes."""
        return sum(int(f.sum()) for f in self._fired.values()) / self._slots if self._slots else None

    @property
    def listed_share(self) -> float | None:
        return self._listed / self._slots if self._slots else None

    @property
    def silent_units(self) -> int | None:
        return sum(int((f == 0).sum()) for f in self._fired.values()) if self._slots else None

    @property
    def sparsity(self) -> float:
        """The share of the dense forward operations that was skipped."""
        return 1 - self.forward.effective / self.forward.dense if self.forward.dense else 0.0

    def to_dict(self) -> dict[str, Any]:
        names = ("kind", "backend", "steps", "firing_rate", "listed_share", "silent_units", "sparsity")
        directions = {name: dataclasses.asdict(getattr(self, name)) for name in ("forward", "backward")}
        return {name: getattr(self, name) for name in names} | directions


@dataclass
class Profile:
    """`layers` maps each module's name to its counts. Print it for a table."""

    layers: dict[str, LayerProfile] = field(default_factory=dict)
    _counts: neurobench.Counts = field(default_factory=neurobench.Counts, repr=False, compare=False)

    @property
    def forward(self) -> Operations:
        return sum((layer.forward for layer in self.layers.values()), Operations())

    @property
    def backward(self) -> Operations:
        return sum((layer.backward for layer in self.layers.values()), Operations())

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {name: layer.to_dict() for name, layer in self.layers.items()}

    def neurobench(self, executions: int | None = None) -> dict[str, Any]:
        """NeuroBench's figures under its names, with the weights as they are now.

        Operations are for one execution, which is one sample of one call unless you give their number.
        """
        slots = sum(layer._slots for layer in self.layers.values())
        fired = sum(int(units.sum()) for layer in self.layers.values() for units in layer._fired.values())
        return self._counts.figures((slots - fired) / slots if slots else 0.0, executions)

    def __str__(self) -> str:
        rows = [["layer", "backend", "firing", "listed", "silent"]]
        rows[0] += [f"{way} {count}" for way in ("fwd", "bwd") for count in ("dense", "AC", "MAC", "words")]
        for name, layer in self.layers.items():
            rates = [
                "-" if rate is None else f"{rate:.2%}" for rate in (layer.firing_rate, layer.listed_share)
            ]
            silent = "-" if layer.silent_units is None else str(layer.silent_units)
            counts = (*dataclasses.astuple(layer.forward), *dataclasses.astuple(layer.backward))
            per_step = [f"{count / max(layer.steps, 1):,.0f}" for count in counts]
            rows.append([f"{name} {layer.kind}".strip(), layer.backend, *rates, silent, *per_step])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        return "\n".join([*lines, "Operations and weight words are for one step of one sample."])


@contextlib.contextmanager
def profile(model: torch.nn.Module) -> Iterator[Profile]:
    """Counts the activity and the operations of a model inside a `with` block.

    It covers fewfire's layers and torch's `Linear`, `RNN`, `GRU` and `LSTM`, with the backward passes of the
    calls in the block. Counting slows the model down.

    Args:
        model: Any torch module.

    Returns:
        A context manager that gives the profile. Print that for a table. Its `layers` hold the counts of each
        module by name, `forward` and `backward` are their totals, `to_dict()` gives plain data, and
        `neurobench()` gives NeuroBench's figures.

    Example:
        >>> model = ff.nn.Sequential(ff.nn.LIF(8, 16), ff.nn.Readout(16, 3))
        >>> with ff.profile(model) as profile:
        ...     model(ff.Events.from_dense(torch.eye(8)[:, None]))[0].sum().backward()
        >>> first = profile.layers["0"]
        >>> first.forward.dense, first.forward.effective, first.sparsity
        (1024, 128, 0.875)
    """
    recorder = _Recorder(model)
    with contextlib.ExitStack() as stack:
        for observers, observer in [
            (engine.observers, recorder.engine_call),
            (delta_pass.dense_observers, recorder.delta_product),
        ]:
            observers.append(observer)  # type: ignore[attr-defined]
            stack.callback(observers.remove, observer)  # type: ignore[attr-defined]
        for module in recorder.names:
            if isinstance(module, torch.nn.Linear | torch.nn.RNNBase):
                stack.enter_context(module.register_forward_hook(recorder.torch_call))
        stack.enter_context(model.register_forward_pre_hook(recorder.counts.add_samples))
        yield recorder.profile


class _Use(NamedTuple):
    """How many weight rows a product touched."""

    each_sample: int
    any_sample: int


class _Product(NamedTuple):
    weight: Tensor
    width: float  # The operations of one source.
    dense_rows: int
    nonzero: _Use
    listed: _Use | None  # None where the input needs no gradient.
    binary: bool = False


class _Recorder:
    def __init__(self, model: torch.nn.Module) -> None:
        self.names = {module: name for name, module in model.named_modules()}
        self.counts = neurobench.Counts(model)
        self.profile = Profile(_counts=self.counts)

    def _layer(self, module: Any) -> LayerProfile | None:
        if module not in self.names:
            return None
        return self.profile.layers.setdefault(self.names[module], LayerProfile(type(module).__name__))

    def engine_call(self, backend: str, call: engine.Call, result: engine.Result) -> None:
        module, number = delta_pass.module_and_pass(call.owner)
        if (layer := self._layer(module)) is None or call.inputs is None:
            return
        steps, batch, _ = call.inputs.shape
        lengths = (
            call.lengths
            if call.lengths is not None
            else torch.full((batch,), steps, device=call.inputs.device)
        )
        live = engine.running(lengths, steps)
        layer.backend = backend
        if number == 0:
            layer.steps += int(lengths.sum())
        products = []
        if call.input is not None:
            self.counts.add((module, number, "input"), call.input, call.width, call.inputs, live)
        if isinstance(call.inputs, Events) and call.input is not None:
            products.append(
                _sparse_product(call.input, call.width, call.inputs, live, call.inputs.requires_grad)
            )
        elif call.input is not None:
            (connection, parameters), rows = call.input, _Use(int(lengths.sum()), int(live.any(1).sum()))
            product = _dense_product(
                parameters["weight"], connection.sources, rows, call.inputs.requires_grad
            )
            products.append(product._replace(width=connection.fan_out(call.width)))
        if result.events is not None:
            _, indices, values = lists(result.events)
            fired = torch.bincount(indices[values != 0], minlength=call.units)
            layer._fired[number] = fired + layer._fired.get(number, 0)
            layer._listed += len(indices)
            layer._slots += int(lengths.sum()) * call.units
            if call.recurrent is not None and steps:
                first = values.new_zeros(batch, call.units) if call.emitted is None else call.emitted
                previous = Events.cat([Events.from_dense(first[None]), result.events[:-1]])
                products.append(_sparse_product(call.recurrent, call.width, previous, live, True))
                self.counts.add((module, number, "recurrent"), call.recurrent, call.width, previous, live)
        _count(layer, products, pytree.tree_leaves(tuple(result)))

    def delta_product(self, owner: Any, weight: Tensor, held: Tensor, product: Tensor, steps: int) -> None:
        if (layer := self._layer(owner.layer)) is None:
            return
        batch = held.shape[-2]
        if owner.number == 0 and weight is owner.weight_ih:
            layer.steps += steps * batch
        key = owner.layer, owner.number, "input" if weight is owner.weight_ih else "recurrent"
        self.counts.add_dense(key, weight, steps * batch, (held != 0).flatten(0, -2).sum(0))
        counted = _dense_product(weight, weight.shape[1], _Use(batch, 1), held.requires_grad)
        _count(layer, [counted._replace(dense_rows=counted.dense_rows * steps)], [product])

    def torch_call(self, module: Any, args: tuple[Any, ...], output: Any) -> None:
        if not args or (layer := self._layer(module)) is None:
            return
        x = args[0].data if isinstance(args[0], PackedSequence) else args[0]
        samples = x.shape[:-1].numel()
        if isinstance(args[0], PackedSequence):
            steps = len(args[0].batch_sizes)
        elif x.dim() >= 3:
            steps = x.shape[int(getattr(module, "batch_first", False))]
        else:
            steps = 1 if isinstance(module, torch.nn.Linear) else samples
        layer.steps += samples
        weights = {n: w for n, w in module.named_parameters() if n.startswith("weight") and w.dim() == 2}
        self.counts.add_torch(module, weights, x, steps)
        products = [_dense_product(w, w.shape[1], _Use(samples, steps), True) for w in weights.values()]
        _count(layer, products, pytree.tree_leaves(output))


def _dense_product(weight: Tensor, sources: int, rows: _Use, needs_grad: bool) -> _Product:
    use = _Use(rows.each_sample * sources, rows.any_sample * sources)
    return _Product(weight, weight.numel() // sources, use.each_sample, use, use if needs_grad else None)


def _sparse_product(
    synapses: engine.Synapses, width: int, events: Events, live: Tensor, needs_grad: bool
) -> _Product:
    _, indices, values = lists(events)
    rows = lists(events).rows()
    listed = live.flatten()[rows]
    nonzero = listed & (values != 0)
    step_and_source = rows // max(events.shape[1], 1) * events.shape[2] + indices

    def use(mask: Tensor) -> _Use:
        return _Use(int(mask.sum()), len(step_and_source[mask].unique()))

    binary = bool((values[nonzero].abs() == 1).all())
    dense_rows = int(live.sum()) * events.shape[2]
    return _Product(
        synapses.parameters["weight"],
        synapses.connection.fan_out(width),
        dense_rows,
        use(nonzero),
        use(listed) if needs_grad else None,
        binary,
    )


def _count(layer: LayerProfile, products: list[_Product], outputs: Iterable[Any]) -> None:
    backward = Operations()
    for product in products:
        sums = _operations(product.nonzero, product.width, product.binary)
        layer.forward += sums + Operations(dense=round(product.dense_rows * product.width))
        backward += Operations(dense=2 * round(product.dense_rows * product.width))
        if product.weight.requires_grad:
            backward += sums
        if product.listed is not None:
            backward += _operations(product.listed, product.width, binary=False)

    def count_backward(_: Any) -> None:
        layer.backward += backward

    if differentiable := [t for t in outputs if isinstance(t, Tensor) and t.grad_fn is not None]:
        torch.autograd.graph.register_multi_grad_hook(differentiable, count_backward, mode="any")


def _operations(use: _Use, width: float, binary: bool) -> Operations:
    done = round(use.each_sample * width)
    return Operations(0, done if binary else 0, 0 if binary else done, round(use.any_sample * width))
