"""Every layer and option equals its equations: outputs, lists, final state and all gradients."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.nn.cases import BY_NAME, CASES
from tests.nn.trial import Trial, assert_close

each_case = pytest.mark.parametrize("case", CASES, ids=BY_NAME)
CAUSAL = [case for case in CASES if case.name != "delta-bidirectional"]
WIDTHS = st.sampled_from([1, 7, 17, 65, 130])


@each_case
def test_equals_the_equations(case, backend):
    expected = Trial(case, steps=14, batch=4, units=17).check(backend)
    for name, value in expected.items():
        assert value.any(), f"{name} is all zeros, so the case shows nothing about it"


@each_case
def test_the_reference_is_exact_in_float64(case):
    trial = Trial(case, steps=6, batch=2)
    trial.model.double()
    trial.x = trial.x.double()
    assert_close(trial.run("reference"), trial.expected(), tolerance=1e-10)


@each_case
def test_strided_inputs_and_stride_0_gradients(case, backend):
    Trial(case, steps=4).check(backend, strided=True, plain_sum=True)


@each_case
@pytest.mark.parametrize(
    "edge",
    [{"density": 0}, {"density": 1}, {"steps": 1}, {"steps": 0}, {"batch": 0}],
    ids=["no events", "all events", "one step", "no steps", "empty batch"],
)
def test_edges(case, backend, edge):
    Trial(case, **{"steps": 3} | edge).check(backend)


@settings(max_examples=40)
@given(st.sampled_from(CASES), st.integers(1, 8), st.integers(1, 5), WIDTHS, WIDTHS, st.integers(0, 99))
def test_any_shape(backend, case, steps, batch, inputs, units, seed):
    Trial(case, steps, batch, inputs, units, seed=seed).check(backend)


@pytest.mark.parametrize("case", CAUSAL, ids=[case.name for case in CAUSAL])
def test_step_by_step_equals_the_whole(case, backend):
    Trial(case, steps=5).check(backend, cuts=[1, 2, 3, 4])


@settings(max_examples=40)
@given(
    st.sampled_from(CAUSAL), st.lists(st.integers(0, 8), min_size=1, max_size=3), WIDTHS, st.integers(0, 99)
)
def test_any_split_of_time_equals_the_whole(backend, case, cuts, units, seed):
    Trial(case, steps=8, units=units, seed=seed).check(backend, cuts=sorted(cuts))


@pytest.mark.parametrize(
    "name",
    [
        "lif",
        "lif-recurrent",
        "lif-learned",
        "lif-cap",
        "lif-currents",
        "egru",
        "readout-none",
        "delta-lstm",
        "delta-gru",
        "spiking-stack",
    ],
)
def test_thousands_of_rows(name, backend):
    """Long enough to cross the blocks in which a backend works through steps x batch."""
    Trial(BY_NAME[name], steps=43, batch=75, units=17).check(backend)


@pytest.mark.parametrize("name", ["lif-recurrent", "delta-gru"])
def test_a_batch_larger_than_a_block(name, backend):
    Trial(BY_NAME[name], steps=3, batch=1100).check(backend)
