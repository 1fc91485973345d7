"""Divides recordings between the splits in time, and only then cuts each part into windows."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fewfire.data._settings import Settings
from fewfire.data.sources.items import Item


class Piece(NamedTuple):
    """Steps `start` up to `stop` of one recording."""

    recording: int
    start: int
    stop: int
    split: str


def lacking_splits(items: list[Item], settings: Settings) -> dict[str, float]:
    """The share that is to be held out for each split which the data does not have."""
    given, shares = {item.split for item in items}, {"test": settings.test, "validation": settings.validation}
    return {split: share for split, share in shares.items() if share and split not in given}


def needs_split_in_time(items: list[Item], settings: Settings) -> bool:
    """Whether the recordings are too few for each split to have its own, and a part of one makes sense."""
    trained = Counter(item.label for item in items if item.split == "train")
    divisible = settings.window_steps or settings.targets_from != "list" or settings.per_step
    return bool(
        divisible
        and not settings.group
        and 0 < max(trained.values(), default=0) <= len(lacking_splits(items, settings))
    )


def in_time(piece: Piece, shares: dict[str, float]) -> list[Piece]:
    """The test is the end, and validation comes before it, so that the model is judged on its future."""
    pieces, stop = [], piece.stop
    for split, share in shares.items() if piece.split == "train" else ():
        start = stop - round(share * stop)
        pieces.append(Piece(piece.recording, start, stop, split))
        stop = start
    return [each for each in (piece._replace(stop=stop), *reversed(pieces)) if each.stop > each.start]


def of_one_class(piece: Piece, labels: np.ndarray) -> Iterator[Piece]:
    """The stretches in which the class stays the same."""
    changes = np.flatnonzero(np.diff(labels[piece.start : piece.stop])) + piece.start + 1
    for start, stop in itertools.pairwise([piece.start, *changes.tolist(), piece.stop]):
        yield piece._replace(start=start, stop=stop)


def windows(piece: Piece, settings: Settings) -> list[Piece]:
    """Only training windows may overlap, so that no step is tested twice.

    Steps that are left over at the end make a shorter window where each has its own target. A class or a
    number for a whole window is only judged on whole windows, or on a recording too short for one.
    """
    starts, size = starts_of(piece, settings), settings.window_steps
    if not starts:
        return [piece]
    return [piece._replace(start=start, stop=min(start + size, piece.stop)) for start in starts]


def starts_of(piece: Piece, settings: Settings) -> range:
    """Of its windows; empty if the piece stays whole."""
    size, trains = settings.window_steps, piece.split == "train"
    if not size or piece.stop - piece.start <= size or (settings.whole and not trains):
        return range(0)
    stride = (settings.stride if trains else 0) or size
    starts = range(piece.start, piece.stop - size + 1, stride)
    has_rest = settings.per_step and starts[-1] + max(size, stride) < piece.stop
    return range(piece.start, starts[-1] + stride + 1, stride) if has_rest else starts


def cut_out(stored: tuple[np.ndarray, ...], piece: Piece, settings: Settings) -> tuple[np.ndarray, ...]:
    """The piece of a row of a store."""
    if width := settings.frame:
        return (stored[0][piece.start * width : piece.stop * width],)
    offsets = stored[0][piece.start : piece.stop + 1]
    return offsets - offsets[0], *(vector[offsets[0] : offsets[-1]] for vector in stored[1:])
