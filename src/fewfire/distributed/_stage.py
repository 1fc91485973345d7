"""One stage of a pipeline: forward and backward passes of micro-batches that overlap in time."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire import nn
from fewfire._torch import pytree
from fewfire.distributed._weights import Weights

Loss = Callable[[Any, Any], Tensor]
Penalty = Callable[[Any], Tensor | float]
Gradients = list[Tensor | None]


class MicroBatch(NamedTuple):
    """What travels forward. The target rides along, so only the first stage reads the data."""

    x: Any
    lengths: Tensor | None
    target: Any
    weight: float
    seed: int


class _InFlight(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]
    loss: Tensor | None
    weights: Sequence[Tensor] | None  # Those of the forward pass, if anything may need them again.


def differentiable(value: Any) -> list[Tensor]:
    """The tensors in a value that take a gradient. For `Events`, the values of the listed entries."""
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor) and leaf.requires_grad]


def call(module: torch.nn.Module, x: Any, lengths: Tensor | None) -> tuple[Any, Any]:
    """The output and final state of one of our modules, or of a plain one."""
    if isinstance(module, nn.SequenceModule):
        return module(x, lengths=lengths)
    if lengths is not None:
        raise ValueError(
            f"expected no lengths for a plain {type(module).__name__}; use fewfire.nn.Sequential"
        )
    return module(x), ()


def cut(value: Any, device: torch.device | None = None) -> tuple[Any, list[Tensor]]:
    """The same value at the start of a new graph, and the leaves at which its gradients arrive."""
    leaves = []

    def restart(tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor.to(device)
        leaves.append(tensor.detach().requires_grad_())
        return leaves[-1].to(device, copy=True)  # A copy, since the next module may work in place.

    return pytree.tree_map_only(Tensor, restart, value), leaves


class Stage:
    """Consecutive modules with their optimiser. Backward passes come in the order of the forward ones."""

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: Callable[[list[Tensor], int], torch.optim.Optimizer],
        *,
        delay: int,
        stash: bool,
        loss: Loss | None,
        penalty: Penalty | None,
    ) -> None:
        self.module, self.delay, self.stash, self.loss, self.penalty = module, delay, stash, loss, penalty
        self.weights = Weights(module)
        parameters: list[Tensor] = list(self.weights.parameters)
        self.optimizer = optimizer(parameters, delay) if parameters else None
        self.device = next((p.device for p in module.parameters()), None)
        self.in_flight: deque[_InFlight] = deque()
        self.losses: list[float] = []
        self._generator = torch.default_generator
        if self.device is not None and self.device.type == "cuda":
            self._generator = torch.cuda.default_generators[self.device.index]
        self._modules = set(module.modules())
        self._recomputes = any(isinstance(m, nn.Checkpointed) for m in self._modules)
        self._forget_gradients()

    def forward(self, batch: MicroBatch, weight: float) -> MicroBatch:
        """Runs a micro-batch, whose loss counts `weight` times, and keeps its graph."""
        x, inputs = cut(batch.x, self.device)
        kept = None
        with contextlib.ExitStack() as contexts:
            self._reseed(batch.seed, contexts)
            if self.delay:
                lasting = self.stash or self._recomputes
                version = self.weights.version(getattr(self.optimizer, "predicted", Tensor.detach), lasting)
                kept = version if lasting else None
                contexts.enter_context(self.weights.installed(version))
                if not self.stash:
                    contexts.enter_context(self.weights.refreshed(version))
            y, state = call(self.module, x, batch.lengths)
            loss = None if self.penalty is None else self.penalty(state)
        if self.loss is not None:
            own = self.loss(y, cut(batch.target, self.device)[0])
            self.losses.append(own.item())
            y, loss = None, own if loss is None else own + loss
        if not (isinstance(loss, Tensor) and loss.requires_grad):
            loss = None
        elif weight != 1:
            loss = loss * weight
        self.in_flight.append(_InFlight(inputs, differentiable(y), loss, kept))
        return batch._replace(x=y, seed=batch.seed + 1)

    def backward(self, grads: Gradients) -> Gradients:
        """Adds the oldest micro-batch's gradients to the parameters', and returns those of its input."""
        inputs, outputs, loss, version = self.in_flight.popleft()
        roots = [(y, g.to(y.device)) for y, g in zip(outputs, grads, strict=True) if g is not None]
        if loss is not None:
            roots.append((loss, torch.ones_like(loss)))
        if roots:
            with self._recomputation(version):
                torch.autograd.backward([y for y, _ in roots], [grad for _, grad in roots])
        return [x.grad for x in inputs]

    def update(self, divisor: float = 1) -> None:
        if self.optimizer is None:
            return
        if divisor != 1:
            for parameter in self.weights.parameters:
                if parameter.grad is not None:
                    parameter.grad /= divisor
        self.optimizer.step()
        self._forget_gradients()

    def state_dict(self) -> dict[str, Any]:
        optimizer = None if self.optimizer is None else self.optimizer.state_dict()
        return {"weights": self.module.state_dict(), "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state["weights"])
        if self.optimizer is not None:
            self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))  # It would share the tensors.

    def _forget_gradients(self) -> None:
        for parameter in self.weights.parameters:
            parameter.grad = None

    def _reseed(self, seed: int, contexts: contextlib.ExitStack) -> None:
        """Gives a pass its own random numbers, so that dropout does not depend on what shares the process."""
        for generator in {torch.default_generator, self._generator}:
            contexts.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)

    @contextlib.contextmanager
    def _recomputation(self, version: Sequence[Tensor] | None) -> Iterator[None]:
        """A forward pass that is repeated during backward must see the weights that it saw before."""
        with contextlib.ExitStack() as contexts:
            if version is not None:
                contexts.enter_context(self.weights.installed(version))
                if not self.stash:
                    contexts.enter_context(self.weights.refreshed(version))
            elif self.delay:
                contexts.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(self._refuse))
            yield

    def _refuse(self, module: torch.nn.Module, args: Any) -> None:
        if module in self._modules and next(module.parameters(), None) is not None:
            raise ValueError(
                f"{type(module).__name__} is recomputed during the backward pass, but its weights have "
                "changed since; pass stash=True, or use fewfire.nn.Checkpointed"
            )
