"""Compares the time and peak memory of a training step, with each contender in a process of its own.

A step may take a quarter of a minute and several gigabytes, so no step is wasted. A contender first runs a
miniature of its case. That compiles and loads what it needs, and shows that it computes fewfire's gradients:
at full size it would not, because among a hundred million spikes rounding flips a few, and each layer spreads
the flips. Its first step at full size then gives its memory, and the others its time.
"""

import contextlib
import functools
import multiprocessing
import pickle
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch

import fewfire as ff
from benchmarks.memory import peak_growth
from fewfire.bench.comparison import activity
from fewfire.bench.timing import Spread, Timing, clock, in_turn, take_turn
from fewfire.bench.workloads import training_step

TURN_SECONDS = 0.4  # Longer turns give steadier medians of short steps.
# A contender whose first step takes over SLOW_MS, and BEHIND times as long as another peer's, is not timed
# again. The first is what a further round may cost, and the second exceeds the machine's noise.
SLOW_MS, BEHIND = 2000, 1.4
GRADIENT_TOLERANCE = 1e-3  # Of the miniature, relative to each gradient's norm.
LOSS_TOLERANCE = 0.05  # At full size, where some spikes differ.


class Case(NamedTuple):
    model: ff.nn.Sequential
    x: torch.Tensor  # Dense and flat.
    labels: torch.Tensor


class Contender(NamedTuple):
    step: Callable  # Forward and backward. Returns the loss.
    gradients: (
        Callable  # Those of the last step, under the names and in the layout of the model's parameters.
    )


class Entry(NamedTuple):
    make: Callable[[Case], Contender]
    case: Case
    miniature: Case
    # A trained network cannot be shrunk, and even on two samples torch's batch norm rounds enough to flip
    # spikes. Its miniature then only warms a contender up, and the losses alone are compared.
    compares_gradients: bool = True


class Result(NamedTuple):
    ms: Timing
    rounds: list[float]  # The median of each.
    megabytes: float
    loss: float


def fewfire(case):
    events = ff.Events.from_dense(case.x)
    return in_torch(lambda: case.model(events)[0], case)


def in_torch(logits, case):
    """A contender that computes its logits from the model's own parameters."""
    named = dict(case.model.named_parameters())
    return Contender(
        training_step(logits, list(named.values()), case.labels),
        lambda: {name: each.grad for name, each in named.items() if each.grad is not None},
    )


def firing(case):
    """The shares of neurons that fire and that are listed, as means over the layers."""
    return activity(case.model, fewfire(case).step)[:2]


def contest(entries, rounds):
    """The `Result` of each entry, by name. Exits if one does not compute what fewfire does."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in entries}

        def ask(name, *call):
            return processes[name].submit(*call).result()

        # Plain pickles, as torch's own would have the processes share the model's memory.
        jobs = {name: processes[name].submit(_prepare, pickle.dumps(entries[name])) for name in entries}
        for name, job in jobs.items():
            gradients = job.result()
            if entries[name].compares_gradients:
                _check_gradients(name, entries[name].miniature, gradients)
        first = {name: ask(name, _first_step) for name in entries}
        turns = {name: [[ms]] for name, (ms, _, _) in first.items()}
        peers = [name for name, entry in entries.items() if entry.make is not fewfire]
        limit = max(SLOW_MS, BEHIND * min((first[name][0] for name in peers), default=0))
        timed = [name for name in entries if name not in peers or first[name][0] <= limit]
        turns |= in_turn({name: functools.partial(ask, name, _turn) for name in timed}, rounds)
    results = {
        name: Result(
            Timing.of([ms for turn in turns[name] for ms in turn]),
            [Spread.of(turn).median for turn in turns[name]],
            *first[name][1:],
        )
        for name in entries
    }
    _check_losses(entries, results)
    return results


def ratio(above, below):
    """How many times as long one result took as another, round by round."""
    if len(above.rounds) != len(below.rounds):
        return Spread.of([above.ms.median / ms for ms in below.rounds])
    return Spread.of_ratios(above.rounds, below.rounds)


def _check_gradients(name, miniature, found):
    ours = fewfire(miniature)
    ours.step()
    for key, expected in ours.gradients().items():
        if key not in found:
            raise SystemExit(f"{name} gives no gradient for {key}")
        error = float((torch.from_numpy(found[key]) - expected).norm() / expected.norm())
        if not error < GRADIENT_TOLERANCE:
            raise SystemExit(f"{name} differs from fewfire by {error:.2%} in the gradient of {key}")


def _check_losses(entries, results):
    ours = {id(entry.case): results[name].loss for name, entry in entries.items() if entry.make is fewfire}
    for name, entry in entries.items():
        loss, expected = results[name].loss, ours.get(id(entry.case), results[name].loss)
        if not abs(loss - expected) <= LOSS_TOLERANCE * max(expected, 1):
            raise SystemExit(f"{name} has a loss of {loss:.4f}, and fewfire of {expected:.4f}")


# The rest runs in a contender's process.

_here = {}


def _prepare(pickled):
    make, case, miniature, _ = pickle.loads(pickled)
    small = make(miniature)
    small.step()
    _here["step"] = make(case).step
    return {name: torch.as_tensor(each).numpy() for name, each in small.gradients().items()}


def _first_step():
    """Its milliseconds, megabytes and loss."""
    losses, times = [], []
    grown = peak_growth(lambda: times.append(clock(lambda: losses.append(float(_here["step"]())))))
    return times[0], grown / 1e6, losses[0]


def _turn():
    return take_turn(_here["step"], TURN_SECONDS)
