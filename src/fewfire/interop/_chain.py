"""Assembles a `Sequential` from connections, norms, pools, other modules and neurons, in their order."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire import _torch
from fewfire.connections import Connection, Conv1d, Conv2d, Convolution, Delays
from fewfire.engine import CURRENT
from fewfire.interop._old_keys import OldKeys
from fewfire.nn import Layer, Learned, Sequential

# A delay that no weights adjoin gets a unit matrix of its own, whose size is the square of this at most.
MOST_BARE_DELAYS = 4096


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


class Synapses(NamedTuple):
    """A connection with its tensors. A matrix is `[out, in]`, as in torch and NIR."""

    weight: Tensor
    bias: Tensor | None = None
    convolution: Convolution | None = None
    delay: Tensor | None = None  # In steps: `[in]`, or `[out, in]`.

    @staticmethod
    def convolving(shape: tuple[int, ...], weight: Tensor, bias: Tensor | None, **options: Any) -> "Synapses":
        """`options` are the stride, padding, dilation and groups."""
        kind = Conv2d if weight.dim() == 4 else Conv1d
        if (
            weight.dim() != len(shape) + 1
            or len(shape) != kind.axes + 1
            or (weight.shape[1] * options["groups"] != shape[0])
        ):
            raise ValueError(f"its weight of shape {list(weight.shape)} does not fit inputs of {shape}")
        return Synapses(weight, bias, kind(shape, tuple(weight.shape[2:]), **options))

    def connection(self) -> Connection | int:
        if self.delay is None:
            return self.convolution or self.weight.shape[1]
        longest = max(math.ceil(self.delay.detach().max()), 1)
        return Delays(self.weight.shape[1], longest, "source" if self.delay.dim() == 1 else "synapse")

    def give(self, layer: Layer, role: str) -> None:
        weight = self.weight if self.convolution else self.weight.T
        setattr(layer, f"{role}_weight", parameter(weight).requires_grad_(self.weight.requires_grad))
        if self.delay is not None:
            setattr(layer, f"{role}_delay", parameter(self.delay.t()).requires_grad_())


class Chain:
    """Holds back each connection and norm, so that the neurons after them can take them in as one layer.

    `shape` is that of one sample at one step, if known yet.
    """

    def __init__(self, shape: Sequence[int] | None, like: Tensor) -> None:
        self._shape = None if shape is None else tuple(map(int, shape))
        self._like = like
        self._modules: list[torch.nn.Module] = []
        self._old_keys = OldKeys()
        self.synapses: Synapses | None = None
        self._delay: Tensor | None = None  # One that waits for the weights after it.
        self._norm: Any = None
        self._norms_in_training: dict[torch.nn.Module, bool] = {}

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
        delay, self._delay = self._delay, None
        self._connect(Synapses(weight, bias, delay=delay), (len(weight),))

    def convolve(self, weight: Tensor, bias: Tensor | None, **options: Any) -> None:
        synapses = Synapses.convolving(self.shape, weight, bias, **options)
        assert synapses.convolution is not None
        self._connect(synapses, synapses.convolution.out_shape(len(weight)))

    def _connect(self, synapses: Synapses, shape: tuple[int, ...]) -> None:
        if synapses.bias is not None and synapses.bias.shape != shape[:1]:
            raise ValueError(f"expected a bias of shape [{shape[0]}], got {list(synapses.bias.shape)}")
        self._flush()
        self.synapses, self._shape = synapses, shape

    def delay(self, steps: Tensor) -> None:
        """Delays each unit by its own number of steps."""
        steps, held = torch.as_tensor(self.per_unit("delay", steps), dtype=steps.dtype), self.synapses
        steps = steps.expand(math.prod(self.shape))
        if held and all(each is None for each in (*held[1:], self._norm)):  # A bias would be delayed too.
            self.synapses = held._replace(delay=steps[:, None].expand_as(held.weight))
            return
        self._flush()
        self._delay = steps

    def normalise(self, norm: Any) -> None:
        if self._shape is None and isinstance(norm, torch.nn.BatchNorm1d):
            self._shape = (norm.num_features,)
        if self.shape[0] != norm.num_features or len(self.shape) > 3:
            raise ValueError(f"its {norm.num_features} channels do not fit inputs of shape {self.shape}")
        if self._norm is not None or self._held_shape() != self.shape:
            self._flush()
        if self.synapses is None and len(self.shape) > 1:  # A layer knows its channels from its convolution.
            ones = self._like.new_ones(self.shape[0], *[1] * len(self.shape))
            self.convolve(ones, None, groups=self.shape[0])
        self._norm = norm

    def flatten(self, start: int, end: int) -> None:
        """`start` and `end` count a sample's axes. Only the noted shape changes: the model's data is flat."""
        if self._shape is not None or (start, end) != (0, -1):
            self._shape = tuple(torch.empty(self.shape, device="meta").flatten(start, end).shape)

    def ignore_ones(self, shape: Sequence[int]) -> None:
        """Takes on `shape` if it differs from the present one only by axes of length one."""
        if [size for size in shape if size != 1] == [size for size in self.shape if size != 1]:
            self._shape = tuple(shape)

    def append(self, module: torch.nn.Module, shape: Sequence[int] | None = None) -> None:
        """Adds a module as it is, with the shape of its output if that differs from its input's."""
        self._flush()
        self._add(module)
        self._shape = self._shape if shape is None else tuple(shape)

    def spatial(self, module: torch.nn.Module) -> None:
        """Adds a torch module that takes `[batch, *shape]`, for what none of our layers does."""
        module = module.to(self._like)
        try:
            with torch.no_grad():
                result = module(self._like.new_zeros(2, *self.shape))
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"it does not fit inputs of shape {self.shape}: {error}") from None
        if not isinstance(result, Tensor) or len(result) != 2 or result.dim() != len(self.shape) + 1:
            raise ValueError(f"it does not map inputs of shape {self.shape} to one tensor")
        self.append(PerStep(module, self.shape), result.shape[1:])

    def per_unit(self, name: str, value: Tensor) -> Tensor | float:
        """A neuron's constant as one number or a flat vector, learnable if it was."""
        if value.numel() == 1:
            return parameter(value.reshape(())) if value.requires_grad else float(value)
        try:
            flat = value.expand(1, *self.shape).flatten()
        except RuntimeError:
            raise ValueError(f"its {name} of shape {list(value.shape)} does not fit {self.shape}") from None
        if not value.requires_grad:
            return flat
        by_channel = value.shape[-len(self.shape) :] == (self.shape[0], *[1] * len(self.shape[1:]))
        if value.numel() != len(flat) and not (by_channel and self._held_shape() == self.shape):
            raise ValueError(
                f"its learned {name} is shared among some of the neurons, which are not the channels of a "
                "convolution just before them; freeze it"
            )
        return parameter(value.flatten())

    def neurons(self, kind: Callable[..., Layer], back: Synapses | None = None, **constants: Any) -> None:
        """`back` leads from the neurons to themselves."""
        size = math.prod(self.shape)
        if back and not back.convolution and back.weight.shape != (size, size):
            raise ValueError(f"its recurrent weight {list(back.weight.shape)} does not fit {size} neurons")
        if back and back.convolution and back.convolution.out_shape(len(back.weight)) != self.shape:
            raise ValueError(f"its recurrent weight {list(back.weight.shape)} does not keep {self.shape}")
        # A layer has one bias, for each channel or for each neuron, which both connections must share.
        if back and self._held_shape() != (self.shape if back.convolution else (size,)):
            self._flush()
        self._layer(kind, back, constants)

    def finish(self, training: bool = True) -> Sequential:
        self._flush()
        model = Sequential(*self._modules).to(self._like).train(training)
        for norm, is_training in self._norms_in_training.items():
            norm.train(is_training)
        if self._old_keys.convolutions:
            model.register_load_state_dict_pre_hook(self._old_keys)
        return model

    def _held_shape(self) -> tuple[int, ...]:
        """Of the layer that what is held back would make."""
        if self.synapses and self.synapses.convolution:
            return self.synapses.convolution.out_shape(len(self.synapses.weight))
        return (math.prod(self.shape),)

    def _flush(self) -> None:
        """What no neurons take in becomes a module that gives its currents."""
        held = self.synapses
        if self._norm is not None or self._delay is not None:
            self._layer(functools.partial(Layer, CURRENT), None, {})
        elif held and (held.convolution or held.delay is not None):
            self._layer(functools.partial(Layer, CURRENT), None, {}, is_apart=True)
        elif held:
            outputs, inputs = held.weight.shape
            linear = torch.nn.Linear(inputs, outputs, bias=held.bias is not None, device="meta")
            linear.weight = parameter(held.weight)
            if held.bias is not None:
                linear.bias = parameter(held.bias)
            self._add(linear)
            self.synapses = None

    def _layer(
        self, kind: Callable[..., Layer], back: Synapses | None, constants: Any, is_apart: bool = False
    ) -> None:
        size, norm = math.prod(self.shape), self._norm
        if self._delay is not None:
            if size > MOST_BARE_DELAYS:
                raise ValueError(
                    f"a delay that is not next to a Linear or before an Affine takes at most "
                    f"{MOST_BARE_DELAYS:,} units, and the one before it has {size:,}"
                )
            self.synapses = Synapses(torch.eye(size), delay=self._delay)
        forth = self.synapses
        options: dict[str, Any] = {} if norm is None else {"norm": "batch"}
        if back:
            options["recurrent"] = loop if isinstance(loop := back.connection(), Connection) else True
        with torch.random.fork_rng(devices=[]):  # The drawn weights are thrown away.
            channels = len(each.weight) if (each := forth or back) else size
            layer = kind(forth and forth.connection(), channels, **options, **constants)
        for role, synapses in ("input", forth), ("recurrent", back):
            if synapses:
                synapses.give(layer, role)
        biases = [forth and forth.bias, back and back.bias]
        if norm is not None:
            _copy_norm(norm, layer.norm, biases.pop(0))
            self._norms_in_training[layer.norm] = norm.training
        if present := [bias for bias in biases if bias is not None]:
            layer.bias = parameter(torch.stack(present).sum(0))
            layer.bias.requires_grad_(any(bias.requires_grad for bias in present))
        for name in dict(layer.named_buffers(recurse=False)).keys() & constants.keys():
            setattr(layer, name, constants[name].clone())  # Layer rounded it to the default type.
        if forth and forth.convolution:
            self._old_keys.note(len(self._modules), is_convolution=True)
        if not is_apart:
            self._old_keys.note(len(self._modules))
        self._modules.append(layer)
        self.synapses = self._delay = self._norm = None

    def _add(self, module: torch.nn.Module) -> None:
        self._old_keys.note(len(self._modules))
        self._modules.append(module)


def _copy_norm(source: Any, norm: Any, bias: Tensor | None) -> None:
    """A `bias` before a norm only moves the mean that it takes off, and in training has no gradient."""
    norm.eps, norm.momentum = source.eps, source.momentum
    for name in "weight", "bias":
        if getattr(source, name) is None:
            getattr(norm, name).requires_grad_(False)
        else:
            setattr(norm, name, parameter(getattr(source, name)))
    for name, buffer in source.named_buffers():
        setattr(norm, name, buffer.clone())
    if bias is not None:
        norm.running_mean -= bias.detach()
