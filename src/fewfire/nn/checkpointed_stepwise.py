"""Tests that the plain torch modules of a `Sequential` act on each step alone, as chunks need them to."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fewfire.checkpoint import random_state, set_random_state
from fewfire.nn.base import SequenceModule
from fewfire.nn.sequential import Sequential

_STEPS = 4
_ROUNDING = 0.02  # Of the largest output; enough for half precision.
_FLIPS = 0.01  # The share of outputs that may differ more, as they do where rounding crosses a threshold.


@contextlib.contextmanager
def checking_stepwise(model: torch.nn.Module) -> Iterator[None]:
    """Tests each such module when it first runs, which is when the shape of its input is known."""
    hooks: dict[torch.nn.Module, Any] = {}

    def check(name: str, module: torch.nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        hooks.pop(module).remove()
        if isinstance(output, Tensor) and output.numel() and not _is_stepwise(module, arguments[0]):
            raise ValueError(
                f"Checkpointed cannot run {type(module).__name__} {name!r}, whose output at one step depends "
                "on other steps. Make it a fewfire.nn.SequenceModule that carries them in its state"
            )

    names = {module: name for name, module in model.named_modules()}
    for module in _plain_modules(model):
        hooks[module] = module.register_forward_hook(functools.partial(check, names[module]))
    try:
        yield
    finally:
        for hook in hooks.values():
            hook.remove()


def _plain_modules(model: torch.nn.Module) -> set[torch.nn.Module]:
    found = set()
    for stack in model.modules():
        for module in stack if isinstance(stack, Sequential) else ():
            if not isinstance(module, SequenceModule):
                found.add(module)
            elif module.reduces_time:  # What follows sees no steps.
                break
    return found


@torch.no_grad()
def _is_stepwise(module: torch.nn.Module, like: Tensor) -> bool:
    x = like[torch.arange(_STEPS) % len(like)]
    if x.is_floating_point():  # The real input may be silent.
        x += torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    before = random_state(x.device)
    whole = module.forward(x.clone())
    pieces = torch.cat([module.forward(half.clone()) for half in x.chunk(2)])
    drew = not all(map(torch.equal, before, random_state(x.device)))
    set_random_state(before, x.device)
    if whole.shape != pieces.shape:
        return False
    whole, pieces = whole.float(), pieces.float()
    differing = (whole - pieces).abs() > _ROUNDING * whole.abs().max()
    return drew or bool(differing.float().mean() <= _FLIPS)
