"""Looks at a user's data and proposes settings for it."""

import math
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fewfire.data._files import find_root, naming
from fewfire.data._settings import MAX_STEPS, MOVE_IN_TIME, OWN_SOURCES, Settings
from fewfire.data.formats import audio, event_files
from fewfire.data.series import finding, proposal
from fewfire.data.sources import survey
from fewfire.data.sources.groups import people_column
from fewfire.data.sources.items import Item, without
from fewfire.data.sources.own import own_items
from fewfire.data.sources.public import LAYOUTS
from fewfire.data.sources.survey import Odd, Outline
from fewfire.data.spotting import listing as spotting

_SPEECH_RATE = 16000  # Words need no more, and a small device has less to compute.
_STEPS = 100  # For a recording of the median duration.
_LONGEST_SIDE, _CHANNELS = 64, 4096
_LEAST_WINDOW = 128  # In audio samples. A shorter one cannot tell the default bands apart.


def propose(path: str | os.PathLike[str], **given: Any) -> Settings:
    """Looks at your recordings, and proposes settings that suit them.

    Each setting follows what most files agree on. A file that stands far outside is named in a warning.

    Args:
        path: A folder of recordings, a CSV that lists them, or a table.
        **given: Settings to keep as they are, such as `time_unit="us"`.

    Returns:
        `Settings` for `load`.

    Example:
        >>> settings = ff.data.propose("clips")
        >>> data = ff.data.load(settings, "clips")
    """
    folder, may_group = Path(path).expanduser(), given.get("group") is None
    given = {name: value for name, value in given.items() if value not in ("", None)}
    source = given.pop("source", None) or _public_source(folder)
    if given.get("target_type") == "words":
        return _for_spotting(folder, source or "audio", given, may_group)
    if source in (None, *OWN_SOURCES) and (seen := proposal.survey(folder, given | {"source": source})):
        return _with_targets(folder, seen[0], given | {"target_type": seen[1]}, may_group)
    source = source or _own_source(folder)
    if source not in ("audio", "events"):
        return Settings.of(source, **given)
    items = own_items(folder, audio.SUFFIXES if source == "audio" else event_files.SUFFIXES)
    if may_group and (column := people_column(items)):
        given["group"] = column
    excluded = Settings.of(source, exclude=given.pop("exclude", ())).exclude
    items, _, _ = without(items, excluded)
    if not items:
        raise ValueError(f"exclude leaves none of the recordings in {folder}")
    found = (_for_audio if source == "audio" else _for_events)(items, given)
    return Settings.of(source, **(found | given | {"exclude": [*excluded, *found["exclude"]]}))


def _for_spotting(folder: Path, source: str, given: dict[str, Any], may_group: bool) -> Settings:
    settings = Settings.of(source, **given)
    if source != "audio":
        return settings
    items = without(own_items(folder, audio.SUFFIXES, spotting.FOLDERS), settings.exclude)[0]
    words = spotting.set_apart(items, settings)[0] if items else []
    if not (keywords := [item for item in words if spotting.is_keyword(item.label, settings)]):
        raise ValueError(f"found no recordings of keywords in {folder}; expected a folder for each word")
    seen = _for_audio(keywords, given)
    rate = given.get("sample_rate") or min(seen["sample_rate"], _SPEECH_RATE)
    found = {"sample_rate": rate, "high": rate / 2, "group": people_column(keywords) if may_group else ""}
    return Settings.of(source, **(found | given | {"exclude": [*settings.exclude, *seen["exclude"]]}))


def _with_targets(folder: Path, source: str, given: dict[str, Any], may_group: bool) -> Settings:
    """For tables of signals, and for events or audio with more to predict than a class."""
    items, settings = finding.find(folder, Settings.of(source, **proposal.places(given, source)))
    if not (items := without(items, settings.exclude)[0]):
        raise ValueError(f"exclude leaves none of the recordings in {folder}")
    found = proposal.places(settings.to_dict(), source)
    if may_group and (column := proposal.people(items, settings)):
        found["group"] = column
    if source != "series":
        # A step must suit the targets, and be as short in a long recording as in any other.
        timing = (
            {"dt": proposal.step_of(items[0], settings), "max_steps": MAX_STEPS} if settings.per_step else {}
        )
        found = (_for_audio if settings.is_audio else _for_events)(items, timing | given) | timing | found
        if settings.target_type != "class":
            found = {name: value for name, value in found.items() if name not in MOVE_IN_TIME}
        if settings.is_audio and "window" not in given and timing:
            found["window"] = max(2 * found["dt"], _LEAST_WINDOW / found["sample_rate"])
    # The columns keep the files' spelling, even where the user has typed another.
    named = {name: found[name] for name in ("targets", "signals") if found.get(name)}
    return proposal.with_windows(items, Settings.of(source, **found | given | named), given)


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
        paths = [item.path for item in own_items(folder, {*audio.SUFFIXES, *event_files.SUFFIXES})]
    sounds = [path for path in paths if path.suffix.lower() in audio.SUFFIXES]
    others = [
        path for path in paths if path.suffix.lower() not in {*audio.SUFFIXES, *event_files.TEXT_SUFFIXES}
    ]
    if sounds and others:
        raise ValueError(
            f'found audio ({sounds[0]}) and events ({others[0]}); set source to "audio" or "events"'
        )
    return "audio" if sounds else "events"


def _for_audio(items: list[Item], given: dict[str, Any]) -> dict[str, Any]:
    outlines = []
    for item in items:
        with naming(item.path):
            wave, own_rate = audio.read_audio(item.path)
        outlines.append(Outline(duration=len(wave) / own_rate, rate=own_rate))
    odd = _too_long(outlines, items, given)
    outlines, exclude = _leave_out(odd, outlines, items)
    rate = given.get("sample_rate") or survey.common_rate(outlines)
    Settings.of("audio", sample_rate=rate, low=0, high=1, window=1)  # Checks a given rate before it is used.
    dt = min(max(_round(float(np.median([each.duration for each in outlines])) / (2 * _STEPS)), 0.016), 1)
    window = max(2 * dt, _LEAST_WINDOW / rate)
    found = {"sample_rate": rate, "low": min(100, rate / 10), "high": rate / 2, "dt": dt, "window": window}
    kept = [item for index, item in enumerate(items) if index not in odd]
    survey.warn_of_rates(outlines, kept, Settings.of("audio", **(found | given)))
    return found | {"exclude": exclude}


def _for_events(items: list[Item], given: dict[str, Any]) -> dict[str, Any]:
    asked = Settings.of("events", **{name: value for name, value in given.items() if name != "resize"})
    outlines = []
    for item in items:
        with naming(item.path):
            outlines.append(survey.outline_of(event_files.read_events(item.path, asked.columns), asked))
    if not any(outline.duration for outline in outlines):
        raise ValueError(f"the recordings, such as {items[0].path}, hold no events at different times")
    duration = float(np.median([outline.duration for outline in outlines if outline.duration]))
    odd = _too_long(outlines, items, given)
    if "origin" not in given:
        usual = [Outline() if index in odd else outline for index, outline in enumerate(outlines)]
        odd |= _with_remedy(survey.odd_starts(usual, duration), 'set origin = "first"')
    if not asked.sensor:
        odd |= _with_remedy(survey.odd_sensors(outlines, items), "set a sensor that holds it")
    outlines, exclude = _leave_out(odd, outlines, items)
    outlines = [outline for outline in outlines if outline.kind]
    sensor = asked.sensor or _sensor(outlines)
    is_camera = sensor[1:2] > (1,)
    pooling = math.ceil(max(sensor[:2]) / (_LONGEST_SIDE if is_camera else _CHANNELS))
    found = {
        "exclude": exclude,
        "sensor": sensor,
        "resize": [math.ceil(side / pooling) for side in sensor[:2]] if pooling > 1 else [],
        "jitter": 2 if is_camera else 0,  # Neighbouring channels may have nothing in common.
    }
    if all(outline.frames for outline in outlines):  # Moving by a part of a step would tear frames apart.
        return found | {"stretch": 0}
    near_zero = all(0 <= outline.start <= duration for outline in outlines)
    timing = {"dt": _round(duration / _STEPS), "shift": _round(duration / 20)}
    return found | timing | {"origin": "zero" if near_zero else "first"}


def _sensor(outlines: list[Outline]) -> tuple[int, ...]:
    """The smallest that holds every recording, and every sensor that one states."""
    sizes = [(*outline.sensor, 1)[:2] if outline.sensor else outline.extent for outline in outlines]
    width, height = map(max, zip(*sizes, strict=True))
    stated = [outline.sensor[2] for outline in outlines if len(outline.sensor) == 3]
    polarities = max(len(frozenset().union(*(outline.polarities for outline in outlines))), 1, *stated)
    return (width, height, polarities) if height > 1 or polarities > 1 else (width,)


def _too_long(outlines: list[Outline], items: list[Item], given: dict[str, Any]) -> Odd:
    if given.get("steps") or given.get("max_steps"):
        return {}
    return _with_remedy(survey.odd_durations(outlines, items), "set max_steps to the length that you want")


def _with_remedy(odd: Odd, remedy: str) -> Odd:
    done = f"It is left out; to use it, take it off the list in exclude and {remedy}"
    return {index: f"{fault}. {done}" for index, fault in odd.items()}


def _leave_out(odd: Odd, outlines: list[Outline], items: list[Item]) -> tuple[list[Outline], list[str]]:
    """The outlines of the other recordings, and the names of the odd ones."""
    for index in sorted(odd):
        warnings.warn(f"{items[index].name} {odd[index]}", stacklevel=4)
    kept = [outline for index, outline in enumerate(outlines) if index not in odd]
    return kept, [items[index].name for index in sorted(odd)]


def _round(seconds: float) -> float:
    return float(f"{seconds:.0e}")
