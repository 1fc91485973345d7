"""Takes the event gradient by a matrix product where the lists hold most of the neurons."""

from fewfire.engine.cpu import machine
from fewfire.engine.cpu.jobs import TILE, Dots, Floats, Ints, Longs, Table
from fewfire.engine.cpu.kernels.language import as_floats, helper, inlined
from fewfire.engine.cpu.kernels.products import dot_lists, dots_of
from fewfire.engine.cpu.kernels.sharing import lists_in, tile_count
from fewfire.engine.cpu.kernels.vectors import fma, load, store

_COLUMNS = TILE if machine.host().lanes == 16 else 16  # Four such sums fill half of the registers.


@inlined
def _add_four(
    out: Floats, stride: int, block: Floats, depth: int, a: Floats, b: Floats, c: Floats, d: Floats
) -> None:
    """Each weight that is loaded serves four vectors, which the sparse product cannot do."""
    for column in range(0, TILE, _COLUMNS):
        at = out + column
        first, second = load(at, _COLUMNS), load(at + stride, _COLUMNS)
        third, fourth = load(at + 2 * stride, _COLUMNS), load(at + 3 * stride, _COLUMNS)
        for k in range(depth):
            weights = load(block + (k * TILE + column), _COLUMNS)
            first, second = fma(a[k], weights, first), fma(b[k], weights, second)
            third, fourth = fma(c[k], weights, third), fma(d[k], weights, fourth)
        store(at, first)
        store(at + stride, second)
        store(at + 2 * stride, third)
        store(at + 3 * stride, fourth)


@helper
def _dense_dots(
    job: Dots, offsets: Longs, indices: Ints, lists: int, vectors: Floats, layout: Table, number: int
) -> None:
    """Gives what `dot_lists` does, by computing the product for every source and picking the listed."""
    table, last, step = job.weight, lists - 1, layout.row_stride
    full, stride = as_floats(lists_in(job.room, number)[1]), job.dense_stride
    for k in range((lists + 3 & -4) * stride):
        full[k] = 0
    for tile in range(tile_count(table.width)):
        for part in range(tile_count(table.rows)):  # A square of weights fits in the first-level cache.
            block = table.data + (tile * table.tile_stride + part * TILE * TILE)
            pieces, depth = vectors + part * layout.tile_stride, min(table.rows - part * TILE, TILE)
            for row in range(0, lists, 4):
                a, b = pieces + row * step, pieces + min(row + 1, last) * step
                c, d = pieces + min(row + 2, last) * step, pieces + min(row + 3, last) * step
                _add_four(full + (row * stride + tile * TILE), stride, block, depth, a, b, c, d)
    for row in range(lists):
        out, listed = dots_of(job.room, number, offsets, row), indices + offsets[row]
        for k in range(offsets[row + 1] - offsets[row]):
            out[k] = full[row * stride + listed[k]]


@inlined
def event_dots(
    job: Dots,
    offsets: Longs,
    indices: Ints,
    lists: int,
    vectors: Floats,
    layout: Table,
    number: int,
    sweep: int,
) -> None:
    if job.dense_stride:
        _dense_dots(job, offsets, indices, lists, vectors, layout, number)
    else:
        dot_lists(job.weight, offsets, indices, lists, vectors, layout, job.room, number, sweep)
