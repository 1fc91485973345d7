"""Lets a sparse value stand wherever torch or NumPy expects a tensor."""

import numbers
import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fewfire._eager import eager
from fewfire._torch import pytree

# These read only the shape, type and device, so they need no dense copy.
_DESCRIPTIVE = re.compile(
    "size|dim|ndim|ndimension|numel|nelement|element_size|itemsize|layout|get_device"
    "|is_(floating_point|complex|cpu|cuda|mps|meta|sparse|nested|quantized)|new_(empty|zeros|ones|full|tensor)"
)
# On a dense copy that is dropped at once, these would do nothing, in silence.
_NEED_ONE_TENSOR = frozenset({"grad", "retain_grad", "register_hook", "data_ptr", "is_leaf"})
_ALIASES = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub", "negative": "neg"}
_ALIASES |= {"concat": "cat", "concatenate": "cat"}
_OPERATORS = "add sub mul truediv floordiv mod pow matmul"


class TensorLike:
    """Gives every tensor operation the value and gradient that it has on `to_dense()`.

    `_SPARSE` holds the operations that can do better, by torch's name for them. Each takes the arguments of
    its namesake, and returns NotImplemented for those that need the dense tensor after all.
    """

    _SPARSE: ClassVar[dict[str, Callable[..., Any]]]
    __array_priority__ = 1000  # As a tensor's, so that NumPy leaves `array + x` to us.

    def to_dense(self) -> Tensor:
        raise NotImplementedError

    def _outline(self) -> Tensor:
        """A tensor of the same shape, type and device that takes no memory."""
        raise NotImplementedError

    @classmethod
    @eager
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls._apply(getattr(function, "__name__", ""), function, *args, **(kwargs or {}))

    @classmethod
    def _apply(cls, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(kwargs.get("out"), cls) or (_is_in_place(name) and args and isinstance(args[0], cls)):
            raise TypeError(_needs_a_tensor(cls, name))
        sparse = cls._SPARSE.get(_ALIASES.get(name, name))
        if sparse is not None and (result := sparse(*args, **kwargs)) is not NotImplemented:
            return result
        args, kwargs = pytree.tree_map_only(
            cls, cls.to_dense, (args, kwargs), is_leaf=lambda node: isinstance(node, cls)
        )
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name in _NEED_ONE_TENSOR or _is_in_place(name):
            raise AttributeError(_needs_a_tensor(type(self), name))
        if _DESCRIPTIVE.fullmatch(name):
            return getattr(self._outline(), name)
        if not callable(method := getattr(Tensor, name)):
            return getattr(self.to_dense(), name)
        return lambda *args, **kwargs: self.__torch_function__(method, (), (self, *args), kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(f"{type(self).__name__} cannot become an array without a copy")
        return np.asarray(self.to_dense(), dtype)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.to_dense())

    def __neg__(self) -> Any:
        return self.neg()

    def __abs__(self) -> Any:
        return self.abs()

    def __pos__(self) -> Any:
        return self


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _needs_a_tensor(kind: type, name: str) -> str:
    return (
        f"{kind.__name__} are immutable and hold no dense tensor for {name} to act on; "
        f"take x = x.to_dense() first, and go on with that"
    )


def _operator(special: str, sparse_name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: TensorLike, other: Any) -> Any:
        if not isinstance(other, TensorLike | Tensor | numbers.Number | np.ndarray):
            return NotImplemented
        sparse = self._SPARSE.get(sparse_name)
        if (
            sparse
            and (result := sparse(*(other, self) if reflected else (self, other))) is not NotImplemented
        ):
            return result
        return getattr(self.to_dense(), special)(other.to_dense() if isinstance(other, TensorLike) else other)

    return eager(method)


for _name in _OPERATORS.split():
    setattr(TensorLike, f"__{_name}__", _operator(f"__{_name}__", _name.removeprefix("true")))
    setattr(TensorLike, f"__r{_name}__", _operator(f"__r{_name}__", _name.removeprefix("true"), True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):  # Set after the class is made, so it keeps its hash.
    setattr(TensorLike, f"__{_name}__", _operator(f"__{_name}__", _name))
