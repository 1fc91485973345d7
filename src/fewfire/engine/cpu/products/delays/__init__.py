"""The products of `Delays`: which kernels run, and the tables of taps that they get."""

from collections.abc import Collection
from typing import Any

from fewfire.connections import Delays, Tensors
from fewfire.engine.cpu.products.delays import by_source, by_synapse, pending, source_gradients
from fewfire.engine.cpu.products.delays.pending import Later, Pending
from fewfire.engine.cpu.products.delays.taps import Taps, tap_count
from fewfire.engine.cpu.products.link import Link, gradient_of
from fewfire.engine.cpu.runtime import threads
from fewfire.engine.cpu.runtime.jobs import Lists, Rows
from fewfire.engine.cpu.runtime.memory import Memory, padded, round_up
from fewfire.engine.cpu.runtime.tasks import Tasks, Work

_WINDOW_STEPS = 128  # A longer window is filled less often, and reaches further out of the cache.
_STRIP_TAPS = 256  # For each source: with fewer, finding a row costs as much as using it.
_SET_FLOATS = 1 << 17  # So many gradients stay in cache while the sources pass over them.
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
    most = (longest + 1) * table.sources
    flying, counts = _entries(memory, batch, most), memory.scratch(16 * batch)
    arriving = _entries(memory, tasks.workers, link.variant * table.sources)
    job = by_source.Currents(table, state, flying, counts, arriving, nonzeros, link.lag, out)
    return Work(by_source.add_currents, job, after)


def event_gradient(tasks: Tasks, link: Link, listed: Lists, gradients: Rows) -> Work:
    (table, after), later = _table(tasks, link), _later(tasks, link, gradients)
    if isinstance(table, by_synapse.Table):
        return Work(
            by_synapse.add_event_gradient, by_synapse.Gradients(table, later, listed, link.lag), after
        )
    steps, stride = tasks.span.block_steps + table.taps.longest, padded(table.sources)
    own = (link.samples if link.lag else 1) * steps * stride
    arrivals = Rows(tasks.memory.scratch(tasks.workers * own), steps, stride, link.lag * steps * stride, own)
    arriving = _entries(tasks.memory, tasks.workers, table.sources)
    return Work(
        by_source.add_event_gradient,
        by_source.Dots(table, later, listed, link.lag, arriving, arrivals),
        after,
    )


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
    if nonzeros.entries_stride >= 2**31 and link.entries >= 2**30:  # The sort counts in 32 bits.
        raise ValueError("expected fewer than 2**30 entries in a layer's input; use a smaller batch")
    rows = tasks.span.block_steps + table.taps.longest + 1
    samples = max(_SET_FLOATS // (rows * link.width), 1)
    pairs = round_up(-(-tasks.span.batch // samples) * sources + 2, 16)
    stride, own_stride = pairs + 2 * nonzeros.entries_stride, round_up(max(samples * rows, link.width), 16)
    ordered = memory.scratch(slots * stride, "lists"), stride, pairs
    places = (
        memory.scratch(2 * tasks.workers * own_stride),
        memory.scratch(tasks.workers * own_stride),
        own_stride,
    )
    job = source_gradients.Gradients(
        table, later, nonzeros, link.lag, samples, *ordered, *places, of_weight, of_delay
    )
    return Work(source_gradients.sort_by_source, job), Work(
        source_gradients.add_gradient_rows, job, after, cost
    )


def state_gradients(tasks: Tasks, link: Link, gradients: Rows) -> Work:
    later = _later(tasks, link, gradients)
    initial = tasks.memory.result(gradient_of(link.state("pending")), (tasks.span.batch, *later.pending[2:]))
    return Work(pending.initial_gradient, later._replace(pending=later.pending._replace(initial=initial)))


def _later(tasks: Tasks, link: Link, gradients: Rows) -> Later:
    shape = tasks.span.batch, reach(link.connection), link.width
    return Later(
        gradients, Pending(0, tasks.memory.operand(gradient_of(link.final("pending")), shape), *shape[1:])
    )


def _entries(memory: Memory, lists: int, entries: int) -> by_source.Entries:
    stride = padded(entries + 32)
    indices, values, taps = (memory.scratch(lists * stride, "lists") for _ in range(3))
    return by_source.Entries(indices, values, taps, stride)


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
    weight, firsts = link.parameter(memory, "weight"), memory.scratch(stride, "weights")
    return by_source.Table(taps, weight, link.connection.sources, firsts, shares, slopes, stride)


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
