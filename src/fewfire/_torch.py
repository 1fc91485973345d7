"""Every use that fewfire makes of torch's private names. tests/test_private_torch.py has a test for each.

None of these has a public equivalent. When a new torch moves one, this is the only module to change.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["BatchNorm", "NormBase", "pytree"]

# As the `__torch_function__` of a tensor's subclass, this makes its operations return plain tensors.
plain_results: Any = torch._C._disabled_torch_function_impl
# Whether the caller is inside `torch.func.grad`, `vmap` or one of their kin.
under_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
# A number for each backward pass, on whichever thread runs it, and -1 outside any.
backward_pass: Callable[[], int] = torch._C._current_graph_task_id


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Asking would import the compiler, which takes longer than a whole warm start.


def under_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_custom_forward() -> bool:
    """Whether this is the `forward` of an `autograd.Function`. Only there are both modes of autograd off."""
    return not (
        torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def under_tracer() -> bool:
    """Whether TorchScript is recording operators, or tensors are fakes with no memory."""
    return torch._C._is_tracing() or bool(torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE))


def is_implicit_zero(tensor: Tensor) -> bool:
    """Autograd gives some gradients as zeros that have no memory behind them."""
    return tensor._is_zerotensor()


def has_storage(tensor: Tensor) -> bool:
    """A batched gradient has none."""
    return torch._C._has_storage(tensor)


def version(tensor: Tensor) -> int:
    """Counts the changes made in place."""
    return 0 if tensor.is_inference() else tensor._version


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_global_hooks(backward: bool) -> bool:
    """Whether forward hooks, or also `backward` ones, are registered for all modules at once."""
    kinds = ["forward", "forward_pre", *(["backward", "backward_pre"] if backward else [])]
    return any(getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds)


def forward_pre_hooks(module: Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def has_forward_hooks(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_backward_hooks(module: Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def is_hooked(module: Module) -> bool:
    """Whether calling the module does anything but run the `forward` of its class."""
    return (
        has_forward_hooks(module)
        or has_backward_hooks(module)
        or has_global_hooks(backward=True)
        or type(module).__call__ is not Module.__call__
        or "forward" in vars(module)
    )


def children(module: Module) -> dict[str, Any]:
    """Unlike `named_children`, this names a module each time that it appears."""
    return module._modules


def own_parameters(module: Module) -> dict[str, Any]:
    """The module's own table, in which a parameter can be swapped for a plain tensor."""
    return module._parameters
