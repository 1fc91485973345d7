"""Weights in strips of columns, and the loop that adds up listed rows of a strip.

A sparse product loads a weight for each multiply-add, so it runs at the speed of the cache that holds the
weights. A matrix that outgrows the second-level cache is therefore cut into strips that fit, and all the
lists of a block pass over one strip before any meets the next. Within a strip, a list's sums stay in
registers.
"""

from typing import NamedTuple

from fewfire.engine.cpu.compiler.language import Floats, Ints, in_a_register
from fewfire.engine.cpu.compiler.vectors import filled, fma, lanes, load, store
from fewfire.engine.cpu.runtime.jobs import Turn, copy_words, even_share, transpose

Entries = tuple[Ints, Floats, int, int]  # Indices, values, their number, and the words from one to the next.


class Strips(NamedTuple):
    """A matrix whose [row, strip * columns + c] is at `row * row_stride + strip * strip_stride + c`."""

    data: Floats
    rows: int
    width: int
    columns: int
    row_stride: int
    strip_stride: int
    is_streamed: int = 0  # If so, each strip is one run of memory, and is worth fetching ahead of its use.


class Pack(NamedTuple):
    source: Floats  # Contiguous.
    transposed: int
    target: Strips


def strip_count(matrix: Strips) -> int:
    return (matrix.width + matrix.columns - 1) // matrix.columns


def strip_at(matrix: Strips, number: int) -> tuple[Floats, int, int]:
    """Its data, its first column and its width."""
    column = number * matrix.columns
    return matrix.data + number * matrix.strip_stride, column, min(matrix.columns, matrix.width - column)


def in_turn(number: int, count: int, step: int) -> int:
    """Each step sweeps the strips the other way, and so starts with those that are still in cache."""
    return count - 1 - number if step & 1 else number


def piece_sizes() -> tuple[int, ...]:
    """The columns that one pass over a list can take: up to half of the registers."""
    return (256, 128, 64) if lanes() == 16 else (64, 32)


def pace_of(matrix: Strips, number: int, lists: int) -> int:
    """The floats of the next strip to fetch along with each list, so that it has arrived when they end."""
    is_followed = matrix.is_streamed and number + 1 < strip_count(matrix)
    return (matrix.strip_stride // max(lists, 1) + 15) & -16 if is_followed else 0


def sum_rows(
    out: Floats,
    strip: Floats,
    stride: int,
    width: int,
    entries: Entries,
    add: bool,
    onto: Floats | None = None,
) -> None:
    """out = sum of value * strip[index] over the entries in their order, plus what it held if `add`.

    With `onto`, the sum starts from that row.
    """
    column = 0
    for size in piece_sizes():
        while column + size <= width:
            _sum_piece(out, strip, stride, entries, add, onto, column, size, None)
            column += size
    if column < width:
        _sum_piece(out, strip, stride, entries, add, onto, column, 4 * lanes(), width - column)


def _sum_piece(
    row: Floats,
    strip: Floats,
    stride: int,
    entries: Entries,
    add: bool,
    onto: Floats | None,
    column: int,
    size: int,
    only: int | None,
) -> None:
    indices, values, count, spacing = entries
    out, rows = row + column, strip + column
    total = filled(size, 0) if onto is None else load(onto + column, size, only)
    for k in range(0, count * spacing, spacing):
        total = fma(values[k], load(in_a_register(rows + indices[k] * stride), size, only), total)
    if add:
        total += load(out, size, only)
    store(out, total, only)


def pack(job: Pack, turn: Turn) -> None:
    """Copies a matrix into strips, in the first round."""
    target = job.target
    if turn.round:
        return
    blocks = (target.rows + 15) // 16
    first_block, last_block = even_share(blocks, turn.part, turn.parts)
    first, last = min(16 * first_block, target.rows), min(16 * last_block, target.rows)
    if job.transposed:
        for number in range(strip_count(target)):
            strip, column, width = strip_at(target, number)
            source = job.source + (column * target.rows + first)
            transpose(
                strip + first * target.row_stride, target.row_stride, source, target.rows, last - first, width
            )
        return
    for row in range(first, last):
        for number in range(strip_count(target)):
            strip, column, width = strip_at(target, number)
            copy_words(strip + row * target.row_stride, job.source + (row * target.width + column), width)
