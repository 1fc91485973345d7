"""Describes calls as a stack, and joins its two passes to autograd as one node."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fewfire._torch import under_forward_mode
from fewfire.engine import tracing
from fewfire.engine.call import Call, Result, Synapses
from fewfire.engine.cpu.passes import dropout
from fewfire.engine.cpu.passes import stack as names
from fewfire.engine.cpu.passes.backward import backward
from fewfire.engine.cpu.passes.forward import Settings, forward
from fewfire.engine.cpu.passes.forward_layout import forward_layout
from fewfire.engine.cpu.passes.stack import Layer, Stack, rounded
from fewfire.engine.cpu.products import PRODUCTS
from fewfire.engine.cpu.products.link import gradient_of, state_name
from fewfire.engine.cpu.runtime.memory import Name
from fewfire.engine.incoming import plain_gradients
from fewfire.events import Events, from_lists, lists


def run(calls: Sequence[Call]) -> list[Result]:
    settings, tensors = describe(calls)
    stack = settings.stack
    if stack.differentiable or under_forward_mode():  # The node refuses a tangent.
        returned: list[Name] = []
        outputs = _Stack.apply(settings, returned, *tensors.values())
        found = dict(zip(returned, outputs, strict=True))
    else:
        found, _ = forward(forward_layout(stack), settings, tensors)
    results = []
    for k, (call, layer) in enumerate(zip(calls, stack.layers, strict=False)):
        state = {name: found[k, "final state", name] for name in call.cell.state if name not in call.unwanted}
        for role, name in _remembered(call):
            state[f"{role}_{name}"] = found[state_name(k, role, name, "final ")]
        outputs = tuple([found[k, "output", which] for which in range(layer.program.outputs)])
        results.append(
            Result(None, outputs, state, found.get((k, "final emitted", 0)), found.get((k, "dropped", 0)))
        )
    if stack.returns_events:
        parts = found[names.OUT_OFFSETS], found[names.OUT_INDICES], found[names.OUT_VALUES]
        events = from_lists(*parts, (stack.steps, stack.batch, stack.layers[-1].units))
        results[-1] = results[-1]._replace(events=events)
    return results


def describe(calls: Sequence[Call]) -> tuple[Settings, dict[Name, Tensor]]:
    """The stack of the first call and of as many of the following as can join it, and its tensors."""
    inputs, lengths = calls[0].inputs, calls[0].lengths
    assert inputs is not None
    steps, batch, sources = inputs.shape
    tensors: dict[Name, Tensor] = {} if lengths is None else {names.LENGTHS: lengths}
    if isinstance(inputs, Events):
        tensors[names.OFFSETS], tensors[names.INDICES], tensors[names.VALUES] = lists(inputs)
        entries = rounded(tensors[names.INDICES].numel(), steps * batch * sources)
    else:
        tensors[names.CURRENTS], entries = inputs, 0
    recording = torch.is_grad_enabled()
    differentiable = recording and inputs.requires_grad
    layers: list[Layer] = []
    scalars: list[float] = []
    dropouts = {}
    for k, call in enumerate(calls):
        constants = tracing.split_constants(call.by_unit().constants)
        own = _tensors_of(k, call, constants.params)
        differentiable = differentiable or (recording and any(x.requires_grad for x in own.values()))
        program = tracing.program(call.cell, constants.signature, call.recurrent is not None, differentiable)
        if not program.emits and (call.recurrent or call.cap):
            raise ValueError("expected the cell of a recurrent or capped layer to emit events")
        if k and (noise := calls[k - 1].dropout):
            layers[-1], dropouts[k - 1] = layers[-1]._replace(drops=True), noise.p
            tensors |= dropout.noise_tensors(k - 1, noise)
        connections = call.input and call.input.connection, call.recurrent and call.recurrent.connection
        variants = _variant(call.input), _variant(call.recurrent)
        counts = len(constants.scalars), len(constants.params), call.cap.limit if call.cap else 0
        layers.append(
            Layer(program, call.units, call.cell.state, *connections, variants, *counts, False, call.unwanted)
        )
        tensors |= own
        scalars += constants.scalars
        if not program.emits:
            break
    stack = Stack(steps, batch, tuple(layers), tuple(tensors), entries, torch.get_num_threads())
    return Settings(stack, scalars, dropouts), tensors


def _variant(synapses: Synapses | None) -> int:
    return PRODUCTS[type(synapses.connection)].variant(*synapses) if synapses else 0


def _remembered(call: Call) -> list[tuple[str, str]]:
    """The role and the name of each state of its connections."""
    roles = ("input", call.input), ("recurrent", call.recurrent)
    return [(role, name) for role, each in roles if each for name in each.connection.state(call.width)]


def _tensors_of(k: int, call: Call, params: list[Tensor]) -> dict[Name, Tensor]:
    tensors: dict[Name, Tensor] = {}
    for role, synapses in ("input", call.input), ("recurrent", call.recurrent):
        if synapses is not None:
            for name, parameter in synapses.parameters.items():
                tensors[k, role, name] = parameter
    for role, name in _remembered(call):
        if (start := call.state.get(f"{role}_{name}")) is not None:
            tensors[state_name(k, role, name)] = start
    for name in call.cell.state:
        if (start := call.state.get(name)) is not None:
            tensors[k, "shared state" if start.dim() == 1 else "state", name] = start
    for which, param in enumerate(params):
        tensors[k, "param", which] = param
    if call.emitted is not None and call.recurrent is not None:
        tensors[k, "emitted", 0] = call.emitted
    if call.cap is not None:
        tensors[k, "seed", "cap"], tensors[k, "step", "cap"] = call.cap.seed, call.cap.step
    return tensors


def _is_needed_again(name: Name, frozen: int) -> bool:
    """The record holds what a cell needs of its state and currents, and all that frozen layers sent."""
    if isinstance(name, tuple):
        layer, kind, which = name
        return (layer >= frozen and not kind.endswith("state")) or which == "dropout"
    return name == names.LENGTHS or (name != names.CURRENTS and not frozen)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, returned: list[Name], *operands: Tensor) -> tuple[Tensor, ...]:
        """Leaves the names of its results in `returned`."""
        stack, frozen = settings.stack, settings.stack.frozen
        tensors = dict(zip(stack.present, operands, strict=True))
        results, ctx.listed = forward(forward_layout(stack), settings, tensors)
        saved = {name: tensor for name, tensor in tensors.items() if _is_needed_again(name, frozen)}
        if names.TAPE in results:
            saved[names.TAPE] = results.pop(names.TAPE)
        if names.OUT_OFFSETS in results:
            saved[names.OUT_OFFSETS] = results[names.OUT_OFFSETS]
        if frozen:
            ctx.mark_non_differentiable(*[x for name, x in results.items() if stack.layer_of(name) < frozen])
        returned += results
        ctx.settings, ctx.returned, ctx.saved_names = settings, returned, list(saved)
        ctx.save_for_backward(*saved.values())
        ctx.set_materialize_grads(False)
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        stack = ctx.settings.stack
        reached = [name for name, each in zip(ctx.returned, gradients, strict=True) if each is not None]
        pairs = zip(ctx.returned, plain_gradients(gradients), strict=True)
        incoming = {name: gradient for name, gradient in pairs if gradient is not None}
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        wanted = tuple(itertools.compress(stack.present, ctx.needs_input_grad[2:]))
        # Layers above the last that has a part in the loss get no gradient, as if they had not been fused.
        layers = max(map(stack.layer_of, reached), default=len(stack.layers) - 1) + 1
        found = backward(ctx.settings, saved, ctx.listed[:layers], incoming, wanted)
        # Autograd sums a gradient that has a row for each sample, where the operand is one row for all.
        return None, None, *[found.get(gradient_of(name)) for name in stack.present]
