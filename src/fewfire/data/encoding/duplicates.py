"""Finds copies of one file in different splits."""

import hashlib
import warnings
import zlib
from collections import defaultdict

from fewfire.data.encoding.store import Store
from fewfire.data.sources.items import Item


def warn_of_duplicates(items: list[Item], store: Store) -> None:
    """Equal files are encoded alike, so only files with the same sample need to be read again."""
    alike, copies = defaultdict(list), defaultdict(list)
    for row, item in enumerate(items):
        if item.read is None:
            alike[tuple(zlib.crc32(vector.data) for vector in store[row])].append(item)
    for item in (item for same in alike.values() if _straddle(same) for item in same):
        with open(item.path, "rb") as file:
            copies[hashlib.file_digest(file, "sha256").digest()].append(item)
    if leaks := [same for same in copies.values() if _straddle(same)]:
        one = leaks[0][0]
        other = next(item for item in leaks[0] if item.split != one.split)
        warnings.warn(
            f"{sum(map(len, leaks)):,} files have an identical copy in another split, such as {one.name} "
            f"({one.split}) and {other.name} ({other.split}), so accuracy will flatter the model; delete the "
            "copies, or list them in exclude",
            stacklevel=3,
        )


def _straddle(items: list[Item]) -> bool:
    return len({item.split for item in items}) > 1
