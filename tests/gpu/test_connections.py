"""Convolutions, norms, pools and delays on the triton backend, against the float64 loop."""

import pytest
import torch

import fewfire as ff
from fewfire.connections import Conv1d, Conv2d, Delays
from fewfire.nn import EGRU, LIF, MaxPool2d, Readout, Sequential
from tests.nn import maps
from tests.nn.maps import check_against_loop, check_pieces, on_a_grid

pytestmark = pytest.mark.usefixtures("interpreted", "_on_triton")  # On a GPU, `fewfire check` runs the like.


@pytest.fixture
def _on_triton():
    with ff.backend("triton"):
        yield


def excited(layer):
    layer.input_weight.data.div_(2).add_(3 / layer.in_features)
    return layer


@pytest.mark.parametrize("training", [True, False])
def test_a_convolution_takes_its_currents_from_torch_and_keeps_its_cell_fused(training, launches):
    conv = LIF(Conv2d((2, 4, 5), (3, 2), padding=1), 3, norm="batch", beta=0.5)
    pool = MaxPool2d(conv.out_shape, 2)
    model = on_a_grid(Sequential(conv, pool, Readout(pool.out_features, 2, reduce="none"))).train(training)
    with ff.profile(model) as profile:
        check_against_loop(model, steps=4, lengths=(4, 2))
    assert launches.count("forward_apart") == launches.count("backward_apart") == 2
    assert profile.layers["0"].backend == "triton, currents in torch"


@pytest.mark.parametrize(
    "make",
    [
        lambda: LIF(Conv1d((2, 5), 3, padding=1), 2, recurrent=True, beta=0.5),
        lambda: excited(LIF(Delays(5, 2), 4, recurrent=Delays(4, 2), norm="batch", beta=0.5)),
    ],
    ids=["convolution", "delays for each synapse"],
)
def test_a_recurrence_from_torch_takes_a_launch_for_each_step(make, launches):
    check_against_loop([on_a_grid(make())], steps=4, lengths=(4, 2), share=0.5)
    assert launches.count("forward_apart") == 4


@pytest.mark.usefixtures("sparse_products", "small_tiles")
@pytest.mark.parametrize("spread", [0.0, 0.4])
def test_delays_for_each_source_run_in_its_own_kernels(spread, launches, monkeypatch):
    monkeypatch.setattr(Delays, "currents", None)
    monkeypatch.setattr("fewfire.engine.gpu.tuning.DENSE_SHARE", 9.0)
    layer = excited(
        LIF(Delays(4, 3, "source", spread), 11, recurrent=Delays(11, 3, "source", spread), beta=0.5)
    )
    if not spread:  # With a spread, whole quarters would lie on corners, where the loop's slope is another.
        on_a_grid(layer).recurrent_delay.data[:3] = torch.tensor([0, 1, 3])
    check_against_loop([layer], steps=6, lengths=(6, 0, 3), share=0.6)
    assert launches.count("forward_loop") == launches.count("backward_loop") == 1


def test_delays_with_gates_a_norm_and_busy_inputs():
    layer = EGRU(Delays(4, 2, "source"), 3, recurrent=Delays(3, 2, "source"), norm="batch")
    check_against_loop([on_a_grid(layer)], steps=5, lengths=(5, 5), share=0.9)


@pytest.mark.usefixtures("sparse_products")
@pytest.mark.parametrize("cap", [None, 2])
def test_delays_in_pieces_equal_the_whole_and_the_reference(cap):
    layer = on_a_grid(
        excited(LIF(Delays(4, 3, "source"), 5, recurrent=Delays(5, 2, "source"), cap=cap))
    ).eval()
    if cap is None:
        return check_pieces([layer], cuts=(0, 2, 2, 3, 5), lengths=(5, 2))
    x, found = maps.events(5, 1, 4, share=0.4)[0].detach(), []
    for name in "triton", "reference":
        with ff.backend(name):
            y, state = layer(x)
        found.append(maps.outcome(layer, y, [state["input_pending"], state["recurrent_pending"]], x))
    maps.assert_same(*found)
    assert state["dropped"].any() and state["recurrent_pending"].any()


@pytest.mark.usefixtures("sparse_products")
@pytest.mark.parametrize("name", ["delay", "spread"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -7.0])
def test_no_delay_or_spread_leads_a_kernel_out_of_its_buffers(name, value):
    layer, x, found = excited(LIF(3, 3, recurrent=Delays(3, 3, "source"))).eval(), torch.ones(2, 1, 3), []
    getattr(layer, f"recurrent_{name}").data.fill_(value)
    for backend in "triton", "reference":
        with ff.backend(backend), torch.no_grad():
            found.append(layer(x)[1]["u"])
    torch.testing.assert_close(*found, equal_nan=True)
