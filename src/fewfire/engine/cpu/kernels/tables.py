"""Takes data in: checks lists, and copies matrices into tiles."""

import numpy as np

from fewfire.engine.cpu.jobs import TILE, Check, Pack
from fewfire.engine.cpu.kernels.sharing import even_share, tile_count
from fewfire.engine.cpu.kernels.vectors import load, store, transpose8


def check_lists(job: Check, worker: int) -> None:
    offsets, indices, longest, largest = job.lists.offsets, job.lists.indices, 0, np.uint32(0)
    valid = offsets[0] == 0 and offsets[job.rows] == job.entries
    first, last = even_share(job.rows, worker, job.workers)
    for row in range(first, last):
        valid &= offsets[row] <= offsets[row + 1]
        longest = max(longest, offsets[row + 1] - offsets[row])
    first, last = even_share(job.entries, worker, job.workers)
    for entry in range(first, last):
        largest = max(largest, np.uint32(indices[entry]))
    job.found[2 * worker], job.found[2 * worker + 1] = longest if valid else -1, largest


def pack(job: Pack, worker: int) -> None:
    target = job.target
    rows, width, stride = target.rows, target.width, target.row_stride
    if not job.transposed:
        first, last = even_share(rows, worker, job.workers)
        for row in range(first, last):
            source, out = job.source + row * width, target.data + row * stride
            for tile in range(width // TILE):
                store(out + tile * target.tile_stride, load(source + tile * TILE, TILE))
            for c in range(width % TILE):
                out[width // TILE * target.tile_stride + c] = source[(width & -TILE) + c]
        return
    first, last = even_share(tile_count(width), worker, job.workers)
    for tile in range(first, last):
        source, out = job.source + tile * TILE * rows, target.data + tile * target.tile_stride
        columns = min(TILE, width - tile * TILE)
        for row in range(0, rows & -8, 8):
            for c in range(0, columns & -8, 8):
                transpose8(out + (row * stride + c), stride, source + (c * rows + row), rows)
        for c in range(columns):
            for row in range(rows & -8 if c < columns & -8 else 0, rows):
                out[row * stride + c] = source[c * rows + row]
