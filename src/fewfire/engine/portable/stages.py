"""Takes out of the time loop all that the next step does not wait for.

Of a LIF's step, only the potential and the spike must be computed one step after another. Which neurons are
listed, the surrogate's slope and the gradients of constants can each be one operator over the whole sequence,
before the loop or after it. The same split serves both passes.
"""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from fewfire.engine.lengths import to_device
from fewfire.engine.portable.operators import OPERATORS, TAKE_OUT
from fewfire.engine.tracing import Kernel, Slot

_FOR_ALL_STEPS = "param", "scalar"


class Stages:
    """The positions of a kernel's nodes that run `before` the loop, `within` it and `after` it.

    The loop gives each step its loads of the `carried` kinds, and needs its stores of the `awaited` kinds.
    """

    def __init__(self, kernel: Kernel, carried: Collection[str], awaited: Collection[str]) -> None:
        self.nodes = nodes = kernel.nodes
        self.awaited = {slot: node for slot, node in kernel.stores if slot.kind in awaited}
        # A carried variable is only wanted from the last step. All else is returned for every step.
        self.results = {slot: node for slot, node in kernel.stores if slot.kind not in carried}
        kinds: list[set[str]] = []  # Of the loads that each node depends on.
        for node in nodes:
            kinds.append(
                {node.value.kind} if node.op == "load" else set().union(*(kinds[a] for a in node.args))
            )
        self.varies = [not each <= {*_FOR_ALL_STEPS} for each in kinds]
        urgent = self._ancestors(self.awaited.values())
        needed = sorted(urgent | self._ancestors(self.results.values()))
        late = [n for n in needed if not kinds[n].isdisjoint(carried)]
        self.carried = {nodes[n].value: n for n in late if nodes[n].op == "load"}
        self.before = [n for n in needed if kinds[n].isdisjoint(carried)]
        self.within = [n for n in late if n in urgent and nodes[n].op != "load"]
        self.after = [n for n in late if n not in urgent and nodes[n].op != "load"]

        self.read_within = {*self.awaited.values(), *(a for n in self.within for a in nodes[n].args)}
        self.read_after = {*self.results.values(), *(a for n in self.after for a in nodes[n].args)}
        self.sliced = [n for n in self.before if n in self.read_within and self.varies[n]]
        self.stacked = [n for n in (*self.carried.values(), *self.within) if n in self.read_after]
        self.step = [(n, OPERATORS[nodes[n].op], nodes[n].args) for n in self.within]
        # What a pass makes itself for all steps, as against what it is given.
        self.own = {n for n in needed if self.varies[n] and nodes[n].op != "load"} | {*self.carried.values()}
        self.numbers = [n for n in self.before if nodes[n].op == "const"]
        self.last_reader = {a: n for n in (*self.before, *self.after) for a in nodes[n].args}

    def _ancestors(self, roots: Collection[int]) -> set[int]:
        found = set(roots)
        for position in reversed(range(len(self.nodes))):
            if position in found:
                found.update(self.nodes[position].args)
        return found


class Pass:
    """One run of the stages over `[T, B, N]`. `load` gives all that is not carried, for all steps at once."""

    def __init__(
        self, stages: Stages, load: Callable[[Slot], Tensor], shape: torch.Size, device: torch.device
    ):
        self._stages, self._shape = stages, shape
        nodes = stages.nodes
        numbers = torch.tensor([nodes[n].value for n in stages.numbers], dtype=torch.float32, device="cpu")
        self._whole = {
            n: number.bool() if nodes[n].is_mask else number
            for n, number in zip(stages.numbers, to_device(numbers, device), strict=True)
        }
        self._whole |= {n: load(nodes[n].value) for n in stages.before if nodes[n].op == "load"}
        self._evaluate(stages.before, keep=stages.read_within | stages.read_after)
        self._values = {n: self._whole[n] for n in stages.before if n in stages.read_within}
        self._slices = [(n, self._whole[n].unbind(0)) for n in stages.sliced]
        self._kept: list[tuple[int, list[Tensor]]] = [(n, []) for n in stages.stacked]
        for n in stages.awaited.values():
            if not stages.varies[n]:
                self._values[n] = self._values[n].expand(shape[1:])

    def step(self, t: int, carried: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
        """The awaited stores of step t."""
        stages, values = self._stages, self._values
        for slot, n in stages.carried.items():
            values[n] = carried[slot]
        for n, slices in self._slices:
            values[n] = slices[t]
        for n, operator, operands in stages.step:
            values[n] = operator(*[values[a] for a in operands])
        for n, kept in self._kept:
            kept.append(values[n])
        return {slot: values[n] for slot, n in stages.awaited.items()}

    def finish(self, last_first: bool) -> dict[Slot, Tensor]:
        """The results of every step, once all have been taken."""
        self._slices.clear()
        while self._kept:
            n, kept = self._kept.pop()
            self._whole[n] = torch.stack(kept[::-1] if last_first else kept)
        results = self._stages.results
        self._evaluate(self._stages.after, keep=set(results.values()))
        return {slot: self._whole[n].expand(self._shape) for slot, n in results.items()}

    def _evaluate(self, positions: list[int], keep: set[int]) -> None:
        """Each value is as large as the sequence, so its last reader writes over it or drops it."""
        stages, whole, nodes = self._stages, self._whole, self._stages.nodes
        for n in positions:
            if not (operands := nodes[n].args):
                continue
            values = [whole[a] for a in operands]
            spent = {a: whole.pop(a) for a in {*operands} - keep if stages.last_reader[a] == n}
            free = [x for a, x in spent.items() if a in stages.own and nodes[a].is_mask == nodes[n].is_mask]
            room = {"out": free[0]} if free and nodes[n].op in TAKE_OUT else {}
            whole[n] = OPERATORS[nodes[n].op](*values, **room)
