"""Replays of real layers, against the layers themselves."""

import pytest
import torch

import fewfire as ff
from fewfire.hardware import Config, Memory, replay
from fewfire.hardware._trace import trace

LENGTHS = torch.tensor([9, 0, 4])


@pytest.fixture(autouse=True)
def _nothing_to_compile():
    with ff.backend("reference"):
        yield


def loss_of(layer, dtype=torch.float32):
    x = (0.2 * torch.randn(9, 3, layer.input_size, dtype=dtype)).cumsum(0)
    weights = torch.randn(9, 3, layer.hidden_size, dtype=dtype)
    if layer.batch_first:
        x, weights = x.transpose(0, 1), weights.transpose(0, 1)
    return lambda: (layer(x, lengths=LENGTHS)[0] * weights).sum()


LAYERS = {
    "lstm": lambda **more: ff.nn.DeltaLSTM(3, 5, **more),
    "gru": lambda **more: ff.nn.DeltaGRU(3, 5, batch_first=True, **more),
    "stacked, no bias": lambda **more: ff.nn.DeltaLSTM(3, 5, 2, bias=False, **more),
    "relu": lambda **more: ff.nn.DeltaRNN(3, 5, nonlinearity="relu", **more),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_traced_operands_give_the_layers_own_gradient(name):
    layer = LAYERS[name](input_threshold=0.05, hidden_threshold=0.02).double()
    loss = loss_of(layer, torch.float64)
    loss().backward()
    for k, traced in enumerate(trace(layer, loss)):
        assert 0.1 < traced.listed[:, 0].double().mean() < 0.9
        gradient = traced.sample_gradients().sum(0)
        rows = {"ih": slice(None), "hh": slice(None)}
        if name == "gru":
            rows = {"ih": slice(15), "hh": [*range(10), *range(15, 20)]}
        columns = {"ih": slice(1, traced.inputs), "hh": slice(traced.inputs, None)}
        for side in ("ih", "hh"):
            own = getattr(layer, f"weight_{side}_l{k}").grad
            torch.testing.assert_close(gradient[rows[side]][:, columns[side]], own)
            if layer.bias:
                torch.testing.assert_close(gradient[rows[side], 0], getattr(layer, f"bias_{side}_l{k}").grad)


@pytest.mark.parametrize("name", LAYERS)
def test_sixteen_bits_keep_three_digits_of_the_gradient(name):
    layer = LAYERS[name](threshold=0)  # so that no rounding decides what is listed
    result = replay(layer, loss_of(layer))
    assert 0 < result.product_error < 1e-3
    assert result.product_error != result.step_error < 1e-3
    assert not result.saturated
    assert result.sparse == result.dense
    assert all(parameter.grad is None for parameter in layer.parameters())


def test_a_change_that_rounds_across_the_threshold_shows_only_in_the_free_error():
    layer = ff.nn.DeltaLSTM(1, 4, threshold=0.5)
    x = torch.tensor([0.60002, 1.10003, 1.2]).view(3, 1, 1)  # The first is held as 0.600037
    result = replay(layer, lambda: layer(x)[0].sum())
    assert result.step_error < 1e-3 < 0.05 < result.free_error


def test_the_binary_point_follows_the_size_of_the_loss():
    layer = ff.nn.DeltaLSTM(3, 5)
    loss = loss_of(layer)
    errors = {replay(layer, lambda scale=scale: scale * loss()).product_error for scale in (2**-30, 1, 2**20)}
    assert len(errors) == 1


def test_a_model_replays_as_reported_on_a_core_that_grows_to_hold_it():
    pytest.importorskip("amaranth", reason="needs the extra 'hardware'")
    model = ff.nn.Sequential(ff.nn.DeltaGRU(3, 2), torch.nn.Linear(2, 4), ff.nn.Readout(4, 2))
    x = (0.1 * torch.randn(9, 3, 3)).cumsum(0)
    config, memory = Config(lanes=3, rows=2, columns=2, entries=2, gradient_words=2), Memory(latency=7)
    result = replay(
        model, lambda: model(x, lengths=LENGTHS)[0].square().sum(), config, memory, simulator="amaranth"
    )
    assert [workload.steps for workload in result.workloads] == [9, 4]
    assert result.sparse.words < result.dense.words == 3 * (2 * (13 * 5 + 2) + 2 * 6)
    assert result.gate_cycles == 13 * 31
    assert result.simulated == (result.sparse, result.dense)


X = torch.ones(4, 2, 3)


@pytest.mark.parametrize(
    ("model", "output", "message"),
    [
        (ff.nn.LIF(3, 4), lambda m: m(X)[0].to_dense(), "this model ran none"),
        (ff.nn.DeltaGRU(3, 4, bidirectional=True), lambda m: m(X)[0], "bidirectional"),
        (ff.nn.DeltaGRU(3, 4, 2, dropout=0.5), lambda m: m(X)[0], r"model.eval\(\)"),
        (ff.nn.DeltaGRU(3, 4), lambda m: m(X, torch.ones(1, 2, 4))[0], "takes no state"),
        (ff.nn.DeltaGRU(3, 4), lambda m: m(X[:, 0])[0], "padded tensor"),
        (ff.nn.DeltaGRU(3, 4), lambda m: m(X)[0] * 0, "no gradient"),
        (ff.nn.DeltaGRU(3, 4), lambda m: m(X * torch.nan)[0], "not finite"),
    ],
)
def test_what_cannot_be_replayed_is_named(model, output, message):
    with pytest.raises((ValueError, FloatingPointError), match=message):
        replay(model, lambda: output(model).sum())
    assert not model._forward_hooks
