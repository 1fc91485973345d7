"""From a model's outputs at each step to reports of words."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_LEAST_EXPONENT = -60.0  # Keeps every probability, and so every score, clear of the denormal numbers.


class Report(NamedTuple):
    time: float  # Seconds from the start of the stream to the end of the step that gave the report.
    name: str
    score: float


@dataclass(frozen=True)
class Detector:
    """Smooths the probabilities of `classes`, which are the first of the model's outputs `y`.

    Each score starts at 0, and `wait` too. At each step:

        e = exp(maximum(y - max(y), -60))
        score += rate * (e[: len(classes)] / sum(e) - score)
        if max(score) >= threshold:
            if wait == 0: report the class of the highest score
            wait = hold
        elif wait > 0:
            wait -= 1

    So a word gives one report, however long its score stays high.
    """

    classes: tuple[str, ...]
    threshold: float
    rate: float
    hold: int  # At least 1.
    dt: float  # Seconds in a step.

    def start(self) -> "Detection":
        return Detection(self)

    def reporting(self, highest: np.ndarray, wait: int = 0) -> np.ndarray:
        """The steps that give a report, from the highest score of each step."""
        above = np.flatnonzero(highest >= self.threshold)
        return above[np.diff(above, prepend=wait - self.hold - 1) > self.hold]


class Detection:
    """A detector's state."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.steps = 0
        self._score = np.zeros(len(detector.classes))
        self._wait = 0

    def push(self, outputs: np.ndarray) -> list[Report]:
        """Takes the `[steps, outputs]` of the model, and gives the reports of those steps."""
        of, first, scores = self.detector, self.steps, self.scores(outputs)
        highest = scores.max(1)
        due = of.reporting(highest, self._wait).tolist()
        above = np.flatnonzero(highest >= of.threshold)
        free_at = int(above[-1]) + 1 + of.hold if len(above) else self._wait
        self._wait, self.steps = max(free_at - len(scores), 0), first + len(scores)
        return [
            Report((first + t + 1) * of.dt, of.classes[scores[t].argmax()], float(highest[t])) for t in due
        ]

    def scores(self, outputs: np.ndarray) -> np.ndarray:
        """The first half of `push`: the `[steps, classes]` smoothed probabilities."""
        from scipy.signal import lfilter

        rate, y = self.detector.rate, np.asarray(outputs, np.float64)
        if len(y) == 0:
            return np.empty((0, len(self._score)))
        e = np.exp(np.maximum(y - y.max(1, keepdims=True), _LEAST_EXPONENT))
        probabilities = e[:, : len(self._score)] / e.sum(1, keepdims=True)
        scores, _ = lfilter([rate], [1, rate - 1], probabilities, 0, (1 - rate) * self._score[None])
        self._score = scores[-1].copy()
        return scores
