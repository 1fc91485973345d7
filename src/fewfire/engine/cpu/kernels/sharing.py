"""Finds a task's share of the work, and its memory."""

from fewfire.engine.cpu.jobs import TILE, Array, Carried, Floats, Ints, Longs, Room, Span, Table
from fewfire.engine.cpu.kernels.language import helper, inlined
from fewfire.engine.cpu.kernels.vectors import load, store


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
def back_and_forth(turn: int, tiles: int, sweep: int) -> int:
    """A sweep starts where the last one ended. Always going one way, it would find every tile evicted."""
    return tiles - 1 - turn if sweep & 1 else turn


@inlined
def steps_of(span: Span, block: int) -> tuple[int, int]:
    return block * span.block_steps, min((block + 1) * span.block_steps, span.steps)


@inlined
def length_of(span: Span, sample: int) -> int:
    return span.lengths[sample] if span.lengths else span.steps


@inlined
def buffer_of(table: Table, number: int) -> Floats:
    return table.data + number % table.buffers * table.buffer_stride


@inlined
def lists_in(room: Room, number: int) -> tuple[Longs, Ints, Floats]:
    lists, first = room.lists, number * room.entries_stride
    return lists.offsets + number * room.offsets_stride, lists.indices + first, lists.values + first


@helper
def copy_words(target: Floats, source: Floats, count: int) -> None:
    for k in range(0, count & -16, 16):
        store(target + k, load(source + k, 16))
    for k in range(count & -16, count):
        target[k] = source[k]


@helper
def start_carried(carried: Array[Carried], count: int, first: int, last: int, units: int) -> None:
    for number in range(count):
        each = carried[number]
        if each.source:
            for sample in range(first, last):
                copy_words(each.target + sample * units, each.source + sample * each.source_stride, units)
        else:
            for k in range(first * units, last * units):
                each.target[k] = 0
