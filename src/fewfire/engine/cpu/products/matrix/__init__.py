"""The products of a `Matrix`: which kernels run, and in what shape they get the weights."""

from collections.abc import Collection
from typing import Any

from fewfire.connections import Connection, Tensors
from fewfire.engine.cpu.compiler import library
from fewfire.engine.cpu.products.link import Link
from fewfire.engine.cpu.products.matrix import dense_dots, dots, forward, weight_gradient
from fewfire.engine.cpu.products.matrix.strips import Pack, Strips, pack
from fewfire.engine.cpu.runtime import threads
from fewfire.engine.cpu.runtime.jobs import Lists, Rows
from fewfire.engine.cpu.runtime.memory import Memory, padded, round_up
from fewfire.engine.cpu.runtime.tasks import Tasks, Work

# The floats of a strip, for each lane of the processor's vectors: 320 kB with AVX2, and twice that with
# AVX-512, whose second-level caches are larger. Wider strips make fewer passes over the lists, until they no
# longer stay in that cache while other data streams through it.
STRIP_FLOATS = 10_000
# Weights are copied into strips if the pass will read each row so often. Otherwise the copy costs more than
# it saves, and they are read in place. No copy outlives a call, so none can go stale.
PACKING_USES = 16
# The dense event gradient does about twice the operations in a second, so it wins once this share of the
# sources is listed, and there are enough rows to repay transposing the weights.
DENSE_SHARE = 0.55
DENSE_ROWS = 64


def variant(connection: Connection, parameters: Tensors) -> int:
    return 0


def reach(connection: Connection) -> int:
    return 0


def currents(tasks: Tasks, link: Link, nonzeros: Lists, out: Rows) -> Work:
    weight, packing = _weight(tasks, link)
    job = forward.Currents(weight, nonzeros, link.lag, out)
    return Work(forward.add_rows, job, packing, link.entries * link.width)


def event_gradient(tasks: Tasks, link: Link, listed: Lists, gradients: Rows) -> Work:
    memory, span, sources = tasks.memory, tasks.span, link.connection.sources
    rows, whole_squares = span.steps * span.batch, round_up(sources, dense_dots.SQUARE)
    cost, at_once = link.entries * link.width, span.batch if link.lag else rows
    # The two ways round differently, so the choice depends on the call alone, and never on the threads.
    if rows < DENSE_ROWS or at_once < 4 or link.entries <= DENSE_SHARE * rows * whole_squares:
        weight, packing = _weight(tasks, link)
        return Work(dots.dot_rows, dots.Dots(weight, listed, link.lag, gradients), packing, cost)
    weight = _scratch_strips(memory, link.width, sources, dense_dots.SQUARE)
    packing = _pack(tasks, Pack(link.parameter(memory, "weight"), not _is_transposed(link), weight))
    stride, lists = padded(whole_squares), tasks.workers * dense_dots.BATCH
    scratch = memory.scratch(lists * stride), stride, memory.scratch(4 * lists)
    job = dense_dots.DenseDots(dots.Dots(weight, listed, link.lag, gradients), *scratch)
    return Work(dense_dots.dot_all_rows, job, packing, cost)


def parameter_gradients(
    tasks: Tasks, link: Link, nonzeros: Lists, gradients: Rows, slots: int, wanted: Collection[str]
) -> tuple[Work, Work]:
    memory, sources, result = tasks.memory, link.connection.sources, link.gradient(tasks.memory, "weight")
    if min(nonzeros.entries_stride, 2 * link.entries) >= 2**31:  # The sort counts in 32 bits.
        raise ValueError(
            "expected fewer than 2**30 entries in a step of a layer's input; use a smaller batch"
        )
    # Here it is a strip of the gradients of a block that has to stay in cache.
    columns = _strip_columns(tasks.span.block_steps * tasks.span.batch, link.width)
    if _is_transposed(link):
        sums, transposed = _scratch_strips(memory, sources, link.width, columns), result
    else:
        sums, transposed = Strips(result, sources, link.width, columns, link.width, columns), 0
    stride = round_up(sources + 2, 16) + 3 * nonzeros.entries_stride
    by_source = memory.scratch(slots * stride, "lists"), stride
    job = weight_gradient.WeightGradient(nonzeros, link.lag, *by_source, gradients, sums, transposed)
    cost = (link.entries + sources * tasks.span.blocks) * link.width
    return Work(weight_gradient.sort_by_source, job), Work(weight_gradient.add_gradient_rows, job, cost=cost)


def state_gradients(tasks: Tasks, link: Link, gradients: Rows) -> Work:
    raise AssertionError("a matrix has no state")


def _is_transposed(link: Any) -> bool:
    return link.connection.transposed


def _strip_columns(rows: int, width: int) -> int:
    """The whole width if that fits. Otherwise two strips must fit, as the next is fetched ahead of its use.

    Kernels take a power of two in the fewest pieces.
    """
    fitting = max(STRIP_FLOATS * library.target().lanes // max(rows, 1), 64)
    return round_up(width, 16) if width <= fitting else max(1 << (fitting // 2).bit_length() - 1, 64)


def _weight(tasks: Tasks, link: Link) -> tuple[Strips, list[tuple[Work, int]]]:
    """The weight with a row for each source, and the work that copies it, if any."""
    sources, width, source = link.connection.sources, link.width, link.parameter(tasks.memory, "weight")
    columns = _strip_columns(sources, width)
    # In place, the rows of a strip crowd into a few sets of the cache, or their vectors straddle its lines.
    is_awkward, is_reused = columns < width or width % 16, link.entries >= PACKING_USES * sources
    if not _is_transposed(link) and not (is_awkward and is_reused):
        return Strips(source, sources, width, width, width, width), []
    weight = _scratch_strips(tasks.memory, sources, width, columns)
    weight = weight._replace(is_streamed=is_reused and not link.lag)
    return weight, _pack(tasks, Pack(source, _is_transposed(link), weight))


def _scratch_strips(memory: Memory, rows: int, width: int, columns: int) -> Strips:
    data = memory.scratch(rows * columns * -(-width // columns), "weights")
    return Strips(data, rows, width, columns, columns, rows * columns)


def _pack(tasks: Tasks, job: Pack) -> list[tuple[Work, int]]:
    work = Work(pack, job)
    tasks.add([work], parts=threads.workers(4 * job.target.rows * job.target.width, tasks.workers))
    return [(work, 0)]
