"""The two loops in which nearly all the time goes: sums of listed rows, and dot products with them."""

from fewfire.engine.cpu.jobs import TILE, Floats, Ints, Longs, Room, Table
from fewfire.engine.cpu.kernels.language import as_floats, helper, inlined, prefetch
from fewfire.engine.cpu.kernels.sharing import back_and_forth, copy_words, lists_in
from fewfire.engine.cpu.kernels.vectors import (
    dot,
    fma,
    fold,
    half_totals,
    load,
    load_first,
    store,
    store_first,
    zeros,
)

_BAND_ENTRIES = 36  # Of a list within a band. With fewer, changing lists costs more than the cache saves.
_LEAST_BAND = 64


@inlined
def sum_rows(
    out: Floats, tile: Floats, stride: int, width: int, indices: Ints, values: Floats, count: int, add: Floats
) -> None:
    """out = sum of values[k] * tile[indices[k]] in the order of the list, then `add` unless that is null.

    It takes up to TILE columns, and writes no more than there are.
    """
    if width >= TILE:
        total = zeros(TILE)
        for k in range(count):
            total = fma(values[k], load(tile + indices[k] * stride, TILE), total)
        store(out, total + load(add, TILE) if add else total)
        return
    for column in range(0, width, 32):
        left, part = width - column, zeros(32)
        for k in range(count):
            part = fma(values[k], load_first(tile + (indices[k] * stride + column), 32, left), part)
        store_first(out + column, part + load_first(add + column, 32, left) if add else part, left)


@inlined
def prefetch_floats(start: Floats, count: int) -> None:
    for k in range(0, count, 16):
        prefetch(start + k)


@inlined
def dots_of(room: Room, number: int, offsets: Longs, row: int) -> Floats:
    """Where `dot_lists` leaves a list's results. They lie apart, as it takes four entries at a time."""
    return lists_in(room, number)[2] + (offsets[row] - offsets[0] + 4 * row)


@helper
def dot_lists(
    table: Table,
    offsets: Longs,
    source_indices: Ints,
    lists: int,
    vectors: Floats,
    layout: Table,
    room: Room,
    number: int,
    sweep: int,
) -> None:
    """table[index] . its list's vector, for each entry. The vectors have the strides of `layout`.

    A tile of the vector stays in registers while its list's rows pass. All lists finish one band of a tile's
    rows before any starts the next, so what one has brought into the cache serves the others too.
    """
    cursors, indices, sums = lists_in(room, number)
    origin, entries, stride = offsets[0], offsets[lists] - offsets[0], table.row_stride
    copy_words(as_floats(indices), as_floats(source_indices + origin), entries)
    store(indices + entries, zeros(4))  # The last four may run past the end.
    for k in range(entries + 4 * lists + 4):
        sums[k] = 0

    bands = max(min(entries // (lists * _BAND_ENTRIES), table.rows // _LEAST_BAND), 1) if lists >= 8 else 1
    band_rows = (table.rows + bands - 1) // bands
    # The prefetches sweep a tile, one band ahead, in the time that the entries take.
    pace = table.rows * TILE // (entries // 4 + 1) + 1
    lines = (pace + 15) // 16 if table.prefetch and pace <= 2 * TILE else 0

    # Each result is stored one turn late, so that the next loads need not wait for it.
    halves, place = zeros(8), sums + (entries + 4 * lists)
    for turn in range(table.width // TILE):
        which = back_and_forth(turn, table.width // TILE, sweep)
        tile = table.data + which * table.tile_stride
        pieces = vectors + which * layout.tile_stride
        ahead = tile + (-table.tile_stride if sweep & 1 else band_rows * TILE)
        for row in range(lists):
            cursors[row] = offsets[row] - origin
        for band in range(1, bands + 1):
            for row in range(lists):
                vector = load(pieces + row * layout.row_stride, TILE)
                k, end = cursors[row], offsets[row + 1] - origin
                while k < end and indices[k] < band * band_rows:
                    prefetch_floats(ahead, 16 * lines)
                    ahead = ahead + pace
                    a = dot(vector, load(tile + indices[k] * stride, TILE))
                    b = dot(vector, load(tile + indices[k + 1] * stride, TILE))
                    store(place, load(place, 4) + fold(halves))
                    c = dot(vector, load(tile + indices[k + 2] * stride, TILE))
                    d = dot(vector, load(tile + indices[k + 3] * stride, TILE))
                    halves, place = half_totals(a, b, c, d), sums + (k + 4 * row)
                    k += 4
                cursors[row] = k
    store(place, load(place, 4) + fold(halves))

    for column in range(table.width & -TILE, table.width, 32):
        tile, left = table.data + (column // TILE * table.tile_stride + column % TILE), table.width - column
        pieces = vectors + (column // TILE * layout.tile_stride + column % TILE)
        for row in range(lists):
            piece = load_first(pieces + row * layout.row_stride, 32, left)
            for k in range(offsets[row] - origin, offsets[row + 1] - origin, 4):
                a = dot(piece, load_first(tile + indices[k] * stride, 32, left))
                b = dot(piece, load_first(tile + indices[k + 1] * stride, 32, left))
                c = dot(piece, load_first(tile + indices[k + 2] * stride, 32, left))
                d = dot(piece, load_first(tile + indices[k + 3] * stride, 32, left))
                place = sums + (k + 4 * row)
                store(place, load(place, 4) + fold(half_totals(a, b, c, d)))
