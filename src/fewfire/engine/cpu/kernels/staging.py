"""Keeps the lists that a forward pass makes, until there is a tensor of the right size for them."""

from fewfire.engine.cpu.jobs import Collect, Staging
from fewfire.engine.cpu.kernels.language import as_floats, atomic_add, inlined
from fewfire.engine.cpu.kernels.sharing import copy_words, even_share


@inlined
def make_room(staging: Staging, place: int, room: int, entries: int) -> tuple[int, int]:
    """A place for so many entries and the room there, from those that a worker has."""
    if room >= entries:
        return place, room
    return atomic_add(staging.counters, 2 * staging.chunk_entries), staging.chunk_entries


def collect_lists(job: Collect, round: int, part: int, parts: int, worker: int) -> None:
    span, staging, events = job.span, job.staging, job.events
    origin = staging.first_block * span.block_steps * span.batch
    rows = min(job.last_block * span.block_steps, span.steps) * span.batch - origin
    row, last = even_share(rows, part, parts)
    end = job.collected
    for earlier in range(row):
        end += staging.places[2 * earlier + 1]
    if origin == part == 0:
        events.offsets[0] = 0
    while row < last:
        start, place = end, staging.places[2 * row]
        while row < last and staging.places[2 * row] == place + end - start:  # One copy for all that adjoin.
            end += staging.places[2 * row + 1]
            row += 1
            events.offsets[origin + row] = end
        source = as_floats(staging.chunks + place)
        copy_words(as_floats(events.indices + start), source, end - start)
        copy_words(events.values + start, source + staging.chunk_entries, end - start)
