"""From settings and a folder to data sets."""

import contextlib
import dataclasses
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from fewfire._schema import suggest
from fewfire.data._files import natural, text_of
from fewfire.data._settings import OWN_SOURCES, Settings
from fewfire.data.batches.samples import Samples
from fewfire.data.encoding.duplicates import warn_of_duplicates
from fewfire.data.encoding.mel import fit_levels
from fewfire.data.encoding.reading import blaming, encode_all, read_recording
from fewfire.data.encoding.store import Store
from fewfire.data.series import finding, loading
from fewfire.data.series.listing import suffixes_of
from fewfire.data.series.loading import Unseen
from fewfire.data.sources import digits, gesture, public
from fewfire.data.sources.download import locate
from fewfire.data.sources.groups import hold_out_groups, with_groups
from fewfire.data.sources.items import SPLITS, Item, hold_out, without
from fewfire.data.sources.own import own_items
from fewfire.data.spotting import listing as spot_listing
from fewfire.data.spotting import loading as spot_loading
from fewfire.events import Events

_ASKED_FOR_SENSOR = 15  # Enough files to outvote a few odd ones.


@dataclass(frozen=True)
class Splits:
    """A data set, as `load` returns it.

    Attributes:
        train: The `Samples` to train on.
        validation: Those that choose the epoch and the settings.
        test: Those that are scored last.
        settings: The settings, completed with what was learnt from the data. Keep them with the model.

    Example:
        >>> data = ff.data.load("digits")
        >>> model = ff.nn.Sequential(ff.nn.LIF(data.inputs, 16), ff.nn.Readout(16, len(data.classes)))
    """

    train: Samples
    validation: Samples
    test: Samples
    settings: Settings

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes, in the order of their labels."""
        return self.settings.classes

    @property
    def inputs(self) -> int:
        """The number of units in a sample."""
        return self.settings.inputs

    @property
    def edition(self) -> str | None:
        """Which form of a public data set this is, where its forms give scores that cannot be compared."""
        names = [*self.test.names[:1], *self.train.names[:1], *self.validation.names[:1]]
        return gesture.edition(names) if self.settings.source == "dvs-gesture" and names else None


def load(
    settings: Settings | str, path: str | os.PathLike[str] | None = None, *, only: Sequence[str] = SPLITS
) -> Splits:
    """Reads, splits and encodes a data set.

    Args:
        settings: `Settings`, or the name of one of `SOURCES` for its defaults.
        path: The data's folder, list or table. A public data set is otherwise looked for in your data folder.
        only: The splits to read, among "train", "validation" and "test". The others are left empty.

    Returns:
        The `Splits`.

    Example:
        >>> data = ff.data.load(ff.data.Settings.of("digits", classes=["3", "8"]))
        >>> data.classes, data.inputs
        (('3', '8'), 512)
    """
    settings = Settings.of(settings) if isinstance(settings, str) else settings
    wanted = {only} if isinstance(only, str) else set(only)
    if not wanted <= set(SPLITS):
        raise ValueError(f"expected only to name splits among {SPLITS}, got {only!r}")
    if (settings.background or settings.other) and not settings.is_spotting:
        warnings.warn('background and other are used only by task.kind = "spot"', stacklevel=2)
    if settings.is_spotting:
        return _load_spotting(settings, path, wanted)
    items, settings = _recordings(settings, path)
    if not settings.is_clips:
        splits, settings = loading.load(items, _with_sensor(items, settings), wanted)
        return Splits(**splits, settings=settings)
    items = (hold_out_groups if settings.group else hold_out)(items, settings)
    classes = _classes(items, settings.classes, path or settings.source)
    if "train" in wanted:
        _check_trainable(items, classes, path, chosen=bool(settings.classes))
    settings = dataclasses.replace(settings, classes=classes)
    settings = _with_sensor(items, settings)
    unfitted = settings.is_audio and settings.deviation == 0
    needed, chosen = wanted | {"train"} if unfitted else wanted, set(classes)
    items = [item for item in items if item.split in needed and item.label in chosen]
    store, settings = encode_all(items, settings, fit="train" in needed)
    warn_of_duplicates(items, store)
    rows = {split: [row for row, item in enumerate(items) if item.split == split] for split in SPLITS}
    if unfitted:
        settings = fit_levels((store[row][0] for row in rows["train"]), settings)
    everything = _samples(items, classes, settings, store)
    train, validation, test = (everything.subset(rows[split] if split in wanted else ()) for split in SPLITS)
    return Splits(train, validation, test, settings)


def _load_spotting(settings: Settings, path: str | os.PathLike[str] | None, wanted: set[str]) -> Splits:
    (words, other, background), where = _sounds(settings, path), path or settings.source
    words = (hold_out_groups if settings.group else hold_out)(words, settings)
    keywords = [item for item in words if settings.classes or spot_listing.is_keyword(item.label, settings)]
    settings = dataclasses.replace(settings, classes=_classes(keywords, settings.classes, where))
    if "train" in wanted:
        _check_trainable(words, settings.classes, where, chosen=True)
    words += spot_listing.split_other(other, words, settings)
    splits, settings = spot_loading.load(
        words, spot_listing.split_background(background, settings), settings, wanted
    )
    return Splits(**splits, settings=settings)


def encode(path: str | os.PathLike[str], settings: Settings) -> Events | Tensor:
    """Encodes one file exactly as `load` encoded a data set.

    Args:
        path: The file. For `digits` it may also be a picture of a digit.
        settings: The completed settings of that data set, such as `run.recipe.data`.

    Returns:
        The sample, as `Events` of the shape `[T, 1, N]` or as a dense `[T, N]` tensor.

    Example:
        >>> sample = ff.data.encode("clip.wav", ff.training.load_run("runs/words").recipe.data)
    """
    _check_fitted(settings)
    if not settings.is_clips:
        (whole,) = loading.unseen(Path(path), dataclasses.replace(settings, window_steps=0), by_group=False)
        return whole.samples[0][0]
    items = [Item(str(path), "", "test", Path(path))]
    return _samples(items, ("",), settings, encode_all(items, settings)[0])[0][0]


def unseen(path: str | os.PathLike[str], settings: Settings) -> list[Unseen]:
    """A file without targets, in the windows that a model of these settings is to be shown."""
    _check_fitted(settings)
    return loading.unseen(Path(path), settings)


def groups_in(settings: Settings, path: str | os.PathLike[str] | None) -> list[str]:
    """The data set's groups, in a fixed order."""
    items = (_sounds if settings.is_spotting else _recordings)(settings, path)[0]
    return sorted({item.group for item in items} - {""}, key=natural)


def load_examples(path: str | os.PathLike[str], settings: Settings) -> Samples:
    """Reads new recordings with their labels, and encodes them as `load` encoded a data set.

    Args:
        path: A folder with a folder for each class, the folder of one class, or a CSV of paths and labels.
        settings: The completed settings of that data set, such as `run.recipe.data`.

    Returns:
        All of them as `Samples`, which have `classes` of their own.

    Example:
        >>> samples = ff.data.load_examples("new-words", ff.training.load_run("runs/words").recipe.data)
    """
    _check_fitted(settings)
    if settings.is_spotting:
        return _spotting_examples(path, settings)
    if settings.is_clips:
        items = _without_excluded(_list_own(settings, path), settings)
    else:
        items, settings = finding.find(Path(path).expanduser(), settings)
        items = list(finding.by_group(_without_excluded(items, settings), settings))
    with contextlib.suppress(ValueError):  # New recordings need not say which groups they are of.
        items = with_groups(items, settings.group)
    if not settings.is_clips:
        return loading.examples(items, settings)
    return _samples(items, _classes(items, (), path), settings, encode_all(items, settings)[0])


def _spotting_examples(path: str | os.PathLike[str], settings: Settings) -> Samples:
    """Streams of all its words, with the other words and the noise that a test of the run would have."""
    items = _without_excluded(_list_own(settings, path), settings)
    words, other, background = spot_listing.set_apart(items, settings)
    words = [item._replace(split="test") for item in words] + spot_listing.split_other(other, [], settings)
    splits, _ = spot_loading.load(
        words, spot_listing.split_background(background, settings), settings, {"test"}
    )
    return splits["test"]


def _sounds(settings: Settings, path: str | os.PathLike[str] | None) -> tuple[list[Item], ...]:
    """A spotter's words with their groups, its other words, and its noise. Those two need no group."""
    spot_loading.check(settings)
    words, *rest = spot_listing.set_apart(_kept(_list(settings, path), settings, path), settings)
    return with_groups(words, settings.group), *rest


def _recordings(settings: Settings, path: str | os.PathLike[str] | None) -> tuple[list[Item], Settings]:
    """With their groups, and with the settings that say where their targets are."""
    if settings.is_clips or path is None or settings.source not in OWN_SOURCES:
        items = _list(settings, path)
        if not settings.is_clips:
            settings = finding.of_public_data(settings)
    else:
        items, settings = finding.find(Path(path).expanduser(), settings)
    items = list(finding.by_group(_kept(items, settings, path), settings))
    return with_groups(items, settings.group), settings


def _kept(items: list[Item], settings: Settings, path: str | os.PathLike[str] | None) -> list[Item]:
    if not (items := _without_excluded(items, settings, path)):
        raise ValueError(f"found no recordings in {path or settings.source}")
    return items


def _list(settings: Settings, path: str | os.PathLike[str] | None) -> list[Item]:
    if settings.source == "digits":
        return list(digits.items())
    if settings.source in public.LAYOUTS:
        return list(public.LAYOUTS[settings.source].items(locate(settings.source, path)))
    if path is None:
        what = (
            "a table, or a folder or list of them"
            if settings.is_series
            else "a folder for each class, or a CSV"
        )
        raise ValueError(
            f"the source {settings.source!r} needs data: {what}; give it with --data or data.path"
        )
    return _list_own(settings, path)


def _list_own(settings: Settings, path: str | os.PathLike[str]) -> list[Item]:
    suffixes = set(suffixes_of(settings))
    if settings.source == "digits":
        suffixes |= digits.IMAGE_SUFFIXES
    return own_items(Path(path).expanduser(), suffixes, spot_listing.FOLDERS if settings.is_spotting else ())


def _without_excluded(items: list[Item], settings: Settings, home: object = None) -> list[Item]:
    """Given the `home` of the data set that `exclude` was written for, it warns of names not found there."""
    kept, excluded, missing = without(items, settings.exclude)
    if excluded:
        more = f" and {len(excluded) - 3:,} more" if len(excluded) > 3 else ""
        warnings.warn(f"exclude leaves out {', '.join(excluded[:3])}{more}", stacklevel=3)
    if missing and home:
        hint = f"; names are like {items[0].name!r}" if items else ""
        warnings.warn(f"exclude names {missing[0]!r}, which is not in {home}{hint}", stacklevel=3)
    return kept


def _with_sensor(items: list[Item], settings: Settings) -> Settings:
    """Where events have no sensor set, with the one that most of a few files state, if any."""
    if settings.kind != "events" or settings.sensor:
        return settings
    stated: Counter[tuple[int, ...]] = Counter()
    for item in items[:: max(len(items) // _ASKED_FOR_SENSOR, 1)]:
        with blaming(item):
            stated[read_recording(item, settings).sensor] += 1
    return dataclasses.replace(settings, sensor=stated.most_common(1)[0][0])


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
    names, groups = [item.name for item in items], [item.group for item in items]
    return Samples(classes, settings, store, names, groups, labels, np.arange(len(items)))


def _check_fitted(settings: Settings) -> None:
    if (settings.is_audio and settings.deviation == 0) or (
        settings.is_series and not settings.signal_deviation
    ):
        raise ValueError(
            "these settings have no mean and deviation yet; use the settings that load() returns"
        )
