"""States as flat bytes, in local and remote memory.

A snapshot also holds the state of torch's random generators, so that a chunk draws the same numbers again.
"""

import numbers
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire._torch import pytree
from fewfire.checkpoint._stores import Link, Store

_ALIGNMENT = 16  # Bytes; enough to view any type.


class _Place(NamedTuple):
    offset: int
    size: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def view(self, buffer: Tensor) -> Tensor:
        return buffer[self.offset : self.offset + self.size].view(self.dtype).view(self.shape)


class _Layout(NamedTuple):
    tree: pytree.TreeSpec
    leaves: list[Any]  # A place for each tensor; other leaves are themselves.
    size: int


def flatten(state: Any) -> tuple[list[Any], pytree.TreeSpec]:
    leaves, tree = pytree.tree_flatten(state)
    for leaf in leaves:
        # Tensors inside an unknown object would silently lose their gradient at each chunk's edge.
        if not isinstance(leaf, Tensor | numbers.Number | str | None):
            raise TypeError(
                "Checkpointed expected a state made of tensors and numbers in tuples, lists, dicts or "
                f"registered pytrees, got a {type(leaf).__name__}"
            )
    return leaves, tree


def random_state(device: torch.device) -> list[Tensor]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def set_random_state(states: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[1], device)


def snapshot_size(state: Any, device: torch.device) -> int:
    return _lay_out(*flatten((state, random_state(device)))).size


def _lay_out(leaves: list[Any], tree: pytree.TreeSpec) -> _Layout:
    placed, offset = [], 0
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            leaf = _Place(offset, leaf.nbytes, leaf.shape, leaf.dtype, leaf.device)
            offset += leaf.size + -leaf.size % _ALIGNMENT
        placed.append(leaf)
    return _Layout(tree, placed, offset)


class Snapshots:
    """Carries out the actions that move states. At most `capacity` snapshots are local at once."""

    def __init__(self, capacity: int, store: Store, device: torch.device) -> None:
        self._capacity, self._store, self._device = capacity, store, device
        self._layouts: dict[int, _Layout] = {}
        self._last_layout: _Layout | None = None
        self._local: dict[int, Tensor] = {}
        self._spare: list[Tensor] = []
        self._moving: dict[int, Future[None]] = {}
        self._link: Link | None = None

    def keep(self, step: int, state: Any) -> None:
        leaves, tree = flatten((state, random_state(self._device)))
        layout = _lay_out(leaves, tree)
        if layout == self._last_layout:  # One copy serves the whole sequence.
            layout = self._last_layout
        self._layouts[step] = self._last_layout = layout
        buffer = self._local[step] = self._allocate(step)
        for leaf, place in zip(leaves, layout.leaves, strict=True):
            if isinstance(place, _Place):
                place.view(buffer).copy_(leaf.detach())

    def restore(self, step: int, copy: bool = True) -> Any:
        """Returns the state, and winds the random generators back to that step.

        Without `copy`, its tensors are valid only until the snapshot is dropped.
        """
        self._wait(step)
        layout, buffer = self._layouts[step], self._local[step]
        leaves = [
            p.view(buffer).to(p.device, copy=copy) if isinstance(p, _Place) else p for p in layout.leaves
        ]
        state, generators = pytree.tree_unflatten(leaves, layout.tree)
        set_random_state([state.clone() for state in generators], self._device)
        return state

    def drop(self, step: int) -> None:
        self._wait(step)
        self._spare.append(self._local.pop(step))

    def send(self, steps: tuple[int, ...]) -> None:
        self._link = self._link or Link(self._store)
        self._moving |= dict.fromkeys(steps, self._link.send(steps, [self._local[step] for step in steps]))

    def fetch(self, steps: tuple[int, ...]) -> None:
        assert self._link is not None
        self._local |= {step: self._allocate(step) for step in steps}
        self._moving |= dict.fromkeys(steps, self._link.fetch(steps, [self._local[step] for step in steps]))

    def close(self) -> None:
        if self._link is not None:
            self._link.close()
        for held in (self._layouts, self._local, self._spare, self._moving):
            held.clear()

    def _wait(self, step: int) -> None:
        if step in self._moving:
            self._moving.pop(step).result()

    def _allocate(self, step: int) -> Tensor:
        size = self._layouts[step].size
        while self._spare:
            if len(buffer := self._spare.pop()) == size:
                return buffer
        # One slab for all that are to come: small lasting blocks among a chunk's large passing ones would
        # fragment the heap. The first state is often None, and a state may grow, so wait for a steady size.
        steady = sum(len(held) == size for held in self._local.values()) == 1
        count = max(self._capacity - len(self._local), 1) if steady else 1
        self._spare = list(torch.empty(count, size, dtype=torch.uint8, device=self._device))
        return self._spare.pop()
