"""The shape of a pass, which keys its layout, and the names of its tensors.

A layer's tensors are named (layer, kind, which), where a layer is its number in the stack.
"""

from typing import NamedTuple

from fewfire.connections import Connection
from fewfire.engine.cpu.products import PRODUCTS
from fewfire.engine.cpu.products.link import Link
from fewfire.engine.cpu.runtime.memory import Name
from fewfire.engine.tracing import Program

OFFSETS, INDICES, VALUES, ENTRIES = "input offsets", "input indices", "input values", "input entries"
CURRENTS = "input currents"  # In the place of those, if the first layer has no input connection.
OUT_OFFSETS, OUT_INDICES, OUT_VALUES, OUT_ENTRIES = "offsets", "indices", "values", "entries"
LENGTHS, SCALARS, TAPE, DAMAGED = "lengths", "scalars", "tape", "damaged"


class Layer(NamedTuple):
    program: Program
    units: int
    state: tuple[str, ...]
    input: Connection | None
    recurrent: Connection | None
    variants: tuple[int, ...]  # Of those two.
    scalars: int
    params: int
    cap: int  # 0 for none.
    drops: bool  # Whether dropout comes between it and the next.
    unwanted: frozenset[str]  # As in `Call`.

    @property
    def width(self) -> int:
        return self.program.gates * self.units

    @property
    def reach(self) -> int:
        return max(PRODUCTS[type(each)].reach(each) if each else 0 for each in (self.input, self.recurrent))

    @property
    def sources(self) -> int:
        """Of its wider connection."""
        return max(each.sources if each else 0 for each in (self.input, self.recurrent))


class Stack(NamedTuple):
    """Layers of which each reads the events of the one before."""

    steps: int
    batch: int
    layers: tuple[Layer, ...]
    present: tuple[Name, ...]  # The tensors that the call gives.
    entries: int  # Of the input, by `rounded`.
    threads: int  # The layouts ask torch; this only keys them.

    @property
    def rows(self) -> int:
        return self.steps * self.batch

    @property
    def differentiable(self) -> bool:
        return self.layers[-1].program.backward is not None

    @property
    def frozen(self) -> int:
        """How many of the first layers depend on nothing that needs a gradient."""
        return sum([layer.program.backward is None for layer in self.layers])

    @property
    def returns_events(self) -> bool:
        return self.layers[-1].program.emits and "events" not in self.layers[-1].unwanted

    def layer_of(self, result: Name) -> int:
        return result[0] if isinstance(result, tuple) else len(self.layers) - 1

    def link(self, number: int, role: str, entries: int) -> Link:
        layer = self.layers[number]
        return Link(
            (number, role), getattr(layer, role), layer.width, entries, layer.variants[role == "recurrent"]
        )

    def input_room(self, rows: int) -> int:
        """The most entries that so many rows of the input can hold."""
        assert self.layers[0].input is not None
        return min(rows * self.layers[0].input.sources, 2 * self.entries)


def rounded(entries: int, most: int) -> int:
    """Calls share a layout if their entries round alike: up to a power of two, or to eighths of the most."""
    if 2 * entries > most > 0:
        return max(round(8 * entries / most) * most // 8, (entries + 1) // 2)
    return min(1 << entries.bit_length(), (most + 1) // 2)
