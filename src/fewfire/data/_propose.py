"""Looks at a user's data and proposes settings for it."""

import math
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fewfire.data import _audio, _event_files
from fewfire.data._files import find_root, naming
from fewfire.data._items import Item
from fewfire.data._own import own_items
from fewfire.data._public import LAYOUTS
from fewfire.data._recording import missing_unit
from fewfire.data._settings import TICKS_PER_SECOND, Settings

_STEPS = 100  # For a recording of the median duration.
_LONGEST_SIDE, _CHANNELS = 64, 4096


def propose(path: str | os.PathLike[str], **given: Any) -> Settings:
    """Settings that suit the recordings at `path`, where those `given`, such as `time_unit`, are kept."""
    folder = Path(path).expanduser()
    given = {name: value for name, value in given.items() if value not in ("", None)}
    source = given.pop("source", None) or _public_source(folder) or _own_source(folder)
    if source not in ("audio", "events"):
        return Settings.of(source, **given)
    items = own_items(folder, _audio.SUFFIXES if source == "audio" else _event_files.SUFFIXES)
    if source == "audio":
        return Settings.of(source, **(_for_audio(items, given.get("sample_rate")) | given))
    asked = Settings.of(source, **{name: value for name, value in given.items() if name != "resize"})
    return Settings.of(source, **(_for_events(items, asked) | given))


def _public_source(folder: Path) -> str | None:
    # N-MNIST's layout is also that of a user's own data, whose sensor may differ.
    layouts = {source: layout for source, layout in LAYOUTS.items() if source != "nmnist"}
    if (folder / "recordings").is_dir() and layouts.pop("fsdd").is_root(folder / "recordings"):
        return "fsdd"
    layouts.pop("fsdd", None)
    found = [source for source, layout in layouts.items() if find_root(folder, source, layout.is_root)]
    if len(found) > 1:
        raise ValueError(f"{folder} holds both {found[0]} and {found[1]}; name the folder of one data set")
    return found[0] if found else None


def _own_source(folder: Path) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The listing that follows gives the same warnings.
        paths = [item.path for item in own_items(folder, {*_audio.SUFFIXES, *_event_files.SUFFIXES})]
    audio = [path for path in paths if path.suffix.lower() in _audio.SUFFIXES]
    others = [
        path for path in paths if path.suffix.lower() not in {*_audio.SUFFIXES, *_event_files.TEXT_SUFFIXES}
    ]
    if audio and others:
        raise ValueError(
            f'found audio ({audio[0]}) and events ({others[0]}); set source to "audio" or "events"'
        )
    return "audio" if audio else "events"


def _for_audio(items: list[Item], rate: int | None) -> dict[str, Any]:
    rates, durations = [], []
    for item in items[:: max(len(items) // 200, 1)]:
        with naming(item.path):
            wave, own_rate = _audio.read_audio(item.path)
        rates.append(own_rate)
        durations.append(len(wave) / own_rate)
    # Bands that only some recordings have would tell a model which microphone was used.
    rate = rate or min(*rates, 16000)
    dt = min(max(_round(float(np.median(durations)) / (2 * _STEPS)), 0.016), 1)
    return {"sample_rate": rate, "high": rate / 2, "dt": dt, "window": 2 * dt}


def _for_events(items: list[Item], asked: Settings) -> dict[str, Any]:
    width, height, polarities, starts, durations = 1, 1, set(), [], []
    for item in items:
        with naming(item.path):
            recording = _event_files.read_events(item.path, asked.columns)
            if len(recording.t) == 0:
                continue
            if not (unit := recording.unit or asked.time_unit):
                raise ValueError(missing_unit(recording))
        width = max(width, int(recording.x.max()) + 1)
        height = max(height, 1 if recording.y is None else int(recording.y.max()) + 1)
        if recording.p is not None:
            polarities |= {bool(recording.p.min() > 0), bool(recording.p.max() > 0)}
        first, last = (float(t) / TICKS_PER_SECOND[unit] for t in (recording.t.min(), recording.t.max()))
        starts.append(first)
        durations.append(last - first)
    if not any(durations):
        raise ValueError(f"the recordings, such as {items[0].path}, hold no events at different times")
    duration = float(np.median([each for each in durations if each]))
    sensor = asked.sensor or (
        (width, height, max(len(polarities), 1)) if height > 1 or len(polarities) > 1 else (width,)
    )
    pooling = math.ceil(max(sensor[:2]) / (_LONGEST_SIDE if sensor[1:2] > (1,) else _CHANNELS))
    return {
        "sensor": sensor,
        "resize": [math.ceil(side / pooling) for side in sensor[:2]] if pooling > 1 else [],
        "dt": _round(duration / _STEPS),
        "origin": "zero" if min(starts) >= 0 and max(starts) <= duration else "first",
        "shift": _round(duration / 20),
        "jitter": 2 if sensor[1:2] > (1,) else 0,  # Neighbouring channels may have nothing in common.
    }


def _round(seconds: float) -> float:
    return float(f"{seconds:.0e}")
