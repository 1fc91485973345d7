"""Noise, traced gradients, widths for each neuron and both directions, against the float64 loops."""

import pytest

import fewfire as ff
from tests.nn import noisy, test_traces, test_variants


@pytest.mark.parametrize(
    "check", [noisy.check_against_loop, test_traces.check_a_stack, test_variants.check_everything_at_once]
)
def test_on_triton(check, device):
    with ff.backend("triton"):
        check(device=device)
