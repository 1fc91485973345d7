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
