"""Plans each call, and holds it to its budget while it runs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fewfire import engine
from fewfire.checkpoint._costs import Costs
from fewfire.checkpoint._executor import execute, needs_gradient
from fewfire.checkpoint._planner import Plan, Planner, RemoteMemory
from fewfire.checkpoint._probe import metering, probe
from fewfire.checkpoint._problem import Problem
from fewfire.checkpoint._schedules import Schedule
from fewfire.checkpoint._snapshots import random_state, set_random_state
from fewfire.checkpoint._spans import values
from fewfire.checkpoint._stores import Host, Store, default_store, free_bytes

_HOST = RemoteMemory(latency=2e-5, bandwidth=1e10)
_SURE_MARGIN = 1.5  # For costs that were counted on another input.
_DISK_SHARE = 0.5  # Of the free space, that the planner may choose to fill.


class _Overrun(Exception):
    """The event lists are longer than the probe found them."""

    def __init__(self, entries: float, output_entries: float) -> None:
        self.entries, self.output_entries = entries, output_entries  # A step.

    def corrected(self, costs: Costs) -> Costs:
        entries, output = max(self.entries, costs.entries), max(self.output_entries, costs.output_entries)
        return replace(costs, entries=entries, slots=max(entries, costs.slots), output_entries=output)


class Budget:
    def __init__(self, schedule: str | Schedule | None, memory: int | None, store: Store | None) -> None:
        self.schedule, self.memory, self.store = schedule, memory, store
        self._known: tuple[Any, Costs] | None = None

    def plan(self, problem: Problem, state: Any) -> Plan:
        return self._choose(self.planner(problem, state)) if problem.steps else Plan(None, 0)

    def planner(self, problem: Problem, state: Any) -> Planner:
        costs, timing = probe(problem, state, needs_gradient(problem, state))
        store = getattr(self.schedule, "store", None) or self.store
        if isinstance(used := store or default_store(problem.device), Host):
            remote = replace(_HOST, shares_local=problem.device.type == "cpu")
        else:  # A schedule that was asked for by name is tried whatever the room.
            remote = RemoteMemory(capacity=math.inf if self.schedule else _DISK_SHARE * free_bytes(used))
        return Planner(costs, timing, problem.steps, remote, store)

    def run(self, problem: Problem, state: Any) -> tuple[Any, Any]:
        if problem.steps == 0 or self._surely_fits(problem):
            return execute(problem, state, None)
        if self.memory is None and isinstance(self.schedule, Schedule):
            return execute(problem, state, self.schedule)
        if self.memory is None:
            return execute(problem, state, self.plan(problem, state).schedule)
        planner, generators = self.planner(problem, state), random_state(problem.device)
        if problem.steps > 1:
            self._known = _signature(problem), planner.costs
        while True:
            plan = self._choose(planner)
            watch = _Watch(planner.costs, plan, self.memory, problem.steps)
            try:
                with metering(watch.calls), problem.reporting(watch.span):
                    return execute(problem, state, plan.schedule)
            except _Overrun as overrun:  # Start again, knowing better. The estimate rises each time.
                planner = replace(planner, costs=overrun.corrected(planner.costs))
                set_random_state(generators, problem.device)

    def _choose(self, planner: Planner) -> Plan:
        if isinstance(self.schedule, Schedule):
            return planner.check(self.schedule, self.memory)
        return planner.choose(self.schedule, self.memory)

    def _surely_fits(self, problem: Problem) -> bool:
        """Spares short sequences the probe, where it would choose a plain call whatever the activity."""
        if self.schedule is not None or self.memory is None or self._known is None:
            return False
        signature, costs = self._known
        busiest = replace(costs, entries=costs.slots)
        return signature == _signature(problem) and _SURE_MARGIN * busiest.plain(problem.steps) <= self.memory


class _Watch:
    """Counts the entries of the lists in the forward pass, against the room that the plan leaves them."""

    def __init__(self, costs: Costs, plan: Plan, budget: int, steps: int) -> None:
        self._chunked = plan.schedule is not None
        self._span = steps if plan.schedule is None else min(plan.schedule.chunk, steps)
        self._done, costs = 0, costs.chunked() if self._chunked else costs
        self._room = (budget - plan.memory) / costs.entry + costs.allowed_entries(self._span)
        self._room += self._chunked * costs.allowed_output(steps)
        self._current = self._most = self._output = 0

    def calls(
        self, backend: engine.Backend, calls: Sequence[engine.Call], results: Sequence[engine.Result]
    ) -> None:
        if (events := results[-1].events) is not None:
            self._current += len(values(events))
            self._most = max(self._most, self._current)
            self._check()

    def span(self, output_entries: int) -> None:
        self._current, self._done = 0, self._done + self._span
        self._output += self._chunked * output_entries
        self._check()

    def _check(self) -> None:
        if self._most + self._output > self._room + 1:
            raise _Overrun(self._most / self._span, self._output / max(self._done, 1))


def _signature(problem: Problem) -> Any:
    """All that the costs depend on, apart from activity."""
    weights = [(weight.shape, weight.dtype, weight.requires_grad) for weight in problem.weights().values()]
    x = type(problem.x), getattr(problem.x, "requires_grad", False), problem.step_shape
    return weights, x, problem.loss is None, torch.is_grad_enabled(), problem.conditions()
