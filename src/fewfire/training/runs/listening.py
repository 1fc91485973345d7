"""Runs a spotter over sound of any length."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from fewfire import deploy
from fewfire.sound import Detector, Report, Resampler

# A word is reported a little after its end, which may be the end of the sound too.
_CLOSING_SECONDS = 0.5


def reports(
    stream: deploy.Stream, detector: Detector, blocks: Iterable[tuple[np.ndarray, int]], model_rate: int
) -> Iterator[Report]:
    """Each block is mono samples and their rate, which is the same for all."""
    detection, blocks, heard = detector.start(), iter(blocks), 0
    if (first := next(blocks, None)) is None:
        return
    resampling = Resampler(first[1], model_rate).start()
    for samples, _ in itertools.chain([first], blocks):
        heard += len(samples)
        yield from detection.push(stream.feed(resampling.push(samples)))
    closing = np.pad(resampling.finish(), (0, round(_CLOSING_SECONDS * model_rate)))
    for report in detection.push(stream.feed(closing)):
        yield report._replace(time=min(report.time, heard / first[1]))
