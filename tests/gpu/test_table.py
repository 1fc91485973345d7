"""The table of cases that checks the other backends, at sizes that the interpreter can bear."""

import pytest

from tests.nn.cases import BY_NAME, CASES
from tests.nn.trial import Trial


@pytest.mark.parametrize("case", CASES, ids=BY_NAME)
def test_equals_the_equations(case, device):
    Trial(case, steps=4, batch=3 if case.lengths else 2, units=13, density=0.5, device=device).check("triton")


@pytest.mark.usefixtures("small_tiles", "sparse_products")
@pytest.mark.parametrize(
    "name",
    ["lif-learned", "lif-cap", "lif-paper", "lif-dropout", "cuba", "egru", "readout-none"],
)
def test_wide_layers_and_sparse_products(name, device, launches):
    Trial(BY_NAME[name], steps=4, batch=2, units=11, density=0.5, device=device).check("triton")
    assert "sum_rows" in launches


def test_the_block_sizes_of_a_real_wide_layer(device, monkeypatch):
    """Sixteen warps, and a second tile."""
    monkeypatch.setattr("fewfire.engine.gpu.tuning.ROWS_IN_FLIGHT", 16)
    Trial(BY_NAME["lif-recurrent"], steps=2, batch=1, units=520, device=device).check("triton")


@pytest.mark.parametrize("name", ["lif-cap", "readout-softmax", "delta-lstm"])
@pytest.mark.parametrize(
    "edge",
    [{"density": 0}, {"density": 1}, {"steps": 1}, {"steps": 0}, {"batch": 0}, {"units": 1, "inputs": 1}],
    ids=["no events", "all events", "one step", "no steps", "empty batch", "one neuron"],
)
def test_edges(name, edge, device):
    Trial(BY_NAME[name], **{"steps": 2, "batch": 1} | edge, device=device).check("triton")


@pytest.mark.usefixtures("sparse_products")
@pytest.mark.parametrize("name", ["lif-recurrent", "cuba-recurrent", "readout-none"])
def test_strided_inputs_and_stride_0_gradients(name, device):
    Trial(BY_NAME[name], steps=3, batch=2, device=device).check("triton", strided=True, plain_sum=True)


@pytest.mark.parametrize("name", ["lif-cap", "lif-dropout", "alif-recurrent", "delta-lstm"])
def test_pieces_equal_the_whole(name, device):
    Trial(BY_NAME[name], steps=5, batch=2, density=0.5, device=device).check("triton", cuts=[1, 1, 3])
