"""Records the operators that a cell and its autograd backward dispatch."""

from typing import Any

import torch
from torch import Tensor

from fewfire._torch import DispatchMode
from fewfire.engine.tracing.graph import Graph, Slot
from fewfire.engine.tracing.operators import DTYPES, FILLS, OPERATORS
from fewfire.engine.tracing.value import Value


class UnsupportedOperator(NotImplementedError):
    """A cell did something that the fast backends cannot compile."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"a fast backend cannot compile this cell: {what}. Rewrite it with the elementwise operators "
            'that docs/reference/cell-protocol.md lists, or run it under fewfire.backend("reference")'
        )


class Recorder(DispatchMode):
    """Follows tiny real tensors by their storage, which the aliases that autograd makes all share."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self.graph, self._shape = Graph(), shape
        self._values: dict[int, tuple[Value, Tensor]] = {}  # The tensor is kept so that its address is too.

    def bind(self, tensor: Tensor, node: int) -> Tensor:
        self._values[tensor.untyped_storage().data_ptr()] = Value(self.graph, node), tensor
        return tensor

    def load(self, slot: Slot, requires_grad: bool = False) -> Tensor:
        shape = () if slot.kind == "scalar" else self._shape
        tensor = torch.full(shape, 0.5, dtype=torch.float32, requires_grad=requires_grad)
        return self.bind(tensor, self.graph.load(slot))

    def value(self, tensor: Tensor) -> Value:
        if (known := self._values.get(tensor.untyped_storage().data_ptr())) is None:
            raise UnsupportedOperator("it uses a tensor from outside; pass that to the layer as a constant")
        return known[0]

    def uniform(self, low: Tensor, high: Tensor, unit: Tensor, draw: int) -> Tensor:
        """Stands in for `cell_noise.uniform`."""
        value = self.value(low).op("uniform", self.value(high), self.value(unit), draw)
        return self.bind(torch.full_like(low, 0.5), value.node)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_")  # An in-place result rebinds its storage.
        if name == "_local_scalar_dense":
            raise UnsupportedOperator("it reads a tensor as a Python value (item, if, math); use torch.where")
        if name == "empty_like":  # Autograd's formulas fill these in place.
            func, name = torch.zeros_like, "zeros_like"
        if name not in OPERATORS and name not in FILLS:
            raise UnsupportedOperator(f"the operator {func} is not supported")
        result = func(*args, **kwargs)
        if name == "log_sigmoid_forward":  # Its second result serves only torch's own backward kernel.
            output = self.bind(result[0], self._lower(func, name, args, kwargs, result[0]))
            return output, self.bind(result[1], self.graph.const(0.0))
        if name in FILLS or (name == "lift_fresh" and result.numel() == 1):
            node = self.graph.const(result.flatten()[0].item())
        else:
            node = self._lower(func, name, args, kwargs, result)
        return self.bind(result, node)

    def _lower(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> int:
        if result.dtype not in DTYPES and result.dim() > 0:
            raise UnsupportedOperator(f"{func} gives {result.dtype}, and cells compute in float32 or bool")
        first, *rest = (self.value(arg) if isinstance(arg, Tensor) else arg for arg in args)
        if not isinstance(first, Value):
            first = Value(self.graph, self.graph.const(first))
        kwargs = {key: self.value(arg) if isinstance(arg, Tensor) else arg for key, arg in kwargs.items()}
        try:
            value = OPERATORS[name](first, *rest, **kwargs)
        except (NotImplementedError, TypeError) as error:
            raise UnsupportedOperator(f"this use of {func} is not supported: {error}") from None
        return (value.mask() if result.dtype == torch.bool else value.real()).node
