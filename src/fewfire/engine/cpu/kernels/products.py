"""The two loops in which nearly all the time goes: sums of listed rows, and dot products with them."""

from fewfire.engine.cpu.jobs import TILE, Floats, Ints, Table
from fewfire.engine.cpu.kernels.language import inlined
from fewfire.engine.cpu.kernels.vectors import fma, load, load_first, store, store_first, totals, zeros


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


@inlined
def dot_rows(
    out: Floats, table: Table, start: int, stop: int, indices: Ints, count: int, vector: Floats
) -> None:
    """out[k] += table[indices[k]] . vector, over the columns from `start`, a tile's first, to `stop`."""
    data, stride, tile_stride = (
        table.data + start // TILE * table.tile_stride,
        table.row_stride,
        table.tile_stride,
    )
    whole = stop & -TILE
    for k0 in range(0, count, 4):
        # A short last group repeats its last entry, which is cheaper than a branch.
        k1, k2, k3 = min(k0 + 1, count - 1), min(k0 + 2, count - 1), min(k0 + 3, count - 1)
        r0, r1 = data + indices[k0] * stride, data + indices[k1] * stride
        r2, r3 = data + indices[k2] * stride, data + indices[k3] * stride
        s0 = s1 = s2 = s3 = zeros(16)
        tile = 0
        for column in range(start, whole, TILE):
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
        d0, d1, d2, d3 = totals(s0, s1, s2, s3)
        out[k0], out[k1], out[k2], out[k3] = out[k0] + d0, out[k1] + d1, out[k2] + d2, out[k3] + d3
