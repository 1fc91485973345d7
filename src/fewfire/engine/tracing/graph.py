"""The elementwise language that cells are traced into.

Floats:  const load add sub mul div neg abs sqrt floor exp log sin cos tanh sigmoid where uniform
Masks:   const load lt le eq and or not

`where` takes a mask and two floats. Comparisons are false for NaN. `uniform` takes four whole numbers, and
gives the top 24 bits of their `noise.draw_keys` as a fraction.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_MASK_OPS = {"lt", "le", "eq", "and", "or", "not"}
_COMMUTATIVE = {"add", "mul", "eq", "and", "or"}


class Slot(NamedTuple):
    """A value that a kernel loads or stores, one for each neuron unless it is a "scalar".

    Forward loads:    state, input, recurrent, param, scalar
    Forward stores:   state, emit, listed (a mask), output, saved, flag (a saved mask)
    Backward loads:   saved, flag, param, scalar, grad_state, grad_emit, grad_output
    Backward stores:  grad_state, grad_input, grad_recurrent, grad_param (this step's share)

    `number` counts state variables, gates, outputs and so on.
    """

    kind: str
    number: int = 0


class Node(NamedTuple):
    op: str
    args: tuple[int, ...] = ()  # Positions of earlier nodes.
    value: Any = None  # The Slot of a load, or the float or bool of a const.
    is_mask: bool = False


class Kernel(NamedTuple):
    """One step of one neuron. All loads see the values from before the step."""

    nodes: tuple[Node, ...]
    stores: tuple[tuple[Slot, int], ...]


class Graph:
    """Builds nodes, sharing equal ones and dropping operations that do nothing."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._positions: dict[Node, int] = {}

    def _add(self, node: Node) -> int:
        if node not in self._positions:
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return self._positions[node]

    def load(self, slot: Slot) -> int:
        return self._add(Node("load", value=slot))

    def const(self, value: float | bool) -> int:
        is_mask = isinstance(value, bool)
        return self._add(Node("const", value=value if is_mask else float(value), is_mask=is_mask))

    def is_const(self, node: int, value: float | bool) -> bool:
        return self.nodes[node].op == "const" and self.nodes[node].value == value

    def is_spike(self, position: int) -> bool:
        """Whether the node is sure to be 0, 1 or NaN, as what `fire` returns is."""
        op, args = self.nodes[position][:2]
        if op == "where":
            condition = self.nodes[args[0]]
            passes_nan = condition.op == "not" and self.nodes[condition.args[0]][:2] == (
                "eq",
                (args[1], args[1]),
            )
            return (passes_nan or self.is_spike(args[1])) and self.is_spike(args[2])
        return self.is_const(position, 0) or self.is_const(position, 1)

    def apply(self, op: str, *args: int) -> int:
        neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1, "and": True, "or": False}.get(op)
        if neutral is not None:
            for kept, other in [args, args[::-1]] if op in _COMMUTATIVE else [args]:
                if self.is_const(other, neutral):
                    return kept
                if op in ("and", "or") and self.is_const(other, not neutral):
                    return other
        if op == "where" and self.nodes[args[0]].op == "const":
            return args[1] if self.nodes[args[0]].value else args[2]
        return self._add(
            Node(op, tuple(sorted(args)) if op in _COMMUTATIVE else args, is_mask=op in _MASK_OPS)
        )

    def ancestors(self, roots: Iterable[int], stop: Iterable[int] = ()) -> list[int]:
        """The roots and all that they depend on, in order, not looking behind `stop`."""
        needed, stop = set(roots), set(stop)
        for position in reversed(range(len(self.nodes))):
            if position in needed and position not in stop:
                needed.update(self.nodes[position].args)
        return sorted(needed)

    def kernel(self, stores: Mapping[Slot, int], loads: Mapping[int, Slot] | None = None) -> Kernel:
        """The part of the graph that `stores` need, with the nodes in `loads` read instead of computed."""
        loads = loads or {}
        renumbered = {old: new for new, old in enumerate(self.ancestors(stores.values(), loads))}
        nodes = [
            Node("load", value=loads[old], is_mask=self.nodes[old].is_mask)
            if old in loads
            else self.nodes[old]._replace(args=tuple(renumbered[arg] for arg in self.nodes[old].args))
            for old in renumbered
        ]
        return Kernel(tuple(nodes), tuple((slot, renumbered[old]) for slot, old in stores.items()))
