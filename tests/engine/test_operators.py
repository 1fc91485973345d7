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
        return torch.stack(layer._run(x[None, None], None, None)[0].outputs)[:, 0, 0]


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


def test_operators_and_their_gradients():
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


def test_vector_math_is_within_four_units_in_the_last_place():
    small = torch.logspace(-30, 1, 50_000)
    x = torch.cat([torch.linspace(-86, 88.5, 400_001), torch.linspace(-2, 2, 200_000), small, -small])
    exact = torch.stack(transcendental(x.double()))
    unit = torch.exp2(exact.abs().clamp(min=2.0**-126).log2().floor() - 23)
    assert ((through_a_cell(transcendental, x) - exact).abs() / unit).max() <= 4


def test_vector_math_at_the_extremes():
    x = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1e30, -1e30, 100.0, -100.0])
    torch.testing.assert_close(
        through_a_cell(transcendental, x), torch.stack(transcendental(x)), equal_nan=True
    )


OUTSIDE = torch.ones(1)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (torch.erf, "aten.erf"),
        (lambda x: x - x.mean(), "aten.mean"),
        (lambda x: x.roll(1), "aten.roll"),
        (lambda x: x.double().float(), "float64"),
        (lambda x: x.abs() ** 0.3, "aten.pow"),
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
