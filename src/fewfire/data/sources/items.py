"""A data set before it is read: its recordings, their classes and their splits."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fewfire.data._files import text_of
from fewfire.data._settings import Settings
from fewfire.data.formats.intervals import Intervals
from fewfire.data.formats.recording import Recording

SPLITS = ("train", "validation", "test")


class Item(NamedTuple):
    name: str  # Unique, and the same wherever the data set lies.
    label: str
    split: str
    path: Path
    read: Callable[[], Recording] | None = None  # For a recording that is not a whole file.
    rank: int = 0  # Orders the classes, where a data set numbers them.
    columns: Mapping[str, str] = {}  # What else the data set says of it, such as the speaker.
    group: str = ""
    listed: str = ""  # Such as "line 5 of labels.csv".
    second: Path | None = None  # The file that holds its targets,
    intervals: Intervals | None = None  # or the rows of a list that do.
    rows: tuple[int, int] | None = None  # Its part of a table that holds several recordings.


def lot(seed: int, name: str) -> bytes:
    """A name's place in a random order that is the same on every machine."""
    return hashlib.blake2b(f"{seed} {name}".encode(errors="surrogateescape"), digest_size=8).digest()


def without(items: list[Item], names: Sequence[str]) -> tuple[list[Item], list[str], list[str]]:
    """The items that `names` leaves, the names that were found, and those that were not."""
    unwanted = {text_of(name).replace("\\", "/").removeprefix("./") for name in names}
    found = {item.name for item in items if item.name.replace("\\", "/") in unwanted}
    missing = unwanted - {name.replace("\\", "/") for name in found}
    return [item for item in items if item.name not in found], sorted(found), sorted(missing)


def hold_out(items: list[Item], settings: Settings) -> list[Item]:
    """Carves the splits that a data set lacks from its training data, the same share of every class.

    A hash of its name ranks each recording, so a class splits alike whatever other classes there are.
    """
    given = {item.split for item in items}
    items = list(items)
    for split, share in (("test", settings.test), ("validation", settings.validation)):
        if split in given or share == 0:
            continue
        ranked = defaultdict(list)
        for index, item in enumerate(items):
            if item.split == "train":
                ranked[item.label].append((lot(settings.seed, item.name), index))
        for members in ranked.values():
            for _, index in sorted(members)[: min(max(round(share * len(members)), 1), len(members) - 1)]:
                items[index] = items[index]._replace(split=split)
    return items
