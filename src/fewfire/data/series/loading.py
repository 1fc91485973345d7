"""Loads data that has tables, windows, or targets other than a class for each recording."""

import dataclasses
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewfire.data._files import natural, text_of
from fewfire.data._settings import MOVE_IN_TIME, Settings
from fewfire.data.batches.samples import Samples
from fewfire.data.encoding.duplicates import warn_of_duplicates
from fewfire.data.series import assembly, cutting, finding, reading
from fewfire.data.series.cutting import Piece
from fewfire.data.sources.groups import hold_out_groups
from fewfire.data.sources.items import SPLITS, Item, hold_out


class Unseen(NamedTuple):
    """A new file, cut as the model's validation data was."""

    samples: Samples
    spans: list[range]  # The steps of the file that each sample covers.
    times: np.ndarray | None  # Of each of those steps; None if the file has no time and `dt` is not known.


def load(
    items: list[Item], settings: Settings, wanted: Collection[str]
) -> tuple[dict[str, Samples], Settings]:
    """`items` have their groups, and no more splits than the data set gives them."""
    _check_combines(settings)
    if cutting.needs_split_in_time(items, settings):
        settings = dataclasses.replace(settings, split_in_time=True)
    shares = cutting.lacking_splits(items, settings) if settings.split_in_time else {}
    if not settings.split_in_time:
        items = (hold_out_groups if settings.group else hold_out)(items, settings)
    if settings.classes and settings.targets_from == "list" and settings.target_type != "numbers":
        items = [item for item in items if item.label in map(text_of, settings.classes)]
    fits = "train" in wanted or not settings.is_fitted
    # Classes for each step are only known once every split has been read.
    needed = set(wanted) | ({"train"} if fits or shares else set())
    needed |= set() if settings.classes or settings.target_type == "numbers" else set(SPLITS)
    items = sorted((item for item in items if item.split in needed), key=lambda item: item.split != "train")
    found = reading.read(items, settings, fit=fits)
    warn_of_duplicates(items, found.store)
    pieces = assembly.pieces_of(found, shares)
    settings = assembly.fitted(found, pieces) if fits else found.settings
    samples, pieces = assembly.samples_of(
        found, [piece for piece in pieces if piece.split in wanted], settings
    )
    rows = {split: [row for row, piece in enumerate(pieces) if piece.split == split] for split in SPLITS}
    return {split: samples.subset(rows[split]) for split in SPLITS}, settings


def examples(items: list[Item], settings: Settings) -> Samples:
    """All of them, cut as test data is, with classes of their own unless the steps have the classes."""
    found = reading.read([item._replace(split="test") for item in items], settings)
    if settings.target_type == "class":
        settings = dataclasses.replace(
            settings, classes=tuple(sorted(filter(None, found.labels), key=natural))
        )
    return assembly.samples_of(found, assembly.pieces_of(found, {}), settings)[0]


def unseen(path: Path, settings: Settings, by_group: bool = True) -> list[Unseen]:
    """One for each person whose rows the file holds. The file needs no targets."""
    items = [Item(str(path), "", "test", path)]
    items = list(finding.by_group(items, settings)) if by_group else items
    found, parts = reading.read(items, settings, targets=False), []
    # State is carried through a whole recording wherever each step has a prediction of its own.
    cut = dataclasses.replace(settings, whole=True) if settings.per_step else settings
    for row, steps in enumerate(found.steps):
        pieces = cutting.windows(Piece(row, 0, steps, "test"), cut)
        samples = assembly.unlabelled(found, pieces, settings)
        parts.append(Unseen(samples, [range(piece.start, piece.stop) for piece in pieces], found.times[row]))
    return parts


def _check_combines(settings: Settings) -> None:
    # A window of one class may be moved, but only once it has been cut at the times of its labels.
    moving = MOVE_IN_TIME if settings.per_step else ("trim",) if settings.targets_from != "list" else ()
    if name := next((name for name in moving if getattr(settings, name)), None):
        raise ValueError(f"{name} would move the inputs away from the targets of their steps; set {name} = 0")
    if settings.center and settings.per_step and settings.window_steps:
        raise ValueError(
            "center would move each window by its own mean in training, and a whole recording by one mean "
            "in prediction; set center = false, and use adapt to take away the loudness"
        )
    if settings.stride > settings.window_steps:
        warnings.warn(
            f"stride = {settings.stride} is longer than window_steps = {settings.window_steps}, so "
            + ("some steps are never trained on" if settings.window_steps else "it has no effect"),
            stacklevel=4,
        )
