"""Joins the outputs of the spans into the output of the whole, and shares its gradient out again."""

from typing import Any

import torch
from torch import Tensor

from fewfire._torch import pytree
from fewfire.checkpoint._problem import Problem
from fewfire.checkpoint._spans import sequences, span_of, time_axis, values
from fewfire.events import Events


class Outputs:
    """A loss is summed over the spans, a reduction is the last span's, and the rest is laid end to end."""

    def __init__(self, problem: Problem) -> None:
        self._steps, self._batch_first = problem.steps, problem.batch_first
        self._summed, self._reduced = problem.loss is not None, problem.reduces_time
        self._parts: list[Any] = []
        self._entries: dict[tuple[int, int], slice] = {}  # Of events, by output and first step.

    def add(self, y: Any, start: int, stop: int) -> None:
        parts, self._tree = sequences(y)
        if self._reduced:
            self._parts = parts
            return
        if start == 0:
            self._dtypes = [part.dtype for part in parts]
            self._parts = [self._begin(part) for part in parts]
        for k, (whole, part) in enumerate(zip(self._parts, parts, strict=True)):
            if self._summed:
                whole += part
            elif isinstance(part, Events):
                first = self._entries[k, start - len(whole[-1])].stop if whole else 0
                self._entries[k, start] = slice(first, first + len(values(part)))
                whole.append(part)
            else:
                span_of(whole, whole, start, stop, self._batch_first).copy_(part)

    def take(self) -> Any:
        """Hands the whole output over. Keeping it would tie the graph into a cycle."""
        parts, self._parts = self._parts, []
        if self._summed:
            parts = [part.to(dtype) for part, dtype in zip(parts, self._dtypes, strict=True)]
        return pytree.tree_unflatten([Events.cat(p) if isinstance(p, list) else p for p in parts], self._tree)

    def gradients(self, whole: list[Tensor | None], start: int, stop: int) -> list[Tensor | None]:
        """A span's share of the gradient of each of `sequences(output)`."""
        if self._summed or self._reduced:
            return whole if self._summed or stop == self._steps else [None] * len(whole)
        shares: list[Tensor | None] = []
        for k, gradient in enumerate(whole):
            if gradient is None:
                shares.append(None)
            elif (k, start) in self._entries:
                shares.append(gradient[self._entries[k, start]])
            else:
                shares.append(span_of(gradient, gradient, start, stop, self._batch_first))
        return shares

    def _begin(self, part: Events | Tensor) -> Any:
        if isinstance(part, Events):
            return []
        if self._summed:  # Thousands of terms would each lose digits in single precision.
            wide = part.is_floating_point() and part.device.type != "mps"
            return torch.zeros_like(part, dtype=torch.float64 if wide else None)
        shape = list(part.shape)
        shape[time_axis(part, self._batch_first)] = self._steps
        return part.new_empty(shape)
