"""Every operator that a cell may use, against torch in float64."""

import math

import pytest
import torch
from torch.nn import functional as F

import fewfire as ff
from fewfire.cells import Cell, Step
from fewfire.cells.delta import RECURRENCES
from fewfire.engine import tracing


def through_a_cell(function, x, backend="cpu"):
    """`function` of a `[N]` tensor, as one step of a layer. It returns a tuple."""
    layer = ff.nn.Layer(
        Cell(lambda s, c, p: Step({}, None, tuple(function(c.total()))), state=()), None, len(x)
    )
    with ff.backend(backend):
        return torch.stack(ff.engine.run(layer._prepare(x[None, None], None, None)[0]).outputs)[:, 0, 0]


def everything(x):
    y, size = 0.3 - x, x.abs() + 0.5
    return (
        *(
            x / size,
            2 / size,
            -x,
            x.square(),
            size**-1.5,
            size.sqrt(),
            size.rsqrt(),
            size.log(),
            x.abs().log1p(),
        ),
        *(
            x.exp(),
            x.tanh(),
            x.sigmoid(),
            x.relu(),
            F.leaky_relu(x, 0.2),
            F.hardtanh(x),
            F.silu(x),
            F.softplus(x, 2),
        ),
        *(
            x.clamp(-1, 0.5),
            x.clamp(min=y),
            torch.maximum(x, y),
            torch.minimum(x, y),
            x.sign() * x,
            x.floor() + x,
        ),
        *(
            torch.lerp(x, y, 0.3),
            torch.lerp(x, y, size),
            torch.addcmul(x, y, size, value=2),
            x.sub(y, alpha=3),
        ),
        *(
            x.masked_fill(y > 0, 2.0),
            x * ((x >= 1) ^ (y != 0)),
            x * (~(x > 0) | (y <= -1)),
            x.clone().mul_(y).add_(1),
        ),
        *(x + torch.ones_like(x), x * torch.tensor(2.5), torch.where(x < 0, x.new_zeros(x.shape), x) ** 3),
    )


def composed(x):
    y, size, share = 0.3 - x, x.abs() + 0.5, x.tanh() * 0.9
    return (
        *(x.sin(), (7 * x).cos(), share.tan(), share.asin(), share.acos(), x.atan(), torch.atan2(x, y)),
        *(x.sinh(), x.cosh(), x.asinh(), share.atanh(), x.expm1(), x.exp2(), size.log2(), size.log10()),
        *(size**0.3, size**y, 2**x, x.clamp(-1.1, 1.1) ** 17, torch.hypot(x, y), torch.logaddexp(x, y)),
        *(x.erf(), x.erfc(), x.sigmoid().clamp(0.1, 0.9).logit(), share.logit(0.1)),
        *(x.ceil() * x, x.round() * x, x.trunc() * x, x.frac(), x % 0.75, x % -size, x.fmod(0.75)),
        *(x * (x.detach() // 0.75), x * torch.div(x, size, rounding_mode="trunc")),
        *(F.gelu(x), F.gelu(x, approximate="tanh"), F.elu(x, 0.7), F.selu(x), F.celu(x, 2.0), F.mish(x)),
        *(F.hardsigmoid(2 * x), F.hardswish(2 * x), F.logsigmoid(x), F.softsign(x), F.relu6(3 * x)),
        *(F.softshrink(x), F.hardshrink(x), F.tanhshrink(x), F.threshold(x, 0.2, -1.0), x.nan_to_num()),
        *(torch.addcdiv(x, y, size, value=2), x * torch.heaviside(x.detach(), y.detach()), x * x.isfinite()),
    )


@pytest.mark.parametrize("everything", [everything, composed])
def test_operators_and_their_gradients(everything):
    x = torch.randn(203, requires_grad=True)
    exact = x.detach().double().requires_grad_()
    ours, theirs = through_a_cell(everything, x), torch.stack(everything(exact))
    torch.testing.assert_close(ours, theirs.float())
    for k in range(len(ours)):
        (got,), (expected,) = (
            torch.autograd.grad(y[k].sum(), z, retain_graph=True) for y, z in [(ours, x), (theirs, exact)]
        )
        torch.testing.assert_close(got, expected.float(), msg=lambda text, k=k: f"operator {k}: {text}")


def transcendental(x):
    return x.exp(), x.tanh(), x.sigmoid(), x.abs().log()


def circular(x):
    return x.sin(), x.cos()


@pytest.mark.parametrize(("transcendental", "decades"), [(transcendental, 1), (circular, 6)])
def test_vector_math_is_within_four_units_in_the_last_place(transcendental, decades):
    small = torch.logspace(-30, decades, 50_000)
    x = torch.cat([torch.linspace(-86, 88.5, 400_001), torch.linspace(-2, 2, 200_000), small, -small])
    exact = torch.stack(transcendental(x.double()))
    unit = torch.exp2(exact.abs().clamp(min=2.0**-126).log2().floor() - 23)
    assert ((through_a_cell(transcendental, x) - exact).abs() / unit).max() <= 4


def test_vector_math_at_the_extremes():
    x = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1e30, -1e30, 100.0, -100.0])
    torch.testing.assert_close(
        through_a_cell(transcendental, x), torch.stack(transcendental(x)), equal_nan=True
    )


def test_composed_functions_at_their_edges():
    def edges(x):
        rounded = x.round(), x.ceil(), x.trunc(), x.nan_to_num(), x.clamp(-9, 9) % 1.5
        smooth = x.expm1(), x.erf(), x.atan(), x.asinh(), x.asin(), F.elu(x), x.clamp(-9, 9).sinh()
        return *rounded, *smooth, x.clamp(-9, 9) ** x.new_full(x.shape, 3), x ** (x * 0).nan_to_num()

    x = torch.tensor([math.nan, math.inf, -math.inf, 0, 1e30, -1e30, 0.5, 1.5, -2.5, 1, -1, -3, 1e-20])
    torch.testing.assert_close(through_a_cell(edges, x), torch.stack(edges(x)), equal_nan=True)
    sines = through_a_cell(circular, x)
    assert sines[:, :3].isnan().all() and (sines[:, 3:].abs() <= 1).all()


OUTSIDE = torch.ones(1)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (torch.lgamma, "aten.lgamma"),
        (lambda x: x - x.mean(), "aten.mean"),
        (lambda x: x.roll(1), "aten.roll"),
        (lambda x: x.double().float(), "float64"),
        (lambda x: x.round(decimals=1), "aten.round"),
        (lambda x: x / x.shape[-1], "shape"),
        (lambda x: x * OUTSIDE, "from outside"),
        (lambda x: x if torch.ones(()) > 0 else -x, "Python value"),
    ],
)
def test_what_cannot_be_compiled_is_named_and_runs_on_the_reference(function, named):
    x = torch.randn(5)
    for backend in ("auto", "cpu"):
        with pytest.raises(NotImplementedError, match=named):
            through_a_cell(lambda x: [function(x)], x, backend)
    torch.testing.assert_close(through_a_cell(lambda x: [function(x)], x, "reference")[0], function(x))


def test_a_cell_may_hold_an_autograd_function():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: -2 * grad)

    x = torch.randn(9, requires_grad=True)
    through_a_cell(lambda x: [Reversed.apply(x)], x).sum().backward()
    assert x.grad.tolist() == [-2] * 9


def traced(layer):
    return tracing.program(layer.cell, tracing.split_constants(layer.constants()).signature, True, True)


@pytest.mark.parametrize(
    ("options", "floats", "bits"),
    [
        ({}, 0, 1),
        ({"reset": "zero"}, 0, 2),
        ({"surrogate": ff.surrogate.ATan()}, 1, 0),
        ({"learn": "beta"}, 1, 1),
    ],
)
def test_only_the_minimum_cut_is_saved(options, floats, bits):
    program = traced(ff.nn.LIF(3, 3, **options))
    assert (program.saved, program.flags) == (floats, bits)


def test_an_lstm_saves_its_gates_and_its_memory_and_computes_the_rest_again():
    signature = tracing.split_constants({"threshold": 0.1}).signature
    assert tracing.program(RECURRENCES["lstm"].cell, signature, True, True).saved == 5


def test_new_numbers_need_no_new_trace():
    cut = ff.surrogate.Cutoff(ff.surrogate.SuperSpike())
    assert traced(ff.nn.LIF(3, 3, surrogate=cut)) is traced(
        ff.nn.LIF(5, 9, beta=0.5, surrogate=cut.annealed(3))
    )
