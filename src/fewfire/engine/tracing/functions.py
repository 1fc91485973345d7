"""Elementwise functions composed of the graph's few, so that every backend has them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from fewfire.engine.tracing.value import Value

_LONGEST_PRODUCT = 16  # Higher powers go through a logarithm.


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    return functools.reduce(lambda total, c: total * x + c, coefficients[-2::-1], x.lift(coefficients[-1]))


def _with_sign_of(x: Value, size: Value) -> Value:
    return (x < 0).where(-size, size)


def maximum(x: Value, y: Any) -> Value:
    return ((x > y) | x.isnan()).where(x, y)


def minimum(x: Value, y: Any) -> Value:
    return ((x < y) | x.isnan()).where(x, y)


def clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def trunc(x: Value) -> Value:
    return _with_sign_of(x, abs(x).op("floor"))


def round_to_even(x: Value) -> Value:
    below = x.op("floor")
    odd = ~((below * 0.5).op("floor") * 2).equals(below)
    return ((x - below > 0.5) | ((x - below).equals(0.5) & odd)).where(below + 1, below)


def fmod(x: Value, y: Any) -> Value:
    size, period = abs(x), abs(x.lift(y))
    left = size - (size / period).op("floor") * period
    # The quotient and the product are rounded, so the result can land just outside [0, period).
    return _with_sign_of(x, (size < period).where(size, _wrapped(left, period)))


def _wrapped(x: Value, period: Value) -> Value:
    return (x < 0).where(x + period, (x >= period).where(x - period, x))


def remainder(x: Value, y: Any) -> Value:
    left, period = fmod(x, y), x.lift(y)
    return (((left < 0) & (period > 0)) | ((left > 0) & (period < 0))).where(left + period, left)


def divide(x: Value, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return round_to_even((x - remainder(x, y)) / y)
    return x / y if rounding_mode is None else trunc(x / y)


def power(x: Value, exponent: Any) -> Value:
    if isinstance(exponent, Value) or abs(exponent) > _LONGEST_PRODUCT or exponent * 2 % 1:
        y = x.lift(exponent)
        size = (y * abs(x).op("log")).op("exp")
        if_negative = (
            y.op("floor").equals(y).where((y * 0.5).op("floor").equals(y * 0.5).where(size, -size), math.nan)
        )
        return (y.equals(0.0) | x.equals(1.0)).where(1.0, (x < 0).where(if_negative, size))
    if exponent < 0:
        return 1 / power(x, -exponent)
    result = x.op("sqrt") if exponent % 1 else x.lift(1.0)
    for _ in range(int(exponent)):
        result = result * x
    return result


def log1p(x: Value) -> Value:
    # Dividing by the part of x that survived the addition restores the bits that it lost.
    kept = (x + 1) - 1
    return (kept.equals(0.0) | kept.equals(math.inf)).where(x, (x + 1).op("log") * (x / kept))


def expm1(x: Value) -> Value:
    half = (x * 0.5).op("tanh")  # Near zero, e^x - 1 would cancel.
    return (abs(x) < 0.5).where(half * 2 / (1 - half), x.op("exp") - 1)


def sinh(x: Value) -> Value:
    return (expm1(x) - expm1(-x)) * 0.5


def asinh(x: Value) -> Value:
    size = abs(x)
    small = log1p(size + x * x / ((x * x + 1).op("sqrt") + 1))
    return _with_sign_of(x, (size < 1e4).where(small, size.op("log") + math.log(2)))


def atan(x: Value) -> Value:
    """Reflects the angle to below 45 degrees and halves it, after which Taylor's series is short."""
    steep = abs(x) > 1
    slope = steep.where(1 / abs(x), abs(x))
    half = slope / ((slope * slope + 1).op("sqrt") + 1)
    angle = half * _polynomial(half * half, [2 * (-1) ** k / (2 * k + 1) for k in range(9)])
    return _with_sign_of(x, steep.where(math.pi / 2 - angle, angle))


def atan2(y: Value, x: Value) -> Value:
    angle = y.equals(0.0).where(x.isnan().where(x, 0.0), atan(abs(y / x)))
    return _with_sign_of(y, (x < 0).where(math.pi - angle, angle))


def other_leg(x: Value) -> Value:
    return ((1 - x) * (x + 1)).op("sqrt")


def erf(x: Value) -> Value:
    """Taylor's series near zero, and beyond that formula 7.1.26 of Abramowitz and Stegun."""
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(10)]
    t = 1 / (abs(x) * 0.3275911 + 1)
    tail = t * _polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    far = _with_sign_of(x, 1 - tail * (-(x * x)).op("exp"))
    return (abs(x) < 1).where(x * _polynomial(x * x, series), far)


def softplus(x: Value, beta: Any = 1, limit: Any = 20) -> Value:
    return (x * beta > limit).where(x, log1p((x * beta).op("exp")) / beta)


def _normal(x: Value, approximate: str) -> tuple[Value, Value]:
    """The normal distribution and its density, or the tanh that stands in for the first and its slope."""
    if approximate == "none":
        return (erf(x * math.sqrt(0.5)) + 1) * 0.5, (x * x * -0.5).op("exp") / math.sqrt(2 * math.pi)
    gain, cubic = math.sqrt(2 / math.pi), 0.044715
    t = ((x * x * cubic + 1) * x * gain).op("tanh")
    return (t + 1) * 0.5, (1 - t * t) * (x * x * (3 * cubic) + 1) * (gain / 2)


def gelu(x: Value, approximate: str = "none") -> Value:
    return x * _normal(x, approximate)[0]


def gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    share, density = _normal(x, approximate)
    return grad * (share + x * density)


def elu(x: Value, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Value:
    return (x > 0).where(x, expm1(x * input_scale) * alpha) * scale


def elu_backward(grad: Value, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Value) -> Value:
    below = x + alpha * scale if is_result else (x * input_scale).op("exp") * (alpha * scale)
    return grad * (x > 0).where(scale, below * input_scale)


def silu_backward(grad: Value, x: Value) -> Value:
    sigmoid = x.op("sigmoid")
    return grad * sigmoid * (x * (1 - sigmoid) + 1)


def mish_backward(grad: Value, x: Value) -> Value:
    t = softplus(x).op("tanh")
    return grad * (t + x * x.op("sigmoid") * (1 - t * t))


def logit(x: Value, eps: float | None = None) -> Value:
    x = x if eps is None else clamp(x, eps, 1 - eps)
    return (x / (1 - x)).op("log")


def logit_backward(grad: Value, x: Value, eps: float | None = None) -> Value:
    outside = (x < (eps or 0.0)) | (x > 1 - (eps or 0.0))
    return outside.where(math.nan if eps is None else 0.0, grad / (x * (1 - x)))


def nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    largest = (2 - 2**-23) * 2**127
    x = x.equals(math.inf).where(largest if posinf is None else posinf, x)
    x = x.equals(-math.inf).where(-largest if neginf is None else neginf, x)
    return x.isnan().where(nan or 0.0, x)
