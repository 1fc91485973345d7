"""Block sizes and break-even points. They are estimates, which no GPU has confirmed yet.

Those of the time loop depend on the layer alone, so every span of a sequence is computed alike.
"""

from typing import NamedTuple

import torch

REGISTERS = 65_536  # Of a multiprocessor.
WARP_TILE = 128  # 16 bytes for each thread of one warp.
MAX_TILE = 512  # Neurons that a program updates at once. Below 2**15: two counts share an int32.
# With more than one, writing a list takes four rounds through shared memory, and 16 more barriers a step.
NEURONS_PER_THREAD = 1
ROWS_IN_FLIGHT = 16  # Weight rows that a thread asks for before it waits for the first.
DOTS_PER_WARP = 4

# The listed share above which a dense product is faster. Rows from the L2 cache give an A100 or H100
# roughly 10**12 multiply-adds a second, against 10-25 times that in float32 and 60-200 times in TF32.
DENSE_SHARE = 0.04
DENSE_SHARE_TF32 = 0.01


class Loop(NamedTuple):
    """A sample's neurons are divided into tiles."""

    tiles: int
    tile: int
    warps: int
    rows_in_flight: int
    dots_per_warp: int

    @property
    def span(self) -> int:
        return self.tiles * self.tile


def loop(units: int, gates: int, whole: bool) -> Loop:
    """`whole` gives one program all of a sample, as a recurrence or a cap needs, and not one tile."""
    tile = min(1 << (units - 1).bit_length(), MAX_TILE if whole else WARP_TILE)
    tiles = -(-units // tile)
    warps = max(tile // (32 * NEURONS_PER_THREAD), 1)
    # With 16 warps a thread has 128 registers. More loads in flight than this would spill.
    rows_in_flight = ROWS_IN_FLIGHT if gates == 1 else max(2 * ROWS_IN_FLIGHT // gates, 1)
    dots_per_warp = DOTS_PER_WARP if warps < 16 else max(DOTS_PER_WARP // 2, 1)
    return Loop(tiles, tile, warps, rows_in_flight, dots_per_warp)


def dense_is_faster(listed: int, size: int) -> bool:
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return listed > size * (DENSE_SHARE_TF32 if tf32 else DENSE_SHARE)
