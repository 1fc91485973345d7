"""Backpropagation through long sequences in bounded memory."""

import math
from types import SimpleNamespace
from typing import Any

import torch

from fewfire._eager import eager
from fewfire.checkpoint import _guards
from fewfire.checkpoint._executor import execute
from fewfire.checkpoint._problem import Loss, Problem
from fewfire.checkpoint._schedules import SCHEDULES, Schedule
from fewfire.checkpoint._sizes import parse_size
from fewfire.checkpoint._stores import Store
from fewfire.nn.base import Lengths, SequenceModule, check_lengths


class Checkpointed(SequenceModule):
    """Runs a model a chunk of time at a time, and recomputes each chunk for the backward pass."""

    def __init__(
        self,
        module: torch.nn.Module,
        schedule: str | Schedule | None = None,
        *,
        memory: int | str | None = None,
        store: Store | None = None,
    ) -> None:
        super().__init__()
        self.module, self.schedule, self.store = module, schedule, store
        self.memory = None if memory is None else parse_size(memory)

    @property
    def reduces_time(self) -> bool:
        return bool(getattr(self.module, "reduces_time", False))

    @eager
    def forward(
        self, x: Any, state: Any = None, *, lengths: Lengths = None, loss: Loss | None = None
    ) -> tuple[Any, Any]:
        _guards.check_acts_in_order(self.module)
        problem = Problem(self.module, x, None, loss)
        if lengths is not None:
            whole: Any = SimpleNamespace(shape=(problem.steps, len(lengths), 0), device=problem.device)
            problem.lengths = check_lengths(lengths, whole)
        schedule = self.schedule
        if not isinstance(schedule, Schedule):
            chunk = math.isqrt(problem.steps) + 1
            more = {"double": (4 * chunk,), "hierarchical": (4,)}.get(schedule or "", ())
            schedule = SCHEDULES[schedule or "standard"](chunk, *more)
        return execute(problem, state, schedule)
