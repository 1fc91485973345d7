"""The memory and the tasks of a forward pass."""

import functools
from typing import Any, NamedTuple

import torch

from fewfire.connections import Connection
from fewfire.engine.cpu.passes import cap, dropout, given, staging
from fewfire.engine.cpu.passes import stack as names
from fewfire.engine.cpu.passes.cell import Carried, cell_call
from fewfire.engine.cpu.passes.chain import CELL_COST, Chain, launch_rounds, least_block_steps, span_of
from fewfire.engine.cpu.passes.forward_steps import ForwardSteps, forward_steps
from fewfire.engine.cpu.passes.record import Record, bit_bytes, records
from fewfire.engine.cpu.passes.stack import Layer, Stack
from fewfire.engine.cpu.products import PRODUCTS
from fewfire.engine.cpu.runtime import threads
from fewfire.engine.cpu.runtime.jobs import Lists, Rows, Span
from fewfire.engine.cpu.runtime.memory import Memory, Name, Symbol, number, padded
from fewfire.engine.cpu.runtime.tasks import Launch, Tasks, Work
from fewfire.engine.tracing import Slot

COLLECTED, STAGED_ROWS = "collected", "staged rows"

# The rows of one group in a block. Each block makes a pass over the weights, so it takes at least as many
# rows as a layer has sources. But its currents should stay in cache, so wide layers take fewer, down to the
# second number.
BLOCK_ROWS = 512, 128
_BLOCK_FLOATS = 1 << 20
# More blocks fill a pipeline sooner, but each costs a handover between workers, which takes a few steps'
# time.
_PIPELINE_BLOCKS, _LEAST_STEPS = 6, 32
_CACHE_FLOATS = 80_000  # More weights than this leave the cache, so many samples should use them together.
_ASSUMED_SHARE = 1 / 16  # Of a layer's units that are not zero, which is not known before the pass.


class ForwardLayout(NamedTuple):
    memory: Memory
    span: Span
    rounds: int  # Of a launch.
    steps: Launch
    collect: Launch | None  # Moves the events of a launch from the staging into their tensors.
    zeroed: list[Name]  # Results that the kernels do not write in full.


@functools.lru_cache(maxsize=1024)
def forward_layout(stack: Stack) -> ForwardLayout:
    return _Builder(stack).build()


class _Builder:
    def __init__(self, stack: Stack) -> None:
        self.stack, self.memory = stack, Memory(stack.present)
        self.zeroed: list[Name] = []
        self.staging: staging.Staging | None = None
        # What each layer is given; the last number is what the last one emits.
        self.entries = [stack.entries, *(int(_ASSUMED_SHARE * stack.rows * x.units) for x in stack.layers)]
        cost = sum((CELL_COST * stack.rows + self.entries[k]) * x.width for k, x in enumerate(stack.layers))
        # Where it costs nothing, smaller groups let a faster core take more of them.
        streams = any(_outgrows_cache(each, x) for x in stack.layers for each in (x.input, x.recurrent))
        self.chain = Chain.of(stack.batch, cost, 1 if streams else 2, least_block_steps(stack))
        self.span = span_of(stack, self.memory, _block_steps(stack, self.chain), backwards=False)
        self.tasks = Tasks(self.memory, self.span, self.chain.workers)
        self.slots, self.rounds = self.chain.slots(self.span), launch_rounds(stack, self.span)
        self.block_rows = self.span.block_steps * self.chain.samples

    def build(self) -> ForwardLayout:
        stack, memory, works = self.stack, self.memory, []
        nonzeros, (layer_records, tape_bytes) = Lists(), records(stack)
        if stack.differentiable:
            memory.result(names.TAPE, (tape_bytes,), torch.uint8)
        if stack.layers[0].input is not None:
            nonzeros = self._lists(stack.input_room(self.block_rows))
            source = given_input(stack, memory, Symbol(names.VALUES), nonzeros)
            works.append(Work(given.read_nonzeros, source))
        for k, (layer, record) in enumerate(zip(stack.layers, layer_records, strict=True)):
            if layer.input is None:
                data = memory.operand(names.CURRENTS, (stack.steps, stack.batch, layer.width))
                currents = Rows(data, max(stack.steps, 1), stack.batch * layer.width, layer.width)
            else:
                currents, link = self._currents(layer), stack.link(k, "input", self.entries[k])
                works.append(PRODUCTS[type(layer.input)].currents(self.tasks, link, nonzeros, currents))
            works.append(self._time_loop(k, currents, record))
            nonzeros = works[-1].job.nonzeros
            if layer.drops:
                draws = dropout.draws_of(memory, k, stack.batch)
                works.append(Work(dropout.drop, dropout.Drop(draws, nonzeros, removes_zeros=True)))
        self.chain.schedule(self.tasks, works)
        return ForwardLayout(
            memory, self.span, self.rounds, self.tasks.finish(), self._collect(), self.zeroed
        )

    def _lists(self, entries: int) -> Lists:
        return self.memory.lists(self.slots, self.block_rows + self.chain.samples, entries)

    def _currents(self, layer: Layer) -> Rows:
        shape = self.slots, self.span.block_steps, self.chain.samples
        return self.memory.rows(*shape, layer.width) if self.chain.is_pipeline else self._shared_currents

    @functools.cached_property
    def _shared_currents(self) -> Rows:
        """A worker is in one layer at a time, so all can use the same rows, which then stay in its cache."""
        widest = max(layer.width for layer in self.stack.layers if layer.input is not None)
        return self.memory.rows(self.slots, self.span.block_steps, self.chain.samples, widest)

    def _time_loop(self, k: int, currents: Rows, record: Record) -> Work:
        stack, memory, layer, samples = self.stack, self.memory, self.stack.layers[k], self.chain.samples
        program, units, is_last = layer.program, layer.units, k + 1 == len(stack.layers)
        carried = [self._carried(k, "state", name, name in layer.unwanted) for name in layer.state]
        streams = {Slot("state", which): (each.target, 4 * units) for which, each in enumerate(carried)}
        for which in range(program.outputs):
            output = memory.result((k, "output", which), (stack.steps, stack.batch, units))
            streams[Slot("output", which)] = output, 4 * units
            if self.span.lengths:
                self.zeroed.append(output.name)

        parts: dict[str, Any] = {"listed": memory.report((k, "listed"))} if program.emits else {}
        after = []
        if layer.recurrent is not None or not is_last:
            parts["nonzeros"] = self._lists((self.block_rows + samples) * units)
        if layer.recurrent is not None:
            together = samples if _outgrows_cache(layer.recurrent, layer) else 1
            fed_back = memory.rows(self.slots, 1, together, layer.width)
            link = stack.link(k, "recurrent", self.entries[k + 1])
            recurrence = PRODUCTS[type(layer.recurrent)].currents(
                self.tasks, link, parts["nonzeros"], fed_back
            )
            carried.append(self._carried(k, "emitted", 0, "emitted" in layer.unwanted))
            parts |= {"recurrence": recurrence.stage, "fed_back": fed_back, "emitted": carried[-1].target}
            after = recurrence.after
        if layer.cap:
            parts["cap"] = Work(cap.apply_cap, self._cap(k)).stage
        if is_last and stack.returns_events:
            rows = self.rounds * self.span.block_steps * stack.batch
            self.staging = staging.staging_for(memory, rows, units, self.chain.workers)
            parts["output"] = Work(staging.stage_list, self.staging).stage

        cell = cell_call(stack, k, memory, record, program.forward, streams, carried)
        stride = padded(units + 16 + bit_bytes(units) // 4)
        spare = memory.scratch(self.chain.workers * stride)
        return Work(forward_steps, ForwardSteps(cell, currents, record, spare, stride, **parts), after)

    def _carried(self, k: int, kind: str, which: Name, unwanted: bool) -> Carried:
        memory, (batch, units) = self.memory, (self.stack.batch, self.stack.layers[k].units)
        target = (
            memory.scratch(batch * units)
            if unwanted
            else memory.result((k, f"final {kind}", which), (batch, units))
        )
        if shared := memory.operand((k, f"shared {kind}", which), (units,)):
            return Carried(target, units, shared)
        return Carried(target, units, memory.operand((k, kind, which), (batch, units)), units)

    def _cap(self, k: int) -> cap.Cap:
        memory, layer, batch = self.memory, self.stack.layers[k], self.stack.batch
        noise = [memory.operand((k, name, "cap"), (batch,), torch.int64) for name in ("seed", "step")]
        dropped, stride = memory.result((k, "dropped", 0), (batch, 2), torch.int64), padded(layer.units + 16)
        self.zeroed.append(dropped.name)
        indices, keys = (memory.scratch(words * self.chain.workers * stride) for words in (1, 2))
        return cap.Cap(layer.cap, layer.units, noise[0], noise[1], dropped, indices, keys, stride)

    def _collect(self) -> Launch | None:
        if self.staging is None:
            return None
        rows = self.rounds * self.span.block_steps * self.stack.batch
        offsets = self.memory.result(names.OUT_OFFSETS, (self.stack.rows + 1,), torch.int64)
        lists = offsets, Symbol(names.OUT_INDICES), Symbol(names.OUT_VALUES)
        job = staging.Collect(self.staging, number(STAGED_ROWS), number(COLLECTED), *lists)
        tasks = Tasks(self.memory, self.span, threads.workers(rows * self.stack.layers[-1].units, rows))
        tasks.add([Work(staging.collect_lists, job)], parts=tasks.workers)
        return tasks.finish()


def _outgrows_cache(connection: Connection | None, layer: Layer) -> bool:
    return connection is not None and connection.sources * connection.fan_out(layer.width) > _CACHE_FLOATS


def _block_steps(stack: Stack, chain: Chain) -> int:
    most_rows = max(_BLOCK_FLOATS // max(layer.width for layer in stack.layers), BLOCK_ROWS[1])
    steps = -(
        -min(max(BLOCK_ROWS[0], *(layer.sources for layer in stack.layers)), most_rows)
        // max(chain.samples, 1)
    )
    steps = max(steps, least_block_steps(stack))
    return min(steps, max(stack.steps // _PIPELINE_BLOCKS, _LEAST_STEPS)) if chain.is_pipeline else steps


def given_input(stack: Stack, memory: Memory, values: Any, lists: Lists) -> given.Given:
    assert stack.layers[0].input is not None
    offsets = memory.operand(names.OFFSETS, (stack.rows + 1,), torch.int64)
    limits = number(names.ENTRIES), stack.layers[0].input.sources, memory.report(names.DAMAGED)
    return given.Given(offsets, Symbol(names.INDICES), values, *limits, lists)
