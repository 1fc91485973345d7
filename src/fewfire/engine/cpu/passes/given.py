"""Moves entries between `Events` and the lists of a turn.

Other kernels index without checks, so these check every offset and index as they read it. On finding a bad
one they report it and leave that list empty, and the pass runs on harmlessly until Python raises.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fewfire.engine.cpu.compiler.language import Floats, Ints, Longs, count_bits, prefetch
from fewfire.engine.cpu.compiler.vectors import lanes, load, selected, store
from fewfire.engine.cpu.passes.record import close_for_gradients
from fewfire.engine.cpu.runtime.jobs import Lists, Turn, bounds_of, clear, copy_words, entries_of, length_of


class Given(NamedTuple):
    offsets: Longs
    indices: Ints
    values: Floats
    entries: int
    units: int
    damaged: Longs
    lists: Lists = Lists()


def checked_row(job: Given, turn: Turn, step: int, sample: int, earliest: int) -> tuple[int, int]:
    """Where a row's entries begin and end. Rows that rise cannot hold more entries than there are in all."""
    row, rows = step * turn.span.batch + sample, turn.span.steps * turn.span.batch
    begin, end = job.offsets[row], job.offsets[row + 1]
    is_whole = job.offsets[0] == 0 and job.offsets[rows] == job.entries
    if not (is_whole and earliest <= begin <= end <= job.entries and end - begin <= job.units):
        job.damaged[0] = 1
        begin = end = earliest
    return begin, end


def _read(job: Given, turn: Turn, only_nonzeros: bool) -> None:
    indices, values = entries_of(job.lists, turn)
    at = end = 0
    # A group's rows of the next step lie about a step's entries further on, where no processor looks ahead.
    ahead = job.entries // max(turn.span.steps, 1) + 64
    for step in range(turn.start, turn.stop):
        for sample in range(turn.first, turn.last):
            begin, end = checked_row(job, turn, step, sample, end)
            bounds, count, stray = bounds_of(job.lists, turn, step, sample), 0, 0
            for k in range(begin, end if step < length_of(turn, sample) else begin, lanes()):
                sources = load(job.indices + k, lanes(), end - k)
                stray |= sources >= job.units
                prefetch(job.indices + (k + ahead))
                if only_nonzeros:
                    prefetch(job.values + (k + ahead))
                    factors = load(job.values + k, lanes(), end - k)
                    store(indices + (at + count), selected(sources, factors != 0))
                    store(values + (at + count), selected(factors, factors != 0))
                    count += count_bits(factors != 0)
                else:
                    store(indices + (at + count), sources)
                    count += min(end - k, lanes())
            if stray:
                job.damaged[0], count = 1, 0
            if only_nonzeros:
                bounds[0], bounds[1], at = at, at + count, at + count
            else:
                at = close_for_gradients(bounds, indices, values, at, count)


def read_nonzeros(job: Given, turn: Turn) -> None:
    _read(job, turn, True)


def read_listed(job: Given, turn: Turn) -> None:
    _read(job, turn, False)


def _move_gradients(job: Given, turn: Turn, inwards: bool) -> None:
    _, values = entries_of(job.lists, turn)
    for step in range(turn.start, turn.stop):
        for sample in range(turn.first, turn.last):
            begin, end = checked_row(job, turn, step, sample, 0)
            bounds = bounds_of(job.lists, turn, step, sample)
            own, theirs = values + bounds[0], job.values + begin
            if end - begin == bounds[1] - bounds[0]:
                copy_words(own if inwards else theirs, theirs if inwards else own, end - begin)
            elif inwards:
                job.damaged[0] = 1
            else:  # Entries past a sample's length were not read.
                clear(theirs, end - begin)


def read_gradients(job: Given, turn: Turn) -> None:
    """Gives the lists of the last layer the gradients of the events that it returned."""
    _move_gradients(job, turn, True)


def write_gradients(job: Given, turn: Turn) -> None:
    """Returns those of the input's values."""
    _move_gradients(job, turn, False)


def damage(offsets: Tensor, indices: Tensor, units: int) -> Exception:
    """Says what is wrong, once a kernel has reported these lists."""
    rising = (offsets[1:] >= offsets[:-1]).all() and (offsets.diff() <= units).all()
    if not rising or offsets[0] != 0 or offsets[-1] != len(indices):
        return ValueError(
            f"expected the events' offsets to rise from 0 to {len(indices)}, by at most {units} a step"
        )
    if len(wrong := torch.masked_select(indices, (indices < 0) | (indices >= units))):
        return IndexError(f"expected event indices from 0 to {units - 1}, got {int(wrong[0])}")
    rows = torch.repeat_interleave(offsets.diff())
    if ((indices.diff() <= 0) & (rows.diff() == 0)).any():
        return ValueError("expected the event indices of each step and sample to rise")
    return RuntimeError("the events changed while a layer was reading them")
