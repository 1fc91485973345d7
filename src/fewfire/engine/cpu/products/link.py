"""What the passes ask of a kind of connection. They know no kind by name."""

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from fewfire.connections import Connection, Tensors
from fewfire.engine.cpu.runtime.jobs import Lists, Rows
from fewfire.engine.cpu.runtime.memory import Memory, Name
from fewfire.engine.cpu.runtime.tasks import Tasks, Work


class Link(NamedTuple):
    """One connection of one layer, in one pass."""

    name: tuple[int, str]  # The layer's number, and "input" or "recurrent".
    connection: Connection
    width: int  # Of its currents.
    entries: int  # About how many it will be given in the whole pass.
    variant: int = 0
    samples: int = 0  # Of the largest group, for the event gradient of a recurrence.

    @property
    def lag(self) -> int:
        """The lists of a step give the currents of so many steps later."""
        return int(self.name[1] == "recurrent")

    def parameter(self, memory: Memory, name: str) -> Any:
        return memory.operand((*self.name, name), self.connection.parameters(self.width)[name])

    def state(self, name: str) -> Name:
        return state_name(*self.name, name)

    def final(self, name: str) -> Name:
        return state_name(*self.name, name, "final ")

    def gradient(self, memory: Memory, name: str) -> Any:
        return memory.result(gradient_of((*self.name, name)), self.connection.parameters(self.width)[name])


def state_name(layer: int, role: str, name: str, prefix: str = "") -> Name:
    return layer, f"{prefix}{role} state", name


def gradient_of(name: Name) -> Name:
    return "gradient", name


class Products(Protocol):
    """The three products of a kind of connection. The package of a kind is such an object.

    Each returns work for its caller to schedule, and may add tasks of its own that this work waits for. No
    result may depend on how the samples are grouped, or on the number of parts or workers.
    """

    def variant(self, connection: Connection, parameters: Tensors) -> int:
        """All that its layouts need to know of the values of its parameters."""

    def reach(self, connection: Connection) -> int:
        """How many steps later an entry can still act. It is given the gradients of so many more."""

    def currents(self, tasks: Tasks, link: Link, nonzeros: Lists, out: Rows) -> Work:
        """Writes the currents of the steps and samples that its kernel is given, and its final state."""

    def event_gradient(self, tasks: Tasks, link: Link, listed: Lists, gradients: Rows) -> Work:
        """Adds to each value of the lists that its kernel is given, from the gradients of the currents.

        Each list is followed by entries of index 0, up to a multiple of four, whose values may be
        overwritten.
        """

    def parameter_gradients(
        self, tasks: Tasks, link: Link, nonzeros: Lists, gradients: Rows, slots: int, wanted: Collection[str]
    ) -> tuple[Work | None, Work]:
        """Any work on the lists of the whole batch, and then work that needs the gradients too, in any parts.

        These lists lie end to end, from entry 0 on.
        """

    def state_gradients(self, tasks: Tasks, link: Link, gradients: Rows) -> Work:
        """Those of the state that it started from. Only a kind that has state is asked."""
