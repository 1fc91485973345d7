"""What `fewfire plan` adds to the planner: real times, other devices, and the limits of a budget."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire.checkpoint._costs import Timing
from fewfire.checkpoint._executor import execute
from fewfire.checkpoint._planner import Plan, Planner, RemoteMemory
from fewfire.checkpoint._problem import Problem
from fewfire.checkpoint._schedules import SCHEDULES, Standard
from fewfire.checkpoint._stores import Link, Store
from fewfire.events import Events

MOST_STEPS = 10**12
MOST_WIDENING = 1000.0
TOLERATED_SLOWDOWN = 2.0  # A plan that fits only by being slower than this does not count towards a limit.
_REPEATS = 3
_CHUNKS = 3
_TIMED_BYTES = 1e8
_TIMED_SECONDS = 0.2


@dataclass(frozen=True)
class Device:
    """A described device, whose local memory must also hold the weights and the optimizer's state."""

    memory: int
    remote: RemoteMemory
    speed: float = 1.0  # As a multiple of this machine's.


# The Graphcore GC200 of Bencheikh, Finkbeiner and Neftci (arXiv 2412.11810) has 1,472 tiles of 624 KiB. All
# else here is our assumption.
CHIPS = {"ipu": Device(1472 * 624 * 1024, RemoteMemory(1e-4, 1e10, capacity=112e9, overlaps=False), speed=20)}


class Row(NamedTuple):
    kind: str
    plan: Plan | None  # The fastest that fits, or else the smallest. None if remote memory is too small.
    seconds: float
    fits: bool
    longest: int  # Steps, at this width.
    widest: float  # A multiple of the width, at this length.


def measure_timing(
    module: torch.nn.Module, read: Callable[[int], Events | Tensor], planner: Planner
) -> Timing:
    """Times the executor with short and with long chunks. `read(steps)` gives an input of that length."""
    weights = [weight for weight in module.parameters() if weight.requires_grad]

    def seconds_a_chunk(chunk: int) -> tuple[float, float]:
        problem, forward, backward = Problem(module, read(_CHUNKS * chunk)), math.inf, math.inf
        for _ in range(_REPEATS):
            began = time.perf_counter()
            total = execute(problem, None, Standard(chunk))[0].sum()
            total.item()  # Waits for a GPU.
            between = time.perf_counter()
            torch.autograd.grad(total, weights, materialize_grads=True)[0].sum().item()
            forward, backward = min(forward, between - began), min(backward, time.perf_counter() - between)
        return forward / _CHUNKS, backward / _CHUNKS

    costs, short = planner.costs, 16
    step_bytes = costs.step + costs.entry * costs.entries + 1
    affordable = min(_TIMED_BYTES / step_bytes, _TIMED_SECONDS / planner.timing.reverse_step)
    long = int(min(max(affordable, 4 * short), 2048))
    fitted: list[float] = []
    for few, many in zip(seconds_a_chunk(short), seconds_a_chunk(long), strict=True):
        step = max(many - few, many / 10) / (long - short)
        fitted += step, max(few - step * short, 0)
    return Timing(*fitted)


def measure_store(store: Store, device: torch.device, nominal: RemoteMemory) -> RemoteMemory:
    link, small, large = Link(store), 4096, 1 << 22

    def seconds(size: int) -> float:
        buffer, best = torch.zeros(size, dtype=torch.uint8, device=device), math.inf
        for _ in range(_REPEATS):
            began = time.perf_counter()
            link.send([0], [buffer]).result()
            link.fetch([0], [buffer]).result()
            best = min(best, (time.perf_counter() - began) / 2)
        return best

    try:
        return replace(nominal, latency=seconds(small), bandwidth=large / seconds(large))
    finally:
        link.close()


def on_device(planner: Planner, device: Device, resident_copies: int) -> Planner:
    """`resident_copies` counts the weights and the optimizer's tensors of their size."""
    timing = Timing(*(seconds / device.speed for seconds in vars(planner.timing).values()))
    costs = planner.costs
    costs = replace(costs, weight_scratch=costs.weight_scratch + costs.weights * resident_copies)
    return replace(planner, costs=costs, timing=timing, remote=device.remote)


def compare(planner: Planner, budget: int | None, weight_growth: Callable[[float], float]) -> list[Row]:
    """A row for plain backpropagation and for each schedule.

    `weight_growth` tells how many times more weights the model has with its layers so many times wider.
    """
    return [_row(planner, kind, budget, weight_growth) for kind in ("none", *SCHEDULES)]


def _row(planner: Planner, kind: str, budget: int | None, weight_growth: Callable[[float], float]) -> Row:
    if budget is None:
        plan = Plan(None, planner.memory(None)) if kind == "none" else planner.choose(kind, None)
        return Row(kind, plan, planner.seconds(plan.schedule), True, 0, 0)

    def fits(changed: Planner) -> bool:
        limit = TOLERATED_SLOWDOWN * changed.seconds(None)
        return any(
            p.memory <= budget and changed.seconds(p.schedule) <= limit for p in changed.candidates(kind)
        )

    longest = _largest(lambda steps: fits(replace(planner, steps=round(steps))), 1, MOST_STEPS)
    widest = _largest(
        lambda w: fits(_widened(planner, w, weight_growth(w))), 1 / MOST_WIDENING, MOST_WIDENING
    )
    plans = planner.candidates(kind)
    fitting = planner.fastest(plans, budget)
    shown = fitting or min(plans, key=lambda plan: plan.memory, default=None)
    seconds = math.inf if shown is None else planner.seconds(shown.schedule)
    return Row(kind, shown, seconds, fitting is not None, round(longest), widest)


def _widened(planner: Planner, width: float, weights: float) -> Planner:
    costs, linear = (
        planner.costs,
        ("snapshot", "step", "entries", "slots", "block_step", "saved_step", "saved_call"),
    )
    scaled: dict[str, Any] = {name: getattr(costs, name) * width for name in linear}
    scaled |= {name: getattr(costs, name) * weights for name in ("weights", "weight_scratch", "gradients")}
    costs = replace(costs, **scaled)
    timing = Timing(*(seconds * weights for seconds in vars(planner.timing).values()))
    return replace(planner, costs=costs, timing=timing)


def _largest(holds: Callable[[float], bool], low: float, high: float) -> float:
    """To half a percent; 0 if there is none. It searches downwards, as a schedule can also be too short."""
    value = high
    while not holds(value):
        if value <= low:
            return 0
        high, value = value, max(value / 4, low)
    while high > 1.005 * value:
        middle = math.sqrt(value * high)
        value, high = (middle, high) if holds(middle) else (value, middle)
    return value
