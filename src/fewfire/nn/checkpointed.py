"""Backpropagation through long sequences in bounded memory."""

import contextlib
import dataclasses
import inspect
from types import SimpleNamespace
from typing import Any

import torch

from fewfire._eager import eager
from fewfire.checkpoint import (
    SCHEDULES,
    Budget,
    Loss,
    Plan,
    Problem,
    Schedule,
    Store,
    check_acts_in_order,
    format_size,
    parse_size,
)
from fewfire.nn.base import Lengths, SequenceModule, check_backward_hooks, check_lengths
from fewfire.nn.checkpointed_stepwise import checking_stepwise


class Checkpointed(SequenceModule):
    """Runs a model a chunk of time at a time, and recomputes or fetches each chunk for the backward pass.

    Outputs, state and gradients are those of the model itself, up to rounding.

    Args:
        module: Any module that is called as `y, state = module(x, state)`, for which a sequence in pieces
            equals the whole. It stays available as `.module`.
        schedule: "standard", "remote", "hierarchical", "double" or "tape", whose sizes are then chosen for
            each call, or an object such as `fewfire.checkpoint.Double(chunk=500, segment=4000)`.
        memory: The most that a forward and backward pass may add, as bytes or as text such as "256MB".
            Without `schedule`, the fastest one that fits is taken, which may be a plain call.
        store: The remote memory, `fewfire.checkpoint.Disk(folder)` or `Host()`. The default is the disk for a
            model on the CPU, and host memory for one on a GPU.

    Example:
        >>> model = ff.nn.Sequential(ff.nn.LIF(8, 16), ff.nn.Readout(16, 3))
        >>> long, x = ff.nn.Checkpointed(model, memory="128MB"), torch.rand(30, 2, 8)
        >>> logits, state = long(x)
        >>> logits.sum().backward()
        >>> long.plan(x).schedule is None  # So short a sequence fits as it is.
        True
        >>> logits, traces, state = long.trace(x)
    """

    def __init__(
        self,
        module: torch.nn.Module,
        schedule: str | Schedule | None = None,
        *,
        memory: int | str | None = None,
        store: Store | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"Checkpointed expected a torch.nn.Module, got {type(module).__name__}")
        if not isinstance(schedule, Schedule | None) and schedule not in list(SCHEDULES):
            raise ValueError(
                f"expected schedule to be one of {list(SCHEDULES)} or an object such as "
                f"fewfire.checkpoint.Standard(chunk=500), got {schedule!r}; a budget is given as memory="
            )
        if not isinstance(store, Store | None):
            raise TypeError(f"expected store to be fewfire.checkpoint.Disk(folder) or Host(), got {store!r}")
        if store is not None and isinstance(schedule, Schedule) and hasattr(schedule, "store"):
            if schedule.store not in (None, store):
                raise ValueError(f"expected one store, got {store} and a schedule with {schedule.store}")
            schedule = dataclasses.replace(schedule, store=store)  # type: ignore[call-arg]
        self.module = module
        self._budget = Budget(schedule, None if memory is None else parse_size(memory), store)
        self._checked = False

    @property
    def reduces_time(self) -> bool:
        return bool(getattr(self.module, "reduces_time", False))

    @property
    def batch_first(self) -> bool:
        return bool(getattr(self.module, "batch_first", False))

    @eager
    def forward(
        self, x: Any, state: Any = None, *, lengths: Lengths = None, loss: Loss | None = None
    ) -> tuple[Any, Any]:
        """Runs the model over a sequence of any length.

        Args:
            x: `Events`, a tensor, or anything with `len(x)` and `x[start:stop]`, which is read a span at a
                time. See `fewfire.checkpoint.Spans`.
            state: The model's state to start from.
            lengths: The steps that each sample has in this call, as `[B]` integers from 0 to T.
            loss: `loss(y, span)` scores the output `y` for the slice `span` of time, and should sum over its
                steps. No output for the whole sequence is then kept.

        Returns:
            The model's output, or with `loss` the sum of that over the chunks, and the final state.

        Raises:
            ValueError: No schedule fits the budget. The message names the least that would.
        """
        problem = self._problem(x, lengths, loss)
        with contextlib.nullcontext() if self._checked else checking_stepwise(self.module):
            result = self._budget.run(problem, state)
        check_backward_hooks(self, result[0])
        self._checked |= problem.steps > 0
        return result

    def initial_state(self, batch: int) -> Any:
        return self.module.initial_state(batch) if isinstance(self.module, SequenceModule) else None

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        """Traces the model itself, without checkpoints. Traces hold every step, so no memory could be saved.

        Args:
            *args: As for the model's own `trace`.
            **kwargs: The same by name.

        Returns:
            The output, the traces and the new state.
        """
        if not callable(trace := getattr(self.module, "trace", None)):
            raise TypeError(f"Checkpointed cannot trace {type(self.module).__name__}, which has no trace")
        return trace(*args, **kwargs)

    @eager
    def plan(self, x: Any, state: Any = None, *, lengths: Lengths = None, loss: Loss | None = None) -> Plan:
        """Finds the schedule that a call would take, without running all of it.

        Args:
            x: The input, as in `forward`.
            state: The state to start from.
            lengths: The steps that each sample has in this call, as `[B]` integers from 0 to T.
            loss: The loss of each chunk, as in `forward`.

        Returns:
            A `fewfire.checkpoint.Plan`, with the schedule and the bytes that it is predicted to need.
        """
        return self._budget.plan(self._problem(x, lengths, loss), state)

    def _problem(self, x: Any, lengths: Lengths, loss: Loss | None) -> Problem:
        check_acts_in_order(self.module)
        if loss is not None and self.reduces_time:
            raise ValueError(
                'loss= scores each step, but this model reduces over time; use Readout(reduce="none"), '
                "or compute the loss from the output"
            )
        problem = Problem(self.module, x, loss)
        if lengths is not None:
            self._check_takes_lengths()
            batch = problem.step_shape[0] if len(problem.step_shape) > 1 else len(lengths)
            whole: Any = SimpleNamespace(shape=(problem.steps, batch, 0), device=problem.device)
            problem.lengths = check_lengths(lengths, whole)
        return problem

    def _check_takes_lengths(self) -> None:
        if isinstance(self.module, SequenceModule):
            return
        accepted = inspect.signature(self.module.forward).parameters.values()
        if not any(each.name == "lengths" or each.kind is each.VAR_KEYWORD for each in accepted):
            raise TypeError(f"Checkpointed got lengths, which {type(self.module).__name__} does not take")

    def extra_repr(self) -> str:
        budget = self._budget
        memory = budget.memory and format_size(budget.memory)
        settings = {"schedule": budget.schedule, "memory": memory, "store": budget.store}
        return ", ".join(f"{name}={value!r}" for name, value in settings.items() if value is not None)
