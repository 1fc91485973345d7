"""Carries out a schedule's actions over a whole model, as one node of the autograd graph."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fewfire._torch import pytree
from fewfire.checkpoint import _guards
from fewfire.checkpoint._actions import (
    Action,
    Advance,
    Drop,
    Fetch,
    Keep,
    Record,
    Restore,
    Reverse,
    Send,
    Unwind,
)
from fewfire.checkpoint._outputs import Outputs
from fewfire.checkpoint._problem import Problem
from fewfire.checkpoint._schedules import Schedule
from fewfire.checkpoint._snapshots import Snapshots, flatten, random_state, set_random_state
from fewfire.checkpoint._spans import sequences, span_of, values
from fewfire.checkpoint._stores import default_store
from fewfire.checkpoint._tapes import Saved
from fewfire.events import Events, with_values

Gradients = list[Tensor | None]


def needs_gradient(problem: Problem, state: Any) -> bool:
    tensors = [*problem.weights().values(), *flatten(state)[0], problem.x]
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors)


def execute(problem: Problem, state: Any, schedule: Schedule | None) -> tuple[Any, Any]:
    """The output and final state of the whole sequence. No schedule is one plain call."""
    if schedule is None or problem.steps == 0:
        return problem.run(problem.read(0, problem.steps), state, 0, problem.steps)
    if not needs_gradient(problem, state):
        return _stream(problem, state, schedule.chunk)
    run, leaves = _Run(problem, state, schedule), flatten(state)[0]
    x = values(problem.x) if isinstance(problem.x, Tensor | Events) else None
    results = _Recomputed.apply(run, x, *problem.weights().values(), *leaves)
    return pytree.tree_unflatten(results, run.result_tree)


def _stream(problem: Problem, state: Any, chunk: int) -> tuple[Any, Any]:
    outputs = Outputs(problem)
    for start in range(0, problem.steps, chunk):
        stop = min(start + chunk, problem.steps)
        y, state = problem.run(problem.read(start, stop), state, start, stop)
        outputs.add(y, start, stop)
    return outputs.take(), state


class _Recomputed(torch.autograd.Function):
    """Takes the weights as inputs, so that hooks and data parallelism see each gradient once, and whole."""

    @staticmethod
    def forward(ctx: Any, run: "_Run", *inputs: Any) -> tuple[Any, ...]:
        ctx.run = run
        ctx.save_for_backward()
        ctx.set_materialize_grads(False)
        return run.forward()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Raises on a second pass through a graph that was not retained.
        found = ctx.run.backward(gradients)
        return None, *(
            g if wanted else None for g, wanted in zip(found, ctx.needs_input_grad[1:], strict=True)
        )


class _Run:
    """What lasts from the forward to the backward pass.

    It holds its tensors itself, out of the reach of saved-tensor hooks, because recomputation needs the very
    values that the forward pass saw.
    """

    def __init__(self, problem: Problem, state: Any, schedule: Schedule) -> None:
        self._problem, self._schedule = problem, schedule
        self._weights, self._initial = problem.weights(), _detached(state)
        self._generators = random_state(problem.device)
        self._outputs = Outputs(problem)
        self._machine: _Machine | None = None
        watched = {f"the weight {name!r}": weight for name, weight in self._weights.items()}
        watched |= problem.surrogate_tensors()
        if isinstance(problem.x, Tensor | Events):
            watched["the input"] = values(problem.x)
        self._unchanged = _guards.Unchanged(watched)
        self._initial_unchanged = _guards.Unchanged(
            {f"tensor {k} of the state": leaf for k, leaf in enumerate(flatten(self._initial)[0])}
        )

    def forward(self) -> tuple[Any, ...]:
        """Returns the leaves of (output, state)."""
        state = self._sweep(self._outputs.add)
        self._problem.remember_settings()
        y = self._outputs.take()
        results, self.result_tree = pytree.tree_flatten((y, state))
        self._ends = list(itertools.accumulate(len(pytree.tree_leaves(part)) for part in sequences(y)[0]))
        return tuple(results)

    def backward(self, gradients: Sequence[Tensor | None]) -> Gradients:
        """Returns the gradients of (x, *weights, *state)."""
        problem = self._problem
        self._unchanged.check()
        of_outputs = [gradients[end - 1] for end in self._ends]  # The values are the last leaf of events.
        with problem.leaving_generators():
            if self._machine is None:  # A retained graph, whose first backward pass used up the snapshots.
                self._initial_unchanged.check()
                set_random_state(self._generators, problem.device)
                self._sweep(None)
            machine, self._machine = self._machine, None
            assert machine is not None
            machine.state_gradients = list(gradients[max(self._ends, default=0) :])
            machine.output_gradients = lambda start, stop: self._outputs.gradients(of_outputs, start, stop)
            if machine.input_wanted:
                machine.input_gradient = torch.zeros_like(values(problem.x))
            machine.perform(self._schedule.backward(problem.steps))
            machine.snapshots.close()
        return [machine.input_gradient, *(w.grad for w in machine.weights.values()), *machine.state_gradients]

    def _sweep(self, on_output: Callable[[Any, int, int], None] | None) -> Any:
        problem = self._problem
        store = getattr(self._schedule, "store", None) or default_store(problem.device)
        snapshots = Snapshots(self._schedule.counts(problem.steps).local, store, problem.device)
        # Stand-ins for the weights collect the gradients of the chunks.
        weights = {name: w.detach().requires_grad_(w.requires_grad) for name, w in self._weights.items()}
        self._machine = machine = _Machine(problem, snapshots, weights)
        machine.state, machine.on_output = self._initial, on_output
        machine.perform(self._schedule.forward(problem.steps))
        state, machine.state, machine.on_output = machine.state, None, None
        machine.final = pytree.tree_map_only(Tensor, Tensor.clone, state)
        return state


class _Graph(NamedTuple):
    """The ends of one chunk's autograd graph. Its edges hold none of the results' memory."""

    x: Tensor | None
    state: list[Any]
    results: list[GradientEdge | None]  # Of the outputs and the state; None for what needs no gradient.


class _Machine:
    """Carries out the actions of a forward pass, and then those of its backward pass."""

    def __init__(self, problem: Problem, snapshots: Snapshots, weights: dict[str, Tensor]) -> None:
        self.problem, self.snapshots, self.weights = problem, snapshots, weights
        self.input_is_resident = isinstance(problem.x, Tensor | Events)
        self.input_wanted = self.input_is_resident and problem.x.requires_grad
        self.state: Any = None
        self.recorded: dict[int, tuple[_Graph, Saved]] = {}
        self.on_output: Callable[[Any, int, int], None] | None = None
        self.output_gradients: Callable[[int, int], Gradients] = lambda start, stop: []
        self.state_gradients: Gradients = []
        self.input_gradient: Tensor | None = None
        self.final: Any = None  # The state in which the next chunk to be reversed must end.

    def perform(self, actions: Iterable[Action]) -> None:
        try:
            for action in actions:
                self._perform(action)
        except BaseException:
            self.snapshots.close()
            raise

    def _perform(self, action: Action) -> None:
        match action:
            case Advance(start, stop):
                self._advance(start, stop)
            case Reverse(start, stop):
                self._reverse(start, stop)
            case Record(start, stop):
                resident = [
                    *self.weights.values(),
                    *pytree.tree_leaves(self.problem.x if self.input_is_resident else []),
                ]
                saved = Saved(resident)
                with saved:
                    graph = self._advance(start, stop, keeps_graph=True)
                self.recorded[start] = graph, saved
                self.snapshots.keep(start, saved.take())
            case Unwind(start, stop):
                graph, saved = self.recorded.pop(start)
                saved.give(self.snapshots.restore(start, copy=False))
                self._backpropagate(graph, start, stop)
            case Keep(step):
                self.snapshots.keep(step, self.state)
            case Restore(step):
                self.state = self.snapshots.restore(step)
            case Drop(step):
                self.snapshots.drop(step)
            case Send(steps):
                self.snapshots.send(steps)
            case Fetch(steps):
                self.snapshots.fetch(steps)

    @torch.enable_grad()
    def _run_chunk(self, start: int, stop: int, checked: bool) -> tuple[_Graph, Any, Any]:
        """Runs it from fresh leaves. Returns its graph, and its output and state without their history."""
        x, leaf = self.problem.read(start, stop), None
        if self.input_wanted:
            leaf = values(x).detach().requires_grad_()
            x = with_values(x, leaf) if isinstance(x, Events) else leaf
        leaves, tree = flatten(self.state)
        leaves = [_leaf(each) if isinstance(each, Tensor) else each for each in leaves]
        y, state = self.problem.replay(self.weights, x, pytree.tree_unflatten(leaves, tree), start, stop)
        results = [*map(values, sequences(y)[0]), *flatten(state)[0]]
        if checked:
            _guards.check_reaches_only(results, [leaf, *leaves, *self.weights.values()])
        edges = [
            get_gradient_edge(each) if getattr(each, "requires_grad", False) else None for each in results
        ]
        return _Graph(leaf, leaves, edges), _detached(y), _detached(state)

    def _advance(self, start: int, stop: int, keeps_graph: bool = False) -> _Graph:
        # Even a graph that is dropped at once is made: without one, operators may list or round differently.
        # The first chunk is checked now, which spares a wrong model the whole forward pass.
        graph, y, self.state = self._run_chunk(start, stop, checked=keeps_graph or start == 0)
        if self.on_output is not None:
            self.on_output(y, start, stop)
        return graph

    def _reverse(self, start: int, stop: int) -> None:
        graph, y, state = self._run_chunk(start, stop, checked=True)
        _guards.check_same_state(state, self.final, start, stop)
        self.final, self.state = self.state, None
        del y, state
        self._backpropagate(graph, start, stop)

    def _backpropagate(self, graph: _Graph, start: int, stop: int) -> None:
        gradients = [*self.output_gradients(start, stop), *self.state_gradients]
        pairs = [
            pair for pair in zip(graph.results, gradients, strict=True) if all(x is not None for x in pair)
        ]
        if pairs:
            roots, seeds = zip(*pairs, strict=True)
            torch.autograd.backward(roots, seeds)
        self.state_gradients = [getattr(leaf, "grad", None) for leaf in graph.state]
        if self.input_gradient is not None and graph.x is not None and graph.x.grad is not None:
            span = span_of(self.input_gradient, self.problem.x, start, stop, self.problem.batch_first)
            span.copy_(graph.x.grad)


def _detached(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, Tensor.detach, tree)


def _leaf(tensor: Tensor) -> Tensor:
    """Contiguous, as a restored state is, and a copy, as a view would keep all of an output alive."""
    return (
        tensor.detach()
        .clone(memory_format=torch.contiguous_format)
        .requires_grad_(tensor.is_floating_point() or tensor.is_complex())
    )
