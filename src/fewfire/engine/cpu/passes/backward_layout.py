"""The memory and the tasks of a backward pass.

A chain takes each block down through the layers, and leaves the gradients of their currents. The gradients of
the parameters are made from those by other tasks, while the chain is already in the next block.
"""

import functools
from typing import Any, NamedTuple

import torch

from fewfire.engine.cpu.passes import dropout, given
from fewfire.engine.cpu.passes import stack as names
from fewfire.engine.cpu.passes.backward_steps import BackwardSteps, backward_steps
from fewfire.engine.cpu.passes.cell import Carried, Streams, cell_call
from fewfire.engine.cpu.passes.chain import CELL_COST, Chain, launch_rounds, least_block_steps, span_of
from fewfire.engine.cpu.passes.forward_layout import given_input
from fewfire.engine.cpu.passes.record import Replay, records, replay_listed, replay_nonzeros
from fewfire.engine.cpu.passes.stack import Layer, Stack
from fewfire.engine.cpu.products import PRODUCTS
from fewfire.engine.cpu.products.link import gradient_of
from fewfire.engine.cpu.runtime import threads
from fewfire.engine.cpu.runtime.jobs import Lists, Rows, Span
from fewfire.engine.cpu.runtime.memory import Memory, Name, Symbol, number, padded
from fewfire.engine.cpu.runtime.tasks import Launch, Tasks, Work
from fewfire.engine.tracing import Slot

# The least and most rows of a block. A short one stays in cache better, but each makes a pass over the
# weights' gradients. Blocks set the order of summation, so their size ignores the threads.
BLOCK_ROWS = 256, 1024
_BLOCK_FLOATS = 1 << 17  # So many gradients stay in cache, so a block need not be shorter than that.
_ROWS_A_SOURCE = 2 / 3  # With fewer, the pass over a weight's gradient costs more than filling the block.


class BackwardLayout(NamedTuple):
    memory: Memory
    span: Span
    rounds: int  # Of a launch.
    steps: Launch


@functools.lru_cache(maxsize=1024)
def backward_layout(
    stack: Stack, incoming: tuple[Name, ...], wanted: tuple[Name, ...], listed: tuple[int, ...]
) -> BackwardLayout:
    """`incoming` names the gradients that it is given, and `wanted` the operands that need one.

    `listed` holds the rounded entries of each layer, up to the last that has a part in the loss.
    """
    return _Builder(stack, incoming, wanted, listed).build()


def repeated(name: Name) -> Name:
    """One row that is the gradient of every step and sample of an output."""
    return "repeated", name


def _block_rows(layers: tuple[Layer, ...]) -> int:
    sources = max(layer.sources for layer in layers)
    rows = max(int(_ROWS_A_SOURCE * sources), _BLOCK_FLOATS // max(layer.width for layer in layers))
    return min(max(rows, BLOCK_ROWS[0]), BLOCK_ROWS[1])


class _Builder:
    def __init__(
        self, stack: Stack, incoming: tuple[Name, ...], wanted: tuple[Name, ...], listed: tuple[int, ...]
    ) -> None:
        self.stack, self.layers, self.wanted = stack, stack.layers[: len(listed)], wanted
        self.memory, self.entries = Memory({*stack.present, *incoming, names.TAPE}), (stack.entries, *listed)
        self.records, tape_bytes = records(stack)
        self.memory.operand(names.TAPE, (tape_bytes,), torch.uint8)
        cost = 0
        for k, layer in enumerate(self.layers):
            cost += (CELL_COST * stack.rows + self.entries[k] + self.entries[k + 1]) * layer.width
        self.chain = chain = Chain.of(stack.batch, cost, least_steps=least_block_steps(stack))
        steps = max(-(-_block_rows(self.layers) // max(stack.batch, 1)), least_block_steps(stack))
        self.span = span = span_of(stack, self.memory, steps, backwards=True)
        self.tasks = Tasks(self.memory, span, chain.workers)
        # The blocks of gradients that exist at once. With two, the chain need not wait for the parameters.
        self.lead = chain.lead(span) if chain.is_pipeline else min(2, span.blocks, chain.workers)
        self.listings: list[list[Work]] = []
        self.sums: list[list[Work]] = []

    def build(self) -> BackwardLayout:
        stack, memory, top = self.stack, self.memory, len(self.layers) - 1
        works: list[Work] = []
        listed = self._listed(top, works) if self.layers[top].program.emits else Lists()
        if gradient_of(names.OUT_VALUES) in memory.present:
            offsets = memory.operand(names.OUT_OFFSETS, (stack.rows + 1,), torch.int64)
            limits = number(names.OUT_ENTRIES), self.layers[top].units, memory.report(names.DAMAGED)
            returned = given.Given(offsets, 0, Symbol(gradient_of(names.OUT_VALUES)), *limits, listed)
            works.append(Work(given.read_gradients, returned))
        for k in range(top, stack.frozen - 1, -1):
            works.append(loop := self._time_loop(k, listed))
            self._parameter_gradients(k, loop)
            works += self._state_gradients(k, loop)
            if k > stack.frozen:
                listed = self._listed(k - 1, works)
                works.append(self._event_gradient(k, listed, loop.job.gradients))
                works += self._dropout(k - 1, listed, removes_zeros=False)
            elif names.VALUES in self.wanted:
                rows = self.span.block_steps * self.chain.samples
                listed = self._lists(self.chain.slots(self.span), self.chain.samples, stack.input_room(rows))
                source = given_input(stack, memory, Symbol(gradient_of(names.VALUES)), listed)
                gradient = self._event_gradient(0, listed, loop.job.gradients)
                works += Work(given.read_listed, source), gradient, Work(given.write_gradients, source)

        self.chain.schedule(self.tasks, works)
        for sums in self.sums:
            parts = threads.workers(sum(work.cost for work in sums), self.chain.workers)
            self.tasks.add(sums, parts=parts, slots=self.lead)
        for listing in self.listings:
            self.tasks.add(listing, slots=self.lead)
        return BackwardLayout(memory, self.span, launch_rounds(stack, self.span), self.tasks.finish())

    def _lists(self, slots: int, samples: int, entries: int) -> Lists:
        """With room for the padding that `close_for_gradients` adds."""
        lists = (self.span.block_steps + 1) * samples
        return self.memory.lists(slots, lists, entries + 4 * lists)

    def _listed(self, k: int, works: list[Work]) -> Lists:
        entries = self.span.block_steps * self.chain.samples * self.layers[k].units
        lists = self._lists(self.chain.slots(self.span), self.chain.samples, entries)
        works.append(Work(replay_listed, Replay(self.records[k], lists)))
        return lists

    def _dropout(self, k: int, lists: Lists, removes_zeros: bool) -> list[Work]:
        if not self.layers[k].drops:
            return []
        draws = dropout.draws_of(self.memory, k, self.stack.batch)
        return [Work(dropout.drop, dropout.Drop(draws, lists, removes_zeros))]

    def _event_gradient(self, k: int, listed: Lists, gradients: Rows) -> Work:
        link = self.stack.link(k, "input", self.entries[k])
        return PRODUCTS[type(link.connection)].event_gradient(self.tasks, link, listed, gradients)

    def _time_loop(self, k: int, listed: Lists) -> Work:
        stack, memory, layer = self.stack, self.memory, self.layers[k]
        program, units, shape = layer.program, layer.units, (stack.batch, layer.units)
        reached = -(-(layer.reach + 1) // self.span.block_steps) if layer.reach else 0
        ring = 0, min(self.lead + reached, self.span.blocks) * self.span.block_steps, stack.batch, layer.width
        if names.CURRENTS in self.wanted and not k:
            data = memory.result(gradient_of(names.CURRENTS), (stack.steps, stack.batch, layer.width))
            gradients = Rows(data, max(stack.steps, 1), stack.batch * layer.width, layer.width)
        else:
            gradients = memory.rows(*ring)
        fed_back = memory.rows(*ring) if program.recurrent_apart else gradients

        carried, streams = self._streams(k)
        parts: dict[str, Any] = {"listed": listed}
        after = []
        if layer.recurrent is not None:
            link = stack.link(k, "recurrent", self.entries[k + 1])._replace(samples=self.chain.samples)
            recurrence = PRODUCTS[type(layer.recurrent)].event_gradient(self.tasks, link, listed, fed_back)
            parts["recurrence"], after = recurrence.stage, recurrence.after
            parts["final"] = memory.operand(gradient_of((k, "final emitted", 0)), shape)
            if (k, "emitted", 0) in self.wanted:
                parts["initial"] = memory.result(gradient_of((k, "emitted", 0)), shape)

        assert program.backward is not None
        cell = cell_call(stack, k, memory, self.records[k], program.backward, streams, carried)
        spare = memory.scratch(self.chain.workers * padded(units))
        job = BackwardSteps(cell, layer.width, gradients, fed_back, spare, padded(units), **parts)
        return Work(backward_steps, job, after)

    def _streams(self, k: int) -> tuple[list[Carried], Streams]:
        """The gradients of the outputs, and for each sample those of its state and of the cell's params."""
        layer, shape = self.layers[k], (self.stack.batch, self.layers[k].units)
        carried = {Slot("grad_state", n): self._sum(k, "state", name) for n, name in enumerate(layer.state)}
        carried |= {Slot("grad_param", n): self._sum(k, "param", n) for n in layer.program.learned}
        streams = {slot: (each.target, 4 * layer.units) for slot, each in carried.items()}
        for n in range(layer.program.outputs):
            output = gradient_of((k, "output", n))
            if whole := self.memory.operand(output, (self.stack.steps, *shape)):
                streams[Slot("grad_output", n)] = whole, 4 * layer.units
            else:
                streams[Slot("grad_output", n)] = self.memory.operand(repeated(output), shape[1:]), 0
        return list(carried.values()), streams

    def _sum(self, k: int, kind: str, which: Name) -> Carried:
        memory, (batch, units) = self.memory, (self.stack.batch, self.layers[k].units)
        wanted = [name for name in [(k, kind, which), (k, f"shared {kind}", which)] if name in self.wanted]
        target = (
            memory.result(gradient_of(wanted[0]), (batch, units)) if wanted else memory.scratch(batch * units)
        )
        final = memory.operand(gradient_of((k, f"final {kind}", which)), (batch, units))
        return Carried(target, units, final, units)

    def _state_gradients(self, k: int, loop: Work) -> list[Work]:
        """Those of its connections."""
        works = []
        for role, gradients in ("input", loop.job.gradients), ("recurrent", loop.job.fed_back):
            link = self.stack.link(k, role, 0)
            if link.connection and any(
                link.state(name) in self.wanted for name in link.connection.state(link.width)
            ):
                works.append(PRODUCTS[type(link.connection)].state_gradients(self.tasks, link, gradients))
        return works

    def _parameter_gradients(self, k: int, loop: Work) -> None:
        sums = []
        for role, source, gradients in [
            ("input", k - 1, loop.job.gradients),
            ("recurrent", k, loop.job.fed_back),
        ]:
            wanted = [name[2] for name in self.wanted if isinstance(name, tuple) and name[:2] == (k, role)]
            if not wanted:
                continue
            link = self.stack.link(k, role, self.entries[source + 1])
            nonzeros, listing = self._nonzeros(source, link.lag)
            products = PRODUCTS[type(link.connection)]
            ordering, total = products.parameter_gradients(
                self.tasks, link, nonzeros, gradients, self.lead, wanted
            )
            listing += [ordering] if ordering else []
            total.after += (loop, 0), (listing[-1], 0)
            for writer in (loop, listing[0]):  # Neither may reuse a buffer before it has been read.
                writer.after.append((total, self.lead))
            self.listings.append(listing)
            sums.append(total)
        if sums:  # They read the same gradients, so they make one task.
            self.sums.append(sums)

    def _nonzeros(self, source: int, lag: int) -> tuple[Lists, list[Work]]:
        """The lists of the whole batch from a layer, or with -1 the input, and the work that makes them."""
        stack, rows = self.stack, self.span.block_steps * self.stack.batch
        if source < 0:
            lists = self._lists(self.lead, stack.batch, stack.input_room(rows))
            return lists, [
                Work(given.read_nonzeros, given_input(stack, self.memory, Symbol(names.VALUES), lists))
            ]
        record = self.records[source]
        lists = self._lists(self.lead, stack.batch, rows * record.units)
        emitted = self.memory.operand((source, "emitted", 0), (stack.batch, record.units)) if lag else 0
        replay = Work(replay_nonzeros, Replay(record, lists, lag, emitted))
        return lists, [replay] if lag else [replay, *self._dropout(source, lists, removes_zeros=True)]
