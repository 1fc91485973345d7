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
