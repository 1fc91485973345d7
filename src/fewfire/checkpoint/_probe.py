"""Finds a model's costs by running a few short spans of the real input.

It counts bytes and never reads a clock, so the same call always gets the same schedule, and with it the same
rounding: a resumed run can equal a straight one.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fewfire import engine
from fewfire._torch import pytree
from fewfire.checkpoint._costs import Costs, Timing
from fewfire.checkpoint._guards import graph_nodes
from fewfire.checkpoint._problem import Problem
from fewfire.checkpoint._snapshots import snapshot_size
from fewfire.checkpoint._spans import sequences, values
from fewfire.events import Events, lists

_SPAN = 32  # Activity is averaged over so many steps.
_PIECE_BYTES = 8e6  # A span runs in pieces of this size, or the weights', lest it break the budget itself.
_NODE_BYTES = 900  # Of an autograd node, with the headers of the tensors that it saves.
_RUNTIME_BYTES = 2e6  # Layouts, allocator slack and the like, which nothing states.
_FULL_ENTRY_BYTES = 24  # An entry before any backend has been asked, which only sizes the pieces.
_ACTIVE_SHARE = 0.25  # Taken where the lists are not seen. A dense product is about as fast as this.
_CACHE_BYTES_A_SECOND, _MEMORY_BYTES_A_SECOND = 3e11, 2e9
_NEURON_SECONDS, _NODE_SECONDS, _STEP_SECONDS, _CALL_SECONDS = 5e-10, 3e-6, 1e-6, 2e-3
_WORKING_STATES = 6  # The working state, the next one, the one to check against, and their gradients.


@contextlib.contextmanager
def metering(
    measure: Callable[[engine.Backend, Sequence[engine.Call], Sequence[engine.Result]], None],
) -> Iterator[None]:
    """Reports all that a backend runs on this thread."""
    thread = threading.get_ident()

    def meter(*arguments: Any) -> None:
        if threading.get_ident() == thread:
            measure(*arguments)

    engine.meters.append(meter)
    try:
        yield
    finally:
        engine.meters.remove(meter)


@dataclass
class _Tally:
    """What one span leaves behind. The span's graph holds this, so this holds only detached results."""

    held: dict[int, Tensor] = field(default_factory=dict)  # By address. Holding them keeps that unique.
    elsewhere: list[Tensor] = field(default_factory=list)  # Counted in another way, or there already.
    saves: Counter[int] = field(default_factory=Counter)
    shared_weights: int = 0  # Two operators use these, and each makes a gradient.
    saved: int = 0  # Bytes, for the backward pass.
    bytes: float = 0  # With their gradients and the graph.
    passing: int = 0  # The largest dense tensor that is made and dropped again.
    our_weights: int = 0  # Torch may repack the others.
    outputs: int = 0  # The dense outputs of our layers.
    footprints: list[engine.Footprint] = field(default_factory=list)
    entries: int = 0  # Of the events that calls returned. Those between fused layers take no memory.
    busiest: int = 0  # The most entries of one call.
    slots: int = 0
    nodes: int = 0
    output: int = 0
    output_entries: int = 0
    input: int = 0

    def hold(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if tensor.layout == torch.strided:
            address = tensor.data_ptr()
            self.saves[address] += 1
            self.held[address] = max(tensor, self.held.get(address, tensor), key=lambda view: view.nbytes)
        return tensor

    def calls(
        self, backend: engine.Backend, calls: Sequence[engine.Call], results: Sequence[engine.Result]
    ) -> None:
        self.footprints.append(backend.footprint(calls))
        for synapses in filter(None, (each for call in calls for each in (call.input, call.recurrent))):
            self.our_weights += sum(parameter.nbytes for parameter in synapses.parameters.values())
        if (events := results[-1].events) is not None:
            self.hold(lists(events).offsets)
            self.elsewhere += [tensor.detach() for tensor in lists(events)[1:]]
            self.entries += len(values(events))
            self.busiest = max(self.busiest, len(values(events)))
            self.slots += events.shape.numel()
        if isinstance(currents := calls[0].inputs, Tensor):
            self.passing = max(self.passing, currents.nbytes)
        self.outputs += sum(output.nbytes for result in results for output in result.outputs)

    def close(self) -> None:
        """Counts the bytes, and lets go of them before the next span runs."""
        skipped = {t.untyped_storage().data_ptr() for t in self.elsewhere if t.layout == torch.strided}
        saved = [t for t in self.held.values() if t.untyped_storage().data_ptr() not in skipped]
        self.saved = sum(t.nbytes for t in saved)
        # A backward operator holds the gradients of its output and of its input, beside what was saved.
        records = {(torch.uint8, each.record) for each in self.footprints}
        largest = max([self.passing, *(t.nbytes for t in saved if (t.dtype, t.nbytes) not in records)])
        self.bytes = self.saved + 2 * (self.outputs + largest) + self.nodes * _NODE_BYTES
        self.held, self.elsewhere = {}, []


def _tally(problem: Problem, state: Any, start: int, stop: int) -> tuple[_Tally, Any]:
    tally = _Tally()
    tally.elsewhere += problem.weights().values()
    state = pytree.tree_map_only(Tensor, _fresh, state)
    with metering(tally.calls), torch.autograd.graph.saved_tensors_hooks(tally.hold, lambda tensor: tensor):
        x = problem.read(start, stop)
        y, state = problem.run(x, state, start, stop)
    shared = [w for w in problem.weights().values() if w.requires_grad and tally.saves[w.data_ptr()] > 1]
    tally.shared_weights = sum(weight.nbytes for weight in shared)
    if isinstance(problem.x, Tensor | Events):
        tally.elsewhere += [t for t in pytree.tree_leaves(problem.x) if t.dtype != torch.int64]
        tally.input = values(x).nbytes * x.requires_grad
    else:
        for tensor in pytree.tree_leaves(x):
            tally.hold(tensor)
    tally.nodes = len(graph_nodes(pytree.tree_leaves((y, state))))
    if problem.loss is None and not problem.reduces_time:
        for part in sequences(y)[0]:
            tally.output += (lists(part).offsets if isinstance(part, Events) else part).nbytes
            tally.output_entries += len(values(part)) * isinstance(part, Events)
    tally.close()
    return tally, pytree.tree_map_only(Tensor, Tensor.detach, state)


def _batch(problem: Problem) -> int:
    return problem.step_shape[0] if len(problem.step_shape) > 1 else 1


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.is_floating_point())


def _piece_steps(one_step: _Tally, weight_bytes: int) -> int:
    """A power of two, so that a span divides into equal pieces, which share their buffers."""
    at_most = one_step.bytes + _FULL_ENTRY_BYTES * one_step.slots
    fitting = max(int(max(_PIECE_BYTES, weight_bytes) // max(at_most, 1)), 2)
    return 1 << (fitting.bit_length() - 1)


def _in_pieces(problem: Problem, state: Any, start: int, stop: int, piece: int) -> tuple[list[_Tally], Any]:
    tallies = []
    for first in range(start, stop, piece):
        tally, state = _tally(problem, state, first, min(first + piece, stop))
        tallies.append(tally)
    return tallies, state


def probe(problem: Problem, state: Any, backward: bool) -> tuple[Costs, Timing]:
    """The costs, and a nominal timing that is good only for comparing schedules."""
    span, typical = min(_SPAN, problem.steps), problem.steps
    if problem.lengths is not None:
        typical = int(problem.lengths.sum()) // max(len(problem.lengths), 1)
    middle = max(typical // 2 - span, 0)  # Recordings often begin and end in silence.
    later = min(middle + span, problem.steps - span)
    weights = sum(weight.nbytes for weight in problem.weights().values())
    with problem.leaving_generators(), torch.set_grad_enabled(not torch.is_inference_mode_enabled()):
        one, _ = _tally(problem, state, middle, middle + 1)
        long = min(_piece_steps(one, weights), span)
        short = max(long // 4, 1)
        warming, state = _in_pieces(problem, state, middle, middle + span, long)
        few, _ = _tally(problem, state, later, later + short)
        warm, _ = _in_pieces(problem, state, later, later + span, long)

    many, active = warm[0], max(warming, warm, key=lambda pieces: sum(piece.entries for piece in pieces))
    entries, busiest = sum(piece.entries for piece in active), sum(piece.busiest for piece in active)
    share = max(busiest / entries, 0.5) if entries else 1  # The busiest layer may change with the input.

    def line(few: float, many: float) -> tuple[float, float]:
        """The bytes for each step, and those for a call."""
        slope = max((many - few) / (long - short), 0) if long > short else many
        return slope, max(many - slope * long, 0)

    step, call = line(few.bytes, many.bytes)
    saved, graph = line(few.saved, many.saved), line(few.nodes * _NODE_BYTES, many.nodes * _NODE_BYTES)
    gradients = backward * sum(w.nbytes for w in problem.weights().values() if w.requires_grad)
    snapshot = snapshot_size(state, problem.device)
    # One call runs at a time, so the scratch is that of the most demanding.
    most = engine.Footprint(*map(max, zip(engine.Footprint(0, 0), *many.footprints, strict=True)))
    widest = max(
        [engine.Footprint(0, 0), *many.footprints], key=lambda each: each.block_step * each.block_steps
    )
    costs = Costs(
        fixed=_RUNTIME_BYTES + _WORKING_STATES * snapshot + call,
        weights=weights,
        gradients=gradients,
        snapshot=backward * snapshot,
        step=step + most.passing_step,
        entries=entries / span,
        slots=many.slots / long,
        entry=(most.entry + most.passing_entry * share) or _FULL_ENTRY_BYTES,
        weight_scratch=max(most.weights, weights - many.our_weights) + backward * many.shared_weights,
        block_step=widest.block_step,
        block_steps=widest.block_steps,
        output=(1 + backward) * many.output / long,
        output_entries=sum(piece.output_entries for piece in warm) / span,
        input_gradient=backward * many.input / long,
        saved_step=backward * saved[0],
        graph_step=backward * graph[0],
        saved_call=backward * saved[1],
        graph_call=backward * graph[1],
    )
    return costs, _nominal_timing(problem, costs, weights, (many.nodes - few.nodes) / max(long - short, 1))


def _nominal_timing(problem: Problem, costs: Costs, weight_bytes: int, nodes_a_step: float) -> Timing:
    """A step reads the active rows of the weights for each sample, and a call passes over all of them.

    The rates are those of two cores of a server. Only their proportions matter, and only roughly.
    """
    active = min(costs.entries / costs.slots, _ACTIVE_SHARE) if costs.slots else _ACTIVE_SHARE
    products = _batch(problem) * weight_bytes * active / _CACHE_BYTES_A_SECOND
    step = products + costs.slots * _NEURON_SECONDS + nodes_a_step * _NODE_SECONDS + _STEP_SECONDS
    call = weight_bytes / _MEMORY_BYTES_A_SECOND + _CALL_SECONDS
    # Running backward as well makes three products for each one, of which one is over longer lists.
    return Timing(step, call, 4 * step, 2.5 * call)
