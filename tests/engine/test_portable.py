"""The torch backend, which devices without kernels fall back to."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fewfire as ff
from fewfire import nn
from fewfire.cells import Cell, Emission, Step
from fewfire.connections import Conv2d, Delays
from tests.nn import maps, noisy
from tests.nn.cases import BY_NAME, CASES
from tests.nn.trial import Trial, assert_close, with_gradients


@pytest.fixture(autouse=True)
def _on_torch():
    with ff.backend("torch"):
        yield


@pytest.mark.parametrize("case", CASES, ids=BY_NAME)
def test_equals_the_equations(case):
    Trial(case, steps=6, batch=4).check("torch")


@pytest.mark.parametrize("name", ["lif-recurrent", "egru", "delta-lstm", "readout-max", "spiking-stack"])
def test_pieces_strides_and_autocast_change_nothing(name):
    trial = Trial(BY_NAME[name], steps=5)
    with torch.autocast("cpu", torch.bfloat16):
        trial.check("torch", cuts=[1, 1, 3], strided=True, plain_sum=True, autocast=True)


def test_other_connections_take_their_currents_from_torch():
    conv = nn.LIF(Conv2d((2, 4, 4), 3, padding=1), 3, norm="batch", recurrent=True)
    model = nn.Sequential(conv, nn.MaxPool2d(conv.out_shape, 2), nn.Readout(Delays(12, 2), 3, reduce="none"))
    maps.check_against_loop(maps.on_a_grid(model))


@pytest.mark.parametrize("schedule", [ff.checkpoint.Standard(3), "tape"], ids=["standard", "tape"])
def test_checkpointed_changes_nothing(schedule):
    trial = Trial(BY_NAME["spiking-stack"])
    trial.check("torch", model=nn.Checkpointed(trial.model, schedule))


def test_a_cell_draws_the_same_noise():
    noisy.check_against_loop()


def _odd(state, currents, p):
    """It emits more than it lists, and has a constant state and outputs that it does not compute."""
    u = 0.5 * state.u + currents.total() + state.one
    return Step({"u": u, "one": 1 + 0 * p.gain}, Emission(u * p.gain, u > 0.5), (currents.input[0], p.gain))


def _untraceable(state, currents, p):
    return _odd(state, currents._replace(input=(currents.input[0].roll(1, 1),)), p)


@pytest.mark.parametrize("step", [_odd, _untraceable])
@pytest.mark.parametrize("recurrent", [False, True])
def test_an_odd_cell_equals_the_reference(step, recurrent):
    gain = torch.nn.Parameter(torch.rand(5))
    layer = nn.Layer(Cell(step, ("u", "one")), None, 5, recurrent=recurrent, gain=gain)
    x, found = torch.randn(4, 3, 5, requires_grad=True), []
    with torch.no_grad():
        x[2:, 1] = torch.nan
    for name in "torch", "reference":
        with ff.backend(name):
            result = ff.engine.run(layer._prepare(x, None, [4, 2, 0])[0])
        results = {
            "y": result.events.to_dense(),
            **result.state,
            "a": result.outputs[0],
            "b": result.outputs[1],
        }
        found.append(with_gradients(results, {"x": x, **dict(layer.named_parameters())}))
    assert_close(*found)


def test_a_nan_is_never_silence_and_an_output_may_change_in_place():
    x = torch.tensor([[[torch.nan, 1.0, 1.0001, torch.inf, -torch.inf]]])
    torch.testing.assert_close(
        nn.LIF(None, 5)(x)[0].to_dense().flatten(), torch.tensor([torch.nan, 0, 1, 1, 0]), equal_nan=True
    )
    x = torch.ones(2, 1, 3, requires_grad=True)
    nn.Readout(None, 3, reduce="none", beta=0.5)(x)[0].mul_(2).sum().backward()
    assert x.grad[:, 0, 0].tolist() == [3, 2]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names += [] if func.is_view else [func.overloadpacket.__name__]
        return func(*args, **kwargs or {})


def test_a_step_of_a_recurrent_lif_takes_two_products_and_fewer_operators_than_a_plain_loop_s_seventeen():
    layer, counts = nn.LIF(6, 8, recurrent=True), []
    for steps in 2, 2, 3:  # The first run traces the cell.
        x = ff.Events.from_dense(torch.ones(steps, 2, 6))
        with Operators() as operators:
            torch.autograd.grad(layer(x)[0].sum(), list(layer.parameters()))
        counts.append((len(operators.names), sum("mm" in name for name in operators.names)))
    assert counts[2][0] - counts[1][0] < 17 and counts[2][1] - counts[1][1] == 2


def test_auto_falls_back_to_it_on_a_device_without_kernels():
    with ff.backend("auto"), pytest.warns(ff.FallbackWarning, match="torch backend.*on mps"):
        assert ff.engine.backends.choose(torch.float32, torch.device("mps")).NAME == "torch"
    with pytest.raises(TypeError, match=r"expected torch\.float32"):
        nn.LIF(None, 3)(torch.ones(1, 1, 3).double())
