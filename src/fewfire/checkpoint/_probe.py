"""Finds a model's costs by running a few short spans of the real input.

It counts bytes and never reads a clock, so the same call always gets the same schedule, and with it the same
rounding: a resumed run can equal a straight one.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from fewfire import engine
from fewfire.checkpoint._costs import Costs, Timing
from fewfire.checkpoint._guards import graph_nodes
from fewfire.checkpoint._problem import Problem
from fewfire.checkpoint._snapshots import snapshot_size
from fewfire.checkpoint._spans import sequences, values
from fewfire.events import Events, lists

_SPAN = 32  # Activity is averaged over so many steps.
_PIECE_BYTES = 8e6  # A span runs in pieces of this size, or the weights', lest it break the budget itself.
_NODE_BYTES = 900  # Of an autograd node, with the headers of the tensors that it saves.
_ENTRY_BYTES = 9  # An index and a value, with the pool's slack.
_PASSING_ENTRY_BYTES = 14  # Its staged copy and its gradient, which one layer at a time has.
_BLOCK_ENTRY_BYTES = 20  # Its sorted copies, for the weight gradients of one block.
_SCRATCH_BYTES = 2e6
_POOL_SLACK = 1.125
_BLOCK_ROWS = 1024  # For each thread of the CPU backend.
_WORKING_STATES = 6  # The working state, the next one, the one to check against, and their gradients.


@contextlib.contextmanager
def observing(observe: Callable[[engine.Call, engine.Result], None]) -> Iterator[None]:
    """Reports each layer that runs on this thread."""
    thread = threading.get_ident()

    def observer(owner: object, backend: str, call: engine.Call, result: engine.Result) -> None:
        if threading.get_ident() == thread:
            observe(call, result)

    engine.observers.append(observer)
    try:
        yield
    finally:
        engine.observers.remove(observer)


@dataclass
class _Tally:
    """What one span leaves behind. The span's graph holds this, so this holds only detached results."""

    held: dict[int, Tensor] = field(default_factory=dict)  # By address. Holding them keeps that unique.
    elsewhere: list[Tensor] = field(default_factory=list)  # Counted in another way, or there already.
    saves: Counter[int] = field(default_factory=Counter)
    shared_weights: int = 0  # Two operators use these, and each makes a gradient.
    bytes: float = 0
    passing: int = 0  # The largest dense tensor that is made and dropped again.
    last_record: Tensor | None = None  # A fused layer saves all that its steps need as one run of bytes.
    layers: float = 0  # The records of our layers, and their dense outputs with the gradients of those.
    currents: int = 0  # Those of the widest layer. A block holds them and their gradient.
    weights: int = 0  # Those of the largest.
    entries: int = 0
    busiest: int = 0  # The most entries of one layer.
    slots: int = 0
    nodes: int = 0
    output: int = 0
    output_entries: int = 0
    input: int = 0

    def hold(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if tensor.dtype == torch.uint8:
            self.last_record = tensor
        if tensor.layout == torch.strided:
            address = tensor.data_ptr()
            self.saves[address] += 1
            self.held[address] = max(tensor, self.held.get(address, tensor), key=lambda view: view.nbytes)
        return tensor

    def layer(self, call: engine.Call, result: engine.Result) -> None:
        if result.events is not None:
            self.hold(lists(result.events).offsets)
            self.elsewhere += [tensor.detach() for tensor in lists(result.events)[1:]]
            self.entries += len(values(result.events))
            self.busiest = max(self.busiest, len(values(result.events)))
            self.slots += result.events.shape.numel()
        currents = call.inputs.shape[:2].numel() * call.cell.gates * call.units * call.inputs.dtype.itemsize
        self.currents = max(self.currents, currents)
        weights = (call.input_weight, call.recurrent_weight)
        self.weights = max(self.weights, sum(w.nbytes for w in weights if w is not None))
        if isinstance(call.inputs, Tensor):  # They exist for the whole span, and not just for a block.
            self.passing = max(self.passing, currents)
        self.layers += 2 * sum(output.nbytes for output in result.outputs)
        if self.last_record is not None:  # Our layers read it in place, and make no gradient of its size.
            self.layers += _POOL_SLACK * self.last_record.nbytes
            self.elsewhere.append(self.last_record)
            self.last_record = None

    def close(self) -> None:
        """Counts the bytes, and lets go of them before the next span runs."""
        skipped = {t.untyped_storage().data_ptr() for t in self.elsewhere if t.layout == torch.strided}
        sizes = [t.nbytes for t in self.held.values() if t.untyped_storage().data_ptr() not in skipped]
        # A backward operator holds the gradients of its output and of its input, beside what was saved.
        self.bytes = self.layers + sum(sizes) + 2 * max([self.passing, *sizes]) + self.nodes * _NODE_BYTES
        self.held, self.elsewhere, self.last_record = {}, [], None


def _tally(problem: Problem, state: Any, start: int, stop: int) -> tuple[_Tally, Any]:
    tally = _Tally()
    tally.elsewhere += problem.weights().values()
    state = _pytree.tree_map_only(Tensor, _fresh, state)
    with observing(tally.layer), torch.autograd.graph.saved_tensors_hooks(tally.hold, lambda tensor: tensor):
        x = problem.read(start, stop)
        y, state = problem.run(x, state, start, stop)
    shared = [w for w in problem.weights().values() if w.requires_grad and tally.saves[w.data_ptr()] > 1]
    tally.shared_weights = sum(weight.nbytes for weight in shared)
    if isinstance(problem.x, Tensor | Events):
        tally.elsewhere += [t for t in _pytree.tree_leaves(problem.x) if t.dtype != torch.int64]
        tally.input = values(x).nbytes * x.requires_grad
    else:
        for tensor in _pytree.tree_leaves(x):
            tally.hold(tensor)
    tally.nodes = len(graph_nodes(_pytree.tree_leaves((y, state))))
    if problem.loss is None and not problem.reduces_time:
        for part in sequences(y)[0]:
            tally.output += (lists(part).offsets if isinstance(part, Events) else part).nbytes
            tally.output_entries += len(values(part)) * isinstance(part, Events)
    tally.close()
    return tally, _pytree.tree_map_only(Tensor, Tensor.detach, state)


def _batch(problem: Problem) -> int:
    return problem.step_shape[0] if len(problem.step_shape) > 1 else 1


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.is_floating_point())


def _piece_steps(one_step: _Tally, weight_bytes: int) -> int:
    """A power of two, so that a span divides into equal pieces, which share their buffers."""
    at_most = one_step.bytes + (_ENTRY_BYTES + _PASSING_ENTRY_BYTES) * one_step.slots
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
    step = max((many.bytes - few.bytes) / (long - short), 0) if long > short else many.bytes
    gradients = backward * sum(w.nbytes for w in problem.weights().values() if w.requires_grad)
    snapshot = snapshot_size(state, problem.device)
    costs = Costs(
        fixed=_SCRATCH_BYTES + _WORKING_STATES * snapshot + max(many.bytes - step * long, 0),
        weights=weights,
        gradients=_POOL_SLACK * gradients,
        snapshot=backward * snapshot,
        step=step,
        entries=entries / span,
        slots=many.slots / long,
        entry=_ENTRY_BYTES + _PASSING_ENTRY_BYTES * share,
        weight_sums=backward * (max(2 * _POOL_SLACK * many.weights - weights, 0) + many.shared_weights),
        block_step=2 * many.currents / long + backward * _BLOCK_ENTRY_BYTES * busiest / span,
        block_steps=_BLOCK_ROWS * torch.get_num_threads() / max(_batch(problem), 1),
        output=(1 + backward) * many.output / long,
        output_entries=sum(piece.output_entries for piece in warm) / span,
        input_gradient=backward * many.input / long,
    )
    return costs, _nominal_timing(problem, costs, weights, (many.nodes - few.nodes) / max(long - short, 1))


def _nominal_timing(problem: Problem, costs: Costs, weight_bytes: int, nodes_a_step: float) -> Timing:
    """A step reads the active rows of the weights for each sample, and a call passes over all of them."""
    density = min(costs.entries / costs.slots, 0.25) if costs.slots else 0.25
    products = _batch(problem) * weight_bytes * density / 3e11
    step = products + costs.slots * 5e-10 + nodes_a_step * 3e-6 + 1e-6
    call = weight_bytes / 2e9 + 2e-3
    return Timing(step, call, 4 * step, 2.5 * call)
