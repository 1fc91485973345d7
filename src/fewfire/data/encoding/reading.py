"""Reads recordings and encodes them into a store."""

import contextlib
import dataclasses
import statistics
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fewfire.data._files import naming
from fewfire.data._settings import MAX_STEPS, Settings, grid_of
from fewfire.data.encoding import mel
from fewfire.data.encoding.binning import encode_recording
from fewfire.data.encoding.store import Store, narrow_events, steps_of
from fewfire.data.formats import audio, event_files
from fewfire.data.formats.recording import Recording
from fewfire.data.sources import digits, survey
from fewfire.data.sources.items import Item
from fewfire.data.sources.survey import Outline

_HARMLESS_STEPS = 1000  # Padding a batch to this length costs too little to crop anything for.


class _Reading(NamedTuple):
    outline: Outline
    steps: int  # Before cropping.
    size: int  # In events or frames, like `cropped`.
    cropped: int


def encode_all(items: list[Item], settings: Settings, fit: bool = False) -> tuple[Store, Settings]:
    """Warns of what is cropped, and of each odd recording. With `fit`, it fills in `max_steps`."""
    from tqdm import tqdm

    (mel.analysis_of if settings.is_audio else grid_of)(settings)  # No file is to blame if these raise.
    readings: list[_Reading] = []

    def rows() -> Iterator[tuple[np.ndarray, ...]]:
        for item in tqdm(items, "reading", unit=" files", delay=3, leave=False, disable=None):
            row, reading = _encode(item, settings)
            readings.append(reading)
            yield row

    store = Store(rows())
    long, longest = survey.far_longer([reading.steps for reading in readings], items)
    long = (
        []
        if settings.steps or settings.frames
        else [index for index in long if readings[index].steps > _HARMLESS_STEPS]
    )
    if fit and not settings.max_steps:
        # Twice the longest leaves room for the new recordings that the model will meet.
        limit = min(2 * int(longest), MAX_STEPS) if long else MAX_STEPS
        settings = dataclasses.replace(settings, max_steps=limit)
        over = [not settings.steps and reading.steps > limit for reading in readings]
        if any(over):
            rows_now = (_encode(item, settings)[0] if over[i] else store[i] for i, item in enumerate(items))
            store = Store(rows_now)
    for index in long:
        kept = steps_of(store[index], settings)
        warnings.warn(
            f"{items[index].name} has {readings[index].steps:,} steps, and the others at most {longest:,}. "
            + (
                f"It is cropped to max_steps = {kept}; raise that to keep more"
                if kept < readings[index].steps
                else "It is kept whole, and its batch is padded to it; set max_steps to crop it"
            )
            + ", or list it in exclude",
            stacklevel=3,
        )
        readings[index] = readings[index]._replace(cropped=0)
    _warn_of_cropping(readings, items, settings)
    _warn_of_odd([reading.outline for reading in readings], items, settings)
    return store, settings


def blaming(item: Item) -> contextlib.AbstractContextManager[None]:
    return naming(f"{item.path}, {item.name}" if item.read else item.path)


def read_recording(item: Item, settings: Settings) -> Recording:
    if item.read:
        return item.read()
    if settings.source == "digits" and item.path.suffix.lower() in digits.IMAGE_SUFFIXES:
        return digits.film(digits.read_image(item.path))
    return event_files.read_events(item.path, settings.columns)


def _encode(item: Item, settings: Settings) -> tuple[tuple[np.ndarray, ...], _Reading]:
    with blaming(item):
        return (_levels if settings.is_audio else _events)(item, settings)


def _fixed_steps(steps: int, settings: Settings) -> int:
    """The length that a recording of `steps` steps is cropped or padded to, or 0 if it keeps its own."""
    if settings.frames:
        return 0
    too_long = 0 < settings.max_steps < min(steps, MAX_STEPS)  # Beyond the limit itself, it is refused.
    return settings.steps or (settings.max_steps if too_long else 0)


def _levels(item: Item, settings: Settings) -> tuple[tuple[np.ndarray, ...], _Reading]:
    wave, rate = audio.read_audio(item.path)
    levels = mel.trimmed(mel.log_mel(wave, rate, settings), settings)
    frames, steps = len(levels), _fixed_steps(len(levels), settings) or len(levels)
    if steps > frames:
        levels = np.pad(levels, ((0, steps - frames), (0, 0)), constant_values=settings.floor)
    outline = Outline(duration=len(wave) / rate, rate=rate)
    return (levels[:steps].ravel(),), _Reading(outline, frames, frames, max(frames - steps, 0))


def _events(item: Item, settings: Settings) -> tuple[tuple[np.ndarray, ...], _Reading]:
    recording = read_recording(item, settings)
    outline = survey.outline_of(recording, settings)
    end = outline.duration + (outline.start if settings.origin == "zero" else 0)
    steps = settings.frames or outline.frames or int(min(max(end / settings.dt, 0), 2**62)) + 1
    if (fixed := _fixed_steps(steps, settings)) != settings.steps:
        settings = dataclasses.replace(settings, steps=fixed)
    sample, cropped = encode_recording(recording, settings)
    reading = _Reading(outline, steps if fixed else sample.steps, len(recording.t), cropped)
    return narrow_events(sample, settings.inputs), reading


def _warn_of_cropping(readings: list[_Reading], items: list[Item], settings: Settings) -> None:
    affected = [index for index, reading in enumerate(readings) if reading.cropped]
    if not affected:
        return
    worst = max(affected, key=lambda index: readings[index].steps)
    if settings.steps:
        where = f"outside the {settings.steps} steps of {settings.dt:g} s; see steps"
    elif _fixed_steps(readings[worst].steps, settings):
        where = f"outside max_steps = {settings.max_steps} steps of {settings.dt:g} s"
    else:
        where = "before 0; see origin"
    cropped, total = sum(each.cropped for each in readings), sum(each.size for each in readings)
    warnings.warn(
        f"cropped {cropped:,} of {total:,} {'frames' if settings.is_audio else 'events'} in "
        f"{len(affected):,} of {len(items):,} recordings, such as {items[worst].name}: they lie {where}",
        stacklevel=4,
    )


def _warn_of_odd(outlines: list[Outline], items: list[Item], settings: Settings) -> None:
    if settings.is_audio:
        survey.warn_of_rates(outlines, items, settings)
    elif settings.source == "events":  # The others have one sensor, whose size is known.
        done = f"It is kept, on sensor = {list(settings.sensor)}; if it is faulty, list it in exclude"
        survey.warn_of(survey.odd_sensors(outlines, items), items, f"{done} and check sensor")
    durations = [outline.duration for outline in outlines if outline.duration and not outline.frames]
    if len(durations) > 1 and max(durations) < settings.dt and (settings.is_audio or not settings.frames):
        warnings.warn(
            f"dt = {settings.dt:g} s is longer than every recording (typically "
            f"{statistics.median(durations):.3g} s), so a sample has no course in time",
            stacklevel=4,
        )
