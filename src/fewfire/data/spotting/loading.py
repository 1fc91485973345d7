"""From listed words and noise to scenes for training, and to streams for validation and tests."""

import dataclasses
import math
import warnings
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from fewfire._words import counted
from fewfire.data._settings import NOT_OF_SPOTTING, Settings
from fewfire.data.batches.samples import Samples
from fewfire.data.encoding import causal, mel
from fewfire.data.encoding.store import Store
from fewfire.data.sources.items import SPLITS, Item
from fewfire.data.spotting import clips, streams
from fewfire.data.spotting.clips import Word
from fewfire.data.spotting.drawn import DrawnSamples, plain_samples
from fewfire.data.spotting.scenes import Scenes

# Few words are heard several times, in other noise each time, since that steadies the figures.
_ENOUGH_WORDS, _MOST_PASSES = 1000, 4
_NOISE_STREAMS = {"validation": 5, "test": 20}  # A quarter of an hour, and an hour.
_PARTS_IN_TIME = {"train": (0, 0.6), "validation": (0.6, 0.8), "test": (0.8, 1)}
_FITTING_SCENES = 64


class _Words(NamedTuple):
    store: Store  # The levels or the samples of each, and its start and end.
    labels: np.ndarray
    loudness: float
    seconds: float


def check(settings: Settings) -> None:
    """Refuses what a spotter cannot do, before any file is read or blamed."""
    if not settings.is_audio:
        raise ValueError(f"a spotter listens to audio, and the source {settings.source!r} has none")
    if name := next((name for name in NOT_OF_SPOTTING if name in settings.to_dict()), None):
        raise ValueError(
            f"a spotter trains on continuous sound, which has no use for {name}; remove that key, or begin "
            "with the recipe that `fewfire recipe DATA --set task.kind=spot` writes"
        )
    mel.analysis_of(settings)


def load(
    words: list[Item], background: list[Item], settings: Settings, wanted: Collection[str]
) -> tuple[dict[str, Samples], Settings]:
    """A word whose label is not in `settings.classes` is an other word."""
    if "train" in wanted:
        _warn_of_lacks(words, background, settings)
    splits: dict[str, Samples] = {}
    if "train" in wanted or not settings.deviation:
        scenes = _scenes([item for item in words if item.split == "train"], background, settings)
        if not settings.deviation:
            settings = _fitted(scenes, settings)
        splits["train"] = DrawnSamples.of(scenes, settings)
    for split in set(wanted) - {"train"}:
        splits[split] = _streams([item for item in words if item.split == split], background, settings, split)
    none = plain_samples([], [], settings)
    return {split: splits[split] if split in wanted else none for split in SPLITS}, settings


def _warn_of_lacks(words: list[Item], background: list[Item], settings: Settings) -> None:
    if all(item.label in settings.classes for item in words):
        warnings.warn(
            "there are no other words, so the model will report many, and no figure will show it; "
            "set data.other to a folder of any other speech",
            stacklevel=4,
        )
    if not background:
        warnings.warn(
            "there are no recordings of noise, so all noise is made up, and the test will flatter the "
            "model; set data.background to a folder of them",
            stacklevel=4,
        )


def _fitted(scenes: Scenes, settings: Settings) -> Settings:
    """The mean is that of the levels, and the deviation that of what `adapt` leaves of them."""
    random = np.random.default_rng(0)
    levels = np.concatenate([scenes.draw(random)[0] for _ in range(_FITTING_SCENES)])
    settings = mel.fit_levels([levels.ravel()], settings)
    left = causal.adapted(levels, [scenes.steps] * _FITTING_SCENES, settings)
    return dataclasses.replace(settings, deviation=mel.fit_levels([left.ravel()], settings).deviation)


def _scenes(items: list[Item], background: list[Item], settings: Settings) -> Scenes:
    front_end, words = causal.front_end(settings), _read(items, settings, as_levels=True)
    members = [np.flatnonzero(words.labels == label) for label in range(len(settings.classes) + 1)]
    for name, rows in zip(settings.classes, members, strict=False):
        if len(rows) == 0:
            raise ValueError(f"every training recording of {name!r} is silent")
    noise = [clips.levels_of(wave, front_end) for _, wave in _noise(background, settings, "train")]
    return Scenes(settings, front_end, words.store, members, noise, words.loudness, words.seconds)


def _streams(items: list[Item], background: list[Item], settings: Settings, split: str) -> Samples:
    words = _read(items, settings, as_levels=False)
    if not (words.labels < len(settings.classes)).any():
        return plain_samples([], [], settings)
    noise = dict(_noise(background, settings, split))
    mixer = streams.Mixer(
        causal.front_end(settings),
        list(noise.values()),
        settings.test_snr,
        words.loudness,
        SPLITS.index(split),
    )
    heard = " and ".join(noise) if 0 < len(noise) < 3 else "noise" if noise else "made-up noise"
    names: list[str] = []

    def made() -> Iterator[streams.Stream]:
        for _ in range(min(math.ceil(_ENOUGH_WORDS / len(words.labels)), _MOST_PASSES)):
            for stream in streams.with_words(words.store, words.labels, mixer, len(settings.classes)):
                names.append(f"stream {len(names) + 1}: words in {heard}")
                yield stream
        for stream in streams.noise_alone(_NOISE_STREAMS[split], mixer, len(settings.classes)):
            names.append(f"stream {len(names) + 1}: {heard} alone")
            yield stream

    return plain_samples(made(), names, settings)


def _read(items: list[Item], settings: Settings, as_levels: bool) -> _Words:
    from tqdm import tqdm

    front_end, numbers = causal.front_end(settings), {name: k for k, name in enumerate(settings.classes)}
    dt, other = front_end.dt, len(numbers)
    labels, loudness, seconds, silent = [], [], [], []

    def rows() -> Iterator[tuple[np.ndarray, ...]]:
        for item in tqdm(items, "reading", unit=" files", delay=3, leave=False, disable=None):
            label = numbers.get(item.label, other)
            found = list(
                clips.words_in(clips.read_wave(item.path, settings.sample_rate), front_end, label < other)
            )
            silent.extend([] if found else [item.name])
            for word in found:
                labels.append(label)
                if label < other:
                    seconds.append(_checked_seconds(word, dt, item))
                    loudness.append(
                        10 * np.log10(clips.power_of(word.levels[word.start : word.end]).sum(1).mean())
                    )
                yield (word.levels.ravel() if as_levels else word.wave), np.array([word.start, word.end])

    store = Store(rows())
    if silent:
        warnings.warn(
            f"left out {counted(len(silent), 'silent recording')}, such as {silent[0]}", stacklevel=5
        )
    return _Words(store, np.array(labels), float(np.median(loudness or 0)), float(np.median(seconds or 0)))


def _checked_seconds(word: Word, dt: float, item: Item) -> float:
    if (seconds := (word.end - word.start) * dt) > clips.LONGEST_WORD:
        raise ValueError(
            f"{item.path} holds {seconds:.1f} s of unbroken sound, and a keyword may last "
            f"{clips.LONGEST_WORD:g} s; cut it to the word, or list it in exclude"
        )
    return seconds


def _noise(background: list[Item], settings: Settings, split: str) -> Iterator[tuple[str, np.ndarray]]:
    """The name and samples of each recording of that split, or of that split's part of each."""
    for item in background:
        if item.split in (split, ""):
            wave = clips.read_wave(item.path, settings.sample_rate)
            first, last = (0, 1) if item.split else _PARTS_IN_TIME[split]
            if len(part := wave[int(first * len(wave)) : int(last * len(wave))]) and np.ptp(part) > 0:
                yield item.name, part
