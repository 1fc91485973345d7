"""The encoding of audio settings, as a front end that a stream can run."""

import math
from collections.abc import Sequence

import numpy as np

from fewfire.data._settings import Settings
from fewfire.sound import FrontEnd

_OF_WHOLE_CLIPS = ("normalize", "trim", "center", "frames")


def front_end(settings: Settings) -> FrontEnd:
    """Raises a `ValueError` that names the setting, if one needs the whole clip."""
    if not settings.is_audio:
        raise ValueError(f"expected audio, got the source {settings.source!r}")
    check_causal(settings)
    if settings.differences:
        raise ValueError("a stream's front end gives levels or spikes only; train with data.differences = 0")
    return _causal_part(settings)


def adapted(levels: np.ndarray, lengths: Sequence[int], settings: Settings) -> np.ndarray:
    """With `adapt`, each clip as the start of a stream. The clips' rows follow one another."""
    if not settings.adapt:
        return levels
    of = _causal_part(settings)
    return np.concatenate([of.start().adapted(clip) for clip in np.split(levels, np.cumsum(lengths)[:-1])])


def _causal_part(settings: Settings) -> FrontEnd:
    rate = settings.sample_rate
    return FrontEnd(
        sample_rate=rate,
        hop=round(settings.dt * rate),
        width=round(settings.window * rate),
        bands=settings.bands,
        low=settings.low,
        high=settings.high,
        floor=settings.floor,
        mean=settings.mean,
        deviation=settings.deviation,
        spike=settings.threshold if settings.encoding == "spikes" else 0.0,
        adapt=-math.expm1(-settings.dt / settings.adapt) if settings.adapt else 0.0,
    )


def check_causal(settings: Settings) -> None:
    for name in _OF_WHOLE_CLIPS:
        if value := settings.to_dict().get(name):
            raise ValueError(
                f"data.{name} needs the whole clip, which a stream never has; train with "
                f"data.{name} = {'false' if value is True else 0}"
            )
