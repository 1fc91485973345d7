"""The schedules, as streams of actions.

Every pass cuts time at the same multiples of `chunk`, because a dense product's rounding depends on its row
count, and a recomputation that rounds differently could flip a spike.
"""

import numbers
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple

from fewfire.checkpoint._actions import (
    Action,
    Advance,
    Drop,
    Fetch,
    Keep,
    Record,
    Restore,
    Reverse,
    Send,
    Unwind,
)
from fewfire.checkpoint._stores import Store


class Counts(NamedTuple):
    """What a schedule costs at one length."""

    local: int  # The most snapshots in local memory at once.
    remote: int  # The snapshots that go to remote memory.
    transfers: int  # Each way.
    recomputed_steps: int
    recomputed_chunks: int


@dataclass(frozen=True)
class Schedule:
    """Keeps a state every `chunk` steps. The subclasses differ in where those states wait."""

    name: ClassVar[str]
    chunk: int

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name == "store":
                if not isinstance(value, Store | None):
                    raise TypeError(f"expected store to be Disk(...), Host() or None, got {value!r}")
            elif not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
                raise ValueError(f"expected {field.name} to be a positive integer, got {value!r}")

    def forward(self, steps: int) -> Iterator[Action]:
        """The actions of the forward pass."""
        raise NotImplementedError

    def backward(self, steps: int) -> Iterator[Action]:
        """The actions of the backward pass."""
        raise NotImplementedError

    def counts(self, steps: int) -> Counts:
        """Storage, transfers and recomputation, in closed form."""
        raise NotImplementedError

    def _starts(self, steps: int) -> range:
        return range(0, steps, self.chunk)

    def _advance(self, start: int, steps: int) -> Advance:
        return Advance(start, min(start + self.chunk, steps))

    def _keep_all(self, starts: range, steps: int) -> Iterator[Action]:
        for start in starts:
            yield Keep(start)
            yield self._advance(start, steps)

    def _reverse_all(self, starts: range, steps: int, needed_next: tuple[int, ...] = ()) -> Iterator[Action]:
        for start in reversed(starts):
            yield Restore(start)
            yield Drop(start)
            if needed_next and start == starts[0]:  # Local memory is empty, and a chunk's work lies ahead.
                yield Fetch(needed_next)
            yield Reverse(start, min(start + self.chunk, steps))


@dataclass(frozen=True)
class Standard(Schedule):
    """Keeps a state every `chunk` steps in local memory, and recomputes one chunk at a time.

    Args:
        chunk: The steps that run in one call of the model.

    Example:
        >>> long = ff.nn.Checkpointed(ff.nn.LIF(8, 16), ff.checkpoint.Standard(chunk=500))
    """

    name = "standard"

    def forward(self, steps: int) -> Iterator[Action]:
        return self._keep_all(self._starts(steps), steps)

    def backward(self, steps: int) -> Iterator[Action]:
        return self._reverse_all(self._starts(steps), steps)

    def counts(self, steps: int) -> Counts:
        chunks = len(self._starts(steps))
        return Counts(chunks, 0, 0, steps, chunks)


@dataclass(frozen=True)
class Hierarchical(Schedule):
    """Sends the states to `store` in groups, which suits a store with a long latency.

    The last group stays in local memory.

    Args:
        chunk: The steps that run in one call of the model. A state is kept for each chunk.
        group: The states in one transfer.
        store: `Disk(folder)` or `Host()`. The default is that of `fewfire.nn.Checkpointed`.

    Example:
        >>> long = ff.nn.Checkpointed(ff.nn.LIF(8, 16), ff.checkpoint.Hierarchical(chunk=500, group=8))
    """

    name = "hierarchical"
    group: int
    store: Store | None = None

    def forward(self, steps: int) -> Iterator[Action]:
        for starts in _blocks(self._starts(steps), self.group):
            if starts[-1] + self.chunk >= steps:
                yield from self._keep_all(starts, steps)
                return
            yield from self._keep_all(starts[:-1], steps)
            yield Keep(starts[-1])
            yield Send(tuple(starts))
            yield self._advance(starts[-1], steps)
            yield from map(Drop, starts)

    def backward(self, steps: int) -> Iterator[Action]:
        for starts in _blocks(self._starts(steps), self.group, backwards=True):
            earlier = self._starts(starts[0])[-self.group :]
            yield from self._reverse_all(starts, steps, tuple(earlier))

    def counts(self, steps: int) -> Counts:
        chunks = len(self._starts(steps))
        transfers = max(chunks - 1, 0) // self.group
        return Counts(min(self.group, chunks), transfers * self.group, transfers, steps, chunks)


@dataclass(frozen=True)
class Remote(Schedule):
    """Sends each state to `store` as it is made, so that local memory holds only one.

    Args:
        chunk: The steps that run in one call of the model. A state is kept for each chunk.
        store: `Disk(folder)` or `Host()`. The default is that of `fewfire.nn.Checkpointed`.

    Example:
        >>> long = ff.nn.Checkpointed(ff.nn.LIF(8, 16), ff.checkpoint.Remote(chunk=500))
    """

    name = "remote"
    store: Store | None = None

    def forward(self, steps: int) -> Iterator[Action]:
        return Hierarchical(self.chunk, 1).forward(steps)

    def backward(self, steps: int) -> Iterator[Action]:
        return Hierarchical(self.chunk, 1).backward(steps)

    def counts(self, steps: int) -> Counts:
        return Hierarchical(self.chunk, 1).counts(steps)


@dataclass(frozen=True)
class Double(Schedule):
    """Sends a state to `store` every `segment` steps, and replays a segment to make its local states.

    It stores the least of all schedules, and recomputes most steps twice. The last segment keeps its local
    states from the forward pass.

    Args:
        chunk: The steps that run in one call of the model.
        segment: The steps between two stored states, which must be a multiple of `chunk`.
        store: `Disk(folder)` or `Host()`. The default is that of `fewfire.nn.Checkpointed`.

    Example:
        >>> long = ff.nn.Checkpointed(ff.nn.LIF(8, 16), ff.checkpoint.Double(chunk=500, segment=4000))
    """

    name = "double"
    segment: int
    store: Store | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.segment % self.chunk:
            raise ValueError(f"expected segment to be a multiple of chunk={self.chunk}, got {self.segment}")

    def forward(self, steps: int) -> Iterator[Action]:
        for starts in _blocks(self._starts(steps), self.segment // self.chunk):
            if starts[0] + self.segment >= steps:
                yield from self._keep_all(starts, steps)
                return
            yield Keep(starts[0])
            yield Send((starts[0],))
            yield from (self._advance(start, steps) for start in starts)
            yield Drop(starts[0])

    def backward(self, steps: int) -> Iterator[Action]:
        for starts in _blocks(self._starts(steps), self.segment // self.chunk, backwards=True):
            first = starts[0]
            if first + self.segment < steps and len(starts) > 1:
                yield Restore(first)
                for start in starts[1:]:
                    yield Advance(start - self.chunk, start)
                    yield Keep(start)
            yield from self._reverse_all(starts, steps, (first - self.segment,) if first else ())

    def counts(self, steps: int) -> Counts:
        chunks, each = len(self._starts(steps)), self.segment // self.chunk
        transfers = max(chunks - 1, 0) // each
        replayed = transfers * (each - 1)
        return Counts(
            min(each, chunks), transfers, transfers, steps + replayed * self.chunk, chunks + replayed
        )


@dataclass(frozen=True)
class Tape(Schedule):
    """Recomputes nothing, but sends all that each chunk's backward pass needs to `store`.

    That is little for LIF layers, which keep three bits for each neuron and step, and much for dense ones.

    Args:
        chunk: The steps that run in one call of the model.
        store: `Disk(folder)` or `Host()`. The default is that of `fewfire.nn.Checkpointed`.

    Example:
        >>> long = ff.nn.Checkpointed(ff.nn.LIF(8, 16), ff.checkpoint.Tape(chunk=1000))
    """

    name = "tape"
    store: Store | None = None

    def forward(self, steps: int) -> Iterator[Action]:
        for start in self._starts(steps):
            yield Record(start, min(start + self.chunk, steps))
            if start:  # It has been on its way while this chunk ran.
                yield Drop(start - self.chunk)
            if start + self.chunk < steps:
                yield Send((start,))

    def backward(self, steps: int) -> Iterator[Action]:
        for start in reversed(self._starts(steps)):
            if start:
                yield Fetch((start - self.chunk,))
            yield Unwind(start, min(start + self.chunk, steps))
            yield Drop(start)

    def counts(self, steps: int) -> Counts:
        chunks = len(self._starts(steps))
        return Counts(min(chunks, 2), max(chunks - 1, 0), max(chunks - 1, 0), 0, 0)


SCHEDULES: dict[str, type[Schedule]] = {
    kind.name: kind for kind in (Standard, Remote, Hierarchical, Double, Tape)
}


def _blocks(starts: range, size: int, backwards: bool = False) -> Iterator[range]:
    firsts = range(0, len(starts), size)
    return (starts[first : first + size] for first in (reversed(firsts) if backwards else firsts))
