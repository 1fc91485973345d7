"""Runs a forward pass."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fewfire.engine.cpu.passes import dropout, given, staging
from fewfire.engine.cpu.passes import stack as names
from fewfire.engine.cpu.passes.forward_layout import COLLECTED, STAGED_ROWS, ForwardLayout
from fewfire.engine.cpu.passes.stack import Stack
from fewfire.engine.cpu.runtime.memory import Name
from fewfire.engine.cpu.runtime.workspace import Workspace


class Settings(NamedTuple):
    """All of a call that is not a tensor."""

    stack: Stack
    scalars: list[float]
    dropouts: dict[int, float]  # By layer.

    def bind(self, space: Workspace, tensors: Mapping[Name, Tensor]) -> None:
        """Gives their numbers to the names that both passes have, and whose shapes no layout knows."""
        space.bind_floats(names.SCALARS, self.scalars)
        for layer, p in self.dropouts.items():
            dropout.bind_rate(space, layer, p)
        if names.INDICES in tensors:
            space.numbers[names.ENTRIES] = entries = tensors[names.INDICES].numel()
            space.bind(names.INDICES, tensors[names.INDICES], (entries,), torch.int32)
            space.bind(names.VALUES, tensors[names.VALUES], (entries,))

    def check(self, space: Workspace, tensors: Mapping[Name, Tensor]) -> None:
        if space.reported(names.DAMAGED):
            if (connection := self.stack.layers[0].input) is None or names.OFFSETS not in tensors:
                raise RuntimeError("a layer's events changed between its forward and its backward pass")
            raise given.damage(tensors[names.OFFSETS], tensors[names.INDICES], connection.sources)


def forward(
    layout: ForwardLayout, settings: Settings, tensors: Mapping[Name, Tensor]
) -> tuple[dict[Name, Tensor], list[int]]:
    """The results by name, and the entries that each layer listed."""
    stack, span, last_listed = settings.stack, layout.span, (len(settings.stack.layers) - 1, "listed")
    with Workspace(layout.memory, tensors) as space:
        settings.bind(space, tensors)
        for name in layout.zeroed:
            space.results[name].zero_()
        for first in range(0, span.blocks, layout.rounds):
            last, collected = min(first + layout.rounds, span.blocks), space.reported(last_listed)
            space.numbers[staging.FIRST_ROW] = first_row = first * span.block_steps * stack.batch
            space.launch(layout.steps, first, last)
            settings.check(space, tensors)
            if layout.collect is not None:
                needed = space.reported(last_listed)
                # The steps to come are expected to be a little busier than these.
                expected = (needed - collected) * (span.blocks - last) * 5 // (4 * (last - first))
                if not first or needed > len(space.results[names.OUT_VALUES]):
                    _resize_events(space, collected, needed + (expected and max(expected, needed // 2)))
                rows = min(last * span.block_steps * stack.batch, stack.rows) - first_row
                space.numbers |= {COLLECTED: collected, STAGED_ROWS: rows}
                space.launch(layout.collect)
        if layout.collect is not None:
            _trim_events(space, space.reported(last_listed))
    return space.results, [space.reported((k, "listed")) for k in range(len(stack.layers))]


def _resize_events(space: Workspace, used: int, entries: int) -> None:
    for name, dtype in [(names.OUT_INDICES, torch.int32), (names.OUT_VALUES, torch.float32)]:
        old, new = space.results.get(name), space.make(name, (entries,), dtype)
        if old is not None:
            new[:used] = old[:used]


def _trim_events(space: Workspace, used: int) -> None:
    if space.results[names.OUT_VALUES].numel() > 2 * used:
        _resize_events(space, used, used)
    for name in (names.OUT_INDICES, names.OUT_VALUES):
        if space.results[name].numel() > used:
            # Through NumPy, the storage ends where the entries do, so that saving them writes no stale bytes.
            space.results[name] = torch.from_numpy(space.results[name].numpy()[:used])
