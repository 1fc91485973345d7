"""What converting any library of torch modules has in common."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fewfire.interop._chain import Chain, check_unaltered, refusing
from fewfire.interop._modules import HeldDropout, SumPool2d, Vote
from fewfire.nn import AvgPool2d, MaxPool2d, Sequential

_SPATIAL = (
    *(nn.Conv1d, nn.Conv2d, nn.AvgPool1d, nn.AvgPool2d, nn.MaxPool1d, nn.MaxPool2d),
    *(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d),
)
_CONTAINERS = ("SeqToANNContainer", "MultiStepContainer", "StepModeContainer")
_NETWORKS = "spikingjelly.activation_based.model.parametric_lif_net"  # Each of them only calls its conv_fc.


def convert(
    modules: Iterable[nn.Module],
    shape: Sequence[int] | None,
    library: str,
    neurons: dict[str, Callable[[Chain, nn.Module], None]],
) -> Sequential:
    """`neurons` has a converter for each class of `library` that we can match."""
    stack = list(_unnested(modules))
    if not stack:
        raise ValueError("expected at least one module")
    weights = (weight for module, _ in stack for weight in module.parameters() if weight.dim() > 1)
    chain = Chain(shape, next(weights, torch.empty(0)).detach())
    seen: set[int] = set()
    for index, (module, sees_all_steps) in enumerate(stack):
        name = type(module).__name__
        is_neuron = name in neurons and comes_from(module, library)
        with refusing(f"convert module {index}, {name}"):
            for part in module.modules():
                check_unaltered(part, backward=True)
            owned = {id(each) for each in module.parameters()} | ({id(module)} if is_neuron else set())
            if owned & seen:
                raise ValueError("it shares parameters or state with an earlier module")
            seen |= owned
            if is_neuron:
                neurons[name](chain, module)
            elif _is(module, (nn.BatchNorm1d, nn.BatchNorm2d)):
                _norm(chain, module, sees_all_steps or getattr(module, "step_mode", "s") == "m")
            else:
                _stateless(chain, module, f"{library}'s {', '.join(neurons)}")
    return chain.finish(stack[0][0].training)


def comes_from(value: object, library: str) -> bool:
    """Whether the library itself defines this object's class. A user's subclass may do anything."""
    return type(value).__module__.partition(".")[0] == library


def _is(module: nn.Module, kinds: tuple[type, ...]) -> bool:
    """Whether it is one of these torch classes, or SpikingJelly's twin of one."""
    twin = comes_from(module, "spikingjelly") and isinstance(module, kinds)
    return type(module) in kinds or (twin and type(module).__name__ in [kind.__name__ for kind in kinds])


def _unnested(modules: Iterable[Any], folded: bool = False) -> Iterator[tuple[nn.Module, bool]]:
    """Each module, and whether a container gives it all steps as one batch."""
    for module in modules:
        container = comes_from(module, "spikingjelly") and type(module).__name__ in _CONTAINERS
        if container or type(module) in (nn.Sequential, nn.ModuleList, list, tuple):
            yield from _unnested(module, _check_container(module) or folded)
        elif type(module).__module__ == _NETWORKS:
            _check_container(module)
            yield from _unnested([module.conv_fc], folded)
        elif isinstance(module, nn.Module):
            yield module, folded
        else:
            raise TypeError(f"expected torch modules, got {type(module).__name__}")


def _check_container(container: object) -> bool:
    """A container leaves no trace in the copy, so it must do nothing but call its modules in order.

    Returns whether it runs all steps as one batch.
    """
    if not isinstance(container, nn.Module):
        return False
    name = type(container).__name__
    folds_time = name == "SeqToANNContainer" or (
        getattr(container, "step_mode", "s") == "m" and not getattr(container, "stateful", True)
    )
    with refusing(f"convert the enclosing {name}"):
        check_unaltered(container, backward=True)
        if folds_time and any(hasattr(part, "v_threshold") for part in container.modules()):
            raise ValueError("it runs all steps as one batch, so its neurons do not integrate; move them out")
    return folds_time


def _norm(chain: Chain, norm: Any, sees_all_steps: bool) -> None:
    if norm.running_mean is None:
        raise ValueError(
            "it keeps no running statistics, so even in evaluation a sample depends on its batch"
        )
    chain.normalise(norm)
    if norm.training and not sees_all_steps:
        warnings.warn(
            f"a {type(norm).__name__} that is called step by step takes its statistics from each step, and "
            "its copy takes them from all steps at once. So the two are equal in evaluation only; convert "
            "after eval() to silence this",
            stacklevel=4,
        )


def _stateless(chain: Chain, module: Any, known: str) -> None:
    own = type(module).__name__ if comes_from(module, "spikingjelly") else ""
    if _is(module, (nn.Linear,)):
        chain.linear(module.weight, module.bias)
    elif _is(module, (nn.Conv1d, nn.Conv2d)) and module.padding_mode == "zeros":
        chain.convolve(module.weight, module.bias, **geometry(module))
    elif _is(module, (nn.Flatten,)) and module.start_dim != 0:
        chain.flatten(*(dim - (dim > 0) for dim in (module.start_dim, module.end_dim)))
    elif type(module) is nn.Dropout:
        chain.append(nn.Dropout(module.p))
    elif own in ("Dropout", "Dropout2d"):
        if own == "Dropout2d" and len(chain.shape) != 3:
            raise ValueError(f"it does not fit inputs of shape {chain.shape}")
        chain.append(HeldDropout(module.p, chain.shape[0] if own == "Dropout2d" else None))
    elif own == "VotingLayer":
        if len(chain.shape) != 1:
            raise ValueError(f"it does not fit inputs of shape {chain.shape}")
        chain.append(vote := Vote(chain.shape[0], module.voting_size), (vote.out_features,))
    elif _is(module, _SPATIAL):
        module = copy.deepcopy(module)
        if hasattr(module, "step_mode"):
            module.step_mode = "s"
        add_spatial(chain, module)
    elif next(module.children(), None) is not None and not hasattr(module, "surrogate_function"):
        names = ", ".join(f"net.{name}" for name, _ in module.named_children())
        raise ValueError(
            f"only its forward knows how it is wired; pass its modules in the order they run: {names}"
        )
    elif type(module) is not nn.Identity:
        raise ValueError(
            f"only {known} and Linear, Flatten, Dropout, 1-D and 2-D convolutions, batch norms and pools "
            "are matched"
        )


def geometry(convolution: Any) -> dict[str, Any]:
    return {name: getattr(convolution, name) for name in ("stride", "padding", "dilation", "groups")}


def add_spatial(chain: Chain, module: Any) -> None:
    """As a pool of ours, which keeps events sparse, where one does the same."""
    kind: Any = None
    if isinstance(module, nn.MaxPool2d) and not module.return_indices:
        kind = MaxPool2d if module.dilation in (1, (1, 1)) else None
    elif isinstance(module, nn.AvgPool2d) and (module.count_include_pad or module.padding in (0, (0, 0))):
        kind = {None: AvgPool2d, 1: SumPool2d}.get(module.divisor_override)
    if kind is None or module.ceil_mode or len(chain.shape) != 3:
        chain.spatial(module)
        return
    pool = kind(chain.shape, module.kernel_size, module.stride, module.padding)
    chain.append(pool, pool.out_shape)
