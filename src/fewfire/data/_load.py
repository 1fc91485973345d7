"""From settings and a folder to data sets."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from fewfire.data import _audio, _digits, _event_files, _public
from fewfire.data._download import locate
from fewfire.data._files import naming, natural, text_of
from fewfire.data._items import SPLITS, Item, hold_out
from fewfire.data._own import own_items
from fewfire.data._recording import encode_recording
from fewfire.data._samples import Samples, as_sample, finish
from fewfire.data._settings import Settings, grid_of, suggest
from fewfire.data._store import Store, narrow_events
from fewfire.events import Events


@dataclass(frozen=True)
class Splits:
    """A data set, and `settings` completed with what was learnt from it: keep those with the model."""

    train: Samples
    validation: Samples
    test: Samples
    settings: Settings

    @property
    def classes(self) -> tuple[str, ...]:
        return self.settings.classes

    @property
    def inputs(self) -> int:
        return self.settings.inputs


def load(
    settings: Settings | str, path: str | os.PathLike[str] | None = None, *, only: Sequence[str] = SPLITS
) -> Splits:
    """Reads and encodes the data set at `path`. Splits that `only` does not name are left empty."""
    settings = Settings.of(settings) if isinstance(settings, str) else settings
    wanted = {only} if isinstance(only, str) else set(only)
    if not wanted <= set(SPLITS):
        raise ValueError(f"expected only to name splits among {SPLITS}, got {only!r}")
    items = hold_out(_list(settings, path), settings)
    classes = _classes(items, settings.classes, path or settings.source)
    if "train" in wanted:
        _check_trainable(items, classes, path, chosen=bool(settings.classes))
    settings = dataclasses.replace(settings, classes=classes)
    unfitted = settings.is_audio and settings.deviation == 0
    needed, chosen = wanted | {"train"} if unfitted else wanted, set(classes)
    items = [item for item in items if item.split in needed and item.label in chosen]
    store = Store(_encode_all(items, settings))
    rows = {split: [row for row, item in enumerate(items) if item.split == split] for split in SPLITS}
    if unfitted:
        settings = _fit(settings, store, rows["train"])
    everything = _samples(items, classes, settings, store)
    train, validation, test = (everything.subset(rows[split] if split in wanted else ()) for split in SPLITS)
    return Splits(train, validation, test, settings)


def encode(path: str | os.PathLike[str], settings: Settings) -> Events | Tensor:
    """One file as a sample, exactly as `load` encodes the data set that gave `settings`."""
    _check_fitted(settings)
    (stored,) = _encode_all([Item(str(path), "", "test", Path(path))], settings)
    return as_sample(finish(stored, settings), settings)


def load_examples(path: str | os.PathLike[str], settings: Settings) -> Samples:
    """All of a folder of classes, or of a CSV, encoded as in training, with `classes` of its own."""
    _check_fitted(settings)
    items = _list_own(settings, path)
    return _samples(items, _classes(items, (), path), settings, Store(_encode_all(items, settings)))


def _list(settings: Settings, path: str | os.PathLike[str] | None) -> list[Item]:
    if settings.source == "digits":
        return list(_public.digits())
    if settings.source in _public.LAYOUTS:
        return list(_public.LAYOUTS[settings.source].items(locate(settings.source, path)))
    if path is None:
        raise ValueError(f"the source {settings.source!r} needs data: a folder for each class, or a CSV")
    return _list_own(settings, path)


def _list_own(settings: Settings, path: str | os.PathLike[str]) -> list[Item]:
    suffixes = set(_audio.SUFFIXES if settings.is_audio else _event_files.SUFFIXES)
    if settings.source == "digits":
        suffixes |= _digits.IMAGE_SUFFIXES
    return own_items(Path(path).expanduser(), suffixes)


def _classes(items: list[Item], chosen: tuple[str, ...], where: object) -> tuple[str, ...]:
    ranks = {item.label: item.rank for item in items}
    found = sorted(ranks, key=lambda label: (ranks[label], natural(label)))
    if not found:
        raise ValueError(f"found no recordings in {where}")
    chosen = tuple(map(text_of, chosen))
    for name in chosen:
        if name not in found:
            raise ValueError(f"{where} has no class {name!r}; {suggest(name, found)}")
    return chosen or tuple(found)


def _check_trainable(items: list[Item], classes: tuple[str, ...], where: object, chosen: bool) -> None:
    if len(classes) < 2 and not chosen:
        raise ValueError(
            f"{where} has only the class {classes[0]!r}; expected a folder for each class, or a CSV with the "
            'columns "path" and "label"'
        )
    trained = {item.label for item in items if item.split == "train"}
    if untrained := [name for name in classes if name not in trained]:
        raise ValueError(f"{where} has no training recordings of the class {untrained[0]!r}")


def _samples(items: list[Item], classes: tuple[str, ...], settings: Settings, store: Store) -> Samples:
    number = {name: index for index, name in enumerate(classes)}
    labels = np.array([number[item.label] for item in items], np.int64)
    return Samples(classes, settings, store, [item.name for item in items], labels, np.arange(len(items)))


def _encode_all(items: list[Item], settings: Settings) -> Iterator[tuple[np.ndarray, ...]]:
    from tqdm import tqdm

    if not settings.is_audio:
        grid_of(settings)
    cropped, total, affected = 0, 0, []
    for item in tqdm(items, "reading", unit=" files", delay=3, leave=False, disable=None):
        with naming(f"{item.path}, {item.name}" if item.read else item.path):
            stored, lost, size = (_levels if settings.is_audio else _events)(item, settings)
        cropped, total = cropped + lost, total + size
        if lost:
            affected.append(item.name)
        yield stored
    if affected:
        warnings.warn(
            f"cropped {cropped:,} of {total:,} {'frames' if settings.is_audio else 'events'} in "
            f"{len(affected):,} of {len(items):,} recordings, such as {affected[0]}: they lie "
            + (f"outside the {settings.steps} steps of {settings.dt:g} s" if settings.steps else "before 0"),
            stacklevel=2,
        )


def _levels(item: Item, settings: Settings) -> tuple[tuple[np.ndarray, ...], int, int]:
    levels = _audio.log_mel(*_audio.read_audio(item.path), settings)
    frames, steps = len(levels), settings.steps or len(levels)
    if steps > frames:
        levels = np.pad(levels, ((0, steps - frames), (0, 0)), constant_values=settings.floor)
    return (levels[:steps].ravel(),), max(frames - steps, 0), frames


def _events(item: Item, settings: Settings) -> tuple[tuple[np.ndarray, ...], int, int]:
    if item.read:
        recording = item.read()
    elif settings.source == "digits" and item.path.suffix.lower() in _digits.IMAGE_SUFFIXES:
        recording = _digits.film(_digits.read_image(item.path))
    else:
        recording = _event_files.read_events(item.path, settings.columns)
    sample, cropped = encode_recording(recording, settings)
    return narrow_events(sample, settings.inputs), cropped, len(recording.t)


def _fit(settings: Settings, store: Store, rows: list[int]) -> Settings:
    """One mean and deviation over all bands and frames of the training data."""
    count, total, squares = 0, 0.0, 0.0
    for row in rows:
        levels = store[row][0].astype(np.float64)
        count, total, squares = count + len(levels), total + levels.sum(), squares + np.square(levels).sum()
    if count == 0:
        raise ValueError("there are no training recordings to fit the mean and deviation on")
    deviation = max(squares / count - (total / count) ** 2, 0) ** 0.5
    if deviation < 0.01:
        raise ValueError(
            f"the training recordings are silent: nothing rises above floor = {settings.floor} dB"
        )
    return dataclasses.replace(settings, mean=round(total / count, 4), deviation=round(deviation, 4))


def _check_fitted(settings: Settings) -> None:
    if settings.is_audio and settings.deviation == 0:
        raise ValueError(
            "these settings have no mean and deviation yet; use the settings that load() returns"
        )
