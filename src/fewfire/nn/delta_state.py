"""States that read as torch's `h` or `(h, c)`, and also carry what a Delta layer must remember."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from fewfire.nn.base import State


class PairState(tuple[Tensor, Tensor]):
    """`(h, c)`, with the held values in `memory`."""

    memory: State

    def __reduce__(self) -> tuple[Any, ...]:
        return join, (tuple(self), self.memory)


class SingleState(Tensor):
    """`h`, with the held values in `memory`. Any operation on it gives a plain tensor."""

    memory: State
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return join, split(self)

    def __deepcopy__(self, memo: Any) -> Any:
        return _pytree.tree_map(lambda tensor: tensor.__deepcopy__(memo), self)


def join(hidden: tuple[Tensor, ...], memory: State) -> PairState | SingleState:
    state = PairState(hidden) if len(hidden) == 2 else hidden[0].as_subclass(SingleState)
    state.memory = memory
    return state


def split(state: Any) -> tuple[tuple[Tensor, ...], State]:
    """The hidden tensors, and the memory, which is empty for a plain state."""
    if isinstance(state, SingleState):
        return (state.as_subclass(Tensor),), state.memory
    return tuple(state) if isinstance(state, tuple | list) else (state,), getattr(state, "memory", {})


def _unflatten(parts: Any, _: None) -> Any:
    hidden, memory = parts
    # Mapping a tree to shapes or flags leaves nothing to subclass.
    return join(hidden, memory) if len(hidden) == 2 or isinstance(hidden[0], Tensor) else (hidden, memory)


for _kind in (PairState, SingleState):
    _pytree.register_pytree_node(
        _kind,
        lambda state: (list(split(state)), None),
        _unflatten,
        serialized_type_name=f"fewfire.{_kind.__name__}",
    )
