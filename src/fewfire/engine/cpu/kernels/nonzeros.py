"""Picks out the entries that are not zero, which are all that a sum of rows needs."""

from fewfire.engine.cpu.jobs import Lists, NonzeroRoom, Span
from fewfire.engine.cpu.kernels.language import count_bits, helper, prefetch
from fewfire.engine.cpu.kernels.sharing import length_of, lists_in
from fewfire.engine.cpu.kernels.vectors import append_nonzeros, load, load_first


@helper
def _copy_run(
    events: Lists, begin: int, end: int, ahead: int, room: NonzeroRoom, worker: int, first: int, last: int
) -> None:
    """Filters entries `begin` to `end` as one stream, which spares a mispredicted branch for each list.

    They are lists `first` to `last` of the copy, whose ends count from `begin` until this corrects them.
    """
    offsets, indices, values = lists_in(room.copies, worker)
    marks, count = room.marks + worker * (room.copies.entries_stride >> 3), offsets[first]
    source_indices, source_values, whole = events.indices + begin, events.values + begin, (end - begin) & -8
    for k in range(0, whole, 8):
        prefetch(source_indices + (k + ahead))
        prefetch(source_values + (k + ahead))
        bits = append_nonzeros(
            indices + count, values + count, load(source_indices + k, 8), load(source_values + k, 8)
        )
        marks[k >> 3] = count << 8 | bits
        count += count_bits(bits)
    left = end - begin - whole
    rest = load_first(source_indices + whole, 8, left), load_first(source_values + whole, 8, left)
    marks[whole >> 3] = count << 8 | append_nonzeros(indices + count, values + count, rest[0], rest[1])
    for row in range(first + 1, last + 1):
        mark = marks[offsets[row] >> 3]
        offsets[row] = (mark >> 8) + count_bits(mark & (1 << (offsets[row] & 7)) - 1)


@helper
def copy_nonzeros(
    events: Lists,
    span: Span,
    start: int,
    stop: int,
    first: int,
    last: int,
    delay: int,
    room: NonzeroRoom,
    worker: int,
) -> None:
    """Gives the worker a list for each of these steps and samples, of the non-zeros that feed it."""
    offsets = lists_in(room.copies, worker)[0]
    # Some of the samples have their next run about a step's entries further on.
    ahead = 512 if last - first == span.batch else events.offsets[stop * span.batch] // max(stop, 1)
    offsets[0] = row = run_row = begin = end = 0
    for step in range(start, stop):
        sources = events.offsets + (step - delay) * span.batch
        for sample in range(first, last):
            if delay <= step < length_of(span, sample):
                if sources[sample] != end:
                    _copy_run(events, begin, end, ahead, room, worker, run_row, row)
                    run_row, begin = row, sources[sample]
                end = sources[sample + 1]
            row += 1
            offsets[row] = end - begin
    _copy_run(events, begin, end, ahead, room, worker, run_row, row)
