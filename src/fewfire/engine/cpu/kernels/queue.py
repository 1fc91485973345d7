"""Runs the tasks of a launch.

Workers take tasks in order, and a task waits only for earlier ones, which some worker has therefore taken. So
it ends however few of the workers really run at once.
"""

from fewfire.engine.cpu.jobs import SYMBOL_SHIFT, Queue, Relocation
from fewfire.engine.cpu.kernels.language import as_longs, atomic_add, atomic_read, call, inlined


def relocate(job: Relocation, worker: int) -> None:
    """Fills in a template from the numbers of a call, of which the job is the first three."""
    numbers = as_longs(job)
    for k in range(job.words):
        word = job.template[k]
        symbol = word >> SYMBOL_SHIFT
        job.target[k] = word - (symbol << SYMBOL_SHIFT) + numbers[symbol] if symbol else word


@inlined
def _wait(queue: Queue, first: int, last: int, rounds: int) -> None:
    for number in range(first, last):
        while atomic_read(queue.counters + 8 * (number + 1)) < rounds:
            call(queue.pause, ())


def run_queue(queue: Queue, worker: int) -> None:
    rounds = queue.last_round - queue.first_round
    produced = consumed = 0  # Rounds that this worker has seen finished, so that it checks each only once.
    while True:
        taken = atomic_add(queue.counters, 1)
        turn, number = taken // queue.count, taken % queue.count
        if turn >= rounds + queue.lead:
            return
        consumes = queue.first_consumer <= number < queue.last_consumer
        round = turn - queue.lead if consumes else turn
        if not 0 <= round < rounds:
            continue
        _wait(queue, number, number + 1, round)
        if consumes and produced <= round:
            produced = round + 1
            _wait(queue, 0, queue.first_consumer, produced)
            _wait(queue, queue.last_consumer, queue.count, produced)
        # Consumers' shares move between rounds, and a producer's buffer must have been read.
        needed = round if consumes else round - queue.lead
        if consumed < needed:
            consumed = needed
            _wait(queue, queue.first_consumer, queue.last_consumer, consumed)
        task = queue.tasks[number]
        call(task.kernel, (task.job, queue.first_round + round, task.part, task.parts, worker))
        atomic_add(queue.counters + 8 * (number + 1), 1)
