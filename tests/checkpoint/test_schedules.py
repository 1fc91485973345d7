"""Every schedule, at every small length, on a machine that moves names in place of tensors."""

import math
from collections import Counter

import pytest

from fewfire.checkpoint import Double, Hierarchical, Remote, Standard
from fewfire.checkpoint._actions import Advance, Drop, Fetch, Keep, Restore, Reverse, Send


class Machine:
    def __init__(self, steps):
        self.working, self.reversed_to = 0, steps
        self.local, self.remote = set(), set()
        self.peak = self.sent = self.sends = self.fetches = 0
        self.spans, self.exposed = [], 0
        self._moving = set()

    def run(self, actions):
        self.spans = []
        for action in actions:
            self._do(action)
            self.peak = max(self.peak, len(self.local))
        return self.spans

    def _do(self, action):
        match action:
            case Advance(start, stop) | Reverse(start, stop):
                assert self.working == start < stop
                self.spans.append((start, stop))
                self._moving.clear()
                self.working = stop
                if isinstance(action, Reverse):
                    assert stop == self.reversed_to
                    self.working, self.reversed_to = None, start
            case Keep(step):
                assert self.working == step and step not in self.local
                self.local.add(step)
            case Restore(step):
                assert step in self.local
                self.exposed += step in self._moving
                self.working = step
            case Drop(step):
                self.exposed += step in self._moving
                self.local.remove(step)
            case Send(steps):
                assert self.local >= set(steps)
                self.remote.add(steps)
                self._moving |= set(steps)
                self.sends += 1
                self.sent += len(steps)
            case Fetch(steps):
                self.remote.remove(steps)
                assert self.local.isdisjoint(steps)
                self.local |= set(steps)
                self._moving |= set(steps)
                self.fetches += 1


def family(kind):
    for chunk in range(1, 8):
        if kind in (Standard, Remote):
            yield kind(chunk)
        else:
            yield from (kind(chunk, n * chunk if kind is Double else n) for n in range(1, 6))


@pytest.mark.parametrize("kind", [Standard, Remote, Hierarchical, Double])
def test_every_small_length_is_reversed_at_the_stated_cost(kind):
    for schedule in family(kind):
        for steps in range(50):
            machine = Machine(steps)
            forward = machine.run(schedule.forward(steps))
            assert machine.working == steps
            backward = machine.run(schedule.backward(steps))
            assert machine.reversed_to == 0 and not machine.local and not machine.remote
            assert set(backward) == set(forward), "a recomputation must replay the forward pass's spans"
            assert max(Counter(backward).values(), default=0) <= (2 if kind is Double else 1)
            assert machine.exposed == 0, "each transfer must have a chunk's work to hide behind"
            assert machine.sends == machine.fetches
            recomputed = sum(stop - start for start, stop in backward)
            counted = (machine.peak, machine.sent, machine.sends, recomputed, len(backward))
            assert schedule.counts(steps) == counted


@pytest.mark.parametrize(
    ("schedule", "local", "transfers", "recomputed"),
    [
        (Standard(100), 2 * math.sqrt(10_000), 0, 10_000),
        (Remote(100), 100 + 1, 10_000 / 100 - 1, 10_000),
        (Hierarchical(100, 5), 100 + 5, 10_000 / 500 - 1, 10_000),
        (Double(10, 100), 2 * 10_000**0.25, 10_000 / 100 - 1, 10_000 + (10_000 - 100) * (1 - 10 / 100)),
    ],
)
def test_the_documented_formulas(schedule, local, transfers, recomputed):
    counts = schedule.counts(10_000)
    assert (counts.local + schedule.chunk, counts.transfers) == (local, transfers)
    assert counts.recomputed_steps == recomputed


def test_a_stream_is_lazy_and_can_be_asked_for_again():
    schedule = Double(10, 100)
    assert next(schedule.backward(10**15)) == next(schedule.backward(10**15)) == Restore(10**15 - 10)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Standard(0), "chunk to be a positive integer"),
        (lambda: Standard(2.5), "chunk to be a positive integer"),
        (lambda: Hierarchical(4, -1), "group to be a positive integer"),
        (lambda: Double(4, 10), "multiple of chunk=4"),
        (lambda: Remote(4, "disk"), "Disk"),
    ],
)
def test_bad_sizes_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
