"""The memory and the launches of the passes over a map."""

import functools
import math
from typing import Any, NamedTuple

import torch

from fewfire.connections import Convolution
from fewfire.engine.cpu.bands.backward_steps import BackwardSteps, backward_steps
from fewfire.engine.cpu.bands.emission import Emitted, Listing, Winners, list_events
from fewfire.engine.cpu.bands.forward_steps import ForwardSteps, forward_steps
from fewfire.engine.cpu.bands.grid import Currents, Grid, Held, Room
from fewfire.engine.cpu.bands.moments import Moments, measure
from fewfire.engine.cpu.compiler import cell_code
from fewfire.engine.cpu.passes import stack as names
from fewfire.engine.cpu.passes.chain import CELL_COST
from fewfire.engine.cpu.passes.record import bit_bytes
from fewfire.engine.cpu.products import conv
from fewfire.engine.cpu.products.link import gradient_of
from fewfire.engine.cpu.runtime import threads
from fewfire.engine.cpu.runtime.jobs import Span, Stage
from fewfire.engine.cpu.runtime.memory import Memory, Name, Symbol, number, round_up
from fewfire.engine.cpu.runtime.tasks import Code, Launch, Tasks, Work
from fewfire.engine.tracing import Kernel, Program, Slot

WEIGHT, PACKED, FACTORS, SUMS, FIRST_BAND = "weight", "packed weight", "factors", "sums", "first band"
NONZEROS, LISTED, INCOMING = "nonzero lines", "listed lines", "incoming lines"

_CHUNK_FLOATS = 2048  # With the state and the currents that pass by, this fills the first-level cache.
# Each part sums a weight gradient of its own, so their number must not depend on the threads. More parts keep
# more cores busy, up to the floats that their gradients may take together.
_PARTS, _GRADIENT_FLOATS = (4, 32), 2 << 20
# Under a norm the currents are needed four times. With so many weights for each, they are stored, at 32 bits
# for each neuron and step. With fewer, as in a camera's first layer, making them again is as fast as reading
# them.
KEEPING_FAN_IN = 128


class Plan(NamedTuple):
    """All of a call that its layouts depend on."""

    steps: int
    batch: int
    connection: Convolution
    channels: int
    program: Program
    state: tuple[str, ...]
    by_channel: tuple[bool, ...]  # For each of the cell's params.
    window: tuple[int, ...]  # Of the pool.
    has_norm: bool
    unwanted: frozenset[str]
    present: tuple[Name, ...]
    threads: int  # The layouts ask torch; this only keys them.

    @property
    def geometry(self) -> conv.Geometry:
        return conv.geometry_of(self.connection, self.program.gates, self.channels)

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        channels, height, width = self.geometry.out_shape
        return channels, height // self.window[0], width // self.window[1]

    @property
    def returns_events(self) -> bool:
        return self.program.emits and "events" not in self.unwanted


class Layout(NamedTuple):
    memory: Memory
    grid: Grid
    sums: Launch | None  # The sweep that a norm adds.
    steps: Launch
    listing: Launch | None = None
    apart: int = 1


class _Builder:
    def __init__(self, plan: Plan, more: tuple[Name, ...] = ()) -> None:
        self.plan, self.program, self.geometry = plan, plan.program, plan.geometry
        self.memory = Memory({*plan.present, *self.geometry.tables, *more})
        self.grid = grid = _grid(plan)
        self.tiles, self.units = plan.batch * grid.bands, math.prod(self.geometry.out_shape)
        self.chunk_floats = grid.columns * grid.lines * grid.padded
        fitting = min(max(_GRADIENT_FLOATS // self.geometry.floats, _PARTS[0]), _PARTS[1])
        cost = CELL_COST * plan.steps * plan.batch * self.units
        self.parts = max(min(fitting, self.tiles, cost // (8 * threads.WORK_FOR_A_THREAD)), 1)
        self.workers = threads.workers(cost, self.parts)

        # The tape has a record for each tile, step and chunk, and after all those the currents that are kept.
        self.saved, saved_bytes = cell_code.saved_layout(self.program, self.chunk_floats)
        is_recorded, is_pooled = self.program.backward is not None, plan.window != (1, 1)
        winner_bytes = self.chunk_floats // 8 + 8 if is_pooled else 0
        self.record_bytes = round_up(saved_bytes + winner_bytes, 64 if self.program.saved else 8)
        self.winners = (
            Winners(Symbol(names.TAPE, saved_bytes), self.record_bytes)
            if is_recorded and is_pooled
            else Winners()
        )
        self.tape_bytes = round_up(self.tiles * plan.steps * grid.chunks * self.record_bytes, 64)
        self.kept: Any = 0
        if plan.has_norm and is_recorded and plan.connection.fan_in(0) >= KEEPING_FAN_IN:
            self.kept = Symbol(names.TAPE, self.tape_bytes)
            self.tape_bytes += 4 * self.tiles * plan.steps * grid.lines * grid.width * self.geometry.pitch

    def launch(self, kernel: Any, job: Any) -> Launch:
        plan = self.plan
        lengths = self.memory.operand(names.LENGTHS, (plan.batch,), torch.int64)
        tasks = Tasks(self.memory, Span(plan.steps, plan.batch, plan.steps, 1, False, lengths), self.workers)
        tasks.add([Work(kernel, job)], parts=self.parts)
        return tasks.finish()

    def product(self, kernel: Any, lines: Name, weights: Name, direction: int) -> Stage:
        entries, next_row = conv.symbolic(lines, self.geometry.in_shape), direction * self.plan.batch
        return Work(
            kernel, self.geometry.taps(self.memory, entries, Symbol(weights), next_row, weights != PACKED)
        ).stage

    def rooms(self, kernel: Kernel, carried: dict[Slot, Held], passing: dict[Slot, Held]) -> list[Room]:
        """Gives each worker its own floats for all that is held, and for the cell's params."""
        for k, by_channel in enumerate(self.plan.by_channel):
            param = self.memory.operand(("param", k), (self.grid.channels if by_channel else self.units,))
            carried = carried | {Slot("param", k): Held(0, param, by_channel=by_channel)}
        return [self._room(kernel, carried, passing) for _ in range(self.workers)]

    def _room(self, kernel: Kernel, carried: dict[Slot, Held], passing: dict[Slot, Held]) -> Room:
        grid, scratch = self.grid, self.memory.scratch
        chunk, placed = scratch(grid.gates * self.chunk_floats), {}
        streams: dict[Slot, tuple[Any, int]] = {
            slot: (Symbol(names.TAPE, start), self.record_bytes) for slot, start in self.saved.items()
        }
        for slot, held in (carried | passing).items():
            is_whole = slot in carried and not held.by_channel
            size = grid.lines * grid.width * grid.padded if is_whole else self.chunk_floats
            placed[slot] = held._replace(floats=chunk if slot.kind == "emit" else scratch(size))
            streams[slot] = (
                placed[slot].floats,
                4 * grid.padded * is_whole,
            )  # The cell's "sample" is a position.
        return Room(
            scratch(grid.lines * grid.line_floats),
            scratch(grid.lines * grid.line_floats),
            chunk,
            scratch(grid.width * grid.padded),
            scratch(bit_bytes(self.chunk_floats) // 4 + 2),
            [streams[slot] for slot in cell_code.streams(kernel)],
            [placed[slot] for slot in carried],
            len(carried),
            [placed[slot] for slot in passing],
            len(passing),
        )


def _grid(plan: Plan) -> Grid:
    geometry, (lines, window) = plan.geometry, plan.window
    channels, height, width = geometry.out_shape
    # Dense outputs are transposed chunk by chunk, which is fast only in whole squares.
    unit = math.lcm(window, 16) if plan.program.outputs or not plan.program.spikes else window
    chunks = -(-width // max(_CHUNK_FLOATS // (lines * geometry.pitch), unit))
    columns = min(round_up(-(-width // chunks), unit), round_up(width, window))
    sizes = channels, geometry.padded, plan.program.gates, height, width, lines, window, -(-height // lines)
    return Grid(*sizes, columns, -(-width // columns), geometry.line_floats, geometry.margin * geometry.pitch)


@functools.lru_cache(maxsize=256)
def forward_layout(plan: Plan) -> Layout:
    own = _Builder(plan)
    memory, grid, program, rows = own.memory, own.grid, plan.program, plan.steps * plan.batch
    if program.backward is not None:
        memory.result(names.TAPE, (own.tape_bytes,), torch.uint8)
    shape, carried = (plan.batch, own.units), {}
    for k, name in enumerate(plan.state):
        result = 0 if name in plan.unwanted else memory.result(("final state", name), shape)
        shared = memory.operand(("shared state", name), shape[1:])
        source = (shared, 0) if shared else (memory.operand(("state", name), shape), own.units)
        carried[Slot("state", k)] = Held(0, *source, result)
    dense = [Slot("output", k) for k in range(program.outputs)]
    dense += [Slot("emit")] if plan.returns_events and not program.spikes else []
    passing = {slot: Held(0, result=memory.result(slot, (plan.steps, *shape))) for slot in dense}
    rooms = own.rooms(program.forward, carried, passing)

    currents, moments = Currents(own.product(conv.add_currents, NONZEROS, PACKED, 1), own.kept), None
    if plan.has_norm:
        sums = memory.result(SUMS, (plan.batch, grid.bands, 3, own.geometry.pitch))
        moments = own.launch(measure, Moments(grid, rooms, currents, sums))
    emitted, listing = Emitted(), None
    if plan.returns_events:
        words = memory.scratch(rows * grid.padded // 16 * math.prod(plan.pooled_shape[1:]), "staging")
        emitted = Emitted(words, memory.result(names.OUT_OFFSETS, (rows + 1,), torch.int64), own.winners)
        graded = 0 if program.spikes else Symbol(Slot("emit"))
        job = Listing(grid, emitted, graded, Symbol(names.OUT_INDICES), Symbol(names.OUT_VALUES))
        listing = own.launch(list_events, job)
    cell = Code(program.forward), Symbol(names.SCALARS)
    steps = own.launch(forward_steps, ForwardSteps(grid, rooms, currents, Symbol(FACTORS), *cell, emitted))
    return Layout(memory, grid, moments, steps, listing)


@functools.lru_cache(maxsize=256)
def backward_layout(plan: Plan, incoming: tuple[Name, ...], wanted: tuple[Name, ...]) -> Layout:
    """`incoming` names the gradients that it is given, and `wanted` the operands that need one."""
    own = _Builder(plan, (*incoming, names.TAPE))
    memory, grid, program, shape = own.memory, own.grid, plan.program, (plan.batch, own.units)
    assert program.backward is not None
    memory.operand(names.TAPE, (own.tape_bytes,), torch.uint8)

    def result(name: Name, shape: tuple[int, ...]) -> Any:
        return memory.result(gradient_of(name), shape) if name in wanted else 0

    carried, passing = {}, {}
    for k, name in enumerate(plan.state):
        final = memory.operand(gradient_of(("final state", name)), shape)
        initial = result(("state", name), shape) or result(("shared state", name), shape)
        carried[Slot("grad_state", k)] = Held(0, final, own.units, initial)
    for k in program.learned:
        sums = result(("param", k), (own.tiles, grid.channels) if plan.by_channel[k] else shape)
        carried[Slot("grad_param", k)] = Held(0, result=sums, by_channel=plan.by_channel[k])
    for k in range(program.outputs):
        if given := memory.operand(gradient_of(Slot("output", k)), (plan.steps, *shape)):
            passing[Slot("grad_output", k)] = Held(0, given)
        else:  # This is zeroed for each tile, and nothing writes it.
            carried[Slot("grad_output", k)] = Held(0, by_channel=True)

    currents = (
        Currents(own.product(conv.add_currents, NONZEROS, PACKED, -1), own.kept)
        if plan.has_norm
        else Currents()
    )
    has_events = gradient_of(names.OUT_VALUES) in incoming
    events = conv.symbolic(INCOMING, plan.pooled_shape) if has_events else conv.Lines(0, 0, 0, 0, 0)
    cell = Code(program.backward), Symbol(names.SCALARS)
    rooms = own.rooms(program.backward, carried, passing)
    job = BackwardSteps(grid, rooms, currents, *cell, events, own.winners, Symbol(FACTORS))
    first = None
    if plan.has_norm:
        first = own.launch(
            backward_steps, job._replace(sums=memory.result(SUMS, (own.tiles, 2, own.geometry.pitch)))
        )
    if result(WEIGHT, (own.parts, own.geometry.floats)):
        job = job._replace(
            weight_gradient=own.product(conv.add_weight_gradient, NONZEROS, gradient_of(WEIGHT), -1)
        )
    if names.VALUES in wanted:
        dots, apart = own.product(conv.add_event_gradient, LISTED, PACKED, -1), own.geometry.apart(grid.lines)
        job = job._replace(event_gradient=dots, apart=min(apart, grid.bands), first_band=number(FIRST_BAND))
    return Layout(memory, grid, first, own.launch(backward_steps, job), apart=job.apart)
