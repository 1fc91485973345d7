"""Runs a backward pass."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fewfire.engine.cpu.passes import stack as names
from fewfire.engine.cpu.passes.backward_layout import backward_layout, repeated
from fewfire.engine.cpu.passes.forward import Settings
from fewfire.engine.cpu.passes.stack import rounded
from fewfire.engine.cpu.products.link import gradient_of
from fewfire.engine.cpu.runtime.memory import Name
from fewfire.engine.cpu.runtime.workspace import Workspace


def backward(
    settings: Settings,
    saved: Mapping[Name, Tensor],
    listed: list[int],
    gradients: Mapping[Name, Tensor],
    wanted: tuple[Name, ...],
) -> dict[Name, Tensor]:
    """From the gradients of some results, those of the `wanted` operands, by `gradient_of` their names.

    Those of a param and of a shared state have a row for each sample. The pass starts at the last layer whose
    entries are `listed`.
    """
    stack = settings.stack
    incoming = {gradient_of(name): gradient for name, gradient in gradients.items()}
    for k, layer in enumerate(stack.layers[: len(listed)]):
        for which in range(layer.program.outputs):
            name = gradient_of((k, "output", which))
            if name not in incoming:
                incoming[repeated(name)] = torch.zeros(layer.units, dtype=torch.float32, device="cpu")
            elif incoming[name].stride()[:2] == (0, 0) and stack.rows:  # As that of a sum is.
                incoming[repeated(name)] = incoming.pop(name)[0, 0]
    counts = [rounded(entries, stack.rows * stack.layers[k].units) for k, entries in enumerate(listed)]
    tensors = {**saved, **incoming}
    layout = backward_layout(stack, (*incoming, names.OUT_OFFSETS), wanted, tuple(counts))
    with Workspace(layout.memory, tensors) as space:
        settings.bind(space, tensors)
        if names.OUT_VALUES in gradients:
            space.numbers[names.OUT_ENTRIES] = listed[-1]
            space.bind(gradient_of(names.OUT_VALUES), gradients[names.OUT_VALUES], (listed[-1],))
        if names.VALUES in wanted:
            space.make(gradient_of(names.VALUES), (space.numbers[names.ENTRIES],))
        for first in range(0, layout.span.blocks, layout.rounds):
            space.launch(layout.steps, first, min(first + layout.rounds, layout.span.blocks))
            settings.check(space, tensors)
    return space.results
