"""A spotter's figures, on outputs whose reports can be counted by eye."""

import pytest
import torch

from fewfire.tasks import Score, Setup, Spot

DT = 0.1
YES, NO, OTHER, SILENCE = range(4)


def spot(**keys):
    return Spot(smooth=0, **keys).on(Setup(("yes", "no"), per_step=True, dt=DT))


def tally(task, words, scores, steps=360):
    """`words` has a class for each step at which one ends, and `scores` a class and its probability."""
    probabilities = torch.zeros(steps, 4)
    for step, (label, score) in scores.items():
        probabilities[step, label] = score
    probabilities[:, SILENCE] = 1 - probabilities.sum(1)
    targets = torch.from_numpy(Spot.targets(steps, words.items(), 2, DT)).long()
    return Score(tally=task.tally_sequence(probabilities.clamp(min=1e-9).log(), targets))


def test_hits_false_alarms_and_delays():
    task, words = spot(threshold=0.6), {20: YES, 50: NO, 80: YES, 110: OTHER, 140: OTHER, 170: NO, 200: NO}
    scores = {
        **{21: (YES, 0.9), 22: (YES, 0.9)},  # One report, at the end of step 21.
        **{47: (NO, 0.9), 55: (NO, 0.9)},  # A hit, and a repeat.
        81: (NO, 0.9),  # The wrong word.
        111: (YES, 0.7),
        171: (NO, 0.5),  # Too faint.
        210: (NO, 0.9),  # Too late.
    }
    both = (tally(task, words, scores) + tally(task, {}, {5: (YES, 0.8)})).tally
    expected = {"hits": 2 / 5, "other_words": 1 / 2, "noise_alarms": 100, "false_alarms": 5 * 50}
    assert task.metrics(both) == pytest.approx(expected | {"threshold": 0.6, "delay": -0.2, "merit": -0.1})
    details = task.details(both)
    assert details["delay_quantiles"] == {"5%": -0.2, "50%": -0.2, "95%": 0.2}
    assert details["words"]["no"] == {"spoken": 3, "reported": 1}
    assert details["curve"]["hits"][details["curve"]["threshold"].index(0.4)] == 3 / 5


@pytest.mark.parametrize(
    ("keys", "low", "high"),
    [({}, 0.71, 0.91), ({"caution": 0.1}, 0.31, 0.51), ({"caution": 0.1, "noise_alarms": 500}, 0, 0.21)],
)
def test_the_threshold_that_is_chosen(keys, low, high):
    task, words = spot(**keys), {20: YES, 50: NO, 80: YES, 110: OTHER}
    scores = {21: (YES, 0.91), 51: (NO, 0.51), 81: (YES, 0.21), 111: (NO, 0.71)}
    metrics = task.metrics((tally(task, words, scores) + tally(task, {}, {5: (YES, 0.31)})).tally)
    assert task.tuned(metrics).detector.threshold == pytest.approx((max(low, 0.1) + high) / 2, abs=0.02)
    with pytest.raises(ValueError, match="not chosen yet"):
        _ = task.detector
