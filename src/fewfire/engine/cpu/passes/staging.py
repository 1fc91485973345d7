"""Keeps the events that a forward pass returns, until there is a tensor of the right size for them."""

from typing import NamedTuple

from fewfire.engine.cpu.compiler.language import Bytes, Floats, Ints, Longs, atomic_add, cast, count_bits
from fewfire.engine.cpu.compiler.vectors import counting, lanes, load, selected, store
from fewfire.engine.cpu.passes.record import listed_bits
from fewfire.engine.cpu.runtime.jobs import Turn, copy_words, even_share
from fewfire.engine.cpu.runtime.memory import Memory, number, round_up
from fewfire.engine.cpu.runtime.queue import LINE

FIRST_ROW = "first row"
CHUNK_ENTRIES = 4096  # Larger chunks are taken less often, and leave more of their room unused.


class Staging(NamedTuple):
    """Holds the lists of one launch. Workers take chunks of it as they need them."""

    chunks: Ints  # Each is so many indices, then as many values.
    chunk_entries: int
    first_row: int
    places: Longs  # For each row since that one: where its list starts, and its length.
    counters: Longs  # A cache line apart: the chunks taken, then each worker's next place and its room there.


class Collect(NamedTuple):
    staging: Staging
    rows: int
    collected: int  # The entries of earlier launches.
    offsets: Longs
    indices: Ints
    values: Floats


def staging_for(memory: Memory, rows: int, units: int, workers: int) -> Staging:
    entries = round_up(max(CHUNK_ENTRIES, 4 * (units + 16)), 16)
    # A worker leaves a chunk when the longest list would not fit, and may leave its last one nearly empty.
    chunks = memory.scratch(2 * entries * (rows // ((entries - 16) // units) + workers), "staging")
    return Staging(chunks, entries, number(FIRST_ROW), memory.scratch(4 * rows), [0] * LINE * (1 + workers))


def stage_list(job: Staging, turn: Turn, row: int, emit: Floats, bits: Bytes, units: int) -> None:
    """The list of so many units, of which there are none past a sample's length."""
    cursor, count = job.counters + LINE * (turn.worker + 1), 0
    if cursor[1] < units + lanes():
        cursor[0], cursor[1] = atomic_add(job.counters, 2 * job.chunk_entries), job.chunk_entries
    indices = job.chunks + cursor[0]
    values = cast(indices + job.chunk_entries, Floats)
    for unit in range(0, units, lanes()):
        listed = listed_bits(bits, units, unit)
        store(indices + count, selected(counting(unit), listed))
        store(values + count, selected(load(emit + unit, lanes()), listed))
        count += count_bits(listed)
    place = job.places + 2 * (row - job.first_row)
    place[0], place[1], cursor[0], cursor[1] = cursor[0], count, cursor[0] + count, cursor[1] - count


def collect_lists(job: Collect, turn: Turn) -> None:
    staging, offsets, end = job.staging, job.offsets + job.staging.first_row, job.collected
    row, last = even_share(job.rows, turn.part, turn.parts)
    for earlier in range(row):
        end += staging.places[2 * earlier + 1]
    if turn.part == 0:
        offsets[0] = job.collected
    while row < last:
        start, place = end, staging.places[2 * row]
        while row < last and staging.places[2 * row] == place + end - start:  # One copy for all that adjoin.
            end += staging.places[2 * row + 1]
            row += 1
            offsets[row] = end
        copy_words(job.indices + start, staging.chunks + place, end - start)
        copy_words(
            job.values + start, cast(staging.chunks + (place + staging.chunk_entries), Floats), end - start
        )
