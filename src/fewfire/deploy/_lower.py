"""Turns a model, as it is in evaluation, into a plan."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch

from fewfire import _torch, interop, nn
from fewfire.cells import RECURRENCES, Cell, Currents, Step, delta, options, readout
from fewfire.deploy._builder import Builder, gates_of
from fewfire.deploy._noise import with_noise
from fewfire.deploy._plan import Buffer, Part, Plan, Pool, Reduce, Window

_TORCH_RECURRENCES = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "tanh", "RNN_RELU": "relu"}
_IDLE = (torch.nn.Identity, torch.nn.Dropout, interop.HeldDropout)
_CARRY = 2.0**23


def lower(model: torch.nn.Module) -> Plan:
    """Raises a `ValueError` that names the layer, for whatever a plan cannot do exactly."""
    modes = {module: module.training for module in model.modules()}
    try:
        return _plan_of(model.eval())  # A layer's constants may depend on its mode.
    finally:
        for module, mode in modes.items():
            module.training = mode


@torch.no_grad()
def _plan_of(model: torch.nn.Module) -> Plan:
    for name, module in model.named_modules():
        with interop.refusing(_doing(name, module)):
            interop.check_unaltered(module, backward=False)
    modules = [(name, module) for name, module in _unnested("", model) if type(module) not in _IDLE]
    inputs = next(filter(None, (_inputs(module) for _, module in modules)), None)
    builder, first = Builder(), Buffer("input", inputs or 0, "input")
    x, is_reduced = first, False
    for position, (name, module) in enumerate(modules):
        builder.prefix = f"layer{position}"
        with interop.refusing(_doing(name, module)):
            if _inputs(module) not in (None, x.size):
                raise ValueError(f"it takes {_inputs(module)} inputs, and gets {x.size}")
            if getattr(module, "bidirectional", False):
                raise ValueError("it is bidirectional, and so needs steps that are yet to come")
            if isinstance(module, nn.SequenceModule):
                if is_reduced:
                    raise ValueError("expected a readout that reduces over time to be the last layer")
                is_reduced = module.reduces_time
            x = _module(builder, module, x, is_reduced)
    if inputs is None:
        raise ValueError("expected a model with at least one layer")
    shape = getattr(modules[0][1], "in_shape", None)  # A cell may have a constant of this name.
    return Plan(first, x, tuple(builder.operations), shape if isinstance(shape, tuple) else (inputs,))


def _doing(name: str, module: torch.nn.Module) -> str:
    return f"deploy {f'layer {name}' if name else 'the model'}, {type(module).__name__}"


def _is(module: torch.nn.Module, kind: Any) -> bool:
    """Whether it computes what this class does, which a subclass with a `forward` of its own need not."""
    return isinstance(module, kind) and type(module).forward is kind.forward


def _unnested(name: str, module: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    if _is(module, nn.Sequential) or _is(module, torch.nn.Sequential):
        children = list(_torch.children(module).items())
    elif _is(module, nn.Checkpointed):
        children = [("module", module.module)]
    elif isinstance(key := vars(type(module)).get("wraps"), str):
        children = [(key, getattr(module, key))]
    else:
        yield name, module
        return
    for key, child in children:
        yield from _unnested(f"{name}.{key}" if name else key, child)


def _inputs(module: Any) -> int | None:
    if isinstance(module, nn.Layer):
        return module.in_features or module.cell.gates * module.out_features
    if isinstance(module, interop.PerStep):
        return math.prod(module.shape)
    sizes = (getattr(module, name, None) for name in ("in_features", "input_size", "num_features"))
    return next((size for size in sizes if isinstance(size, int)), None)


def _module(builder: Builder, module: Any, x: Buffer, is_reduced: bool) -> Buffer:
    if _is(module, nn.Layer):
        return _layer(builder, module, x)
    if any(_is(module, kind) for kind in (nn.DeltaBase, torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)):
        return _recurrent(builder, module, x)
    if type(module) in (nn.MaxPool2d, nn.AvgPool2d, interop.SumPool2d, interop.Vote):
        sizes = module.in_shape[0], module.in_shape[1:], module.out_shape[0], module.out_shape[1:]
        divisor = {nn.MaxPool2d: 0, interop.SumPool2d: 1}.get(type(module), math.prod(module.kernel))
        window, y = (
            Window(*sizes, module.kernel, module.stride, module.padding),
            builder.buffer("pooled", module.out_features),
        )
        builder.operations.append(Pool(builder.name("pool"), x, y, window, divisor))
        return y
    if _is(module, torch.nn.Linear):
        y = builder.matrix("input", x, module.weight.T)
        return (
            y
            if module.bias is None
            else builder.function("add", operator.add, y, builder.constant("bias", module.bias))
        )
    if _is(module, torch.nn.BatchNorm1d) and module.running_mean is not None:
        scale = (module.running_var + module.eps).rsqrt() * (module.weight if module.affine else 1)
        shift = (module.bias if module.affine else 0) - module.running_mean * scale
        constants = builder.constant("scale", scale), builder.constant("shift", shift)
        return builder.function("norm", lambda y, scale, shift: y * scale + shift, x, *constants)
    if type(module) is interop.PerStep and type(module.module) is interop.Scale:
        scale = builder.constant("scale", module.module.scale.expand(module.shape))
        return builder.function("scale", operator.mul, x, scale)
    if type(module) in (torch.nn.Softmax, torch.nn.LogSoftmax):
        if module.dim not in (-1, 1 if is_reduced else 2):
            raise ValueError(f"expected dim=-1, which is that of the units, got {module.dim}")
        return _softmax(builder, x, type(module) is torch.nn.LogSoftmax)
    if type(module).__module__ == torch.nn.ReLU.__module__ and not module.state_dict():
        return builder.function("activation", lambda y: module(y.clone()), x)  # It may work in place.
    raise ValueError(
        "only fewfire's layers and pools, and torch's Linear, BatchNorm1d, Dropout, recurrent layers and "
        "activations, in a Sequential, can be stepped"
    )


def _layer(builder: Builder, layer: nn.Layer, x: Buffer) -> Buffer:
    if type(layer)._output not in (nn.Layer._output, nn.Readout._output):
        raise ValueError("it computes its output in a way of its own")
    if layer.cap is not None and layer.cap < layer.out_features:
        raise ValueError("its cap drops spikes at random; set its cap to None")
    units, gates, constants = layer.out_features, layer.cell.gates, layer.constants()
    emitted, fed_back, draws = None, [], layer._draws(constants)
    if synapses := layer._synapses("input"):
        x = builder.connect("input", x, *synapses, gates * units)
    if synapses := layer._synapses("recurrent"):
        emitted = builder.buffer("emitted", units, is_state=True)
        fed_back = gates_of(builder.connect("recurrent", emitted, *synapses, gates * units), gates, units)

    # A norm stays in the cell. Folded into 8-bit weights, one loud channel would cost the rest their digits.
    gain, bias = layer.norm.folded() if layer._has_norm else (None, None)
    if layer.bias is not None:
        bias = layer.bias if bias is None else bias + layer.bias
    for name_of, whole in (options.gain_name, gain), (options.bias_name, bias):
        if whole is not None:
            constants |= {name_of(gate): part for gate, part in enumerate(whole.chunk(gates))}
    cell = options.extend(layer.cell, gain=gain is not None, bias=bias is not None)

    state = {name: builder.buffer(name, units, is_state=True) for name in cell.state}
    if draws:
        cell, index, counter = with_noise(builder, cell, units)
        constants, state = constants | index, state | counter
    reduce = layer.reduce if isinstance(layer, nn.Readout) else None
    if reduce in ("mean", "max"):
        steps = _steps_so_far(builder, units)
    if reduce == "max":
        lowest = torch.finfo(torch.float32).min
        builder.function(
            "start", lambda peak, n: peak.where(n > 1, lowest), state["peak"], steps, into=state["peak"]
        )
    y = builder.cell("cell", cell, constants, units, state, gates_of(x, gates, units), fed_back, emitted)
    if reduce == "mean":
        return builder.function("mean", operator.truediv, state["total"], steps)
    if reduce == "softmax":
        # The readout's own compensated sum, without a leak, keeps the total exact over millions of steps.
        totals = {name: builder.buffer(f"shares_{name}", units, is_state=True) for name in readout.SUM.state}
        builder.cell("sum", readout.SUM, {"beta": 0.0}, units, totals, [Part(_softmax(builder, state["u"]))])
        return totals["total"]
    if (y := state["peak"] if reduce == "max" else state["u"] if reduce else y) is None:
        raise ValueError("expected the cell to emit events or to return a dense output")
    return y


def _count(state: Any, currents: Currents, constants: Any) -> Step:
    """One float would stand still after 2**24 steps. Two count to 2**47, which is 4,000 years at 1 kHz."""
    low = state.low + 1
    carry = torch.where(low == _CARRY, _CARRY, 0.0)
    return Step({"low": low - carry, "high": state.high + carry}, outputs=(state.high + low,))


_COUNT = Cell(_count, state=("low", "high"), gates=0)


def _steps_so_far(builder: Builder, units: int) -> Buffer:
    state = {name: builder.buffer(f"steps_{name}", units, is_state=True) for name in _COUNT.state}
    steps = builder.cell("count", _COUNT, {}, units, state, [])
    assert steps is not None
    return steps


def _softmax(builder: Builder, x: Buffer, is_log: bool = False) -> Buffer:
    def over_all(name: str, source: Buffer, is_sum: bool) -> Buffer:
        builder.operations.append(
            Reduce(builder.name(f"find_{name}"), source, y := builder.buffer(name, x.size), is_sum)
        )
        return y

    top = over_all("top", x, is_sum=False)
    powers = builder.function("exp", lambda u, top: (u - top).exp(), x, top)
    total = over_all("powers", powers, is_sum=True)
    if is_log:
        return builder.function("log_share", lambda u, top, total: u - top - total.log(), x, top, total)
    return builder.function("share", operator.truediv, powers, total)


def _recurrent(builder: Builder, layer: Any, x: Buffer) -> Buffer:
    """A Delta layer, or torch's own, which is one with a threshold of zero."""
    if getattr(layer, "proj_size", 0):
        raise ValueError("it has a projection; train it without proj_size")
    is_delta = isinstance(layer, nn.DeltaBase)
    recurrence = RECURRENCES[layer._recurrence if is_delta else _TORCH_RECURRENCES[layer.mode]]
    thresholds = (layer.input_threshold, layer.hidden_threshold) if is_delta else (0.0, 0.0)
    units, gates, prefix = layer.hidden_size, recurrence.gates, builder.prefix
    for k in range(layer.num_layers):
        builder.prefix = f"{prefix}_{k}" if layer.num_layers > 1 else prefix
        held = builder.buffer("held_input", x.size, is_state=True)
        change = builder.cell(
            "encoder", delta.ENCODER, {"threshold": thresholds[0]}, x.size, {"held": held}, [Part(x)]
        )
        assert change is not None
        state = {name: builder.buffer(name, units, is_state=True) for name in (*recurrence.hidden, "held")}
        emitted = builder.buffer("emitted", units, is_state=True)
        weights = getattr(layer, f"weight_ih_l{k}").T, getattr(layer, f"weight_hh_l{k}").T
        sums = [
            gates_of(builder.matrix("input", change, weights[0], held, nn.REFRESH_STEPS), gates, units),
            gates_of(
                builder.matrix("recurrent", emitted, weights[1], state["held"], nn.REFRESH_STEPS),
                gates,
                units,
            ),
        ]
        # The cell adds its currents to running sums in its state. Here the products keep those sums, so
        # the cell is given them whole as its currents, and finds only the biases in that state.
        biases = [getattr(layer, f"bias_{side}_l{k}", torch.zeros(gates * units)) for side in ("ih", "hh")]
        for gate, bias in enumerate(recurrence.preactivations(*biases)):
            state[recurrence.sums[gate]] = builder.constant(f"bias{gate}", bias)
        builder.cell(
            "cell", recurrence.cell, {"threshold": thresholds[1]}, units, state, sums[0], sums[1], emitted
        )
        x = state["h"]
    return x
