"""Assembles a `Sequential` from linear maps, stateless modules and neurons, in their order."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fewfire import _torch
from fewfire.nn import Layer, Learned, Sequential


class PerStep(torch.nn.Module):
    """Applies a module to every step of `[T, B, N]`, seen as `shape`, and flattens what it gives."""

    def __init__(self, module: torch.nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.module, self.shape = module, tuple(shape)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] not in (self.shape, (math.prod(self.shape),)):
            raise ValueError(
                f"expected input of shape [steps, batch, {math.prod(self.shape)}], got {list(x.shape)}"
            )
        steps, batch = x.shape[:2]
        return self.module(x.reshape(steps * batch, *self.shape)).flatten(1).unflatten(0, (steps, batch))

    def extra_repr(self) -> str:
        return f"shape={self.shape}"


class Clamped(Learned):
    """A learnable constant as snnTorch has it: the parameter is the value, and is clamped on use."""

    def __init__(self, value: Tensor, low: float, high: float) -> None:
        super().__init__(low, low, high)
        self.raw = parameter(value)

    def forward(self) -> Tensor:
        return self.raw.clamp(self.low, self.high)


@contextlib.contextmanager
def refusing(what: str, kinds: tuple[type[Exception], ...] = (ValueError,)) -> Iterator[None]:
    """Raises errors of these kinds again as a `ValueError` that starts with what could not be done."""
    try:
        yield
    except kinds as error:
        raise ValueError(f"cannot {what}: {error}") from None


def check_unaltered(module: torch.nn.Module, backward: bool) -> None:
    """Refuses a module that does more than its class says, in its forward pass or also its `backward` one.

    Only the module itself is looked at, and not its children.
    """
    if _torch.has_global_hooks(backward):
        raise ValueError("global hooks are registered for all modules, and would be lost; remove them first")
    if _torch.has_forward_hooks(module) or (backward and _torch.has_backward_hooks(module)):
        raise ValueError("it has hooks, as pruning adds, which would be lost; remove them first")
    for name, weight in module.named_parameters(recurse=False) if backward else ():
        if _torch.has_gradient_hooks(weight):
            raise ValueError(f"its {name} has hooks, which would be lost; remove them first")
    for name in vars(module):
        if not name.startswith("__") and inspect.isfunction(getattr(type(module), name, None)):
            raise ValueError(f"its method {name} has been replaced, and the replacement would be lost")


def parameter(source: Tensor) -> torch.nn.Parameter:
    """A contiguous copy that is frozen if the source is."""
    return torch.nn.Parameter(
        source.detach().clone(memory_format=torch.contiguous_format), source.requires_grad
    )


class Chain:
    """Holds back each linear map, so that the neurons after it can take it as their sparse input weight.

    Weights are `[out, in]`, as in torch and NIR. `shape` is that of one sample at one step, if known yet.
    """

    def __init__(self, shape: Sequence[int] | None, like: Tensor) -> None:
        self._shape = None if shape is None else tuple(map(int, shape))
        self._like = like
        self._modules: list[torch.nn.Module] = []
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self._shape is None:
            raise ValueError(
                "its size is unknown; pass shape, that of one input at one step, such as (2, 34, 34)"
            )
        return self._shape

    def linear(self, weight: Tensor, bias: Tensor | None) -> None:
        if weight.dim() != 2 or self._shape not in (None, weight.shape[1:]):
            raise ValueError(f"its weight of shape {list(weight.shape)} does not fit inputs of {self._shape}")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"expected a bias of shape [{len(weight)}], got {list(bias.shape)}")
        self._flush()
        self.weight, self.bias, self._shape = weight, bias, (len(weight),)

    def flatten(self, start: int, end: int) -> None:
        """`start` and `end` count a sample's axes. Only the noted shape changes: the model's data is flat."""
        if self._shape is not None or (start, end) != (0, -1):
            self._shape = tuple(torch.empty(self.shape, device="meta").flatten(start, end).shape)

    def ignore_ones(self, shape: Sequence[int]) -> None:
        """Takes on `shape` if it differs from the present one only by axes of length one."""
        if [size for size in shape if size != 1] == [size for size in self.shape if size != 1]:
            self._shape = tuple(shape)

    def elementwise(self, module: torch.nn.Module) -> None:
        self._flush()
        self._modules.append(module)

    def spatial(self, module: torch.nn.Module) -> None:
        module = module.to(self._like)
        try:
            with torch.no_grad():
                result = module(self._like.new_zeros(2, *self.shape))
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"it does not fit inputs of shape {self.shape}: {error}") from None
        if not isinstance(result, Tensor) or len(result) != 2 or result.dim() != len(self.shape) + 1:
            raise ValueError(f"it does not map inputs of shape {self.shape} to one tensor")
        self.elementwise(PerStep(module, self.shape))
        self._shape = tuple(result.shape[1:])

    def per_unit(self, name: str, value: Tensor) -> Tensor | float:
        """A neuron's constant as one number or a flat vector, learnable if it was."""
        if value.numel() == 1:
            return parameter(value.reshape(())) if value.requires_grad else float(value)
        if value.requires_grad and value.numel() != math.prod(self.shape):
            raise ValueError(f"its learned {name} is shared among some of the neurons; freeze it")
        try:
            flat = value.expand(1, *self.shape).flatten()
        except RuntimeError:
            raise ValueError(f"its {name} of shape {list(value.shape)} does not fit {self.shape}") from None
        return parameter(flat) if value.requires_grad else flat

    def neurons(
        self,
        kind: Callable[..., Layer],
        recurrent_weight: Tensor | None = None,
        recurrent_bias: Tensor | None = None,
        **constants: Any,
    ) -> None:
        size = math.prod(self.shape)
        if recurrent_weight is not None and recurrent_weight.shape != (size, size):
            raise ValueError(
                f"its recurrent weight {list(recurrent_weight.shape)} does not fit {size} neurons"
            )
        biases = [bias for bias in (self.bias, recurrent_bias) if bias is not None]
        with torch.random.fork_rng(devices=[]):  # The drawn weights are thrown away.
            layer = kind(None if self.weight is None else self.weight.shape[1], size, **constants)
        for name, weight in (("input_weight", self.weight), ("recurrent_weight", recurrent_weight)):
            if weight is not None:
                setattr(layer, name, parameter(weight.T).requires_grad_(weight.requires_grad))
        if biases:
            layer.bias = parameter(torch.stack(biases).sum(0))
            layer.bias.requires_grad_(any(bias.requires_grad for bias in biases))
        for name, _ in list(layer.named_buffers(recurse=False)):  # Layer rounded them to the default type.
            setattr(layer, name, constants[name].clone())
        self._modules.append(layer)
        self.weight = self.bias = None

    def finish(self) -> Sequential:
        self._flush()
        return Sequential(*self._modules).to(self._like)

    def _flush(self) -> None:
        if self.weight is not None:
            outputs, inputs = self.weight.shape
            linear = torch.nn.Linear(inputs, outputs, bias=self.bias is not None, device="meta")
            linear.weight = parameter(self.weight)
            if self.bias is not None:
                linear.bias = parameter(self.bias)
            self._modules.append(linear)
        self.weight = self.bias = None
