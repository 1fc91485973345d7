# mypy: ignore-errors
# ruff: noqa: RUF005  (Triton's tuples have no unpacking)
"""Products that follow lists, one row of a matrix for each entry."""

import triton
import triton.language as tl

from fewfire.engine.gpu.kernels.tiles import load_each, spread


@triton.jit
def weighted_sums(
    indices, values, count, columns, mask, WIDTH: tl.constexpr, GATES: tl.constexpr, IN_FLIGHT: tl.constexpr
):
    """For each gate, the sum of value * matrix[index] over a list. `columns` points into row 0.

    Each thread adds its own columns in the list's order, so the result does not depend on how the compiler
    lays out the tile. It asks for several rows before it adds any, to wait for memory once.
    """
    sums = ()
    for _ in tl.static_range(GATES):
        sums = sums + (tl.zeros(columns.shape, tl.float32),)
    start = 0
    while start < count:
        sources, factors, rows = (), (), ()
        for k in tl.static_range(IN_FLIGHT):
            sources = sources + (tl.load(indices + start + k, start + k < count, other=0),)
            factors = factors + (tl.load(values + start + k, start + k < count, other=0),)
        for k in tl.static_range(IN_FLIGHT):
            row = columns + sources[k].to(tl.int64) * WIDTH
            needed = mask & (spread(factors[k], columns) != 0)
            rows = rows + load_each(row, WIDTH // GATES, GATES, needed)
        updated = ()
        for gate in tl.static_range(GATES):
            total = sums[gate]
            for k in tl.static_range(IN_FLIGHT):
                total = tl.fma(factors[k], rows[k * GATES + gate], total)
            updated = updated + (total,)
        sums = updated
        start += IN_FLIGHT
    return sums


@triton.jit
def entry_block(DEPTH: tl.constexpr, WARPS: tl.constexpr):
    """Positions in a list, `[DEPTH, WARPS]`: a column of them for each warp."""
    return tl.arange(0, DEPTH)[:, None] * WARPS + tl.arange(0, WARPS)[None, :]


@triton.jit
def dots(matrix, sources, mask, vector, wanted, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """matrix[source] . vector for an `entry_block` of sources, or zeros if they are not `wanted`.

    Each warp takes whole rows and loads its own copy of the vector. Given one shared copy, the compiler
    sends all the rows through shared memory instead.
    """
    rows = matrix + sources.to(tl.int64)[:, :, None] * WIDTH
    copies = vector + tl.zeros((1, sources.shape[1], 1), tl.int32)
    width = tl.where(wanted, WIDTH, 0)
    totals = tl.zeros((sources.shape[0], sources.shape[1], TILE), tl.float32)
    for start in tl.range(0, WIDTH, TILE, loop_unroll_factor=2):
        columns = (start + tl.arange(0, TILE))[None, None, :]
        block = tl.load(rows + columns, mask[:, :, None] & (columns < width), other=0)
        totals = tl.fma(block, tl.load(copies + columns, columns < width, other=0), totals)
    return tl.sum(totals, 2)


@triton.jit
def dots_apart(matrix, sources, mask, vectors, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """As `dots`, with a pointer to a vector of its own for each source."""
    rows = matrix + sources.to(tl.int64)[:, :, None] * WIDTH
    totals = tl.zeros((sources.shape[0], sources.shape[1], TILE), tl.float32)
    for start in tl.range(0, WIDTH, TILE):
        columns = (start + tl.arange(0, TILE))[None, None, :]
        wanted = mask[:, :, None] & (columns < WIDTH)
        block = tl.load(rows + columns, wanted, other=0)
        totals = tl.fma(block, tl.load(vectors[:, :, None] + columns, wanted, other=0), totals)
    return tl.sum(totals, 2)


@triton.jit
def sum_rows(
    sums, offsets, indices, values, matrix, WIDTH: tl.constexpr, TILE: tl.constexpr, IN_FLIGHT: tl.constexpr
):
    """One program for each list and tile of columns."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    start = tl.load(offsets + row)
    count = tl.load(offsets + row + 1) - start
    mask = columns < WIDTH
    total = weighted_sums(indices + start, values + start, count, matrix + columns, mask, WIDTH, 1, IN_FLIGHT)
    tl.store(sums + row * WIDTH + columns, total[0], mask)


@triton.jit
def dot_rows(
    results, offsets, indices, matrix, vectors, WIDTH: tl.constexpr, DEPTH: tl.constexpr, TILE: tl.constexpr
):
    """One program for each list."""
    row = tl.program_id(0).to(tl.int64)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    while start < end:
        entries = start + entry_block(DEPTH, 1)
        sources = tl.load(indices + entries, entries < end, other=0)
        found = dots(matrix, sources, entries < end, vectors + row * WIDTH, start < end, WIDTH, TILE)
        tl.store(results + entries, found, entries < end)
        start += DEPTH
