"""Carries out a schedule's actions over a whole model, as one node of the autograd graph."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils import _pytree

from fewfire.checkpoint import _guards
from fewfire.checkpoint._actions import Action, Advance, Drop, Fetch, Keep, Restore, Reverse, Send
from fewfire.checkpoint._outputs import Outputs
from fewfire.checkpoint._problem import Problem
from fewfire.checkpoint._schedules import Schedule
from fewfire.checkpoint._snapshots import Snapshots, flatten, random_state, set_random_state
from fewfire.checkpoint._spans import sequences, span_of, values
from fewfire.checkpoint._stores import default_store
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
    return _pytree.tree_unflatten(results, run.result_tree)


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
        self._snapshots: Snapshots | None = None
        watched = {f"the weight {name!r}": weight for name, weight in self._weights.items()}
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
        results, self.result_tree = _pytree.tree_flatten((y, state))
        self._ends = list(itertools.accumulate(len(_pytree.tree_leaves(part)) for part in sequences(y)[0]))
        return tuple(results)

    def backward(self, gradients: Sequence[Tensor | None]) -> Gradients:
        """Returns the gradients of (x, *weights, *state)."""
        problem = self._problem
        self._unchanged.check()
        of_outputs = [gradients[end - 1] for end in self._ends]  # The values are the last leaf of events.
        with problem.leaving_generators():
            if self._snapshots is None:  # A retained graph, whose first backward pass used them up.
                self._initial_unchanged.check()
                set_random_state(self._generators, problem.device)
                self._sweep(None)
            machine, self._snapshots = self._machine(), None
            machine.state_gradients = list(gradients[max(self._ends, default=0) :])
            machine.output_gradients = lambda start, stop: self._outputs.gradients(of_outputs, start, stop)
            machine.final = self._final
            if machine.input_wanted:
                machine.input_gradient = torch.zeros_like(values(problem.x))
            machine.perform(self._schedule.backward(problem.steps))
            machine.snapshots.close()
        return [machine.input_gradient, *(w.grad for w in machine.weights.values()), *machine.state_gradients]

    def _sweep(self, on_output: Callable[[Any, int, int], None] | None) -> Any:
        problem = self._problem
        store = getattr(self._schedule, "store", None) or default_store(problem.device)
        self._snapshots = Snapshots(self._schedule.counts(problem.steps).local, store, problem.device)
        machine = self._machine()
        machine.state, machine.on_output = self._initial, on_output
        machine.perform(self._schedule.forward(problem.steps))
        self._final = _pytree.tree_map_only(Tensor, Tensor.clone, machine.state)
        return machine.state

    def _machine(self) -> "_Machine":
        assert self._snapshots is not None
        # Stand-ins for the weights collect the gradients of the chunks.
        weights = {name: w.detach().requires_grad_(w.requires_grad) for name, w in self._weights.items()}
        return _Machine(self._problem, self._snapshots, weights)


class _Machine:
    """One pass over a stream of actions."""

    def __init__(self, problem: Problem, snapshots: Snapshots, weights: dict[str, Tensor]) -> None:
        self.problem, self.snapshots, self.weights = problem, snapshots, weights
        self.input_wanted = isinstance(problem.x, Tensor | Events) and problem.x.requires_grad
        self.state: Any = None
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
    def _record(self, start: int, stop: int) -> tuple[Tensor, list[Any], Any, Any]:
        """Runs a chunk from fresh leaves. Returns the leaves of input and state, the output and the state."""
        x = self.problem.read(start, stop)
        if self.input_wanted:
            leaf = values(x).detach().requires_grad_()
            x = with_values(x, leaf) if isinstance(x, Events) else leaf
        leaves, tree = flatten(self.state)
        leaves = [_leaf(each) if isinstance(each, Tensor) else each for each in leaves]
        y, state = self.problem.replay(self.weights, x, _pytree.tree_unflatten(leaves, tree), start, stop)
        return values(x), leaves, y, state

    def _advance(self, start: int, stop: int) -> None:
        # With a graph, which is dropped at once: without one, operators may list or round differently.
        x, leaves, y, state = self._record(start, stop)
        if start == 0:  # Rather now than after the whole forward pass.
            with torch.enable_grad():
                self._check_inputs(_pytree.tree_leaves((y, state)), x, leaves)
        y, self.state = _detached((y, state))
        if self.on_output is not None:
            self.on_output(y, start, stop)

    def _reverse(self, start: int, stop: int) -> None:
        x, leaves, y, state = self._record(start, stop)
        _guards.check_same_state(state, self.final, start, stop)
        self.final, self.state = self.state, None
        with torch.enable_grad():  # Taking a state apart may make views of it.
            results = [*map(values, sequences(y)[0]), *flatten(state)[0]]
        gradients = [*self.output_gradients(start, stop), *self.state_gradients]
        pairs = [
            (result, gradient)
            for result, gradient in zip(results, gradients, strict=True)
            if gradient is not None and result.requires_grad
        ]
        del y, state, results
        if pairs:
            roots, seeds = zip(*pairs, strict=True)
            self._check_inputs(roots, x, leaves)
            torch.autograd.backward(roots, seeds)
        self.state_gradients = [getattr(leaf, "grad", None) for leaf in leaves]
        if self.input_gradient is not None and x.grad is not None:
            span_of(self.input_gradient, self.problem.x, start, stop, self.problem.batch_first).copy_(x.grad)

    def _check_inputs(self, roots: Sequence[Any], x: Tensor, leaves: list[Any]) -> None:
        _guards.check_reaches_only(roots, [x if self.input_wanted else None, *leaves, *self.weights.values()])


def _detached(tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, Tensor.detach, tree)


def _leaf(tensor: Tensor) -> Tensor:
    """Contiguous, as a restored state is."""
    return tensor.detach().contiguous().requires_grad_(tensor.is_floating_point() or tensor.is_complex())
