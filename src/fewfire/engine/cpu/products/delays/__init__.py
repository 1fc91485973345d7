"""The products of `Delays`: which kernels run, and the tables of taps that they get."""

from collections.abc import Collection
from typing import Any

from fewfire.connections import Delays, Tensors
from fewfire.engine.cpu.products.delays import by_source, by_synapse, pending
from fewfire.engine.cpu.products.delays.pending import Later, Pending
from fewfire.engine.cpu.products.delays.taps import Taps, tap_count
from fewfire.engine.cpu.products.link import Link, gradient_of
from fewfire.engine.cpu.runtime import threads
from fewfire.engine.cpu.runtime.jobs import Lists, Rows
from fewfire.engine.cpu.runtime.memory import Memory, padded, round_up
from fewfire.engine.cpu.runtime.tasks import Tasks, Work

_WINDOW_STEPS = 128  # A longer window is filled less often, and reaches further out of the cache.
_STRIP_TAPS = 256  # For each source: with fewer, finding a row costs as much as using it.
_SYNAPSE_COST = 16  # In multiply-adds of a matrix, which takes a whole register at once.


def variant(connection: Any, parameters: Tensors) -> int:
    """The number of taps."""
    return tap_count(connection.longest, Delays.check_spread(float(parameters["spread"])))


def reach(connection: Any) -> int:
    return connection.longest


def currents(tasks: Tasks, link: Link, nonzeros: Lists, out: Rows) -> Work:
    memory, batch, longest = tasks.memory, tasks.span.batch, reach(link.connection)
    shape, (table, after) = (batch, longest, link.width), _table(tasks, link)
    state = Pending(
        memory.operand(link.state("pending"), shape), memory.result(link.final("pending"), shape), *shape[1:]
    )
    tasks.add([Work(pending.pass_on_unused, state)])
    if isinstance(table, by_synapse.Table):
        return Work(
            by_synapse.add_currents, by_synapse.Currents(table, state, nonzeros, link.lag, out), after
        )
    stride = padded(link.width)
    rings = Rows(
        memory.scratch(batch * (longest + 1) * stride, "weights"), longest + 1, stride, (longest + 1) * stride
    )
    job = by_source.Currents(table, link.parameter(memory, "weight"), state, rings, nonzeros, link.lag, out)
    return Work(by_source.add_currents, job, after)


def event_gradient(tasks: Tasks, link: Link, listed: Lists, gradients: Rows) -> Work:
    (table, after), later = _table(tasks, link), _later(tasks, link, gradients)
    if isinstance(table, by_synapse.Table):
        return Work(
            by_synapse.add_event_gradient, by_synapse.Gradients(table, later, listed, link.lag), after
        )
    job = by_source.Gradients(table, link.parameter(tasks.memory, "weight"), later, listed, link.lag)
    return Work(by_source.add_event_gradient, job, after)


def parameter_gradients(
    tasks: Tasks, link: Link, nonzeros: Lists, gradients: Rows, slots: int, wanted: Collection[str]
) -> tuple[Work | None, Work]:
    """Both come from the same sums, so both are made even if one is frozen."""
    memory, sources, later = tasks.memory, link.connection.sources, _later(tasks, link, gradients)
    (table, after), cost = _table(tasks, link), link.entries * link.width * link.variant
    of_weight, of_delay = link.gradient(memory, "weight"), link.gradient(memory, "delay")
    if isinstance(table, by_synapse.Table):
        of_taps = memory.scratch(_synapses(link, table.strip) * table.piece * table.pieces, "weights")
        own = by_synapse.Gradients(table, later, nonzeros, link.lag, of_taps, of_weight, of_delay)
        return None, Work(by_synapse.add_parameter_gradients, own, after, _SYNAPSE_COST * cost)
    partial = memory.scratch(-(-link.width // by_source.STRIP) * sources * 16, "weights")
    weight = link.parameter(memory, "weight")
    job = by_source.Gradients(table, weight, later, nonzeros, link.lag, of_weight, partial, of_delay)
    sums = Work(by_source.add_parameter_gradients, job, after, cost)
    tasks.add([Work(by_source.sum_delay_gradients, job, [(sums, 0)])])
    return None, sums


def state_gradients(tasks: Tasks, link: Link, gradients: Rows) -> Work:
    later = _later(tasks, link, gradients)
    initial = tasks.memory.result(gradient_of(link.state("pending")), (tasks.span.batch, *later.pending[2:]))
    return Work(pending.initial_gradient, later._replace(pending=later.pending._replace(initial=initial)))


def _later(tasks: Tasks, link: Link, gradients: Rows) -> Later:
    shape = tasks.span.batch, reach(link.connection), link.width
    return Later(
        gradients, Pending(0, tasks.memory.operand(gradient_of(link.final("pending")), shape), *shape[1:])
    )


def _synapses(link: Link, strip: int) -> int:
    return link.connection.sources * round_up(link.width, strip)


def _table(tasks: Tasks, link: Link) -> tuple[Any, list[tuple[Work, int]]]:
    """The taps, and the work that makes them in the first round. The products of a pass share it."""
    if link.name not in tasks.shared:
        memory, connection = tasks.memory, link.connection
        assert isinstance(connection, Delays)
        spread = memory.operand((*link.name, "spread"), ())
        taps = Taps(link.parameter(memory, "delay"), spread, connection.longest, link.variant)
        if connection.per == "source":
            work, parts = Work(by_source.make_table, _source_table(memory, link, taps)), 1
        else:
            work = Work(by_synapse.make_table, _synapse_table(tasks, link, taps))
            parts = threads.workers(
                _SYNAPSE_COST * connection.sources * link.width * taps.used, tasks.workers
            )
        tasks.add([work], parts=parts)
        tasks.shared[link.name] = work
    return tasks.shared[link.name].job, [(tasks.shared[link.name], 0)]


def _source_table(memory: Memory, link: Link, taps: Taps) -> by_source.Table:
    stride = round_up(link.connection.sources, 16)
    shares, slopes = (memory.scratch((taps.used + 1) * stride, "weights") for _ in range(2))
    return by_source.Table(
        taps, link.connection.sources, memory.scratch(stride, "weights"), shares, slopes, stride
    )


def _synapse_table(tasks: Tasks, link: Link, taps: Taps) -> by_synapse.Table:
    memory, piece = (
        tasks.memory,
        next((size for size in by_synapse.PIECES if size >= taps.used), by_synapse.PIECES[-1]),
    )
    pieces = -(-taps.used // piece)
    strip = min(max(_STRIP_TAPS // (piece * pieces) // 16 * 16, 16), 64, round_up(link.width, 16))
    weights, places = (
        memory.scratch(_synapses(link, strip) * pieces * size, "weights") for size in (piece, 1)
    )
    steps = 1 if link.lag and not tasks.span.backwards else min(tasks.span.block_steps, _WINDOW_STEPS)
    stride = padded(steps + taps.longest + piece * pieces + 16)
    own = strip * stride + 16 * max(strip, 3 * piece * pieces)
    windows = memory.scratch(tasks.workers * own, "weights"), steps, stride, own
    sizes = link.connection.sources, link.width, strip, piece, pieces
    return by_synapse.Table(taps, link.parameter(memory, "weight"), *sizes, weights, places, *windows)
