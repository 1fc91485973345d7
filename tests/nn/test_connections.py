"""Connections that the engine has never heard of, written in plain torch."""

from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fewfire as ff
from fewfire.connections import Connection


@dataclass(frozen=True)
class OneToOne(Connection):
    def parameters(self, width):
        return {"weight": (width,)}

    def currents(self, x, parameters, state, lengths):
        return x.to_dense() * parameters["weight"], state

    def fan_out(self, width):
        return 1


@dataclass(frozen=True)
class Echo(OneToOne):
    """Adds a learned share of the step before, which it has to remember."""

    def parameters(self, width):
        return {"weight": (width,), "share": (width,)}

    def state(self, width):
        return {"last": (self.sources,)}

    def currents(self, x, parameters, state, lengths):
        steps, batch, _ = x.shape
        padded = torch.cat([state["last"][None], x.to_dense()])
        last = padded[steps if lengths is None else lengths, torch.arange(batch)]
        return (padded[1:] + parameters["share"] * padded[:-1]) * parameters["weight"], {"last": last}


def spikes(steps=30, batch=4, units=20):
    return ff.Events.from_dense(torch.rand(steps, batch, units) < 0.3)


def network(kind, **options):
    middle = ff.nn.LIF(kind(24), 24, recurrent=kind(24), **options)
    model = ff.nn.Sequential(ff.nn.LIF(20, 24), middle, ff.nn.LIF(kind(24), 24), ff.nn.Readout(24, 3))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter.uniform_(0.3, 0.6 if "recurrent" in name else 1.5)
            parameter.copy_((parameter * 64).round() / 64)
    return model


def with_gradients(model, y, state):
    return [y, *tree_leaves(state), *torch.autograd.grad(y.square().sum(), list(model.parameters()))]


@pytest.mark.usefixtures("on_backend")
def test_it_equals_the_diagonal_matrix():
    own, x, lengths = network(OneToOne), spikes(), torch.tensor([30, 0, 7, 29])
    middle = ff.nn.LIF(24, 24, recurrent=True)
    matrices = ff.nn.Sequential(ff.nn.LIF(20, 24), middle, ff.nn.LIF(24, 24), ff.nn.Readout(24, 3)).double()
    matrices.load_state_dict({name: w.diag() if w.dim() == 1 else w for name, w in own.state_dict().items()})
    found = with_gradients(own, *own(x, lengths=lengths))
    with ff.backend("reference"):
        expected = with_gradients(matrices, *matrices(x.double(), lengths=lengths))
    assert all(each.any() for each in found)
    for ours, theirs in zip(found, expected, strict=True):
        theirs = theirs.diag() if ours.dim() < theirs.dim() else theirs
        torch.testing.assert_close(ours, theirs.to(ours.dtype), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"cap": 3, "dropout": 0.2, "track_activity": True}], ids=["plain", "all"]
)
def test_its_state_makes_chunks_equal_the_whole(options):
    model, x, lengths = network(Echo, **options), spikes(), torch.tensor([30, 0, 7, 29])
    results = []
    for each in (
        model,
        ff.nn.Checkpointed(model, ff.checkpoint.Standard(4)),
        ff.nn.Checkpointed(model, "remote"),
    ):
        torch.manual_seed(1)
        results.append(with_gradients(model, *each(x, lengths=lengths)))
    assert model[1].recurrent_share.shape == (24,) and all(gradient.any() for gradient in results[0][-8:])
    for chunked in results[1:]:
        torch.testing.assert_close(chunked, results[0], rtol=1e-4, atol=1e-4)


def test_no_steps_leave_the_state_as_it_was():
    model, x = network(Echo), spikes()
    state = model(x)[1]
    torch.testing.assert_close(model(x[:0], state)[1], state, rtol=0, atol=0)
    assert model(x[:0])[1][1].keys() == state[1].keys() == {"u", "emitted", "input_last", "recurrent_last"}


def test_it_trains_in_bounded_memory():
    model, x, labels = network(OneToOne), spikes(batch=6), torch.arange(6) % 3
    long, optimizer, losses = (
        ff.nn.Checkpointed(model, "standard"),
        torch.optim.Adam(model.parameters(), 0.02),
        [],
    )
    for _ in range(12):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(long(x)[0], labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.5 * losses[0]


def test_profile_counts_its_operations_and_says_that_torch_makes_its_currents():
    model, x = network(OneToOne), spikes()
    with ff.profile(model) as profile:
        model(x)
    backends = [layer.backend for layer in profile.layers.values()]
    assert backends == ["cpu", "cpu, currents in torch", "cpu, currents in torch", "cpu"]
    assert profile.layers["2"].forward.accumulates == model[:2](x)[0].sum() > 0
    assert profile.layers["2"].forward.dense == 30 * 4 * 24


def test_nir_refuses_it():
    pytest.importorskip("nir")
    with pytest.raises(ValueError, match="kind of connection"):
        ff.interop.to_nir(ff.nn.LIF(OneToOne(3), 3, reset="zero"), dt=1e-3)


def test_shapes_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match="recurrent connection from 5 units"):
        ff.nn.LIF(3, 5, recurrent=OneToOne(3))
    with pytest.raises(ValueError, match=r"OneToOne to give currents of shape \[2, 1, 1\], got \[2, 1, 3\]"):
        ff.nn.LIF(OneToOne(3), 1)(torch.ones(2, 1, 3))
