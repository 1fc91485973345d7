"""Traces a cell and its backward pass."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import torch
from torch import Tensor

from fewfire.cells import Cell, Currents
from fewfire.engine import cell_noise
from fewfire.engine.tracing.constants import Signature, rebuild
from fewfire.engine.tracing.cut import choose_saved
from fewfire.engine.tracing.graph import Kernel, Slot
from fewfire.engine.tracing.recorder import Recorder, UnsupportedOperator

_SHAPES = (2, 3), (5, 7)  # Of the stand-in tensors. A cell must trace alike for both.


@dataclass(frozen=True, eq=False)
class Program:
    """A traced cell. State variables are numbered in the order of `cell.state`."""

    forward: Kernel
    backward: Kernel | None  # None if traced without gradients; nothing is then saved.
    states: int
    gates: int
    emits: bool
    outputs: int
    spikes: bool  # Whether all that it emits is 0, 1 or NaN.
    saved: int = 0  # Floats for each neuron and step.
    flags: int = 0  # Masks for each neuron and step.
    learned: tuple[int, ...] = ()  # The params that backward stores a gradient for.
    # If false, backward stores no grad_recurrent: there is no recurrence, or it equals grad_input.
    recurrent_apart: bool = False


@functools.lru_cache(maxsize=512)
def program(cell: Cell, signature: Signature, recurrent: bool, differentiable: bool) -> Program:
    trace = functools.partial(_trace, cell, signature, recurrent, differentiable)
    first, second = _on_a_new_thread(lambda: [trace(shape) for shape in _SHAPES])
    if repr(first) != repr(second):  # As text, a NaN constant equals itself.
        raise UnsupportedOperator("it depends on a tensor's shape, or is not pure; pass sizes as constants")
    return first


def _on_a_new_thread(work: Callable[[], list[Program]]) -> list[Program]:
    """It has none of the caller's grad mode, autocast, saved-tensor hooks or dispatch modes."""
    future: Future[list[Program]] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run).start()  # An executor would refuse once the main thread has ended.
    return future.result()


def _trace(
    cell: Cell, signature: Signature, recurrent: bool, differentiable: bool, shape: tuple[int, int]
) -> Program:
    recorder = Recorder(shape)
    cell_noise.uniform.set(recorder.uniform)  # For this thread alone.
    graph = recorder.graph
    leaves: dict[Slot, Tensor] = {}

    def leaf(kind: str, number: int, requires_grad: bool = True) -> Tensor:
        tensor = recorder.load(Slot(kind, number), requires_grad)
        if requires_grad:
            leaves[Slot(f"grad_{kind}", number)] = tensor
        return tensor

    zero = recorder.bind(torch.zeros(shape, dtype=torch.float32), graph.const(0.0))
    state = {name: leaf("state", number) for number, name in enumerate(cell.state)}
    currents = Currents(
        tuple(leaf("input", gate) for gate in range(cell.gates)),
        tuple(leaf("recurrent", gate) if recurrent else zero for gate in range(cell.gates)),
    )
    constants = rebuild(signature, lambda n: leaf("scalar", n, False), functools.partial(leaf, "param"))
    with recorder:
        step = cell(state, currents, constants)

    results = {Slot("state", number): step.state[name] for number, name in enumerate(cell.state)}
    results |= {Slot("output", number): output for number, output in enumerate(step.outputs)}
    stores = {}
    if step.emit is not None:
        results[Slot("emit")] = step.emit.value
        stores[Slot("listed")] = recorder.value(step.emit.listed).mask().node
    stores |= {slot: recorder.value(tensor).real().node for slot, tensor in results.items()}
    spikes = step.emit is not None and graph.is_spike(stores[Slot("emit")])
    counts = len(cell.state), cell.gates, step.emit is not None, len(step.outputs), spikes
    if not differentiable:
        return Program(graph.kernel(stores), None, *counts)

    gradients = _trace_backward(recorder, results, leaves)
    recurrent_apart = recurrent and any(
        gradients[Slot("grad_recurrent", gate)] != gradients[Slot("grad_input", gate)]
        for gate in range(cell.gates)
    )
    if not recurrent_apart:
        gradients = {slot: node for slot, node in gradients.items() if slot.kind != "grad_recurrent"}
    kept = choose_saved(graph, set(gradients.values()))
    masks = [node for node in kept if graph.nodes[node].is_mask]
    floats = [node for node in kept if node not in masks]
    loads = {node: Slot("saved", number) for number, node in enumerate(floats)}
    loads |= {node: Slot("flag", number) for number, node in enumerate(masks)}
    return Program(
        graph.kernel(stores | {slot: node for node, slot in loads.items()}),
        graph.kernel(gradients, loads),
        *counts,
        saved=len(floats),
        flags=len(masks),
        learned=tuple(slot.number for slot in gradients if slot.kind == "grad_param"),
        recurrent_apart=recurrent_apart,
    )


def _trace_backward(
    recorder: Recorder, results: dict[Slot, Tensor], leaves: dict[Slot, Tensor]
) -> dict[Slot, int]:
    # Passing the gradients as grad_outputs would import sympy. The sum's own backward folds away.
    terms = [
        (result * recorder.load(Slot(f"grad_{slot.kind}", slot.number))).sum()
        for slot, result in results.items()
        if result.requires_grad
    ]
    found: tuple[Tensor | None, ...] = (None,) * len(leaves)
    if terms:
        loss = functools.reduce(torch.add, terms)
        with recorder:
            found = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
    return {
        slot: recorder.graph.const(0.0) if gradient is None else recorder.value(gradient).node
        for slot, gradient in zip(leaves, found, strict=True)
    }
