import math

import pytest
import torch

from fewfire.cells import fire
from fewfire.surrogate import ATan, Boxcar, Cutoff, Sigmoid, SuperSpike, Triangle
from tests.nn.oracle import slope

SHAPES = [Boxcar(), Boxcar(2, 0.25), Triangle(), Triangle(3, 0.5), SuperSpike(), ATan(), ATan(5), Sigmoid()]
CUT = [Cutoff(shape, below=0.25, above=0.75) for shape in SHAPES] + [Cutoff(SuperSpike(k=25))]
each_surrogate = pytest.mark.parametrize("surrogate", SHAPES + CUT, ids=repr)


@each_surrogate
def test_a_spike_has_the_documented_slope_and_lists_its_support(surrogate):
    d = (torch.arange(-64, 65, dtype=torch.float64) / 16).requires_grad_()
    spike = fire(d, surrogate)
    spike.value.sum().backward()
    derivative, low, high = slope(surrogate, d.detach())
    inside = (low < d) & (d < high)
    torch.testing.assert_close(d.grad, derivative * inside)
    assert torch.equal(spike.value, (d > 0).double())
    assert torch.equal(spike.listed, inside | (d > 0))


@each_surrogate
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_slope_is_finite_far_from_the_threshold(surrogate, dtype):
    sizes = torch.logspace(-7, 4, 200)
    values = surrogate(torch.cat([-sizes, torch.zeros(1), sizes]).to(dtype))
    assert values.dtype == dtype and values.isfinite().all() and (values >= 0).all()


@each_surrogate
def test_nan_is_listed_and_stays_nan(surrogate):
    spike = fire(torch.tensor([math.nan]), surrogate)
    assert spike.value.isnan().all() and spike.listed.all()


def test_annealing_halves_the_distance_to_the_cut():
    cut = Cutoff(SuperSpike(), below=0.5)
    assert [cut.annealed(batch, start=8.5).below for batch in (0, 1, 2, 10**6)] == [8.5, 4.5, 2.5, 0.5]


@pytest.mark.parametrize("kind", [Boxcar, Triangle, SuperSpike, ATan, Sigmoid])
@pytest.mark.parametrize("value", [0, -1.0, math.nan, math.inf, "1"])
def test_a_bad_setting_is_refused(kind, value):
    with pytest.raises(ValueError, match="expected a positive, finite"):
        kind(value)


def test_a_bad_cutoff_is_refused():
    with pytest.raises(TypeError, match="a surrogate such as"):
        Cutoff(SuperSpike)
    for limits in ({"below": -0.1}, {"above": 0}, {"below": math.nan}):
        with pytest.raises(ValueError, match="below >= 0 and above > 0"):
            Cutoff(SuperSpike(), **limits)
