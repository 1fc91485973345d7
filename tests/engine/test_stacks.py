"""Layers that run as one call give what they give one by one."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fewfire as ff
from fewfire.engine.cpu.compiler import bounds
from fewfire.engine.cpu.runtime import threads
from fewfire.events import lists

nn = ff.nn
STACKS = {
    "recurrent": lambda: [
        nn.LIF(20, 70, recurrent=True),
        nn.ALIF(70, 130, recurrent=True),
        nn.Readout(130, 3),
    ],
    "dropout": lambda: [
        nn.AdLIF(20, 70, recurrent=True, dropout=0.3),
        nn.LIF(70, 33, dropout=0.2, bias=True),
    ],
    "graded": lambda: [nn.EGRU(20, 40, dropout=0.25), nn.EGRU(40, 65), nn.Readout(65, 3, reduce="none")],
    "capped": lambda: [nn.LIF(20, 90, cap=5, track_activity=True), nn.CubaLIF(90, 9, cap=2, recurrent=True)],
    "frozen": lambda: [
        nn.EGRU(20, 30).requires_grad_(False),
        nn.LIF(30, 30),
        nn.Readout(30, 3, reduce="max"),
    ],
    "frozen above": lambda: [nn.LIF(20, 30), nn.LIF(30, 30).requires_grad_(False), nn.Readout(30, 2)],
}


@contextlib.contextmanager
def counting_calls():
    sizes = []
    ff.engine.meters.append(lambda backend, calls, results: sizes.append(len(calls)))
    try:
        yield sizes
    finally:
        ff.engine.meters.pop()


def one_by_one(model, x, state, lengths):
    states = []
    for layer, own in zip(model, state or [None] * len(model), strict=True):
        x, own = layer(x, own, lengths=lengths)
        states.append(own)
    return x, tuple(states)


@pytest.mark.parametrize(("batch", "workers"), [(1, 1), (1, 3), (7, 3)])
@pytest.mark.parametrize("name", STACKS)
def test_a_stack_equals_its_layers(name, batch, workers, monkeypatch):
    monkeypatch.setattr(bounds, "enabled", batch > 1)
    monkeypatch.setattr(threads, "workers", lambda work, most: max(1, min(workers, most)))
    model, x = nn.Sequential(*STACKS[name]()), ff.Events.from_dense(torch.rand(80, batch, 20) < 0.4)
    lengths = torch.tensor([40, 0, 1, 39, 17, 40, 8][:batch])
    leaves = [p for p in model.parameters() if p.requires_grad]
    leaves += [] if name == "frozen" else [lists(x).values.requires_grad_()]
    results = []
    for run in (lambda *a: model(*a[:2], lengths=a[2]), lambda *a: one_by_one(model, *a)):
        torch.manual_seed(1)
        with counting_calls() as sizes:
            first, state = run(x[:40], None, None)
            second, state = run(x[40:], state, lengths)
        outputs = [first.to_dense(), second.to_dense(), *tree_leaves(state)]
        loss = sum((each * torch.rand_like(each)).sum() for each in outputs if each.requires_grad)
        results.append((sizes, outputs, torch.autograd.grad(loss, leaves)))
    (fused, outputs, gradients), (apart, expected_outputs, expected_gradients) = results
    assert fused == [len(model)] * 2 and apart == [1] * 2 * len(model)
    assert [each.requires_grad for each in outputs] == [each.requires_grad for each in expected_outputs]
    torch.testing.assert_close(outputs, expected_outputs, rtol=0, atol=0)
    for found, expected in zip(gradients, expected_gradients, strict=True):
        assert found.any()
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


def test_hooks_plain_modules_and_profile_split_the_run():
    layers = [nn.LIF(5, 5) for _ in range(7)]
    model, x, seen = nn.Sequential(*layers[:5], torch.nn.Identity(), *layers[5:]), torch.ones(3, 1, 5), []
    layers[2].register_forward_hook(lambda layer, given, returned: seen.append(returned[0]))
    with counting_calls() as sizes:
        model(x)
    assert sizes == [2, 1, 2, 2] and torch.equal(seen[0].to_dense(), model[:3](x)[0].to_dense())
    for watching in (
        lambda: ff.profile(model),
        lambda: torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
    ):
        with watching(), counting_calls() as sizes:
            model(x)
        assert sizes == [1] * 7


def test_a_subclass_keeps_its_own_forward():
    class Doubling(nn.LIF):
        def forward(self, x, state=None, *, lengths=None):
            y, state = super().forward(x, state, lengths=lengths)
            return 2 * y, state

    assert nn.Sequential(nn.LIF(9, 30), Doubling(30, 30))(torch.rand(20, 2, 9))[0].to_dense().max() == 2


def test_layers_above_the_loss_get_no_gradient():
    model = nn.Sequential(nn.LIF(9, 30, track_activity=True), nn.LIF(30, 30), nn.Readout(30, 2))
    nn.rate_penalty(model(torch.rand(20, 2, 9))[1]).backward()
    assert [weight.grad is None for weight in model.parameters()] == [False, True, True]


def test_a_frozen_layer_may_learn_by_another_rule_before_the_backward_pass():
    model, x = (
        nn.Sequential(nn.LIF(9, 30).requires_grad_(False), nn.Readout(30, 2)),
        torch.rand(20, 2, 9).round(),
    )
    y, expected = model(ff.Events.from_dense(x))[0].sum(), model(ff.Events.from_dense(x))[0].sum()
    gradient = torch.autograd.grad(expected, model[1].input_weight)
    model[0].input_weight.zero_()
    torch.testing.assert_close(torch.autograd.grad(y, model[1].input_weight), gradient, rtol=0, atol=0)


def test_a_nan_between_layers_reaches_the_gradient_of_its_own_row_alone():
    model, currents = nn.Sequential(nn.LIF(None, 70), nn.Readout(70, 2)), torch.rand(6, 1, 70)
    currents[3, 0, 66] = torch.nan
    y, _ = model(currents)
    y.sum().backward()
    assert y.isnan().all() and model[1].input_weight.grad.isnan().any(1).nonzero().tolist() == [[66]]


def test_a_hidden_layer_keeps_three_bits_for_each_neuron_and_step():
    model, saved = nn.Sequential(nn.LIF(None, 256, recurrent=True), nn.Readout(256, 2)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(torch.rand(100, 4, 256))
    assert [x.nbytes for x in saved if x.dtype == torch.uint8] == [100 * 4 * 256 * 3 // 8]
