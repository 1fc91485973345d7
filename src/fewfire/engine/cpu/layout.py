"""Lays out the scratch memory and the tasks of a pass, once for all calls of the same shape.

Python is slow right after a kernel has emptied the caches, so a call should run little of it. A layout
therefore holds symbols in the place of addresses, and a kernel fills them in from a call's few numbers. A
symbol plus an offset is again a symbol.
"""

import array
import ctypes
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fewfire.engine.cpu import bounds, jobs, library, threads


class Header(NamedTuple):
    """The numbers of every launch, which those of its pass follow. The first three are a `Relocation`."""

    template: int
    words: int
    target: int
    dense: int  # Where the scratch memory starts.
    sparse: int  # Likewise, for worst-case room of which little is touched.
    first_round: int
    last_round: int
    result: int  # The address of one number, for tasks to report in.


def _symbols(start: int) -> Iterator[int]:
    return (number << jobs.SYMBOL_SHIFT for number in itertools.count(start))


HEADER = Header(*itertools.islice(_symbols(0), len(Header._fields)))


def arguments() -> Iterator[int]:
    """Symbols for the numbers of a pass, in the order in which it gives them."""
    return _symbols(len(HEADER))


def round_up(count: int, multiple: int = jobs.TILE) -> int:
    return -(-count // multiple) * multiple


class Scratch:
    """The memory that a pass needs only while it runs."""

    def __init__(self) -> None:
        self.bytes = {HEADER.dense: 0, HEADER.sparse: 0}
        self.pieces: list[tuple[int, int]] = []  # (symbol, bytes)

    def take(self, words: int, sparse: bool = False) -> int:
        """Room for so many 4-byte words."""
        base = HEADER.sparse if sparse else HEADER.dense
        self.pieces.append((base + self.bytes[base], 4 * words))
        self.bytes[base] += round_up(4 * words + 4096 * bounds.enabled)
        return self.pieces[-1][0]


class Launch(NamedTuple):
    """A template that starts with a `Queue`."""

    name: str
    workers: int
    template: "array.array[int]"
    target: int  # In the dense scratch.


class Tasks:
    """Gathers the tasks of one launch."""

    def __init__(self, name: str, scratch: Scratch) -> None:
        self._name, self._scratch, self._kernels = name, scratch, library.kernels()
        self._words = array.array("q", bytes(ctypes.sizeof(jobs.Queue)))
        self._tasks: list[jobs.Task] = []
        self._consumers = range(0)

    def place(self, items: Sequence[Any]) -> int:
        """Copies structures or integers into the template, which every launch sees afresh."""
        self._words.extend([0] * (-len(self._words) % 8))  # So that counters have their own cache lines.
        symbol = HEADER.target + 8 * len(self._words)
        if items and isinstance(items[0], int):
            self._words.extend(items)
        else:
            self._words.frombytes(b"".join(map(bytes, items)))
        return symbol

    def counters(self, count: int) -> int:
        return self.place([0] * 8 * count)

    def add(self, kernel: str, job: Any, parts: int = 1, consumes: bool = False) -> None:
        """Tasks that consume must be added one after another."""
        first, address, symbol = len(self._tasks), self._kernels[kernel], self.place([job])
        self._tasks += [jobs.Task(address, symbol, part, parts) for part in range(parts)]
        if consumes:
            self._consumers = range(self._consumers.start if self._consumers else first, len(self._tasks))

    def finish(self, workers: int, lead: int = 0) -> Launch | None:
        if not (count := len(self._tasks)):
            return None
        queue = jobs.Queue(
            self.place(self._tasks),
            count,
            self._consumers.start,
            self._consumers.stop,
            lead,
            HEADER.first_round,
            HEADER.last_round,
            self.counters(1 + count),
            threads.pause(),
        )
        head = array.array("q", bytes(queue))
        self._words[: len(head)] = head
        target = self._scratch.take(2 * len(self._words)) - HEADER.dense
        return Launch(self._name, min(workers, count), self._words, target)
