"""`profile` reports what ran, checked against counts made by hand from dense tensors."""

import json

import pytest
import torch
from torch.nn.utils import parametrize

import fewfire as ff
from fewfire import nn
from tests.nn.trial import dense, listed

pytestmark = pytest.mark.usefixtures("on_backend")


def profiled(model, x, **kwargs):
    with ff.profile(model) as counts:
        y = model(x, **kwargs)[0]
        dense(y).sum().backward()
    return y, counts


@pytest.mark.parametrize("build", [torch.nn.LSTM, nn.DeltaLSTM])
def test_the_dense_counts_of_a_16_128_lstm(build):
    _, counts = profiled(build(16, 128), torch.randn(5, 2, 16))
    assert (counts.forward.dense, counts.backward.dense) == (10 * 73_728, 10 * 147_456)
    assert counts.layers[""].steps == 10


def test_a_recurrent_spiking_layer(backend):
    x, lengths = torch.rand(12, 3, 10) < 0.3, torch.tensor([12, 5, 0])
    layer = nn.LIF(10, 8, recurrent=True)
    layer.input_weight.data[:, 0] = -1
    y, counts = profiled(layer, ff.Events.from_dense(x), lengths=lengths)
    live = (torch.arange(12)[:, None] < lengths)[..., None]
    fired, x = y.to_dense() != 0, x & live
    fed_back, near = fired[:-1] & live[1:], listed(y)[:-1] & live[1:]
    sums, words = 8 * (x.sum() + fed_back.sum()), 8 * (x.any(1).sum() + fed_back.any(1).sum())

    own = counts.layers[""]
    assert (own.kind, own.backend, own.steps) == ("LIF", backend, 17)
    assert own.firing_rate == pytest.approx(fired.sum() / (17 * 8))
    assert own.listed_share == pytest.approx(listed(y).sum() / (17 * 8))
    assert own.silent_units == (~fired.flatten(0, 1).any(0)).sum() > 0
    assert vars(own.forward) == {
        "dense": 17 * 18 * 8,
        "accumulates": sums,
        "multiply_accumulates": 0,
        "weight_words": words,
    }
    assert vars(own.backward) == {
        "dense": 2 * 17 * 18 * 8,
        "accumulates": sums,
        "multiply_accumulates": 8 * near.sum(),
        "weight_words": words + 8 * near.any(1).sum(),
    }


def test_graded_events_count_as_multiplications():
    model = nn.Sequential(nn.EGRU(4, 8), nn.Readout(8, 3))
    x = torch.randn(10, 2, 4)
    sent = model[0](x)[0].to_dense() != 0
    _, counts = profiled(model, x)
    assert counts.forward.accumulates == 0
    assert counts.layers["0"].forward.multiply_accumulates == 24 * (20 * 4 + sent[:-1].sum())
    assert counts.layers["1"].forward.multiply_accumulates == 3 * sent.sum() > 0
    assert counts.layers["1"].firing_rate is None


def test_a_delta_layer_pays_for_its_changes():
    layer, x = nn.DeltaGRU(4, 8, input_threshold=0.5, hidden_threshold=10), torch.zeros(10, 1, 4)
    x[3:, 0, 1], x[6:, 0, 2], x[:, 0, 3] = 0.7, 1.5, 0.2
    _, counts = profiled(layer, x)
    assert counts.forward.effective == counts.backward.effective == 2 * 24
    assert counts.layers[""].sparsity == pytest.approx(1 - 2 / (10 * 12))
    assert counts.layers[""].silent_units == 8


def test_only_this_model_and_this_block_are_counted():
    model, x = nn.Sequential(nn.LIF(4, 8), torch.nn.Linear(8, 2)), torch.rand(5, 2, 4)
    with ff.profile(model) as counts, torch.no_grad():
        model(x)
        nn.LIF(4, 8)(x)
    model(x)[0].sum().backward()
    assert {name: layer.forward.dense for name, layer in counts.layers.items()} == {"0": 320, "1": 160}
    assert counts.backward.dense == 0
    assert json.loads(json.dumps(counts.to_dict()))["1"]["kind"] == "Linear"
    assert "0 LIF" in str(counts)


def test_parametrising_a_stacked_delta_layer_changes_no_count():
    layer, x, found = nn.DeltaGRU(5, 6, num_layers=2), torch.randn(7, 3, 5), []
    for _ in range(2):
        with ff.profile(layer) as counts:
            layer(x[:1], layer(x)[1])
        found.append(counts.layers[""].to_dict() | {"kind": None})
        for name in ("weight_ih_l0", "weight_ih_l1"):
            parametrize.register_parametrization(layer, name, Copy())
    assert found[0] == found[1] and found[0]["steps"] == 8 * 3


class Copy(torch.nn.Module):
    def forward(self, weight):
        return weight.clone()
