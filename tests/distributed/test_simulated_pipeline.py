"""The one-process executor against independent loops. It is in turn the oracle for real processes."""

import copy
import io
import itertools
import time
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fewfire as ff
from fewfire.distributed import Pipeline, balance
from fewfire.distributed._partition import partition
from tests.distributed.cases import cross_entropy, delayed, feed, plain, recordings, spiking, vectors

EXACT = {"rtol": 1e-10, "atol": 1e-12}


def simulated(model, stages, optimizer=None, **options):
    return Pipeline(model, stages, cross_entropy, optimizer or delayed(), simulate=True, **options)


def by_hand(weights, batches, predict, stash, lr=0.02, m=0.8):
    """A tanh network with one matrix a stage, trained without autograd from a history of its weights."""
    delays = [2 * s for s in reversed(range(len(weights)))]
    history = [[w.detach().clone()] for w in weights]
    velocities = [[torch.zeros_like(w)] for w in weights]
    for i, (x, _, labels) in enumerate(batches):
        activations, used = [x], []
        for past, v, delay in zip(history, velocities, delays, strict=True):
            k = max(i - delay, 0)
            ahead = {None: 0, "velocity": -lr * v[k], "weights": past[k] - past[max(k - 1, 0)]}[predict]
            used.append(past[k] + delay * ahead)
            activations.append(torch.tanh(activations[-1] @ used[-1].T))
        grad = (activations[-1].softmax(1) - torch.eye(3)[labels]) / len(labels)
        for s in reversed(range(len(weights))):
            grad = grad * (1 - activations[s + 1] ** 2)
            g, grad = grad.T @ activations[s], grad @ (used[s] if stash else history[s][i])
            velocities[s].append(m * velocities[s][i] + g)
            a, b = m ** delays[s], (1 - m ** delays[s]) / (1 - m)
            history[s].append(history[s][i] - lr * (a * velocities[s][-1] + b * g))
    return [past[-1] for past in history]


def tanh_network(wrap=lambda stage: stage):
    pairs = itertools.pairwise([6, 7, 5, 4, 3])
    stages = [torch.nn.Sequential(torch.nn.Linear(*pair, bias=False), torch.nn.Tanh()) for pair in pairs]
    return torch.nn.Sequential(*map(wrap, stages)).double()


@pytest.mark.parametrize("stash", [False, True])
@pytest.mark.parametrize("predict", [None, "velocity", "weights"])
@pytest.mark.parametrize("count", [3, 14])
def test_each_pass_reads_the_weights_that_the_schedule_says(predict, stash, count):
    model = tanh_network()
    expected = by_hand(list(model.parameters()), vectors(count, torch.float64), predict, stash)
    losses = feed(simulated(model, [1] * 4, delayed(predict), stash=stash), vectors(count, torch.float64))
    assert len(losses) == count
    assert_close(list(model.parameters()), expected, **EXACT)


def test_thirty_stages_have_the_stated_delays():
    delays = []

    def optimizer(parameters, delay):
        delays.append(delay)
        return torch.optim.SGD(parameters, lr=0.01)

    model = torch.nn.Sequential(*(torch.nn.Linear(6, 6) for _ in range(30)))
    assert feed(simulated(model, [1] * 30, optimizer), vectors(3)).isfinite().all()
    assert delays == list(range(58, -1, -2))


def test_fill_and_drain_is_sgd_on_the_joined_batches():
    model, batches = spiking().double(), list(recordings(8, torch.float64))
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), 0.02, 0.8)
    with ff.backend("reference"):
        feed(simulated(model, [1, 2, 1], accumulate=3), batches)
        for group in (batches[:3], batches[3:6], batches[6:]):
            optimizer.zero_grad()
            logits = torch.cat([twin(x, lengths=lengths)[0] for x, lengths, _ in group])
            cross_entropy(logits, torch.cat([labels for *_, labels in group])).backward()
            optimizer.step()
    assert_close(model.state_dict(), twin.state_dict(), **EXACT)


def test_a_penalty_reaches_every_stage():
    model, (batch,) = spiking(track_activity=True).double(), recordings(1, torch.float64)
    twin = copy.deepcopy(model)
    with ff.backend("reference"):
        feed(simulated(model, [1, 2, 1], delayed(compensate=False), penalty=ff.nn.rate_penalty), [batch])
        logits, state = twin(batch[0], lengths=batch[1])
        (cross_entropy(logits, batch[2]) + ff.nn.rate_penalty(state)).backward()
    assert_close(list(model.parameters()), [p - 0.02 * p.grad for p in twin.parameters()], **EXACT)


@pytest.mark.parametrize(("stash", "predict"), [(False, None), (False, "weights"), (True, "weights")])
def test_checkpointing_changes_nothing(stash, predict):
    models = [spiking(dropout=0.1).double() for _ in range(2)]
    with ff.backend("reference"):
        for model in (models[0], ff.nn.Checkpointed(models[1], ff.checkpoint.Standard(chunk=4))):
            torch.manual_seed(3)
            feed(simulated(model, [1, 1, 2], delayed(predict), stash=stash), recordings(6, torch.float64))
    assert_close(models[1].state_dict(), models[0].state_dict(), **EXACT)


@pytest.mark.parametrize("stash", [False, True])
def test_the_cpu_backend_reads_the_same_weights_as_the_reference(stash):
    models = {"cpu": spiking(), "reference": spiking()}
    for backend, model in models.items():
        with ff.backend(backend):
            feed(simulated(model, [1, 1, 2], stash=stash), recordings(9))
    assert_close(models["cpu"].state_dict(), models["reference"].state_dict(), rtol=1e-5, atol=1e-6)


class Recomputed(torch.nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


def test_torchs_checkpoint_needs_stashing_and_says_so():
    model = tanh_network(Recomputed)
    expected = by_hand(list(model.parameters()), vectors(9, torch.float64), "weights", stash=True)
    feed(simulated(model, [1] * 4, stash=True), vectors(9, torch.float64))
    assert_close(list(model.parameters()), expected, **EXACT)
    with pytest.raises(ValueError, match="stash=True"):
        feed(simulated(model, [1] * 4), vectors(9, torch.float64))


def test_without_stashing_no_copy_of_the_weights_outlives_its_forward_pass():
    model, seen = tanh_network(), []
    model[1][0].register_forward_pre_hook(
        lambda layer, _: seen.append(weakref.ref(layer.weight.untyped_storage()))
    )
    pipeline = simulated(model, [1] * 4)
    for x, _, labels in vectors(9, torch.float64):
        pipeline.step(x, labels)
    assert [memory() for memory in seen[-4:]] == [None] * 4


def test_a_resumed_pipeline_equals_a_straight_one():
    straight, resumed, file = plain(), plain(), io.BytesIO()
    first = simulated(straight, [1, 2, 2, 2])
    feed(first, vectors(9))
    torch.save(first.state_dict(), file)
    file.seek(0)
    second = simulated(resumed, [1, 2, 2, 2])
    second.load_state_dict(torch.load(file, weights_only=True))
    for pipeline in (first, second):
        torch.manual_seed(5)
        feed(pipeline, vectors(9))
    assert_close(resumed.state_dict(), straight.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"stages \[3, 4\], got that of \[1, 2, 2, 2\]"):
        simulated(resumed, [3, 4]).load_state_dict(first.state_dict())


def test_the_first_version_of_the_state_still_loads():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Tanh())
    group = {
        "lr": 0.1,
        "momentum": 0.5,
        "delay": 2,
        "weight_decay": 0,
        "compensate": True,
        "predict": "velocity",
    }
    optimizer = {"state": {0: {"velocity": torch.ones(1, 1)}}, "param_groups": [group | {"params": [0]}]}
    stages = {
        0: {"weights": {"0.weight": torch.ones(1, 1)}, "optimizer": optimizer},
        1: {"weights": {}, "optimizer": None},
    }
    pipeline = simulated(model, [1, 1])
    pipeline.load_state_dict({"version": 1, "sizes": [1, 1], "stages": stages})
    assert pipeline.optimizers[0].predicted(model[0].weight).item() == pytest.approx(0.8)


class Overwrites(torch.nn.Module):
    def forward(self, x):
        return x.exp().mul_(2)


def test_mistakes_are_named():
    linear = torch.nn.Linear(6, 6)
    for model, stages, error, message in [
        (plain(), [3, 3], ValueError, "add up to the model's 7 modules"),
        (plain(), [7, 0], ValueError, "each stage's size"),
        (plain(), 2, TypeError, "list of sizes"),
        (linear, [1], TypeError, "expected a Sequential"),
        (torch.nn.Sequential(linear, linear), [1, 1], ValueError, "stages 0 and 1 share the parameter"),
        (torch.nn.Sequential(*spiking()), [2, 2], TypeError, "fewfire.nn.Sequential"),
    ]:
        with pytest.raises(error, match=message):
            simulated(model, stages)
    with pytest.raises(ValueError, match="expected a process group"):
        Pipeline(plain(), [3, 4], cross_entropy, delayed())
    with pytest.raises(RuntimeError, match="modified in place"):
        feed(simulated(torch.nn.Sequential(linear, Overwrites(), torch.nn.Tanh()), [2, 1]), vectors(1))

    pipeline = simulated(plain(), [3, 4])
    pipeline.step(torch.ones(2, 6), torch.zeros(2, dtype=torch.int64))
    with pytest.raises(ValueError, match=r"expected drain\(\) before state_dict"):
        pipeline.state_dict()
    with pytest.raises(ValueError, match="no lengths for a plain"):
        pipeline.step(torch.ones(2, 6), None, lengths=[1, 1])
    with pytest.raises(ValueError, match="earlier error"):
        pipeline.drain()


@given(st.lists(st.integers(0, 20), min_size=1, max_size=7), st.data())
def test_the_partition_is_the_best_there_is(costs, data):
    def dearest(cuts):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts]))

    stages = data.draw(st.integers(1, len(costs)))
    sizes = partition(costs, stages)
    assert len(sizes) == stages and min(sizes) > 0 and sum(sizes) == len(costs)
    every = itertools.combinations(range(1, len(costs)), stages - 1)
    assert dearest(itertools.accumulate(sizes)) == min(dearest([*cuts, len(costs)]) for cuts in every)


def test_balance_goes_by_measured_cost_and_changes_nothing(monkeypatch):
    model, clock = plain(), [0.0]
    before = copy.deepcopy(model.state_dict())

    def spend(seconds):
        return lambda *_: clock.__setitem__(0, clock[0] + seconds)

    for module, seconds in zip(model, [1, 1, 1, 1, 1, 2, 7], strict=True):
        module.register_forward_hook(spend(seconds))
    x = torch.randn(4, 6)
    random = torch.get_rng_state()
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert balance(model, x, 2) == [6, 1]
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random) and all(p.grad is None for p in model.parameters())
    with pytest.raises(ValueError, match="at most 7 stages"):
        balance(model, x, 8)
