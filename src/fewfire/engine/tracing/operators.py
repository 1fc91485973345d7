"""Torch's elementwise operators in terms of the graph's few."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from fewfire.engine.tracing.graph import Graph


class Value:
    """A node with arithmetic on it. Masks and floats convert into each other as tensors do."""

    def __init__(self, graph: Graph, node: int) -> None:
        self.graph, self.node = graph, node

    @property
    def is_mask(self) -> bool:
        return self.graph.nodes[self.node].is_mask

    def lift(self, other: Any) -> Value:
        return other if isinstance(other, Value) else Value(self.graph, self.graph.const(other))

    def real(self) -> Value:
        return self.where(1.0, 0.0) if self.is_mask else self

    def mask(self) -> Value:
        return self if self.is_mask else ~self.op("eq", 0.0)

    def op(self, name: str, *others: Any) -> Value:
        operands = [self, *map(self.lift, others)]
        nodes = [(each.mask() if name in ("and", "or", "not") else each.real()).node for each in operands]
        return Value(self.graph, self.graph.apply(name, *nodes))

    def where(self, yes: Any, no: Any) -> Value:
        nodes = self.mask().node, self.lift(yes).real().node, self.lift(no).real().node
        return Value(self.graph, self.graph.apply("where", *nodes))

    def isnan(self) -> Value:
        return ~self.op("eq", self)

    def __add__(self, other: Any) -> Value:
        return self.op("add", other)

    def __sub__(self, other: Any) -> Value:
        return self.op("sub", other)

    def __mul__(self, other: Any) -> Value:
        return self.op("mul", other)

    def __truediv__(self, other: Any) -> Value:
        return self.op("div", other)

    def __rsub__(self, other: Any) -> Value:
        return self.lift(other) - self

    def __rtruediv__(self, other: Any) -> Value:
        return self.lift(other) / self

    def __lt__(self, other: Any) -> Value:
        return self.op("lt", other)

    def __le__(self, other: Any) -> Value:
        return self.op("le", other)

    def __gt__(self, other: Any) -> Value:
        return self.lift(other).op("lt", self)

    def __ge__(self, other: Any) -> Value:
        return self.lift(other).op("le", self)

    def __and__(self, other: Any) -> Value:
        return self.op("and", other)

    def __or__(self, other: Any) -> Value:
        return self.op("or", other)

    def __invert__(self) -> Value:
        return self.op("not")


def _power(x: Value, exponent: Any) -> Value:
    if isinstance(exponent, Value) or exponent * 2 != int(exponent * 2) or abs(exponent) > 16:
        raise NotImplementedError("its exponent must be written out, as a multiple of 0.5 up to 16")
    if exponent < 0:
        return 1 / _power(x, -exponent)
    result = x.op("sqrt") if exponent % 1 else x.lift(1.0)
    for _ in range(int(exponent)):
        result = result * x
    return result


def _divide(x: Value, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise NotImplementedError("it takes no rounding_mode")
    return x / y


def _maximum(x: Value, y: Any) -> Value:
    return ((x > y) | x.isnan()).where(x, y)


def _minimum(x: Value, y: Any) -> Value:
    return ((x < y) | x.isnan()).where(x, y)


def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _log1p(x: Value) -> Value:
    # Dividing by the part of x that survived the addition restores the bits that it lost.
    kept = (x + 1) - 1
    return (kept.op("eq", 0.0) | kept.op("eq", math.inf)).where(x, (x + 1).op("log") * (x / kept))


def _silu_backward(grad: Value, x: Value) -> Value:
    sigmoid = x.op("sigmoid")
    return grad * sigmoid * (x * (1 - sigmoid) + 1)


def _unary(name: str) -> Callable[[Value], Value]:
    return lambda x: x.op(name)


# The first argument is always a Value. The recorder converts each result to its tensor's type.
OPERATORS: dict[str, Callable[..., Value]] = {
    **{name: _unary(name) for name in ("neg", "abs", "sqrt", "floor", "exp", "log", "tanh", "sigmoid")},
    **dict.fromkeys(("clone", "_to_copy", "detach", "alias", "expand", "lift_fresh"), lambda x, *_, **__: x),
    **dict.fromkeys(("logical_and", "bitwise_and"), Value.__and__),
    **dict.fromkeys(("logical_or", "bitwise_or"), Value.__or__),
    **dict.fromkeys(("logical_not", "bitwise_not"), Value.__invert__),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda x, y: (x | y) & ~(x & y)),
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0).where(1.0, (x < 0).where(-1.0, 0.0))),
    **dict.fromkeys(("maximum", "clamp_min"), _maximum),
    **dict.fromkeys(("minimum", "clamp_max"), _minimum),
    "add": lambda x, y, alpha=1: x + x.lift(y) * alpha,
    "sub": lambda x, y, alpha=1: x - x.lift(y) * alpha,
    "rsub": lambda x, y, alpha=1: x.lift(y) - x * alpha,
    "mul": Value.__mul__,
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.op("sqrt"),
    "pow": _power,
    "log1p": _log1p,
    "lerp": lambda x, y, weight: x + (y - x) * weight,
    "addcmul": lambda x, y, z, value=1: x + y * value * z,
    "lt": Value.__lt__,
    "le": Value.__le__,
    "gt": Value.__gt__,
    "ge": Value.__ge__,
    "eq": lambda x, y: x.op("eq", y),
    "ne": lambda x, y: ~x.op("eq", y),
    "isnan": Value.isnan,
    "where": Value.where,
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "fill": Value.lift,
    "copy": lambda _, source, *__: source,
    "clamp": _clamp,
    "relu": lambda x: (x < 0).where(0.0, x),
    "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "silu": lambda x: x * x.op("sigmoid"),
    "softplus": lambda x, beta=1, limit=20: (x * beta > limit).where(x, _log1p((x * beta).op("exp")) / beta),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "threshold_backward": lambda grad, x, threshold: (x <= threshold).where(0.0, grad),
    "leaky_relu_backward": lambda grad, x, slope, _: (x > 0).where(grad, grad * slope),
    "hardtanh_backward": lambda grad, x, low, high: ((x <= low) | (x >= high)).where(0.0, grad),
    "silu_backward": _silu_backward,
    "softplus_backward": lambda grad, x, beta, limit: (x * beta > limit).where(
        grad, grad * (x * beta).op("sigmoid")
    ),
}

# These fill a tensor with one number, which is read from their result.
FILLS = {"zeros", "ones", "full", "scalar_tensor"} | {
    name for kind in ("zeros", "ones", "full") for name in (f"{kind}_like", f"new_{kind}")
}

DTYPES = (torch.float32, torch.bool)
