"""The two kernels that Python calls: one fills in the template of a launch, and one runs its tasks.

Each task runs once in each round. A worker takes any task that is ready, and never waits while it holds one.
So a launch ends however few of its workers really run at once, and a slow core only does less of the work.
"""

from typing import Annotated, Any, NamedTuple

from fewfire.engine.cpu.compiler.language import (
    Function,
    Longs,
    atomic_add,
    atomic_read,
    atomic_replace,
    cast,
    write_field,
)
from fewfire.engine.cpu.compiler.modes import flush_denormals, restore_denormals
from fewfire.engine.cpu.runtime.jobs import Stage, Turn

LINE = 8  # Words in a cache line. Counters lie so far apart, so that writing one disturbs no other.

# A worker takes the task that is furthest behind, but counts those of other workers as so many rounds further
# on. A lower number evens out the workers sooner, and a higher one keeps more of their data in their caches.
_LOYALTY = 2


class Relocation(NamedTuple):
    """The numbers that the symbols stand for follow this structure."""

    template: Longs
    words: int
    symbols: Longs  # For each: the word of the template that holds its offset, and which number to add.
    symbol_count: int
    target: Longs


_RELOCATION_WORDS = len(Relocation._fields)


class Wait(NamedTuple):
    """Round r of a task begins once the tasks from `first` to `last` have finished round r - lag."""

    first: int
    last: int
    lag: int


class Task(NamedTuple):
    turn: Turn
    stages: Annotated[Any, Stage]
    stage_count: int
    waits: Annotated[Any, Wait]
    wait_count: int
    home: int  # The worker that should run it.
    first_slot: int
    slots: int  # The rounds take turns with so many. With 0, the slot is the worker's number.


class Queue(NamedTuple):
    tasks: Annotated[Any, Task]
    task_count: int
    first_round: int
    last_round: int
    progress: Longs  # For each task: twice the rounds that it has finished, plus one while it runs.
    late: Longs  # Set to 1 by a worker that finds every round of every task started when it arrives.
    pause: Function  # Lets another thread have the core.


def relocate(first: int, last: int, job: Relocation) -> None:
    numbers = cast(job, Longs) + _RELOCATION_WORDS
    for word in range(job.words):
        job.target[word] = job.template[word]
    for k in range(0, 2 * job.symbol_count, 2):
        job.target[job.symbols[k]] += numbers[job.symbols[k + 1]]


def run_queue(worker: int, last_worker: int, queue: Queue) -> None:
    """The callback of `torch_parallel_for`. Given several workers, a thread does their work as the first."""
    mode = flush_denormals()
    last_start, unstarted = 2 * (queue.last_round - queue.first_round - 1), True
    is_late = True
    while unstarted:
        unstarted, chosen, chosen_progress, best = False, -1, 0, last_start + 2 * _LOYALTY + 1
        for number in range(queue.task_count):
            progress, task = atomic_read(queue.progress + LINE * number), queue.tasks[number]
            if progress <= last_start:
                unstarted, rank = True, progress + 2 * _LOYALTY * (task.home != worker)
                if not progress & 1 and rank < best and _is_ready(queue, task, progress >> 1):
                    chosen, chosen_progress, best = number, progress, rank
        is_late = is_late and not unstarted
        if chosen >= 0:
            counter = queue.progress + LINE * chosen
            if atomic_replace(counter, chosen_progress, chosen_progress + 1):
                _run(queue.tasks[chosen], queue.first_round + (chosen_progress >> 1), worker)
                atomic_add(counter, 1)
        elif unstarted:
            queue.pause()
    if is_late:
        queue.late[0] = 1
    restore_denormals(mode)


def _is_ready(queue: Queue, task: Task, round: int) -> bool:
    ready = True
    for k in range(task.wait_count):
        wait = task.waits[k]
        other = wait.first
        while ready and other < wait.last:
            ready = atomic_read(queue.progress + LINE * other) >> 1 > round - wait.lag
            other += 1
    return ready


def _run(task: Task, round: int, worker: int) -> None:
    turn, span = task.turn, task.turn.span
    start = (span.blocks - 1 - round if span.backwards else round) * span.block_steps
    stop = min(start + span.block_steps, span.steps)
    write_field(turn, "start", start)
    write_field(turn, "stop", stop)
    write_field(turn, "round", round)
    write_field(turn, "slot", task.first_slot + round % task.slots if task.slots else worker)
    write_field(turn, "worker", worker)
    for k in range(task.stage_count):
        task.stages[k].kernel(task.stages[k].job, turn, start, stop, turn.first, turn.last)
