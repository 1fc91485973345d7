"""Chooses how an event gradient is computed: along the lists, or by a matrix product."""

from typing import NamedTuple

from fewfire.engine.cpu import jobs, operands
from fewfire.engine.cpu.layout import Scratch, round_up

# The two ways round differently, so the choice ignores the threads.
DENSE_SHARE = 0.55  # Of the neurons listed. The dense product does about twice the operations in a second.
DENSE_ROWS = 64  # The fewest that repay transposing the weight.


class Load(NamedTuple):
    """What a layout knows of the size of a set of lists."""

    limit: int
    dense: bool

    @staticmethod
    def of(entries: int, rows: int, units: int) -> "Load":
        computed = rows * round_up(units)  # The dense product takes whole tiles.
        dense = rows >= DENSE_ROWS and entries > DENSE_SHARE * computed
        return Load(operands.entry_limit(entries), dense)


class Weight(NamedTuple):
    address: int
    transposed: bool
    sources: int
    width: int


def dots(
    scratch: Scratch,
    prepare: operands.Copies,
    weight: Weight,
    load: Load,
    sets: int,
    lists: int,
    reused: bool = True,
) -> jobs.Dots:
    """With room for so many sets of lists. `reused` says that one set is enough for tiles to pay."""
    if not load.dense:
        room = operands.room(scratch, sets, lists, min(lists * weight.sources, load.limit) + 4 * lists)
        return jobs.Dots(prepare.weight(*weight, tiled=reused and load.limit >= 6 * weight.sources), 0, room)
    table = operands.in_tiles(scratch, weight.width, weight.sources)
    prepare.pack(weight.address, not weight.transposed, table)
    stride = operands.padded_stride(weight.sources)
    return jobs.Dots(table, stride, operands.room(scratch, sets, lists, round_up(lists, 4) * (stride + 4)))
