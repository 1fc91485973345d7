import copy
import pickle
from collections import deque

import numpy as np
import pytest
import torch

from fewfire.optim import DelayedSGD, scale_to_batch

M, D = 0.9, 4
A, B = M**D, (1 - M**D) / (1 - M)
Z = np.polynomial.Polynomial([0, 1])
P = Z**2 - (1 + M) * Z + M

# The options, the largest stable lr x curvature, and the polynomial whose largest root is the error's rate.
METHODS = {
    "plain": ({"compensate": False}, 0.0265, lambda k: Z ** (D - 1) * P + k),
    "compensation": ({}, 0.0483, lambda k: Z**D * P + k * ((A + B) * Z - M * B)),
    "velocity prediction": (
        {"compensate": False, "predict": "velocity"},
        0.0494,
        lambda k: Z**D * P + k * ((1 + D) * Z - D),
    ),
    "weight prediction": (
        {"compensate": False, "predict": "weights"},
        0.0494,
        lambda k: Z**D * P + k * ((1 + D) * Z - D),
    ),
    "both, weight form": (
        {"predict": "weights"},
        0.0477,
        lambda k: Z ** (D + 1) * P + k * ((A + B) * Z - M * B) * ((1 + D) * Z - D),
    ),
    "both, velocity form": (
        {"predict": "velocity"},
        0.0405,
        lambda k: Z**D * P + k * ((A + B + D) * Z - (M * B + D)),
    ),
}


@pytest.mark.parametrize("method", METHODS)
def test_a_quadratic_is_stable_up_to_the_limit_and_follows_the_largest_root(method):
    options, limit, polynomial = METHODS[method]
    curvatures = torch.tensor([0.98 * limit, 1.02 * limit], dtype=torch.float64)
    w = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
    optimizer, late, errors = DelayedSGD([w], 1.0, M, D, **options), deque(), []
    for _ in range(1500):
        late.append(curvatures * optimizer.predicted(w))
        if len(late) > D:
            w.grad = late.popleft()
            optimizer.step()
        errors.append(w.detach().clone())
    sizes = torch.stack(errors).view(3, 500, 2).square().mean(1).sqrt()
    rates = (sizes[2] / sizes[1]) ** (1 / 500)
    assert rates[0] < 1 < rates[1]
    roots = [np.abs(polynomial(k).roots()).max() for k in curvatures.tolist()]
    assert rates.tolist() == pytest.approx(roots, abs=1e-4)


def descend(make, steps=6, w=None):
    w = torch.nn.Parameter(torch.linspace(-1, 1, 5, dtype=torch.float64)) if w is None else w
    optimizer = make([w])
    for _ in range(steps):
        optimizer.zero_grad(set_to_none=False)
        optimizer.step(lambda: (w.exp() - w * 2).sum().backward())
    return w, optimizer


@pytest.mark.parametrize(("delay", "nesterov"), [(0, False), (1, True)])
def test_no_delay_is_sgd_and_compensation_for_one_is_nesterov(delay, nesterov):
    ours, _ = descend(lambda p: DelayedSGD(p, 0.1, 0.8, delay, predict="weights", weight_decay=0.05))
    theirs, _ = descend(lambda p: torch.optim.SGD(p, 0.1, 0.8, nesterov=nesterov, weight_decay=0.05))
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)


def test_prediction_follows_its_equation_and_each_groups_delay():
    near, far, idle = (torch.nn.Parameter(torch.zeros(3, dtype=torch.float64)) for _ in range(3))
    groups = [{"params": [near, idle]}, {"params": [far], "delay": 5, "predict": "velocity"}]
    optimizer = DelayedSGD(groups, 0.1, 0.5, delay=2, predict="weights")
    assert torch.equal(optimizer.predicted(far), far)
    for _ in range(2):
        before = near.detach().clone()
        near.grad, far.grad = torch.ones_like(near), torch.ones_like(far)
        optimizer.step()
    torch.testing.assert_close(optimizer.predicted(near), near + 2 * (near - before))
    torch.testing.assert_close(optimizer.predicted(far), far - 0.1 * 5 * 1.5)
    assert torch.equal(optimizer.predicted(idle), idle)
    near.grad = None
    optimizer.step()
    assert torch.equal(optimizer.predicted(near), near)
    with pytest.raises(ValueError, match="this optimiser's parameters"):
        optimizer.predicted(torch.zeros(3))


def test_a_saved_or_copied_optimiser_carries_on():
    def make(parameters):
        return DelayedSGD(parameters, 0.05, 0.9, delay=3, predict="weights")

    straight, reference = descend(make, 6)
    w, first = descend(make, 3)
    for twin in (copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert torch.equal(twin.predicted(twin.param_groups[0]["params"][0]), first.predicted(w))

    def restored(parameters):
        optimizer = DelayedSGD(parameters, 1.0)
        optimizer.load_state_dict(first.state_dict())
        return optimizer

    w, second = descend(restored, 3, w)
    assert torch.equal(second.predicted(w), reference.predicted(straight))


@pytest.fixture(params=[1, 3], ids=["fused", "by torch"])
def threads(request, monkeypatch):
    monkeypatch.setattr("fewfire.optim._delayed._LEAST_TO_FUSE", 0)
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("predict", ["weights", "velocity"])
@pytest.mark.parametrize("compensate", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
def test_weights_and_predictions_equal_a_float64_loop(threads, predict, compensate, dtype, tolerance):
    lr, decay, (a, b) = 0.01, 0.05, (A, B) if compensate else (1, 0)
    tensors = [torch.randn(37, 5), torch.randn(5, 37).T, torch.randn(()), torch.randn(0, 3)]
    params = [torch.nn.Parameter(tensor.to(dtype)) for tensor in tensors]
    optimizer = DelayedSGD(params, lr, M, D, compensate, predict, decay)
    expected = [(p.detach().double().clone(), 0) for p in params]
    for _ in range(10):
        for p in params:
            p.grad = torch.randn_like(p)
        optimizer.step()
        for k, (p, (before, v)) in enumerate(zip(params, expected, strict=True)):
            g = p.grad.double() + decay * before
            v = M * v + g
            w = before - lr * (a * v + b * g)
            ahead = w + D * (w - before) if predict == "weights" else w - lr * D * v
            found = p.detach().double(), optimizer.predicted(p).double()
            torch.testing.assert_close(found, (w, ahead), rtol=0, atol=tolerance)
            expected[k] = w, v


def stepped(predict):
    w = torch.nn.Parameter(torch.randn(1001))
    optimizer, w.grad = DelayedSGD([w], 0.1, M, 3, predict=predict), torch.randn(1001)
    optimizer.step()
    return w, optimizer


@pytest.mark.parametrize("predict", ["weights", "velocity"])
@pytest.mark.parametrize(
    "then",
    [
        lambda w, optimizer: None,
        lambda w, optimizer: w.detach().clamp_(min=0),
        lambda w, optimizer: setattr(w, "data", torch.ones(1001)),
        lambda w, optimizer: optimizer.param_groups[0].update(lr=0.3),
        lambda w, optimizer: optimizer.param_groups[0].update(delay=1),
        lambda w, optimizer: optimizer.predicted(w).zero_(),
        lambda w, optimizer: optimizer.load_state_dict(
            stepped(optimizer.defaults["predict"])[1].state_dict()
        ),
    ],
    ids=["nothing", "clipped", "replaced", "lr", "delay", "overwritten", "loaded"],
)
def test_the_prediction_of_a_step_is_bit_for_bit_what_the_present_state_gives(threads, predict, then):
    w, optimizer = stepped(predict)
    then(w, optimizer)
    restored = DelayedSGD([w], 1.0)
    restored.load_state_dict(optimizer.state_dict())
    assert torch.equal(optimizer.predicted(w), restored.predicted(w))


def test_autograd_notices_a_step_and_state_of_another_shape_is_refused(threads):
    w, optimizer = stepped("weights")
    loss = w.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    optimizer.state[w]["velocity"] = torch.zeros(7)
    with pytest.raises(RuntimeError, match="size"):
        optimizer.step()


def test_state_saved_by_the_first_release_carries_on(threads):
    group = {
        "lr": 0.5,
        "momentum": 0.5,
        "delay": 1,
        "weight_decay": 0.0,
        "compensate": True,
        "predict": "weights",
    }
    state = {0: {"velocity": torch.tensor([2.0]), "change": torch.tensor([-1.0])}}
    w = torch.nn.Parameter(torch.tensor([4.0]))
    optimizer, w.grad = DelayedSGD([w], 1.0), torch.tensor([1.0])
    optimizer.load_state_dict({"state": state, "param_groups": [group | {"params": [0]}]})
    assert optimizer.predicted(w).item() == 3
    optimizer.step()
    assert (w.item(), optimizer.predicted(w).item()) == (3, 2)
    assert optimizer.state_dict()["state"][0].keys() == {"velocity", "change"}


def test_scaling_keeps_each_samples_total_effect_and_the_momentums_half_life():
    lr, momentum = scale_to_batch(0.1, 0.9, reference=128, batch=1)
    assert momentum**128 == pytest.approx(0.9)
    assert lr / (1 - momentum) == pytest.approx(0.1 / (1 - 0.9) / 128)
    assert scale_to_batch(0.1, 0.0, 8, 2) == (0.025, 0.0)
    with pytest.raises(ValueError, match="positive batch sizes"):
        scale_to_batch(0.1, 0.9, 128, 0)


@pytest.mark.parametrize(
    "wrong",
    [{"lr": -1}, {"momentum": 1}, {"delay": -1}, {"predict": "weight"}, {"weight_decay": float("nan")}],
)
def test_a_bad_setting_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        DelayedSGD([{"params": [torch.zeros(1)], **wrong}], lr=0.1)
