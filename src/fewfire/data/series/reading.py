"""Reads whole recordings, with their targets, before they are scaled and cut."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fewfire.data._files import naming
from fewfire.data._settings import MAX_STEPS, Settings
from fewfire.data.encoding.reading import blaming, encode_all, read_recording
from fewfire.data.encoding.store import Store, steps_of
from fewfire.data.formats.clock import Clock
from fewfire.data.formats.columns import Columns
from fewfire.data.formats.series_files import read_series
from fewfire.data.series.signals import Signals, signals_of
from fewfire.data.series.targets import listed_targets, step_targets
from fewfire.data.sources import survey
from fewfire.data.sources.items import Item


@dataclass
class Recordings:
    """A series is stored as float64 in its own units, events and audio as they always are."""

    items: list[Item]
    settings: Settings
    store: Store = field(init=False)
    steps: list[int] = field(default_factory=list)
    # For each recording, numbers or indices into `labels`: one for each step, or one for the whole.
    targets: list[np.ndarray] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=lambda: {"": -1})
    times: list[np.ndarray | None] = field(default_factory=list)  # Of the steps, if there are no targets.

    def add(self, item: Item, steps: int, clock: Callable[[], Clock], signals: Signals | None) -> None:
        self.steps.append(steps)
        if self.settings.targets_from != "list":
            targets = step_targets(item, self.settings, clock(), signals)
        elif self.settings.target_type == "numbers":
            targets = listed_targets(item, self.settings)
        else:
            targets = np.array([item.label], object)
        if targets.dtype == object:
            targets = np.array(
                [self.labels.setdefault(text, len(self.labels) - 1) for text in targets], np.int32
            )
        self.targets.append(targets)


def read(items: list[Item], settings: Settings, fit: bool = False, targets: bool = True) -> Recordings:
    """With `fit`, the result's settings have what the files say of `dt` or `max_steps`."""
    found = Recordings(items, settings)

    def add(item: Item, steps: int, signals: Signals | None = None) -> None:
        clock = functools.partial(_clock, item, steps, found.settings, signals)
        if targets:
            found.add(item, steps, clock, signals)
        else:
            found.steps.append(steps)
            found.times.append(clock().times if found.settings.dt or (signals and signals.clock) else None)

    def series() -> Iterator[tuple[np.ndarray]]:
        from tqdm import tqdm

        @functools.lru_cache(maxsize=1)  # One table may hold the rows of many people.
        def table_of(path: Path) -> Columns:
            return read_series(path, settings.columns)

        for item in tqdm(items, "reading", unit=" files", delay=3, leave=False, disable=None):
            with naming(item.path):
                table = table_of(item.path).rows(slice(*item.rows or [None]))
                signals = signals_of(table, found.settings, needs_clock=targets)
            if fit and not found.settings.dt and signals.dt:
                found.settings = dataclasses.replace(found.settings, dt=float(f"{signals.dt:.6g}"))
            add(item, len(signals.values), signals)
            yield (signals.values.ravel(),)

    if settings.is_series:
        found.store = Store(series())
        return found
    # With windows, or a target for each step, a recording that is far longer than the rest is no fault.
    if settings.window_steps or settings.per_step:
        settings = dataclasses.replace(settings, max_steps=settings.max_steps or MAX_STEPS)
    found.store, found.settings = encode_all(items, settings, fit)
    for row, item in enumerate(items):
        add(item, steps_of(found.store[row], settings))
    return found


def _clock(item: Item, steps: int, settings: Settings, signals: Signals | None) -> Clock:
    """The time at which each step begins. A series with neither a time column nor `dt` counts its rows."""
    if signals is not None and signals.clock:
        return signals.clock
    start, dt = 0.0, settings.dt
    if settings.kind == "events" and settings.origin == "first":
        with blaming(item):
            start = survey.outline_of(read_recording(item, settings), settings).start
    if settings.is_audio:  # A step is a whole number of audio samples, which adds up over a long recording.
        dt = round(dt * settings.sample_rate) / settings.sample_rate
    return Clock(start + np.arange(steps) * (dt or 1.0), 1 if dt else 0)
