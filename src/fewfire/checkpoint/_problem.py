"""One call of a model, which can be run over any span, now or during the backward pass."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fewfire import engine
from fewfire._torch import version
from fewfire.checkpoint._snapshots import random_state, set_random_state
from fewfire.checkpoint._spans import count_steps, read_span, sequences, time_axis, values
from fewfire.events import Events
from fewfire.surrogate import Surrogate, tensors_of

Loss = Callable[[Any, slice], Tensor]


class _Scored(torch.nn.Module):
    """The model and its loss as one module, so that the weights of both can be swapped together."""

    def __init__(self, module: torch.nn.Module, loss: Loss | None) -> None:
        super().__init__()
        self.module, self.loss = module, loss

    def forward(self, run: Callable[..., tuple[Any, Any]], *arguments: Any) -> tuple[Any, Any]:
        return run(*arguments)


class Problem:
    """A model with its input."""

    lengths: Tensor | None = None  # From the start of the whole sequence.

    def __init__(self, module: torch.nn.Module, x: Any, loss: Loss | None = None) -> None:
        self.module, self.x, self.loss = module, x, loss
        self.batch_first = bool(getattr(module, "batch_first", False))
        self.reduces_time = bool(getattr(module, "reduces_time", False))
        self.steps = count_steps(x, self.batch_first)
        self._scored = _Scored(module, loss)
        like = x if isinstance(x, Tensor | Events) else next(module.parameters(), None)
        self.device = torch.device("cpu") if like is None else like.device
        self._report: Callable[[int], None] | None = None
        self._backend = engine.requested_backend(module)
        self._modes = {part: part.training for part in self._scored.modules()}
        self._settings: list[tuple[dict[str, Any], str, Any]] = []
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", self.device.type}
            if torch.amp.is_autocast_available(kind)
        }

    @functools.cached_property
    def step_shape(self) -> tuple[int, ...]:
        """The shape of the input, without time."""
        with self.leaving_generators():
            x = self.x if isinstance(self.x, Tensor | Events) else self.read(0, min(self.steps, 1))
        return tuple(size for axis, size in enumerate(x.shape) if axis != time_axis(x, self.batch_first))

    def conditions(self) -> tuple[Any, ...]:
        return self._backend, self._autocast, list(self._modes.values())

    def remember_settings(self) -> None:
        """Notes plain attributes, such as a surrogate, which may be reassigned before the backward pass."""
        self._settings = [
            (vars(part), name, value)
            for part in self._modes
            for name, value in vars(part).items()
            if not name.startswith("_") and name != "training"
        ]

    def weights(self) -> dict[str, Tensor]:
        """The parameters and buffers that the model holds at this moment."""
        return dict(itertools.chain(self._scored.named_parameters(), self._scored.named_buffers()))

    def surrogate_tensors(self) -> dict[str, Tensor]:
        """A change to one would change the gradient and not the state, so no recomputation would show it."""
        return {
            f"tensor {k} of the surrogate {f'{path}.{name}'.lstrip('.')!r}": tensor
            for path, part in self.module.named_modules()
            for name, value in vars(part).items()
            if isinstance(value, Surrogate)
            for k, tensor in enumerate(tensors_of(value))
        }

    def read(self, start: int, stop: int) -> Events | Tensor:
        return read_span(self.x, start, stop, self.batch_first, self.device)

    def run(self, x: Events | Tensor, state: Any, start: int, stop: int) -> tuple[Any, Any]:
        """Runs the span `x`, and returns its output, or its loss, and the state."""
        buffers = {name: (buffer, version(buffer)) for name, buffer in self.module.named_buffers()}
        lengths = (
            {} if self.lengths is None else {"lengths": engine.lengths_within(self.lengths, start, stop)}
        )
        result = self.module(x, state, **lengths)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"Checkpointed expected {type(self.module).__name__} to return (output, state), "
                f"got {type(result).__name__}"
            )
        for name, buffer in self.module.named_buffers():
            if name in buffers and (buffers[name][0] is not buffer or buffers[name][1] != version(buffer)):
                raise ValueError(
                    f"Checkpointed cannot run a model that changes its buffer {name!r}, since every chunk "
                    "and recomputation would change it again. Carry it in the state, or freeze it"
                )
        y, state = result
        if self.loss is not None:
            y = self.loss(y, slice(start, stop))
            if not isinstance(y, Tensor):
                raise TypeError(f"expected loss(y, span) to return a tensor, got {type(y).__name__}")
        elif not self.reduces_time:
            self._check_every_step(x, y, stop - start)
        if self._report is not None:
            self._report(sum(len(values(part)) for part in sequences(y)[0] if isinstance(part, Events)))
        return y, state

    def replay(
        self, weights: Mapping[str, Tensor], x: Events | Tensor, state: Any, start: int, stop: int
    ) -> tuple[Any, Any]:
        """As `run`, with these weights, and the backend, settings and autocast of the original call."""
        changed = [part for part, mode in self._modes.items() if part.training != mode]
        with contextlib.ExitStack() as stack:
            stack.enter_context(engine.backend(self._backend))
            for kind, (dtype, enabled) in self._autocast.items():
                # The cache would hold on to the casts of every chunk's state and input.
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            for part in changed:
                stack.callback(setattr, part, "training", part.training)
                part.training = self._modes[part]
            for attributes, name, value in self._settings:
                if attributes.get(name, value) is not value:
                    stack.callback(attributes.__setitem__, name, attributes[name])
                    attributes[name] = value
            return torch.func.functional_call(self._scored, dict(weights), (self.run, x, state, start, stop))

    @contextlib.contextmanager
    def leaving_generators(self) -> Iterator[None]:
        """What is drawn inside is not seen outside."""
        before = random_state(self.device)
        try:
            yield
        finally:
            set_random_state(before, self.device)

    @contextlib.contextmanager
    def reporting(self, report: Callable[[int], None]) -> Iterator[None]:
        """After each span, `report` is told how many entries of events it has output."""
        self._report = report
        try:
            yield
        finally:
            self._report = None

    def _check_every_step(self, x: Events | Tensor, y: Any, steps: int) -> None:
        batch = [x.shape[1 - time_axis(x, self.batch_first)]] if len(x.shape) > 2 else []
        for part in sequences(y)[0]:
            expected = [*batch, steps] if time_axis(part, self.batch_first) else [steps, *batch]
            got = list(part.shape) if isinstance(part, Tensor | Events) else type(part).__name__
            if got[: len(expected)] != expected:
                raise ValueError(
                    f"Checkpointed expected an output for each step, with a shape that begins {expected}, "
                    f"got {got}. A module that returns a summary of all steps so far, which it carries in "
                    "its state, says so with the attribute reduces_time = True"
                )
