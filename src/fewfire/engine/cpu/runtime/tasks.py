"""Gathers the work of a pass into the tasks of a launch, and writes them down as a template."""

import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fewfire.engine.cpu.compiler import library
from fewfire.engine.cpu.runtime import threads
from fewfire.engine.cpu.runtime.jobs import Span, Stage, Turn, even_share
from fewfire.engine.cpu.runtime.memory import Memory, Name, Symbol, number
from fewfire.engine.cpu.runtime.queue import LINE, Queue, Task, Wait, relocate, run_queue

TARGET, FIRST_ROUND, LAST_ROUND = "filled template", "first round", "last round"
LATE = "late"


@dataclass(eq=False)
class Work:
    """A kernel with its job. In a job, a list stands for a pointer to its items."""

    kernel: Any
    job: Any
    after: list[tuple["Work", int]] = field(default_factory=list)  # Each with its lag, as in `Wait`.
    cost: int = 0  # Multiply-adds of the whole pass, if the kernel can be split into parts.

    def __post_init__(self) -> None:
        self.stage = Stage(Code(self.kernel), [self.job])


@dataclass(frozen=True)
class Code:
    """The symbol for the address of a kernel or a traced cell."""

    source: library.Source


class Launch:
    """The template of a `Queue` and of all that it points to, and the names that fill it in."""

    def __init__(self, queue: Queue, workers: int, memory: Memory) -> None:
        self.workers, self.words, self.symbols = workers, array.array("q"), array.array("q")
        self._slots: dict[Name, int] = {}
        self._placed: dict[int, int] = {}
        self._code: dict[int, library.Source] = {}  # By word.
        self._linked_for: Any = None
        self.entries = 0, 0  # The addresses of the two kernels that Python calls.
        self._place([queue])
        self.names = list(self._slots)
        self.target = memory.scratch(2 * len(self.words)).offset

    def link(self) -> None:
        """Enters the kernels' addresses, which compiles those that are new. Laying out compiles nothing."""
        if self._linked_for != (setting := library.setting()):
            for word, source in self._code.items():
                self.words[word] = library.address(source)
            self.entries, self._linked_for = (library.address(relocate), library.address(run_queue)), setting

    def _place(self, items: list[Any]) -> int:
        """Returns their offset in bytes. They get cache lines of their own, as some are counters."""
        if id(items) not in self._placed:
            fields: list[Any] = []
            _flatten(items, fields)
            start = len(self.words)
            self._placed[id(items)] = 8 * start
            self.words.extend([each if isinstance(each, int) else 0 for each in fields])
            self.words.extend([0] * (-len(fields) % LINE))
            for word, each in enumerate(fields, start):
                if isinstance(each, Code):
                    self._code[word] = each.source
                elif not isinstance(each, int):
                    symbol = each if isinstance(each, Symbol) else Symbol(TARGET, self._place(each))
                    self.words[word] = symbol.offset
                    self.symbols.extend((word, self._slots.setdefault(symbol.name, len(self._slots))))
        return self._placed[id(items)]


def _flatten(items: Sequence[Any], fields: list[Any]) -> None:
    for item in items:
        if isinstance(item, tuple):
            _flatten(item, fields)
        else:
            fields.append(item)


class _Entry(NamedTuple):
    works: Sequence[Work]
    tasks: range
    groups: int
    slots: int


class Tasks:
    def __init__(self, memory: Memory, span: Span, workers: int) -> None:
        self.memory, self.span, self.workers = memory, span, workers
        self.shared: dict[Name, Work] = {}  # For work that several products wait for, to be added only once.
        self._entries: list[_Entry] = []
        self._count = 0

    def add(self, works: Sequence[Work], groups: int = 1, parts: int = 1, slots: int = 0) -> None:
        """Adds a task for each part of each group of samples, which runs these works one after another.

        They hand their results on in buffers, which they pick by the turn's slot. Works of one task can use
        the worker's own. For works of different tasks, each group has `slots` buffers, so that the first can
        be so many rounds ahead of the last.
        """
        self._entries.append(_Entry(works, range(self._count, self._count + groups * parts), groups, slots))
        self._count += groups * parts

    def finish(self) -> Launch:
        owners = {work: entry.tasks for entry in self._entries for work in entry.works}
        tasks = []
        for position, (works, own, groups, slots) in enumerate(self._entries):
            stages, parts = [work.stage for work in works], len(own) // groups
            awaited = {(owners[other], lag) for work in works for other, lag in work.after}
            waits = [Wait(others.start, others.stop, lag) for others, lag in awaited if others != own]
            for k in range(len(own)):
                turn = Turn(self.span, *even_share(self.span.batch, k // parts, groups), k % parts, parts)
                home = (
                    k * self.workers // len(own)
                    if len(own) >= self.workers
                    else (position + k) % self.workers
                )
                tasks.append(
                    Task(turn, stages, len(stages), waits, len(waits), home, k // parts * slots, slots)
                )
        rounds = number(FIRST_ROUND), number(LAST_ROUND)
        queue = Queue(
            tasks, len(tasks), *rounds, [0] * LINE * len(tasks), self.memory.report(LATE), threads.pause()
        )
        return Launch(queue, min(self.workers, len(tasks)), self.memory)
