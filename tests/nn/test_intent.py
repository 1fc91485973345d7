"""Programs that once got something else than they meant, in silence."""

import copy
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import fewfire as ff
from fewfire import nn
from fewfire.nn import Learned

DELTA = [nn.DeltaLSTM, nn.DeltaGRU, nn.DeltaRNN]


def spikes(steps=10, batch=3, units=30):
    return ff.Events.from_dense(torch.rand(steps, batch, units) < 0.2)


@pytest.mark.parametrize("bounds", [(0.8, 1), (0.5, float("inf"))])
def test_a_learned_constant_loads_with_its_range(bounds):
    a = nn.LIF(30, 32, beta=Learned(torch.full((32,), 0.9), *bounds))
    b = nn.LIF(30, 32, learn=["beta"])
    saved = a.state_dict()
    b.load_state_dict(saved)
    assert torch.equal(b.beta(), a.beta()) and "beta.bounds" in saved
    with pytest.raises(ValueError, match=r"beta\.bounds"):
        b.load_state_dict(saved | {"beta.bounds": torch.tensor([1.0, 0.0])})


def test_a_state_dict_without_ranges_loads():
    layer = nn.LIF(3, 2, learn=["beta"])
    layer.load_state_dict({"input_weight": torch.ones(3, 2), "beta.raw": torch.zeros(2)})
    assert layer.beta().tolist() == [0.5, 0.5]


@pytest.mark.parametrize("reduce", ["mean", "max", "softmax"])
def test_a_restart_forgets_the_totals_and_nothing_else(reduce):
    first = nn.LIF(30, 16, recurrent=True, dropout=0.3, cap=9, track_activity=True)
    second = nn.DeltaGRU(16, 8, num_layers=2, dropout=0.2, track_activity=True)
    model, x = nn.Sequential(first, second, nn.Readout(8, 4, reduce=reduce)), spikes(30)
    plain = restarted = nn.detach(model(x[:10])[1])
    for chunk in (x[10:20], x[20:]):
        before, kept = plain, copy.deepcopy(restarted)
        out, after = model(chunk, nn.detach(restarted, restart=True))
        torch.testing.assert_close(restarted, kept, rtol=0, atol=0)
        hidden, plain = model[:2](chunk, before[:2])
        _, traces, last = model[2].trace(hidden, before[2])
        plain, restarted, u = nn.detach((*plain, last)), nn.detach(after), traces["u"]
        expected = {"mean": u.mean(0), "max": u.amax(0), "softmax": u.softmax(2).sum(0)}[reduce]
        torch.testing.assert_close(out, expected)
        fired = plain[0]["activity"] - before[0]["activity"]
        torch.testing.assert_close(nn.rate_penalty(after), (fired.mean(0) / 10).square().mean())
        sent = [plain[1].memory[f"activity_l{k}"] - before[1].memory[f"activity_l{k}"] for k in (0, 1)]
        torch.testing.assert_close(nn.delta_penalty(after), sum(each.mean() for each in sent) / 10)
        assert torch.equal(after[0]["dropped"], plain[0]["dropped"] - before[0]["dropped"])


def test_truncated_backpropagation_with_a_restart_does_not_fade():
    model = nn.Sequential(nn.LIF(30, 32, track_activity=True), nn.Readout(32, 4))
    x, state, norms = spikes(20), None, []
    for _ in range(100):
        out, state = model(x, state)
        loss = out.sum() + nn.rate_penalty(state)
        norms.append(torch.autograd.grad(loss, model[0].input_weight)[0].norm())
        state = nn.detach(state, restart=True)
    assert 0.7 < norms[-1] / norms[1] < 1.4


def test_a_restart_leaves_a_cells_own_variables_alone():
    state = {"v": torch.ones(2, 3), "total": torch.ones(2, 3), "step": torch.ones(2)}
    torch.testing.assert_close(nn.detach(state, restart=True), state)


def test_a_computed_constant_warns_and_its_advice_works():
    tau = torch.nn.Parameter(torch.tensor(10.0))
    with pytest.warns(UserWarning, match=r"beta requires grad.*layer\.beta = "):
        layer = nn.LIF(30, 32, beta=torch.exp(-1 / tau))
    layer.beta = torch.exp(-1 / tau)
    layer(spikes())[0].sum().backward()
    assert tau.grad != 0
    with warnings.catch_warnings(action="error"):
        nn.LIF(30, 32, beta=torch.exp(-1 / tau).detach(), threshold=torch.nn.Parameter(torch.ones(32)))


@pytest.mark.parametrize("learn", [False, True])
def test_an_array_is_a_constant(learn):
    beta, x, found = np.linspace(0.95, 0.5, 32)[::-1], spikes(), []
    for value in (beta, torch.tensor(beta.copy())):
        torch.manual_seed(0)
        found.append(nn.LIF(30, 32, beta=value, learn=learn)(x)[1])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    torch.testing.assert_close(Learned(beta, 0, 1)(), torch.tensor(beta.copy()).float())
    layer = nn.Readout(30, 32)
    layer.beta = beta
    assert layer(x)[0].dtype == torch.float32
    with pytest.raises(ValueError, match="beta from"):
        nn.LIF(30, 32, beta=beta * 2)


@pytest.mark.parametrize("kind", [nn.LIF, nn.EGRU, nn.Readout, *DELTA])
@pytest.mark.parametrize("forward_too", [False, True])
def test_autocast_reaches_no_gradient(kind, forward_too, on_backend):
    layer, x = kind(30, 32), torch.randn(6, 3, 30, requires_grad=True)
    found = []
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled and forward_too):
            y, state = layer(x[1:], layer(x[:1])[1])
            loss = y.sum() + layer(x[:1], state)[0].sum()
        seen = []
        hook = x.register_hook(lambda _, seen=seen: seen.append(torch.is_autocast_enabled("cpu")))
        with torch.autocast("cpu", enabled=enabled):
            found.append(torch.autograd.grad(loss, [x, *layer.parameters()]))
            assert seen == [enabled] and torch.is_autocast_enabled("cpu") == enabled
        hook.remove()
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential, nn.Checkpointed])
def test_a_backward_hook_that_cannot_fire_is_refused(register, wrap):
    model = wrap(nn.LIF(30, 32))
    getattr(model, register)(print)
    with pytest.raises(NotImplementedError, match="Identity"):
        model(spikes())


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_backward_hooks_fire_on_tensors():
    model, seen = nn.Sequential(nn.LIF(30, 32), torch.nn.Identity(), nn.Readout(32, 2)), []
    for module in model[1:]:
        module.register_full_backward_hook(lambda _, __, outputs: seen.append(outputs[0].shape))
    model(spikes())[0].sum().backward()
    assert seen == [(3, 2), (10, 3, 32)]
    layer = nn.DeltaGRU(30, 4)
    layer.register_full_backward_hook(print)
    with pytest.warns(UserWarning, match="no held values"):
        layer(spikes(), layer(spikes())[1])


@pytest.mark.parametrize("kind", DELTA)
@pytest.mark.parametrize(
    ("options", "shape"),
    [({}, (4, 3, 5)), ({}, (1, 3, 5)), ({}, (4, 5)), ({"num_layers": 2, "bidirectional": True}, (4, 3, 5))],
)
def test_a_delta_state_can_be_detached_in_place(kind, options, shape):
    layer, chunks = kind(5, 7, track_activity=len(shape) == 2, **options), torch.randn(3, *shape)

    def in_place(state):
        for h in state if isinstance(state, tuple) else [state]:
            h.detach_()
        return state

    found = []
    for detach in (in_place, nn.detach):
        state = None
        found.append([])
        for x in chunks:
            y, state = layer(x, state)
            found[-1] += y, *torch.autograd.grad(y.sum(), list(layer.parameters()))
            state = detach(state)
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("kind", DELTA)
def test_a_sample_of_a_delta_state_can_be_reset_in_place(kind):
    layer, x = kind(5, 7, threshold=0.0), torch.randn(4, 3, 5)
    state = layer(x)[1]
    for h in state if isinstance(state, tuple) else [state]:
        h[:, 1] = 0
    y = layer(x, state)[0]
    y.sum().backward()
    torch.testing.assert_close(y[:, 1], layer(x)[0][:, 1])


def test_the_error_after_an_outlier_is_as_documented_and_ends_with_the_call():
    layer, exact, x = nn.DeltaLSTM(5, 16, threshold=0.0), torch.nn.LSTM(5, 16), torch.randn(200, 1, 5)
    exact.load_state_dict(layer.state_dict())
    x[10, 0, 2] = 1e6
    truth = exact.double()(x.double())[0]
    assert (layer(x)[0] - truth).abs().max() < 1e-7 * 1e6
    assert (layer(x[12:], layer(x[:12])[1])[0] - truth[12:])[50:].abs().max() < 1e-5


SMOOTH = {"surrogate": ff.surrogate.ATan()}
MODELS = {
    "stack": lambda: nn.Sequential(nn.LIF(6, 8, recurrent=True, **SMOOTH), nn.Readout(8, 3)),
    "learned": lambda: nn.Sequential(nn.AdLIF(6, 8, cap=5), nn.EGRU(8, 8), nn.Readout(8, 3, reduce="max")),
    "lstm": lambda: nn.DeltaLSTM(6, 3),
    "gru": lambda: nn.DeltaGRU(6, 3, num_layers=2, bidirectional=True),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("convert", [lambda x: x, ff.Events.from_dense], ids=["tensor", "events"])
def test_the_reference_serves_second_derivatives_and_torch_func(build, convert):
    model, x = build().double().eval(), (torch.rand(4, 9, 1, 6) < 0.5).double()
    weights = dict(model.named_parameters())
    direction = {name: torch.randn_like(weight) for name, weight in weights.items()}

    def loss(weights, x):
        return torch.func.functional_call(model, weights, (convert(x),))[0].square().sum()

    def plain_gradient(x, **options):
        found = torch.autograd.grad(loss(weights, x), list(weights.values()), **options)
        return dict(zip(weights, found, strict=True))

    with ff.backend("reference"):
        each = [plain_gradient(sample) for sample in x]
        torch.testing.assert_close(torch.func.grad(loss)(weights, x[0]), each[0])
        batched = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)
        torch.testing.assert_close(batched, {name: torch.stack([g[name] for g in each]) for name in weights})

        # The same product with the Hessian, once along the lists and once in forward mode on dense tensors.
        slope = sum(
            (g * direction[name]).sum() for name, g in plain_gradient(x[0], create_graph=True).items()
        )
        second = torch.autograd.grad(slope, list(weights.values()))
        if not isinstance(model, nn.Sequential):
            _, expected = torch.func.jvp(lambda w: torch.func.grad(loss)(w, x[0]), (weights,), (direction,))
        else:  # With a surrogate the second derivative is not symmetric, so the order of the two matters.
            expected = torch.func.vjp(lambda w: torch.func.grad(loss)(w, x[0]), weights)[1](direction)[0]
        assert any(each.any() for each in second)
        torch.testing.assert_close(list(second), list(expected.values()))


def test_the_reference_serves_forward_mode_and_batched_gradients():
    model, x = MODELS["stack"]().double(), torch.rand(5, 2, 6).double()
    with ff.backend("reference"):
        expected = torch.autograd.functional.jacobian(lambda x: model(x)[0], x)
        assert expected.any()
        torch.testing.assert_close(torch.func.jacfwd(lambda x: model(x)[0])(x), expected)
        found = torch.autograd.functional.jacobian(lambda x: model(x)[0], x, vectorize=True)
        torch.testing.assert_close(found, expected)


def test_a_gradient_penalty_on_events_matches_finite_differences():
    layer, x = nn.Readout(6, 3).double(), (torch.rand(5, 2, 6) < 0.5).double()

    def loss(weight, scale):
        out = torch.func.functional_call(layer, {"input_weight": weight}, (ff.Events.from_dense(x) * scale,))
        return F.cross_entropy(out[0], torch.tensor([0, 2]))

    with ff.backend("reference"):
        assert torch.autograd.gradgradcheck(
            loss, (layer.input_weight, torch.rand(6).double().requires_grad_())
        )


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_can_use_several_threads():
    script = """
import multiprocessing, torch, fewfire as ff
torch.set_num_threads(2)
layer, x = ff.nn.LIF(100, 300), ff.Events.from_dense(torch.rand(200, 16, 100) < 0.1)
def work(_):
    torch.set_num_threads(2)
    return layer(x)[0].to_dense().count_nonzero().item()
expected = work(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map_async(work, range(4)).get(60) == [expected] * 4
assert work(0) == expected > 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
