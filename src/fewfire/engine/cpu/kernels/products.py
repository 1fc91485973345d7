"""The two loops in which nearly all the time goes: sums of listed rows, and dot products with them."""

from fewfire.engine.cpu.jobs import QUAD_WORDS, TILE, DotRoom, Floats, Ints, Longs, Table
from fewfire.engine.cpu.kernels.language import helper, inlined, prefetch
from fewfire.engine.cpu.kernels.vectors import fma, half_totals, load, load_first, store, store_first, zeros

_FIRST_CACHE_FLOATS = 6000


@inlined
def sum_rows(
    out: Floats, table: Table, tile: int, indices: Ints, values: Floats, count: int, add: bool
) -> None:
    """out (+)= sum of values[k] * table[indices[k]], for one tile, always in the order of the list."""
    data, stride = table.data + tile * table.tile_stride, table.row_stride
    width = table.width - tile * TILE
    if width >= TILE:
        total = zeros(TILE)
        for k in range(count):
            total = fma(values[k], load(data + indices[k] * stride, TILE), total)
        store(out, total + load(out, TILE) if add else total)
        return
    for column in range(0, width, 32):
        left, part = width - column, zeros(32)
        for k in range(count):
            part = fma(values[k], load_first(data + (indices[k] * stride + column), 32, left), part)
        store_first(out + column, part + load_first(out + column, 32, left) if add else part, left)


@helper
def _sort_quads(quads: Ints, starts: Ints, offsets: Longs, indices: Ints, lists: int, table: Table) -> int:
    """Cuts lists into runs of four entries, ordered by where in the table they lie. Returns their number.

    A short last run repeats its last entry, which is cheaper than a branch.
    """
    # Bands of 16 sources; or just one, where order gains nothing.
    shift = 4 if lists > 1 and table.rows * table.width > _FIRST_CACHE_FLOATS else 32
    bands = (table.rows >> shift) + 1
    for band in range(bands + 1):
        starts[band] = 0
    for row in range(lists if bands > 1 else 0):
        end = offsets[row + 1] - 1
        for entry in range(offsets[row], end + 1, 4):
            starts[(indices[min(entry + 1, end)] >> shift) + 1] += 1
    for band in range(bands):
        starts[band + 1] += starts[band]
    number = 0
    for row in range(lists):
        end = offsets[row + 1] - 1
        for entry in range(offsets[row], end + 1, 4):
            band = indices[min(entry + 1, end)] >> shift
            quad = quads + starts[band] * QUAD_WORDS
            starts[band] += 1
            for k in range(4):
                quad[k] = indices[min(entry + k, end)]
            quad[4], quad[5] = row, number
            number += 8
    return number >> 3


@helper
def dot_lists(
    out: Floats,
    table: Table,
    offsets: Longs,
    indices: Ints,
    lists: int,
    vectors: Floats,
    stride: int,
    room: DotRoom,
    worker: int,
) -> None:
    """out[entry] = table[indices[entry]] . its list's vector, for up to DOT_LISTS lists.

    The lists walk down a strip of the table together, so a piece that one has brought into the first-level
    cache serves the others too.
    """
    quads, sums = room.quads + worker * room.stride * QUAD_WORDS, room.sums + worker * room.stride * 8
    count = _sort_quads(quads, room.starts + worker * room.starts_stride, offsets, indices, lists, table)
    start, row_stride, tile_stride = 0, table.row_stride, table.tile_stride
    while start < table.width:
        stop = min(start + room.strip, table.width)
        data, whole = table.data + start // TILE * tile_stride, stop & -TILE
        for q in range(count):
            quad = quads + q * QUAD_WORDS
            r0, r1 = data + quad[0] * row_stride, data + quad[1] * row_stride
            r2, r3 = data + quad[2] * row_stride, data + quad[3] * row_stride
            vector, tile = vectors + quad[4] * stride, 0
            s0 = s1 = s2 = s3 = zeros(16)
            for column in range(start, whole, TILE):
                if room.ahead:
                    for c in range(0, TILE, 16):
                        prefetch(r1 + (room.ahead * row_stride + tile + c))
                for c in range(0, TILE, 16):
                    v, at = load(vector + (column + c), 16), tile + c
                    s0, s1 = fma(v, load(r0 + at, 16), s0), fma(v, load(r1 + at, 16), s1)
                    s2, s3 = fma(v, load(r2 + at, 16), s2), fma(v, load(r3 + at, 16), s3)
                tile += tile_stride
            for c in range(0, stop - whole, 16):
                left, at = stop - whole - c, tile + c
                v = load_first(vector + (whole + c), 16, left)
                s0, s1 = fma(v, load_first(r0 + at, 16, left), s0), fma(v, load_first(r1 + at, 16, left), s1)
                s2, s3 = fma(v, load_first(r2 + at, 16, left), s2), fma(v, load_first(r3 + at, 16, left), s3)
            halves = half_totals(s0, s1, s2, s3)
            store(sums + quad[5], halves + load(sums + quad[5], 8) if start else halves)
        start = stop
    for row in range(lists):
        for entry in range(offsets[row], offsets[row + 1], 4):
            four, sums = load(sums, 4) + load(sums + 4, 4), sums + 8
            if entry + 4 <= offsets[lists]:  # What runs past a list's end is overwritten by the next.
                store(out + entry, four)
            else:
                store_first(out + entry, four, offsets[lists] - entry)
