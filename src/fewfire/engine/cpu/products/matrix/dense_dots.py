"""The event gradient by a matrix product, for lists that hold most of the sources.

It computes the product for every source and picks out the listed. Each weight that it loads serves four
lists, which the sparse product cannot do.
"""

from typing import NamedTuple

from fewfire.engine.cpu.compiler.language import Floats, Longs
from fewfire.engine.cpu.compiler.vectors import fma, lanes, load, store
from fewfire.engine.cpu.products.matrix.dots import Dots
from fewfire.engine.cpu.products.matrix.strips import strip_at, strip_count
from fewfire.engine.cpu.runtime.jobs import Turn, bounds_of, clear, entries_of, even_share, step_rows

SQUARE = 64  # The side of a square of weights that fits in the first-level cache.
BATCH = 64  # The lists that pass over a square while it is there. More would need more scratch.


class DenseDots(NamedTuple):
    dots: Dots  # The weight has a column for each source, and is in strips as wide as a square.
    products: Floats  # For each worker, a row for each list of a batch.
    stride: int
    queued: Longs  # For each worker and list of a batch: its step and its sample.


def dot_all_rows(job: DenseDots, turn: Turn, start: int, stop: int, first: int, last: int) -> None:
    queued, samples = job.queued + 2 * BATCH * turn.worker, last - first
    begin, end = even_share((stop - start) * samples, turn.part, turn.parts)
    for done in range(begin, end, BATCH):
        count = min(BATCH, end - done)
        for k in range(count + 3 & -4):  # The last list is repeated to make up four.
            number = done + min(k, count - 1)
            queued[2 * k], queued[2 * k + 1] = start + number // samples, first + number % samples
        _dot_batch(job, turn, queued, count)


def _dot_batch(job: DenseDots, turn: Turn, queued: Longs, count: int) -> None:
    weight, listed, products = (
        job.dots.weight,
        job.dots.listed,
        job.products + BATCH * job.stride * turn.worker,
    )
    clear(products, (count + 3 & -4) * job.stride)
    for number in range(strip_count(weight)):
        strip, column, _ = strip_at(weight, number)
        for top in range(0, weight.rows, SQUARE):
            for k in range(0, count, 4):
                a, b = _gradient(job.dots, turn, queued, k), _gradient(job.dots, turn, queued, k + 1)
                c, d = _gradient(job.dots, turn, queued, k + 2), _gradient(job.dots, turn, queued, k + 3)
                out, depth = products + (k * job.stride + column), min(weight.rows - top, SQUARE)
                _add_four(out, job.stride, strip + top * SQUARE, depth, a + top, b + top, c + top, d + top)
    indices, values = entries_of(listed, turn)
    for k in range(count):
        bounds = bounds_of(listed, turn, queued[2 * k], queued[2 * k + 1])
        for entry in range(bounds[0], bounds[1]):
            values[entry] += products[k * job.stride + indices[entry]]


def _gradient(dots: Dots, turn: Turn, queued: Longs, k: int) -> Floats:
    rows = step_rows(dots.gradients, turn, queued[2 * k] + dots.lag)
    return rows + queued[2 * k + 1] * dots.gradients.sample_stride


def _add_four(
    out: Floats, stride: int, square: Floats, depth: int, a: Floats, b: Floats, c: Floats, d: Floats
) -> None:
    size = SQUARE if lanes() == 16 else 16  # Four such sums fill half of the registers.
    for column in range(0, SQUARE, size):
        at = out + column
        first, second = load(at, size), load(at + stride, size)
        third, fourth = load(at + 2 * stride, size), load(at + 3 * stride, size)
        for k in range(depth):
            weights = load(square + (k * SQUARE + column), size)
            first, second = fma(a[k], weights, first), fma(b[k], weights, second)
            third, fourth = fma(c[k], weights, third), fma(d[k], weights, fourth)
        store(at, first)
        store(at + stride, second)
        store(at + 2 * stride, third)
        store(at + 3 * stride, fourth)
