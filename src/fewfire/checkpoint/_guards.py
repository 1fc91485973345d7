"""Turns each way in which recomputation could give a wrong gradient into an error."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fewfire._torch import BatchNorm, NormBase, pytree, version


def check_acts_in_order(module: torch.nn.Module) -> None:
    """Refuses the known modules for which a sequence in pieces differs from the whole."""
    for name, part in module.named_modules():
        who = f"{type(part).__name__} {name!r}" if name else type(part).__name__
        if getattr(part, "bidirectional", False):
            raise ValueError(
                f"Checkpointed cannot run the bidirectional {who}: its steps depend on later ones"
            )
        by_batch = isinstance(part, BatchNorm) and (part.training or part.running_mean is None)
        if by_batch or (isinstance(part, NormBase) and part.training and part.track_running_stats):
            raise ValueError(
                f"Checkpointed cannot run {who}, which would take its statistics from each chunk. "
                "Use LayerNorm, or freeze its running statistics with eval()"
            )


def check_same_state(recomputed: Any, original: Any, start: int, stop: int) -> None:
    new, old = pytree.tree_leaves(recomputed), pytree.tree_leaves(original)
    if len(new) != len(old) or not all(map(_agree, new, old)):
        raise RuntimeError(
            f"Checkpointed recomputed steps {start}:{stop} and reached a different state this time, "
            "so the gradient would be wrong. The model and its input must repeat themselves: keep what "
            "changes in the state, draw random numbers from torch's default generator, and change no "
            "setting before backward()"
        )


def _agree(new: Any, old: Any) -> bool:
    if not isinstance(new, Tensor) or not isinstance(old, Tensor):
        return type(new) is type(old) and (new == old or new != new)
    if new.shape != old.shape or new.dtype != old.dtype:
        return False
    if torch.equal(new, old):
        return True
    if not (new.is_floating_point() or new.is_complex()):
        return False
    # Some GPU operators add in no fixed order, so half of the digits must do.
    tolerance = torch.finfo(new.dtype).eps ** 0.5
    return torch.allclose(new, old, rtol=tolerance, atol=tolerance, equal_nan=True)


def check_reaches_only(roots: Iterable[Any], known: Iterable[Any]) -> None:
    """A tensor that is not an input of the autograd node cannot be given its gradient."""
    allowed = {id(each) for each in known}
    for node in graph_nodes(roots):
        if not node.next_functions and hasattr(node, "variable") and id(node.variable) not in allowed:
            raise ValueError(
                f"Checkpointed found a tensor of shape {list(node.variable.shape)} that requires grad, but "
                "is not the input, the state, or a parameter of the model or of a loss that is a module. "
                "Make it one of those, or detach it"
            )


def graph_nodes(roots: Iterable[Any]) -> set[Any]:
    seen = {getattr(root, "grad_fn", None) for root in roots} - {None}
    waiting: list[Any] = list(seen)
    while waiting:
        for earlier, _ in waiting.pop().next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    return seen


class Unchanged:
    """Notices when one of some named tensors is changed in place."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._seen = {name: (t, version(t)) for name, t in tensors.items() if isinstance(t, Tensor)}

    def check(self) -> None:
        for name, (tensor, seen) in self._seen.items():
            if version(tensor) != seen:
                raise RuntimeError(
                    f"Checkpointed needs {name} to recompute, but it was modified by an inplace operation "
                    "after the forward pass. Call backward() before the optimizer's step"
                )
