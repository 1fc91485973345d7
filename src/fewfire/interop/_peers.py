"""What converting any library of torch modules has in common."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import nn

from fewfire._torch import BatchNorm
from fewfire.interop._chain import Chain, check_unaltered, refusing
from fewfire.nn import Sequential

_SPATIAL = (
    *(nn.Conv1d, nn.Conv2d, nn.AvgPool1d, nn.AvgPool2d, nn.MaxPool1d, nn.MaxPool2d),
    *(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d),
)
_CONTAINERS = ("SeqToANNContainer", "MultiStepContainer", "StepModeContainer")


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
    weights = (weight for module in stack for weight in module.parameters() if weight.dim() > 1)
    chain = Chain(shape, next(weights, torch.empty(0)).detach())
    seen: set[int] = set()
    for index, module in enumerate(stack):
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
            else:
                _stateless(chain, module, f"{library}'s {', '.join(neurons)}")
    return chain.finish().train(stack[0].training)


def comes_from(value: object, library: str) -> bool:
    """Whether the library itself defines this object's class. A user's subclass may do anything."""
    return type(value).__module__.partition(".")[0] == library


def _is(module: nn.Module, kinds: tuple[type, ...]) -> bool:
    """Whether it is one of these torch classes, or SpikingJelly's twin of one."""
    twin = comes_from(module, "spikingjelly") and isinstance(module, kinds)
    return type(module) in kinds or (twin and type(module).__name__ in [kind.__name__ for kind in kinds])


def _unnested(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for module in modules:
        container = comes_from(module, "spikingjelly") and type(module).__name__ in _CONTAINERS
        if container or type(module) in (nn.Sequential, nn.ModuleList, list, tuple):
            _check_container(module)
            yield from _unnested(module)  # type: ignore[arg-type]
        elif isinstance(module, nn.Module):
            yield module
        else:
            raise TypeError(f"expected torch modules, got {type(module).__name__}")


def _check_container(container: object) -> None:
    """A container leaves no trace in the copy, so it must do nothing but call its modules in order."""
    if not isinstance(container, nn.Module):
        return
    name = type(container).__name__
    folds_time = name == "SeqToANNContainer" or (
        getattr(container, "step_mode", "s") == "m" and not getattr(container, "stateful", True)
    )
    with refusing(f"convert the enclosing {name}"):
        check_unaltered(container, backward=True)
        if folds_time and any(hasattr(part, "v_threshold") for part in container.modules()):
            raise ValueError("it runs all steps as one batch, so its neurons do not integrate; move them out")


def _stateless(chain: Chain, module: nn.Module, known: str) -> None:
    if isinstance(module, nn.Linear) and _is(module, (nn.Linear,)):
        chain.linear(module.weight, module.bias)
    elif isinstance(module, nn.Flatten) and _is(module, (nn.Flatten,)) and module.start_dim != 0:
        chain.flatten(*(dim - (dim > 0) for dim in (module.start_dim, module.end_dim)))
    elif type(module) is nn.Dropout:
        chain.elementwise(nn.Dropout(module.p))
    elif _is(module, _SPATIAL):
        module = copy.deepcopy(module)
        if hasattr(module, "step_mode"):
            module.step_mode = "s"  # type: ignore[assignment]
        chain.spatial(module)
    elif isinstance(module, BatchNorm):
        raise ValueError("fold it into the layer before it, with torch.nn.utils.fusion")
    elif next(module.children(), None) is not None and not hasattr(module, "surrogate_function"):
        names = ", ".join(f"net.{name}" for name, _ in module.named_children())
        raise ValueError(
            f"only its forward knows how it is wired; pass its modules in the order they run: {names}"
        )
    elif type(module) is not nn.Identity:
        raise ValueError(
            f"only {known} and torch's Linear, Flatten, Dropout, convolutions and pools are matched"
        )
