"""A data set before it is read: its recordings, their classes and their splits."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fewfire.data._recording import Recording
from fewfire.data._settings import Settings

SPLITS = ("train", "validation", "test")


class Item(NamedTuple):
    name: str  # Unique, and the same wherever the data set lies.
    label: str
    split: str
    path: Path
    read: Callable[[], Recording] | None = None  # For a recording that is not a whole file.
    rank: int = 0  # Orders the classes, where a data set numbers them.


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
                text = f"{settings.seed} {item.name}".encode(errors="surrogateescape")
                ranked[item.label].append((hashlib.blake2b(text, digest_size=8).digest(), index))
        for members in ranked.values():
            for _, index in sorted(members)[: min(max(round(share * len(members)), 1), len(members) - 1)]:
                items[index] = items[index]._replace(split=split)
    return items
