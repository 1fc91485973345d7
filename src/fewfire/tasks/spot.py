"""The task of finding words in continuous sound."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fewfire._schema import key
from fewfire.sound import Detector
from fewfire.tasks.task import Figure, Setup, Tally, Task

# A word is the target for a while from its end, and silence before and after that. So the model waits for the
# end, and does not take "forward" for "four". Ends are found by loudness and are not exact, so the steps on
# either side of that while are not scored. All three are seconds from the word's end.
_UNSURE_FROM, _TARGET_UNTIL, _UNSURE_UNTIL = -0.15, 0.24, 0.36
_THRESHOLDS = tuple(round(0.02 * k, 2) for k in range(5, 50))
_UNTUNED = 0.8  # For a run without validation data.
_NEGATIVES = ("(other)", "(silence)")


@dataclasses.dataclass(frozen=True)
class Spot(Task):
    """Reports each keyword in a stream of sound once, and nothing for other words or for noise.

    The model has an output for each keyword, one for any other word and one for silence, and learns by
    cross-entropy at each step. `detector` turns its outputs into reports. A report is a hit if it is the
    first of its class within `tolerance` of the end of such a word, and otherwise a false alarm.

    Args:
        warmup_steps: The steps at the start of each sample that the loss leaves out.
        threshold: The smoothed probability that gives a report. With 0, the validation streams choose it.
        noise_alarms: The most reports an hour in noise alone that the chosen threshold may give.
        caution: The points of hits that the choice gives up to report one point fewer of the other words.
        smooth: The time constant of the scores, in seconds.
        hold: The seconds that all scores must stay below the threshold before the next report.
        tolerance: The seconds that a hit may lie from its word's end.

    Example:
        >>> setup = ff.tasks.Setup(("yes", "no"), per_step=True, dt=0.03)
        >>> detection = ff.tasks.Spot(threshold=0.5).on(setup).detector.start()
        >>> outputs = np.tile([0.0, 9.0, 0.0, 0.0], (10, 1))  # Ten steps of yes, no, other and silence.
        >>> [(time, name) for time, name, score in detection.push(outputs)]
        [(0.06, 'no')]
    """

    kind = "spot"
    reads = "words"
    figures = (
        Figure("hits", "hits", "{:.1%}"),
        Figure("other_words", "other words", "{:.1%}", higher=False),
        Figure("noise_alarms", "alarms an hour in noise", "{:.1f}", higher=False, headline=False),
        Figure("false_alarms", "false alarms an hour", "{:.1f}", higher=False, headline=False),
        Figure("delay", "delay", "{:.2f} s", higher=False, headline=False),
        Figure("threshold", "threshold", "{:.2f}", headline=False),
        Figure("merit", "merit", "{:.3f}", headline=False),
    )

    threshold: float = key(
        0.0, "the score that gives a report; 0 to choose it on validation data", (0.0, 1.0)
    )
    """The smoothed probability that gives a report. With 0, the validation streams [choose
    it](spotting.md#the-detector-and-its-threshold)."""
    noise_alarms: float = key(1.0, "for that choice: the most reports an hour in noise alone", (0.0, 1e6))
    """The threshold that is chosen gives at most so many reports an hour in noise alone."""
    caution: float = key(1.0, "and the hits, in percent, to give for 1% fewer other words", (0.0, 1e3))
    """The points of hits that the choice gives up to report one point fewer of the other words."""
    smooth: float = key(0.06, "the time constant of the scores, in seconds", (0.0, 10.0))
    hold: float = key(0.3, "seconds that scores stay below the threshold before the next report", (0.0, 60.0))
    """The seconds that all scores must stay below the threshold before the next report."""
    tolerance: float = key(0.75, "seconds that a hit may lie from its word's end", (0.01, 10.0))
    """The seconds that a hit may lie from its word's end."""

    def on(self, setup: Setup) -> Self:
        return super().on(setup._replace(names=(*setup.names, *_NEGATIVES)) if setup.names else setup)

    @property
    def detector(self) -> Detector:
        """What turns outputs into reports, with the threshold that training chose or the recipe set.

        Its `start()` gives a state, whose `push(outputs)` takes `[steps, outputs]` and returns the reports
        among them.
        """
        if not self.threshold:
            raise ValueError("task.threshold is not chosen yet; use the task of a trained run, or set it")
        return self._detector(self.threshold)

    def _detector(self, threshold: float) -> Detector:
        dt, keywords = self.setup.dt, self.setup.names[: -len(_NEGATIVES)]
        rate = -np.expm1(-dt / self.smooth) if self.smooth else 1
        return Detector(keywords, threshold, float(rate), max(round(self.hold / dt), 1), dt)

    @staticmethod
    def targets(steps: int, words: Iterable[tuple[int, int]], keywords: int, dt: float) -> np.ndarray:
        """The `[steps]` targets of a stream, from the step at which each word ends and its class, in order.

        The class of any other word is `keywords`, the number of keywords. That of silence is one more.
        """
        before, last = min(round(_UNSURE_FROM / dt), -1), max(round(_TARGET_UNTIL / dt), 1)
        targets = np.full(steps, keywords + 1, np.int16)
        for end, label in words:
            targets[max(end + before, 0) : end + round(_UNSURE_UNTIL / dt)] = -1
            targets[end : end + last] = label
        return targets

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(outputs, targets, label_smoothing=self.setup.smoothing)

    def tally_sequence(self, outputs: Tensor, targets: Tensor) -> Tally:
        """The counts of one stream at each of `_THRESHOLDS`, and then at this task's own."""
        other, dt, given = self.outputs - len(_NEGATIVES), self.setup.dt, targets.numpy()
        ends = np.flatnonzero((given >= 0) & (given <= other) & (np.diff(given, prepend=-1) != 0))
        words, reach = given[ends], round(self.tolerance / dt)
        scores = self._detector(1).start().scores(outputs.numpy())
        highest, best, thresholds = scores.max(1), scores.argmax(1), (*_THRESHOLDS, self.threshold or 1)
        reports, answered = np.zeros(len(thresholds), int), np.zeros((len(thresholds), other + 1), int)
        delays = np.zeros((len(thresholds), 2 * reach + 1), int)
        for row, threshold in enumerate(thresholds):
            steps = self._detector(threshold).reporting(highest)
            reports[row] = len(steps)
            if len(words):
                nearest = np.searchsorted((ends[1:] + ends[:-1]) / 2, steps)
                late, word = steps + 1 - ends[nearest], words[nearest]
                fitting = np.flatnonzero((abs(late) <= reach) & ((word == best[steps]) | (word == other)))
                first = fitting[np.diff(nearest[fitting], prepend=-1) > 0]
                answered[row] = np.bincount(word[first], minlength=other + 1)
                delays[row] = np.bincount(late[first[word[first] < other]] + reach, minlength=2 * reach + 1)
        counts = {"words": np.bincount(words, minlength=other + 1), "answered": answered, "delays": delays}
        counts |= {"reports": reports, "noise_reports": reports * (len(words) == 0)}
        steps_of = {"steps": len(given), "noise_steps": len(given) * (len(words) == 0)}
        return {name: torch.as_tensor(count) for name, count in (counts | steps_of).items()}

    def metrics(self, tally: Tally) -> dict[str, float | None]:
        if "reports" not in tally:  # Training scores steps, and follows no stream.
            return dict.fromkeys(figure.name for figure in self.figures)
        curve = self._curve(tally)
        row = self._row(curve)
        figures = {name: values[row] for name, values in curve.items()}
        merit = (
            None
            if figures["hits"] is None
            else figures["hits"] - self.caution * (figures["other_words"] or 0)
        )
        return figures | {"merit": merit, "delay": self._delay(tally["delays"][row], 0.5)}

    def details(self, tally: Tally) -> dict[str, Any]:
        curve = self._curve(tally)
        row, hour = self._row(curve), 3600 / self.setup.dt
        counts = zip(self.setup.names, tally["words"].tolist(), tally["answered"][row].tolist(), strict=False)
        return {
            "words": {name: {"spoken": spoken, "reported": reported} for name, spoken, reported in counts},
            "hours": {"all": int(tally["steps"]) / hour, "noise_alone": int(tally["noise_steps"]) / hour},
            "delay_quantiles": {
                f"{share:.0%}": self._delay(tally["delays"][row], share) for share in (0.05, 0.5, 0.95)
            },
            "curve": {name: values[:-1] for name, values in curve.items()},
        }

    def tuned(self, metrics: Mapping[str, float | None]) -> Self:
        return self.replace(threshold=self.threshold or metrics.get("threshold") or _UNTUNED)

    def _curve(self, tally: Tally) -> dict[str, list[Any]]:
        """Each figure at each threshold."""

        def divided(counts: Tensor, by: float) -> list[Any]:
            return [count / by if by else None for count in counts.tolist()]

        hits, hour = tally["answered"][:, :-1].sum(1), 3600 / self.setup.dt
        return {
            "hits": divided(hits, int(tally["words"][:-1].sum())),
            "other_words": divided(tally["answered"][:, -1], int(tally["words"][-1])),
            "noise_alarms": divided(tally["noise_reports"], int(tally["noise_steps"]) / hour),
            "false_alarms": divided(tally["reports"] - hits, int(tally["steps"]) / hour),
            "threshold": [*_THRESHOLDS, self.threshold],
        }

    def _row(self, curve: dict[str, list[Any]]) -> int:
        """That of the task's threshold, or else of the best one."""
        if self.threshold:
            return -1
        hits, others, alarms = (
            np.array([value or 0 for value in curve[name][:-1]])
            for name in ("hits", "other_words", "noise_alarms")
        )
        # A score that stays above a low threshold gives one report, so that few alarms prove nothing there.
        alarms = np.maximum.accumulate(alarms[::-1])[::-1]
        merit = np.where(alarms <= max(self.noise_alarms, alarms[-1]), hits - self.caution * others, -np.inf)
        equal = np.flatnonzero(merit == merit.max())
        return int(equal[len(equal) // 2])

    def _delay(self, counts: Tensor, share: float) -> float | None:
        """The seconds after their words' ends within which that share of the hits came."""
        if not counts.any():
            return None
        steps = int(torch.searchsorted(counts.cumsum(0).double(), share * counts.sum().double()))
        return round((steps - len(counts) // 2) * self.setup.dt, 6)
