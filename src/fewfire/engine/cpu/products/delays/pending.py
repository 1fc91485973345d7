"""The currents that are on their way, and the gradients of those that a spike will reach.

A spike is added to the currents of later steps at once. So each current is summed in the order in which its
spikes were sent, however the sequence is cut into calls.
"""

from typing import NamedTuple

from fewfire.engine.cpu.compiler.language import Floats
from fewfire.engine.cpu.runtime.jobs import Rows, Turn, clear, copy_words, length_of


class Pending(NamedTuple):
    """`[B, longest, width]` before and after the call, or their gradients. Null is zero."""

    initial: Floats
    final: Floats
    longest: int
    width: int


class Later(NamedTuple):
    """The gradients of the currents. Past a sample's length, they are those of what was left pending."""

    rows: Rows  # These reach `longest` steps beyond a block.
    pending: Pending


def copy_or_clear(target: Floats, source: Floats, offset: int, count: int) -> None:
    if source:
        copy_words(target, source + offset, count)
    else:
        clear(target, count)


def later_row(later: Later, sample: int, length: int, step: int, place: int) -> tuple[Floats, bool]:
    """A row, and whether there is one. `place` is the step's in the ring of rows, or one turn further."""
    rows, pending = later.rows, later.pending
    in_ring = rows.data + (
        (place - rows.steps if place >= rows.steps else place) * rows.step_stride
        + sample * rows.sample_stride
    )
    in_state = pending.final + (sample * pending.longest + step - length) * pending.width
    return in_ring if step < length else in_state, step < length or pending.final


def initial_gradient(job: Later, turn: Turn) -> None:
    pending = job.pending
    for sample in range(turn.first, turn.first if turn.start else turn.last):
        for step in range(pending.longest):
            row, exists = later_row(job, sample, length_of(turn, sample), step, step)
            target = pending.initial + (sample * pending.longest + step) * pending.width
            if exists:
                copy_words(target, row, pending.width)
            else:
                clear(target, pending.width)


def pass_on_unused(job: Pending, turn: Turn) -> None:
    """The products never meet a sample without steps, whose state stands still."""
    size = job.longest * job.width
    for sample in range(0 if turn.round else turn.span.batch):
        if not length_of(turn, sample):
            copy_or_clear(job.final + sample * size, job.initial, sample * size, size)
