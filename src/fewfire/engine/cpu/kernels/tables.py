"""Takes data in: checks lists, and copies matrices into tiles."""

import numpy as np

from fewfire.engine.cpu.jobs import TILE, Check, Floats, Pack
from fewfire.engine.cpu.kernels.language import helper, prefetch
from fewfire.engine.cpu.kernels.sharing import even_share, tile_count
from fewfire.engine.cpu.kernels.vectors import load, store, transpose8


def check_lists(job: Check, round: int, part: int, parts: int, worker: int) -> None:
    offsets, indices, largest = job.lists.offsets, job.lists.indices, np.uint32(0)
    valid = offsets[0] == 0 and offsets[job.rows] == job.entries
    first, last = even_share(job.rows, part, parts)
    for row in range(first, last):
        valid &= (offsets[row] <= offsets[row + 1]) & (offsets[row + 1] - offsets[row] <= job.units)
    first, last = even_share(job.entries, part, parts)
    for entry in range(first, last):
        largest = max(largest, np.uint32(indices[entry]))
    if not valid or largest >= job.units:
        job.damaged[0] = 1


@helper
def transpose(out: Floats, stride: int, source: Floats, source_stride: int, rows: int, columns: int) -> None:
    """`out` has so many rows and columns."""
    for line in range(0, rows & -8, 16):  # Whole cache lines, as a second visit may find them gone.
        for c in range(0, columns & -8, 8):
            for k in range(8):  # The processor foresees neither side's strides.
                prefetch(source + ((c + k) * source_stride + line + 16))
                prefetch(out + ((line + 16 + (c & 8) + k) * stride + c))
            for row in range(line, min(line + 16, rows & -8), 8):
                transpose8(
                    out + (row * stride + c), stride, source + (c * source_stride + row), source_stride
                )
    for c in range(columns):
        for row in range(rows & -8 if c < columns & -8 else 0, rows):
            out[row * stride + c] = source[c * source_stride + row]


def pack(job: Pack, round: int, part: int, parts: int, worker: int) -> None:
    target = job.target
    rows, width, stride = target.rows, target.width, target.row_stride
    if not job.transposed:
        first, last = even_share(rows, part, parts)
        for row in range(first, last):
            source, out = job.source + row * width, target.data + row * stride
            for tile in range(width // TILE):
                store(out + tile * target.tile_stride, load(source + tile * TILE, TILE))
            for c in range(width % TILE):
                out[width // TILE * target.tile_stride + c] = source[(width & -TILE) + c]
        return
    first, last = even_share(tile_count(width), part, parts)
    for tile in range(first, last):
        source, out = job.source + tile * TILE * rows, target.data + tile * target.tile_stride
        transpose(out, stride, source, rows, rows, min(TILE, width - tile * TILE))
