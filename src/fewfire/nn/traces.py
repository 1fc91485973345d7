"""What `trace` shares among the kinds of layer."""

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fewfire._torch import forward_pre_hooks, pytree


class Traces(dict[str, Any]):
    """One module's traces by name, as a `Sequential` gives them. What the module returned is `output`."""

    def __init__(self, traces: Mapping[str, Any], output: Any) -> None:
        super().__init__(traces)
        self.output = output


def run_weight_hooks(module: torch.nn.Module, x: Any) -> None:
    """A trace runs no hooks, but without these the weights would be the last call's."""
    for hook in forward_pre_hooks(module):
        if isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm):
            hook(module, (x,))


def probes_for(names: Iterable[str], like: Any, width: int) -> dict[str, Tensor]:
    """Zeros with the steps and samples of `like`, to which the engine sends each variable's gradient."""
    if not torch.is_grad_enabled():
        raise RuntimeError("trace(gradients=True) needs a backward pass, so call it outside torch.no_grad()")
    shape = *like.shape[:2], width
    return {
        name: torch.zeros(shape, dtype=like.dtype, device=like.device, requires_grad=True) for name in names
    }


def deliver(probes: Mapping[str, Tensor], traces: Mapping[str, Tensor]) -> None:
    """After each backward pass, a trace's `grad` will be its probe's."""
    for name, probe in probes.items():
        # The trace's graph holds the probe, so a strong reference would keep both alive for ever.
        probe.register_post_accumulate_grad_hook(functools.partial(_hand_over, weakref.ref(traces[name])))


def _hand_over(reference: weakref.ref[Tensor], probe: Tensor) -> None:
    if (trace := reference()) is not None:
        trace.grad = probe.grad


pytree.register_pytree_node(
    Traces,
    lambda traces: ([dict(traces), traces.output], None),
    lambda parts, _: Traces(*parts),
    serialized_type_name="fewfire.Traces",
)
