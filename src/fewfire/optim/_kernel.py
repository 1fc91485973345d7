"""`DelayedSGD`'s update and prediction in one pass over memory. Imported on first use, as it loads LLVM."""

from typing import NamedTuple

from fewfire.engine import Floats, lanes, load, store


class Update(NamedTuple):
    size: int
    weights: Floats
    grad: Floats
    velocity: Floats
    followed: Floats  # What the prediction follows: the velocity, or the weights' change, which is then kept.
    follows_change: int
    ahead: Floats  # The prediction.
    factors: Floats


def update_and_predict(job: Update) -> None:
    whole = job.size & -lanes()
    for at in range(0, whole, lanes()):
        _update_vector(job, at, None)
    _update_vector(job, whole, job.size - whole)


def _update_vector(job: Update, at: int, count: int | None) -> None:
    weight_decay, momentum, reach = job.factors[0], job.factors[1], job.factors[4]
    weights = load(job.weights + at, lanes(), count)
    grad = load(job.grad + at, lanes(), count) + weight_decay * weights
    velocity = momentum * load(job.velocity + at, lanes(), count) + grad
    change = job.factors[2] * velocity + job.factors[3] * grad
    store(job.velocity + at, velocity, count)
    if job.follows_change:
        store(job.followed + at, change, count)
    store(job.weights + at, weights + change, count)
    store(job.ahead + at, weights + change + reach * (change if job.follows_change else velocity), count)
