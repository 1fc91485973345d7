"""A wrong shape, type, device or index raises a message that says what was expected."""

import pytest
import torch

import fewfire as ff
from fewfire import nn
from fewfire.cells import Cell, Step

X = torch.ones(4, 3, 5)
each_kind = pytest.mark.parametrize(
    "kind",
    [nn.LIF, nn.CubaLIF, nn.ALIF, nn.AdLIF, nn.EGRU, nn.Readout, nn.DeltaLSTM, nn.DeltaGRU, nn.DeltaRNN],
)


@each_kind
def test_wrong_input(kind):
    layer = kind(5, 6)
    for x, error, message in [
        (torch.ones(4, 3, 9), ValueError, r"expected input of shape \[steps, batch, 5\], got \[4, 3, 9\]"),
        (ff.Events.from_dense(torch.ones(4, 3, 9)), ValueError, r"\[steps, batch, 5\], got \[4, 3, 9\]"),
        (X[None], ValueError, r"got \[1, 4, 3, 5\]"),
        (X.double(), TypeError, "expected input of type torch.float32, got torch.float64"),
        (X.cfloat(), TypeError, "complex64"),
        (X.to("meta"), ValueError, "cpu, got input on meta"),
        (X.numpy(), TypeError, "expected Events or a tensor, got ndarray"),
        ((X, None), TypeError, "pass on the output alone"),
    ]:
        with pytest.raises(error, match=message):
            layer(x)


@each_kind
def test_wrong_lengths(kind):
    layer = kind(5, 6)
    for lengths, error, message in [
        ([1, 2], ValueError, r"shape \[3\], one for each sample, got \[2\]"),
        ([1, 2, 5], ValueError, "from 0 to the 4 steps of this call, got 5"),
        ([1, -1, 4], ValueError, "got -1"),
        ([1.0, 2.0, 3.0], TypeError, "integers"),
        ([True, True, False], TypeError, "integers"),
    ]:
        with pytest.raises(error, match=message):
            layer(X, lengths=lengths)


@each_kind
def test_wrong_state(kind):
    layer = kind(5, 6)
    _, state = layer(X)
    with pytest.raises(ValueError, match=r"of shape \[(1, )?2, 6\], got \[(1, )?3, 6\]"):
        layer(X[:, :2], state)
    for change, error, message in [
        (torch.Tensor.double, TypeError, "of type torch.float32, got torch.float64"),
        (lambda tensor: tensor.to("meta"), ValueError, "on cpu, got it on meta"),
    ]:
        with pytest.raises(error, match=message):
            layer(X, torch.utils._pytree.tree_map(change, state))
    with pytest.raises(TypeError, match="expected"):
        layer(X, "state")


def test_the_state_of_another_layer():
    with pytest.raises(ValueError, match=r"keys among \['u'\], got \['u', 'emitted'\]"):
        nn.LIF(5, 6)(X, nn.LIF(5, 6, recurrent=True)(X)[1])
    with pytest.raises(TypeError, match=r"expected the state \(h, c\), got 1"):
        nn.DeltaLSTM(5, 6)(X, torch.zeros(1, 3, 6))
    with pytest.raises(ValueError, match="tuple of 2 states"):
        nn.Sequential(nn.LIF(5, 6), nn.Readout(6, 2))(X, (None,))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: nn.LIF(0, 6), ValueError, "in_features to be a positive integer"),
        (lambda: nn.LIF(5, 6.0), TypeError, "out_features to be a positive integer"),
        (lambda: nn.LIF(5, 6, beta=1.5), ValueError, "beta from 0.0 to 1.0, got 1.5"),
        (lambda: nn.LIF(5, 6, beta=torch.nan), ValueError, "beta from"),
        (lambda: nn.LIF(5, 6, beta="0.9"), TypeError, "beta to be a number or a tensor"),
        (lambda: nn.LIF(5, 6, beta=torch.rand(4)), ValueError, r"of shape \[6\], got \[4\]"),
        (lambda: nn.LIF(5, 6, reset="none"), ValueError, "'subtract' or 'zero'"),
        (lambda: nn.LIF(5, 6, surrogate="atan"), TypeError, "a surrogate such as"),
        (lambda: nn.LIF(5, 6, learn=["rho"]), ValueError, r"some of \['beta', 'threshold'\]"),
        (lambda: nn.LIF(5, 6, recurent=True), TypeError, "recurent"),
        (lambda: nn.LIF(5, 6, dropout=1), ValueError, "dropout from 0"),
        (lambda: nn.LIF(5, 6, cap=0), ValueError, "cap to be a positive integer"),
        (lambda: nn.AdLIF(5, 6, tau_u=(9, 3)), ValueError, r"tau_u as \(low, high\)"),
        (lambda: nn.EGRU(5, 6, threshold=2.0), ValueError, "threshold from 0.0 to 1.0"),
        (lambda: nn.Readout(5, 6, reduce="sum"), ValueError, "one of"),
        (lambda: nn.DeltaGRU(5, 6, threshold=-1), ValueError, "threshold of 0 or more"),
        (lambda: nn.DeltaRNN(5, 6, nonlinearity="gelu"), ValueError, "'tanh' or 'relu'"),
        (lambda: nn.Layer(len, 5, 6), TypeError, "expected a fewfire.cells.Cell"),
        (lambda: nn.Layer(Cell(len, ("seed",)), 5, 6), ValueError, "avoid the names"),
        (lambda: nn.Layer(Cell(len, ("u",)), 5, 6, training=1.0), ValueError, "cannot be named 'training'"),
        (lambda: Cell(len, "u"), TypeError, "tuple of names"),
        (lambda: nn.Sequential(nn.Readout(5, 6), nn.LIF(6, 2))(X), ValueError, "to be the last layer"),
        (lambda: nn.Sequential(torch.nn.GRU(5, 6))(X), TypeError, "must subclass"),
        (lambda: nn.Sequential(nn.DeltaGRU(5, 6, batch_first=True))(X), ValueError, "batch_first"),
        (lambda: nn.rate_penalty(nn.LIF(5, 6)(X)[1]), ValueError, "track_activity=True"),
        (lambda: nn.delta_penalty(nn.DeltaGRU(5, 6)(X)[1]), ValueError, "track_activity=True"),
        (lambda: ff.backend("cuda").__enter__(), ValueError, "one of"),
    ],
)
def test_wrong_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.usefixtures("on_backend")
@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda state, currents, p: state.u, TypeError, "to return a Step"),
        (
            lambda state, currents, p: Step({"u": state.u}, state.u),
            TypeError,
            "through fire or send_on_delta",
        ),
        (lambda state, currents, p: Step({"v": state.u}), ValueError, r"state \['u'\], got \['v'\]"),
        (lambda state, currents, p: Step({"u": state.u}), ValueError, "emit events or to return a dense"),
    ],
)
def test_a_cell_that_breaks_the_protocol(step, error, message):
    with pytest.raises(error, match=message):
        nn.Layer(Cell(step, ("u",)), 5, 6)(X)


def test_a_named_backend_runs_or_raises_and_a_fallback_says_so():
    layer = nn.LIF(5, 6).double()
    with ff.backend("cpu"), pytest.raises(TypeError, match=r"expected torch\.float32"):
        layer(X.double())
    with pytest.warns(ff.FallbackWarning, match="reference backend"):
        layer(X.double())


@each_kind
def test_a_sparse_tensor_is_named(kind):
    with pytest.raises(TypeError, match=r"dense tensor, got a tensor in torch\.sparse_coo"):
        kind(5, 6)(X.to_sparse())


def test_a_delta_layer_speaks_in_the_callers_terms():
    with pytest.raises(ValueError, match=r"\[batch, steps, 7\], got \[4, 3, 5\]"):
        nn.DeltaLSTM(7, 6, batch_first=True)(X)
    with pytest.raises(ValueError, match="threshold of 0 or more, got None"):
        nn.DeltaLSTM(5, 6, threshold=None)
    assert nn.DeltaLSTM(5, 6, threshold=(0.1, 0.2), input_threshold=0.3).threshold == (0.3, 0.2)
