"""Predicts the memory and time of a schedule, and picks one.

A schedule holds the chunk that is being backpropagated, its snapshots, and whatever lasts for the whole
sequence. Longer chunks need more of the first and fewer snapshots, and are faster, as each call has a fixed
cost. Memory and time both have closed forms in the `Costs` that the probe counted and in the schedule's
`Counts`. So the planner simply tries a ladder of sizes for each kind, and takes the fastest that fits.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fewfire.checkpoint._costs import Costs, Timing
from fewfire.checkpoint._schedules import SCHEDULES, Double, Hierarchical, Remote, Schedule, Standard, Tape
from fewfire.checkpoint._sizes import format_size
from fewfire.checkpoint._stores import Store

_FAN_OUTS = (4, 8, 16, 64, 256)  # Chunks to a segment, or states to a transfer.
_SAME_TIME = 1.01  # Within this of the fastest, less memory wins.
_SAME_TIME_UNBUDGETED = 1.03  # With no budget to stop at, memory is worth more.
_BOOKKEEPING = 400  # Bytes of Python objects for each snapshot, wherever it is.
_TAPE_BOOKKEEPING = 20_000  # More for each recorded chunk: its hooks, and the places of its tensors.
# A tape is copied and summed for its check by the cores that compute.
_PACKED_BYTES_A_SECOND = 7e8


@dataclass(frozen=True)
class RemoteMemory:
    """The second memory, as seen from the first. The defaults suit a solid-state disk."""

    latency: float = 2e-4  # Seconds for each transfer.
    bandwidth: float = 5e8  # Bytes a second.
    capacity: float = math.inf
    overlaps: bool = True  # Whether computation goes on during a transfer.
    shares_local: bool = False  # As host memory does with a model on the CPU.


class Plan(NamedTuple):
    """What `fewfire.nn.Checkpointed.plan` predicts for a call.

    Attributes:
        schedule: The schedule with its sizes, or None for plain backpropagation.
        memory: The bytes that the forward and backward pass are predicted to add.

    Example:
        >>> long = ff.nn.Checkpointed(ff.nn.LIF(8, 16), ff.checkpoint.Standard(chunk=10))
        >>> long.plan(torch.rand(30, 2, 8)).schedule
        Standard(chunk=10)
    """

    schedule: Schedule | None
    memory: int


@dataclass(frozen=True)
class Planner:
    costs: Costs
    timing: Timing
    steps: int
    remote: RemoteMemory
    store: Store | None = None

    @functools.cached_property
    def _chunked_costs(self) -> Costs:
        return self.costs.chunked()

    def memory(self, schedule: Schedule | None) -> int:
        if schedule is None:
            return math.ceil(self.costs.plain(self.steps))
        costs, steps, counts = self._chunked_costs, self.steps, schedule.counts(self.steps)
        held = counts.local + counts.remote * self.remote.shares_local
        stored = held * self._snapshot(schedule) + (counts.local + counts.remote) * _BOOKKEEPING
        if isinstance(schedule, Tape):
            # One is being packed or unpacked, and every chunk keeps its graph and the state that it began
            # with.
            stored += self._snapshot(schedule) + costs.graph_step * steps
            stored += (counts.remote + 1) * (costs.snapshot + costs.graph_call + _TAPE_BOOKKEEPING)
        stored *= bool(costs.snapshot)  # Without a backward pass, nothing is stored.
        span = costs.span(min(schedule.chunk, steps)) + self.costs.remainder(schedule.chunk, steps)
        return math.ceil(span + costs.gradients + stored + costs.lasting(steps))  # Gradients add up apart.

    def _snapshot(self, schedule: Schedule) -> float:
        return (
            self.costs.tape(min(schedule.chunk, self.steps))
            if isinstance(schedule, Tape)
            else self.costs.snapshot
        )

    def seconds(self, schedule: Schedule | None) -> float:
        timing, steps = self.timing, self.steps
        if schedule is None:
            return timing.reverse(steps)
        counts = schedule.counts(steps)
        # Each chunk is reversed once, and advanced as many times as it is recomputed.
        work = timing.reverse(steps, math.ceil(steps / schedule.chunk))
        work += timing.advance(counts.recomputed_steps, counts.recomputed_chunks)
        if not counts.transfers:
            return work
        size = counts.remote / counts.transfers * self._snapshot(schedule)
        each = self.remote.latency + size / self.remote.bandwidth
        if isinstance(schedule, Tape):  # Unlike a state, it is large enough for its copies to take time.
            work += 2 * counts.transfers * size / _PACKED_BYTES_A_SECOND
        # A transfer costs only as far as it outlasts the work beside it: the steps until the next one is due
        # on the way out, and the backward pass of one chunk on the way back.
        sending = getattr(schedule, "segment", schedule.chunk)
        hiding = timing.advance(sending, sending // schedule.chunk), timing.reverse(schedule.chunk)
        return work + counts.transfers * sum(max(each - time * self.remote.overlaps, 0) for time in hiding)

    def candidates(self, kind: str | None = None, longest: float = math.inf) -> list[Plan]:
        """Plans of one kind ("none" is plain backpropagation), or of all, with chunks up to `longest`."""
        schedules: list[Schedule | None] = [None] if kind in (None, "none") else []
        for name in SCHEDULES if kind is None else SCHEDULES.keys() & {kind}:
            sized = [s for chunk in _ladder(min(longest, self.steps)) for s in self._with_chunk(name, chunk)]
            sent = {schedule: schedule.counts(self.steps).remote for schedule in sized}
            # Sizes at which nothing is sent would be the standard schedule under another name.
            true_to_kind = [schedule for schedule in sized if sent[schedule]] or sized
            schedules += [s for s in true_to_kind if sent[s] * self._snapshot(s) <= self.remote.capacity]
        return [Plan(schedule, self.memory(schedule)) for schedule in schedules]

    def fastest(self, plans: list[Plan], budget: float, slack: float = _SAME_TIME) -> Plan | None:
        timed = [(self.seconds(plan.schedule), plan) for plan in plans if plan.memory <= budget]
        if not timed:
            return None
        best = min(seconds for seconds, _ in timed)
        good = [plan for seconds, plan in timed if seconds <= best * slack]
        # Leave the disk alone unless it buys time.
        return min(good, key=lambda plan: (hasattr(plan.schedule, "store"), plan.memory))

    def choose(self, kind: str | None, budget: int | None) -> Plan:
        """The fastest plan within the budget. With none, the smallest that is nearly as fast as any."""
        if budget is None:
            # No kind takes longer chunks than the standard one, as the others are chosen to save memory.
            standard = self._unbudgeted("standard", self.steps / 4)
            assert standard.schedule is not None
            return standard if kind in (None, "standard") else self._unbudgeted(kind, standard.schedule.chunk)
        if kind is None and self.memory(None) <= budget:
            return Plan(None, self.memory(None))
        plans = self.candidates(kind)
        return self.fastest(plans, budget) or self.refuse(min(plan.memory for plan in plans), budget)

    def check(self, schedule: Schedule, budget: int | None) -> Plan:
        plan = Plan(schedule, self.memory(schedule))
        return plan if budget is None or plan.memory <= budget else self.refuse(plan.memory, budget)

    def refuse(self, least: int, budget: int) -> Plan:
        message = (
            f"memory={format_size(budget)} is too small for {self.steps:,} steps of this model and batch; "
            f"the least budget is {format_size(least)}"
        )
        if (lasting := self._chunked_costs.lasting(self.steps)) > least / 2:
            message += (
                f". Of that, {format_size(lasting)} holds outputs and gradients for every step: "
                "pass loss= to score each chunk as it is made, and an input that needs no gradient"
            )
        raise ValueError(message)

    def _unbudgeted(self, kind: str | None, longest: float) -> Plan:
        plans = self.candidates(kind, longest)
        return self.fastest(plans, math.inf, _SAME_TIME_UNBUDGETED) or plans[0]

    def _with_chunk(self, kind: str, chunk: int) -> Iterator[Schedule]:
        if kind == "standard":
            yield Standard(chunk)
        elif kind in ("remote", "tape"):
            yield (Remote if kind == "remote" else Tape)(chunk, self.store)
        else:
            for n in _FAN_OUTS:
                yield (
                    Double(chunk, n * chunk, self.store)
                    if kind == "double"
                    else Hierarchical(chunk, n, self.store)
                )


def _ladder(longest: float) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on. With few sizes, a small change of activity seldom changes the plan."""
    powers = range(int(max(longest, 1)).bit_length())
    return sorted({size for k in powers for size in (2**k, 3 * 2**k) if size <= max(longest, 1)})
