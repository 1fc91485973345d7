"""States that read as torch's `h` or `(h, c)`, and also carry what a Delta layer must remember."""

from typing import Any

import torch
from torch import Tensor

from fewfire._torch import plain_results, pytree

Memory = dict[str, Tensor]


class _Remembering:
    _memory: Memory
    _had_history: bool

    @property
    def memory(self) -> Memory:
        """The held values and counters. They lose their history when `h.detach_()` takes that of h."""
        h: Any = self if isinstance(self, Tensor) else self[0]  # type: ignore[index]
        if self._had_history and h.grad_fn is None:
            self._memory = {name: value.detach() for name, value in self._memory.items()}
            self._had_history = False
        return self._memory


class PairState(_Remembering, tuple[Tensor, Tensor]):
    """`(h, c)`, with the held values in `memory`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return join, (tuple(self), self.memory)


class SingleState(_Remembering, Tensor):
    """`h`, with the held values in `memory`. Any operation on it gives a plain tensor."""

    __torch_function__ = plain_results

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return join, split(self)

    def __deepcopy__(self, memo: Any) -> Any:
        return pytree.tree_map(lambda tensor: tensor.__deepcopy__(memo), self)


def join(hidden: tuple[Tensor, ...], memory: Memory) -> PairState | SingleState:
    state: Any = PairState(hidden) if len(hidden) == 2 else hidden[0].clone()
    if len(hidden) == 1:
        state.__class__ = SingleState  # `as_subclass` would make a view, which cannot be detached in place.
    state._memory, state._had_history = memory, getattr(hidden[0], "grad_fn", None) is not None
    return state


def split(state: Any) -> tuple[tuple[Tensor, ...], Memory]:
    """The hidden tensors, and the memory, which is empty for a plain state."""
    if isinstance(state, SingleState):
        return (state.as_subclass(Tensor),), state.memory
    return tuple(state) if isinstance(state, tuple | list) else (state,), getattr(state, "memory", {})


def _unflatten(parts: Any, _: None) -> Any:
    hidden, memory = parts
    # Mapping a tree to shapes or flags leaves nothing to subclass.
    return join(hidden, memory) if len(hidden) == 2 or isinstance(hidden[0], Tensor) else (hidden, memory)


torch.serialization.add_safe_globals([join])
for _kind in (PairState, SingleState):
    pytree.register_pytree_node(
        _kind,
        lambda state: (list(split(state)), None),
        _unflatten,
        serialized_type_name=f"fewfire.{_kind.__name__}",
    )
