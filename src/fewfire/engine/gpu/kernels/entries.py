# mypy: ignore-errors
"""Kernels that move the entries of lists, with one program for each list.

Each stands for several of torch's operators, which cost the host more time than they cost the GPU.
"""

import triton
import triton.language as tl


@triton.jit
def pack(offsets, roomy_indices, roomy_values, indices, values, SPAN: tl.constexpr, TILE: tl.constexpr):
    """Moves lists that lie SPAN apart next to each other."""
    row = tl.program_id(0).to(tl.int64)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    shift = row * SPAN - start
    while start < end:
        entries = start + tl.arange(0, TILE)
        mask = entries < end
        tl.store(indices + entries, tl.load(roomy_indices + shift + entries, mask), mask)
        tl.store(values + entries, tl.load(roomy_values + shift + entries, mask), mask)
        start += TILE


@triton.jit(do_not_specialize=["width"])
def compact(starts, listed, dense, indices, values, width, SPAN: tl.constexpr, TILE: tl.constexpr):
    """Lists SPAN columns of a row. Without `dense` it only counts them, into the next part's start."""
    row = tl.program_id(0).to(tl.int64)
    part, column = row * tl.num_programs(1) + tl.program_id(1), tl.program_id(1) * SPAN
    end = tl.minimum(column + SPAN, width)
    at = tl.full((), 0, tl.int64) if dense is None else tl.load(starts + part)
    while column < end:
        columns = column + tl.arange(0, TILE)
        chosen = tl.load(listed + row * width + columns, columns < end, other=0) != 0
        if dense is not None:
            places = at + tl.cumsum(chosen.to(tl.int32), 0) - 1
            tl.store(indices + places, columns, chosen)
            tl.store(values + places, tl.load(dense + row * width + columns, chosen), chosen)
        at += tl.sum(chosen.to(tl.int32))
        column += TILE
    if dense is None:
        tl.store(starts + part + 1, at)


@triton.jit(do_not_specialize=["width"])
def exchange(dense, offsets, indices, values, width, GATHER: tl.constexpr, TILE: tl.constexpr):
    """Writes the values into their places in a matrix, or gathers them from there."""
    row = tl.program_id(0).to(tl.int64)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    while start < end:
        entries = start + tl.arange(0, TILE)
        mask = entries < end
        places = dense + row * width + tl.load(indices + entries, mask, other=0)
        if GATHER:
            tl.store(values + entries, tl.load(places, mask), mask)
        else:
            tl.store(places, tl.load(values + entries, mask), mask)
        start += TILE


@triton.jit(do_not_specialize=["batch", "unused"])
def sort_keys(keys, rows, offsets, indices, values, lengths, batch, unused, TILE: tl.constexpr):
    """Gives each entry the row on which it acts, and its index for a key, or `unused` if it adds nothing.

    With `lengths`, the lists are fed back: they act on their sample's next step, if it has one.
    """
    row = tl.program_id(0).to(tl.int64)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    acting = end
    if lengths is not None:
        row += batch
        acting = tl.where(row // batch < tl.load(lengths + row % batch), end, start)
    while start < end:
        entries = start + tl.arange(0, TILE)
        adds = tl.load(values + entries, entries < acting, other=0) != 0
        tl.store(keys + entries, tl.where(adds, tl.load(indices + entries, adds), unused), entries < end)
        tl.store(rows + entries, row, entries < end)
        start += TILE
