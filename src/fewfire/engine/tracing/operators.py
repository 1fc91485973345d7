"""Torch's elementwise operators in terms of the graph's few."""

import math
from collections.abc import Callable

import torch

from fewfire.engine.tracing import functions as f
from fewfire.engine.tracing.value import Value

_PRIMITIVES = "neg", "abs", "sqrt", "floor", "exp", "log", "sin", "cos", "tanh", "sigmoid"
_COMPOSED = (
    "trunc fmod remainder log1p expm1 sinh asinh atan atan2 erf clamp nan_to_num softplus logit "
    "logit_backward gelu gelu_backward elu elu_backward silu_backward mish_backward"
)


def _unary(name: str) -> Callable[[Value], Value]:
    return lambda x: x.op(name)


# The first argument is always a Value. The recorder converts each result to its tensor's type.
OPERATORS: dict[str, Callable[..., Value]] = {
    **{name: _unary(name) for name in _PRIMITIVES},
    **{name: getattr(f, name) for name in _COMPOSED.split()},
    **dict.fromkeys(("clone", "_to_copy", "detach", "alias", "expand", "lift_fresh"), lambda x, *_, **__: x),
    **dict.fromkeys(("logical_and", "bitwise_and"), Value.__and__),
    **dict.fromkeys(("logical_or", "bitwise_or"), Value.__or__),
    **dict.fromkeys(("logical_not", "bitwise_not"), Value.__invert__),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda x, y: (x | y) & ~(x & y)),
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0).where(1.0, (x < 0).where(-1.0, 0.0))),
    **dict.fromkeys(("maximum", "clamp_min"), f.maximum),
    **dict.fromkeys(("minimum", "clamp_max"), f.minimum),
    "add": lambda x, y, alpha=1: x + x.lift(y) * alpha,
    "sub": lambda x, y, alpha=1: x - x.lift(y) * alpha,
    "rsub": lambda x, y, alpha=1: x.lift(y) - x * alpha,
    "mul": Value.__mul__,
    "div": f.divide,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.op("sqrt"),
    "pow": f.power,
    "floor_divide": lambda x, y: f.divide(x, y, "floor"),
    "ceil": lambda x: -(-x).op("floor"),
    "round": f.round_to_even,
    "frac": lambda x: x - f.trunc(x),
    "exp2": lambda x: (x * math.log(2)).op("exp"),
    "log2": lambda x: x.op("log") / math.log(2),
    "log10": lambda x: x.op("log") / math.log(10),
    "logaddexp": lambda x, y: f.maximum(x, y) + f.log1p(x.equals(y).where(0.0, -abs(x - y)).op("exp")),
    "tan": lambda x: x.op("sin") / x.op("cos"),
    "asin": lambda x: f.atan2(x, f.other_leg(x)),
    "acos": lambda x: f.atan2(f.other_leg(x), x),
    "cosh": lambda x: (x.op("exp") + (-x).op("exp")) * 0.5,
    "atanh": lambda x: (f.log1p(x) - f.log1p(-x)) * 0.5,
    "erfc": lambda x: 1 - f.erf(x),
    "hypot": lambda x, y: (x * x + y * y).op("sqrt"),
    "heaviside": lambda x, at_zero: x.equals(0.0).where(at_zero, x > 0),
    "isinf": lambda x: abs(x).equals(math.inf),
    "addcdiv": lambda x, y, z, value=1: x + y * value / z,
    "lerp": lambda x, y, weight: x + (y - x) * weight,
    "addcmul": lambda x, y, z, value=1: x + y * value * z,
    "lt": Value.__lt__,
    "le": Value.__le__,
    "gt": Value.__gt__,
    "ge": Value.__ge__,
    "eq": Value.equals,
    "ne": lambda x, y: ~x.equals(y),
    "isnan": Value.isnan,
    "where": Value.where,
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "fill": Value.lift,
    "copy": lambda _, source, *__: source,
    "relu": lambda x: (x < 0).where(0.0, x),
    "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),
    "hardtanh": lambda x, low=-1, high=1: f.clamp(x, low, high),
    "silu": lambda x: x * x.op("sigmoid"),
    "mish": lambda x: x * f.softplus(x).op("tanh"),
    "celu": lambda x, alpha=1: f.elu(x, alpha, 1, 1 / alpha),
    "hardsigmoid": lambda x: f.clamp(x + 3, 0.0, 6.0) / 6,
    "hardswish": lambda x: x * f.clamp(x + 3, 0.0, 6.0) / 6,
    "softshrink": lambda x, size=0.5: x - f.clamp(x, -size, size),
    "hardshrink": lambda x, size=0.5: (abs(x) <= size).where(0.0, x),
    "threshold": lambda x, threshold, value: (x <= threshold).where(value, x),
    "log_sigmoid_forward": lambda x: f.minimum(x, 0.0) - f.log1p((-abs(x)).op("exp")),
    "log_sigmoid_backward": lambda grad, x, _: grad * (-x).op("sigmoid"),
    "hardsigmoid_backward": lambda grad, x: (abs(x) < 3).where(grad / 6, 0.0),
    "hardswish_backward": lambda grad, x: (x <= -3).where(0.0, (x < 3).where(grad * (x / 3 + 0.5), grad)),
    **dict.fromkeys(
        ("softshrink_backward", "hardshrink_backward"),
        lambda grad, x, size: (abs(x) <= size).where(0.0, grad),
    ),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "threshold_backward": lambda grad, x, threshold: (x <= threshold).where(0.0, grad),
    "leaky_relu_backward": lambda grad, x, slope, _: (x > 0).where(grad, grad * slope),
    "hardtanh_backward": lambda grad, x, low, high: ((x <= low) | (x >= high)).where(0.0, grad),
    "softplus_backward": lambda grad, x, beta, limit: (x * beta > limit).where(
        grad, grad * (x * beta).op("sigmoid")
    ),
}

# These fill a tensor with one number, which is read from their result.
FILLS = {"zeros", "ones", "full", "scalar_tensor"} | {
    name for kind in ("zeros", "ones", "full") for name in (f"{kind}_like", f"new_{kind}")
}

DTYPES = (torch.float32, torch.bool)
