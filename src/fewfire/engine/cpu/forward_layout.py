"""The tasks of a forward pass. Samples do not interact, so each group of them is a chain of its own."""

import functools
from typing import NamedTuple

from fewfire.engine.cpu import cell_code, jobs, library, operands, threads
from fewfire.engine.cpu.layout import HEADER, Launch, Scratch, Tasks, arguments, round_up
from fewfire.engine.cpu.operands import Copies, Shape, take
from fewfire.engine.tracing import Slot

BLOCK_ROWS = 512  # Of a group: enough for a tile of weights to be reused once it is in cache.
CHUNK_ENTRIES = 4096
_BLOCK_FLOATS = 1 << 20  # Unless that would be under 128 rows.
_GROUP = 32


class Given(NamedTuple):
    """A call's numbers. Then come the params, the outputs, and a `Carried` for each state and the events."""

    offsets: int
    indices: int
    values: int  # Or the currents.
    entries: int
    input_weight: int
    recurrent_weight: int
    lengths: int
    scalars: int
    saved: int
    cap_limit: int
    cap_seed: int
    cap_step: int
    dropped: int


class ForwardLayout(NamedTuple):
    scratch: Scratch
    prepare: Launch | None
    steps: Launch | None
    collect: Launch | None  # Takes the lists to write, the entries already there, and the range of blocks.
    blocks: int
    launch_blocks: int
    saved_bytes: int


@functools.lru_cache(maxsize=1024)
def forward_layout(shape: Shape, params: int, limit: int, thread_count: int) -> ForwardLayout:
    """`thread_count` only keys the cache: `threads.workers` reads it from torch."""
    program, batch, units, width = shape.program, shape.batch, shape.units, shape.width
    symbols, scratch = arguments(), Scratch()
    given = Given(*take(symbols, len(Given._fields)))
    prepare, tasks, job = Copies(scratch), Tasks("forward", scratch), jobs.ForwardSteps()

    workers = threads.workers(
        (16 * shape.rows + limit) * width, batch * (shape.tiles if shape.sources else 1)
    )
    # Taking tiles in turn for many samples pays once the recurrent weights outgrow the cache. Otherwise
    # smaller groups cost nothing, and let a faster core take more of them.
    together = shape.recurrent and operands.outgrows_cache(units, width)
    least = workers if together or workers == 1 else 2 * workers
    groups = min(max(round_up(-(-batch // _GROUP), workers), least), batch)
    group = -(-batch // max(groups, 1))
    within_launch = max(operands.LAUNCH_FLOATS // (max(groups, 1) * width), 1)
    span = shape.span(group, min(BLOCK_ROWS, max(_BLOCK_FLOATS // width, 128), within_launch), given.lengths)
    launch_blocks = shape.launch_blocks(span)
    launch_rows = launch_blocks * span.block_steps * batch
    if program.emits:
        job.staging = _staging(scratch, launch_rows, units, workers)
    job.staging.counters, job.staging.total = tasks.counters(1 + workers), HEADER.result

    job.sums.span, job.sums.groups, job.fused = span, groups, groups >= workers
    if shape.sources:
        rows = span.block_steps * group
        job.sums.inputs = jobs.Lists(given.offsets, given.indices, given.values)
        prepare.check(job.sums.inputs, shape.rows, given.entries, shape.sources, limit)
        tiled = limit >= 6 * shape.sources
        job.sums.weight = prepare.weight(
            given.input_weight, shape.input_transposed, shape.sources, width, tiled
        )
        job.sums.currents = operands.in_rows(scratch, rows, width, min(workers, groups))
        job.sums.room = operands.nonzero_room(scratch, workers, rows, shape.sources, limit)
        if not job.fused:
            tasks.add("input_sums", job.sums, groups * -(-workers // max(groups, 1)))
    else:
        job.sums.currents = operands.in_place(given.values, shape.rows, width)

    streams = operands.cell_streams(shape, given.saved, take(symbols, params))
    streams |= {Slot("output", k): (next(symbols), 4 * units) for k in range(program.outputs)}
    carried = [jobs.Carried(*take(symbols, 3)) for _ in range(program.states + shape.recurrent)]
    streams |= {Slot("state", k): (carried[k].target.value, 4 * units) for k in range(program.states)}
    functions = library.cell(program)
    table = tasks.place([number for slot in functions.forward_streams for number in streams[slot]])
    job.cell = jobs.CellCall(functions.forward, table, given.scalars, units)
    job.carried, job.carried_count = tasks.place(carried), len(carried)

    job.together, job.rows_stride = group if together else 1, operands.padded_stride(width)
    job.rows = scratch.take(workers * (job.together + 2) * job.rows_stride)
    if shape.recurrent:
        tiled = job.together >= 8 and shape.rows >= 256
        job.weight = prepare.weight(given.recurrent_weight, shape.recurrent_transposed, units, width, tiled)
        job.emitted, job.active = carried[-1].target, operands.room(scratch, batch, 1, units)
    keys = scratch.take(2 * workers * units, sparse=True)
    job.cap = jobs.Cap(given.cap_limit, given.cap_seed, given.cap_step, given.dropped, keys)
    tasks.add("forward_steps", job, groups, consumes=not job.fused)

    collect = Tasks("collect", scratch)
    collectors = threads.workers(launch_rows * units, launch_rows)
    if program.emits:
        *events, collected, first, last = take(arguments(), 6)
        moves = jobs.Collect(span, job.staging, last, collected, jobs.Lists(*events))
        moves.staging.first_block, moves.span.lengths = first, 0  # It is given none of the pass's numbers.
        collect.add("collect_lists", moves, collectors)
    saved_bytes = shape.rows * cell_code.saved_layout(program, units)[1]
    launches = prepare.finish(), tasks.finish(workers), collect.finish(collectors)
    return ForwardLayout(scratch, *launches, span.blocks, launch_blocks, saved_bytes)


def _staging(scratch: Scratch, rows: int, units: int, workers: int) -> jobs.Staging:
    entries = round_up(max(CHUNK_ENTRIES, 4 * (units + 8)))
    # A worker leaves a chunk when the longest list would not fit, and may leave its last one nearly empty.
    chunks = rows // ((entries - 8) // units) + workers
    return jobs.Staging(
        scratch.take(2 * entries * chunks, sparse=True), entries, HEADER.first_round, scratch.take(4 * rows)
    )
