"""The tasks of a backward pass. While the steps go back through one block, the last one's products run."""

import functools
from typing import NamedTuple

from fewfire.engine.cpu import jobs, library, operands, threads
from fewfire.engine.cpu.dots_layout import Load, Weight, dots
from fewfire.engine.cpu.layout import Launch, Scratch, Tasks, arguments, round_up
from fewfire.engine.cpu.operands import Copies, Shape, take
from fewfire.engine.tracing import Slot

# The least and most rows of a block. A short one stays in cache better, but each makes a pass over the
# weights' gradients. They set the order of summation, so they ignore the threads.
BLOCK_ROWS = 256, 1024
_BLOCK_FLOATS = 1 << 17
_GROUP = 64
_DOT_USES = 96  # How often the lists of one task should use each row of the input weight.


class Needed(NamedTuple):
    input: bool
    input_weight: bool
    recurrent_weight: bool
    emitted: bool


class Listed(NamedTuple):
    offsets: int
    indices: int
    values: int
    entries: int


class Given(NamedTuple):
    """A call's numbers, after its input and its events as `Listed`.

    Then come the params, the address and stride of each output's gradient, and a `Carried` for each state and
    learned param.
    """

    input_weight: int
    recurrent_weight: int
    lengths: int
    scalars: int
    saved: int
    grad_values: int
    grad_emitted: int
    grad_input: int
    grad_input_weight: int
    grad_recurrent_weight: int


class BackwardLayout(NamedTuple):
    scratch: Scratch
    prepare: Launch | None
    steps: Launch | None
    blocks: int
    launch_blocks: int
    first_step: jobs.Table  # Is left holding the gradient of its recurrent currents.


@functools.lru_cache(maxsize=1024)
def backward_layout(
    shape: Shape, params: int, needed: Needed, input_load: Load, event_load: Load, thread_count: int
) -> BackwardLayout:
    """`thread_count` only keys the cache: `threads.workers` reads it from torch."""
    program, batch, sources, units, width = (
        shape.program,
        shape.batch,
        shape.sources,
        shape.units,
        shape.width,
    )
    input_limit, event_limit = input_load.limit, event_load.limit
    symbols, scratch, job = arguments(), Scratch(), jobs.BackwardSteps()
    inputs, events = Listed(*take(symbols, 4)), Listed(*take(symbols, 4))
    given = Given(*take(symbols, len(Given._fields)))
    prepare, tasks = Copies(scratch), Tasks("backward", scratch)

    longest = max(2 * max(sources, units * shape.recurrent) // 3, _BLOCK_FLOATS // width)
    job.span = span = shape.span(batch, min(max(longest, BLOCK_ROWS[0]), BLOCK_ROWS[1]), given.lengths)
    rows = span.block_steps * batch
    workers = threads.workers((16 * shape.rows + input_limit + event_limit) * width, rows + width)
    groups = min(round_up(-(-batch // _GROUP), workers), batch)
    buffers = 2 if workers > 1 and span.blocks > 1 else 1
    apart, own_rows = program.recurrent_apart, batch if shape.recurrent else workers
    job.event_rows = operands.in_rows(scratch, workers, units)
    job.input_rows = operands.in_rows(scratch, own_rows, width)
    job.recurrent_rows = operands.in_rows(scratch, own_rows, width) if apart else job.input_rows
    if needed.input and not sources:
        job.grad_currents = given.grad_input
    if (sources and (needed.input or needed.input_weight)) or (needed.recurrent_weight and not apart):
        job.grad_input = operands.in_tiles(scratch, rows, width, buffers)
    if needed.recurrent_weight and apart:
        job.grad_recurrent = operands.in_tiles(scratch, rows, width, buffers)

    streams = operands.cell_streams(shape, given.saved, take(symbols, params))
    streams |= {Slot("grad_output", k): (next(symbols), next(symbols)) for k in range(program.outputs)}
    slots = [Slot("grad_state", k) for k in range(program.states)]
    slots += [Slot("grad_param", k) for k in program.learned]
    carried = [jobs.Carried(*take(symbols, 3)) for _ in slots]
    streams |= {slot: (each.target.value, 4 * units) for slot, each in zip(slots, carried, strict=True)}
    functions = library.cell(program)
    table = tasks.place([number for slot in functions.backward_streams for number in streams[slot]])
    job.cell = jobs.CellCall(functions.backward, table, given.scalars, units)
    job.carried, job.carried_count = tasks.place(carried), len(carried)

    if sources:
        prepare.check(jobs.Lists(*inputs[:3]), shape.rows, inputs.entries, sources, input_limit)
    if program.emits:
        prepare.check(jobs.Lists(*events[:3]), shape.rows, events.entries, units, event_limit)
        job.events = jobs.Lists(events.offsets, events.indices, given.grad_values)
    if shape.recurrent:
        group, job.grad_emitted = -(-batch // max(groups, 1)), given.grad_emitted
        weight = Weight(given.recurrent_weight, shape.recurrent_transposed, units, width)
        # The dense product takes four lists at a time.
        load = event_load._replace(dense=event_load.dense and batch >= 4)
        job.dots = dots(scratch, prepare, weight, load, groups, group, reused=group >= 4)
    tasks.add("backward_steps", job, groups)

    def weight_gradient(
        lists: Listed, limit: int, delay: int, grads: jobs.Table, count: int, result: int, transposed: bool
    ) -> jobs.WeightGradient:
        if width <= jobs.TILE and not transposed:
            sums = operands.in_place(result, count, width)
        else:
            sums = operands.in_tiles(scratch, count, width, buffers=span.blocks > 1 or transposed)
        nonzeros = operands.nonzero_room(scratch, workers, rows, count, limit)
        columns = operands.room(scratch, buffers, count + 2, min(rows * count, limit))
        listed = jobs.Lists(*lists[:3])
        return jobs.WeightGradient(span, listed, delay, nonzeros, columns, grads, sums, result, transposed)

    products = []
    if sources and needed.input_weight:
        result = given.grad_input_weight, shape.input_transposed
        products.append(weight_gradient(inputs, input_limit, 0, job.grad_input, sources, *result))
    if needed.recurrent_weight:
        result = given.grad_recurrent_weight, shape.recurrent_transposed
        grads = job.grad_recurrent if apart else job.grad_input
        products.append(weight_gradient(events, event_limit, 1, grads, units, *result))

    # With two buffers, sorting comes last: it fills the time until the next steps have a free buffer.
    for product in products if buffers == 1 else ():
        tasks.add("list_columns", product)
    if sources and needed.input:
        parts = round_up(-(-rows * input_limit // (max(shape.rows, 1) * sources * _DOT_USES)), workers)
        parts = min(parts, rows)
        weight = Weight(given.input_weight, shape.input_transposed, sources, width)
        found = dots(scratch, prepare, weight, input_load, workers, -(-rows // max(parts, 1)))
        lists = jobs.Lists(inputs.offsets, inputs.indices, given.grad_input)
        tasks.add("input_gradient", jobs.InputGradient(span, lists, job.grad_input, found), parts, True)
    if products:
        both = jobs.WeightGradients(tasks.place(products), len(products))
        tasks.add("weight_gradients", both, round_up(workers, shape.tiles), consumes=True)
    for product in products if buffers > 1 else ():
        tasks.add("list_columns", product)

    launches = prepare.finish(), tasks.finish(workers, lead=buffers - 1)
    return BackwardLayout(scratch, *launches, span.blocks, shape.launch_blocks(span), job.recurrent_rows)
