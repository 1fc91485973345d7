"""Splitting work among workers, and picking out the entries that a product needs."""

from fewfire.engine.cpu.jobs import TILE, Floats, Ints, Lists, Longs, Scratch, Span
from fewfire.engine.cpu.kernels.language import helper, inlined, prefetch
from fewfire.engine.cpu.kernels.vectors import append_nonzeros


@inlined
def even_share(total: int, part: int, parts: int) -> tuple[int, int]:
    return total * part // parts, total * (part + 1) // parts


@helper
def balanced_start(offsets: Longs, lists: int, part: int, parts: int) -> int:
    """The first list of a part, such that parts have equal costs: entries, and a few more for each list."""
    wanted = (offsets[lists] - offsets[0] + 4 * lists) * part // parts
    low, high = 0, lists
    while low < high:
        middle = (low + high) >> 1
        if offsets[middle] - offsets[0] + 4 * middle < wanted:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def tile_count(width: int) -> int:
    return (width + TILE - 1) // TILE


@inlined
def own_scratch(scratch: Scratch, worker: int) -> tuple[Longs, Ints, Floats]:
    lists, first = scratch.lists, worker * scratch.entries
    return lists.offsets + worker * scratch.rows, lists.indices + first, lists.values + first


@inlined
def copy_nonzeros(
    indices: Ints, values: Floats, source_indices: Ints, source_values: Floats, entries: int
) -> int:
    """Needs room for eight entries more than it copies."""
    count = 0
    for k in range(0, entries, 8):
        count += append_nonzeros(
            indices + count, values + count, source_indices + k, source_values + k, entries - k
        )
    return count


@helper
def nonzeros(
    events: Lists, span: Span, first: int, last: int, delay: int, scratch: Scratch, worker: int
) -> None:
    """Copies to the worker's scratch the non-zero entries that feed rows `first` to `last`, padding aside."""
    offsets, indices, values = own_scratch(scratch, worker)
    step, sample = first // span.batch, first % span.batch
    count = offsets[0] = 0
    for row in range(first, last):
        if delay <= step < span.lengths[sample]:
            source = row - delay * span.batch
            start, stop = events.offsets[source], events.offsets[source + 1]
            for entry in range(start, stop, 16):  # Short lists hide the stream from the processor.
                prefetch(events.indices + (entry + 512))
                prefetch(events.values + (entry + 512))
            count += copy_nonzeros(
                indices + count, values + count, events.indices + start, events.values + start, stop - start
            )
        offsets[row - first + 1] = count
        sample += 1
        if sample == span.batch:
            step, sample = step + 1, 0
