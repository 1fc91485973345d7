"""Sorts a data set into keywords, other words and noise, and gives each recording its split."""

import os
import re
import warnings
from collections import defaultdict
from pathlib import Path

from fewfire.data._files import child, text_of, walk
from fewfire.data._settings import Settings
from fewfire.data.formats import audio
from fewfire.data.formats.tables import key_of
from fewfire.data.sources.groups import identity, with_groups
from fewfire.data.sources.items import Item, lot, without
from fewfire.data.sources.own import is_recording, split_of

# Classes of these names are no keywords, unless `classes` lists them.
_OTHER, _BACKGROUND = ("other", "unknown"), ("background", "backgroundnoise", "noise", "silence")
_BESIDE_THE_CLASSES = {"other": ("_other_", "_unknown_"), "background": ("_background_noise_", "_silence_")}
FOLDERS = tuple(name for names in _BESIDE_THE_CLASSES.values() for name in names)
_LIKE_MADE_UP = re.compile("(white|pink|brown)[ _-]?noise", re.IGNORECASE)


def is_keyword(label: str, settings: Settings) -> bool:
    return label in settings.classes if settings.classes else key_of(label) not in (*_OTHER, *_BACKGROUND)


def set_apart(items: list[Item], settings: Settings) -> tuple[list[Item], list[Item], list[Item]]:
    """The data set's own words, the other words from elsewhere, and the recordings of noise."""
    home = items[0].path.parent.parent
    other, background = (_in_folder(key, settings, home) for key in ("other", "background"))
    if both := {item.path for item in other} & {item.path for item in background}:
        raise ValueError(f"{min(both)} is in both other and background; give them folders of their own")
    apart = {item.path for item in (*other, *background)}
    words: list[Item] = []
    for item in items:
        if not apart or Path(os.path.realpath(item.path)) not in apart:
            is_noise = key_of(item.label) in _BACKGROUND and not is_keyword(item.label, settings)
            (background if is_noise else words).append(item)
    return words, other, background


def _in_folder(key: str, settings: Settings, home: Path) -> list[Item]:
    """In the folder that the setting names, or else in one of the usual names beside the classes."""
    if given := getattr(settings, key):
        places = [Path(given).expanduser()]
        if not places[0].exists():
            raise FileNotFoundError(f"{key} names {given}, which does not exist")
    else:
        places = [found for name in _BESIDE_THE_CLASSES[key] if (found := child(home, name))]
    items = []
    for place in places:
        for path in walk(place) if place.is_dir() else [place]:
            if is_recording(path, audio.SUFFIXES):
                name = path.relative_to(place if place.is_dir() else place.parent)
                split = split_of(name.parts[0]) or "train"
                items.append(Item(text_of(name.as_posix()), "", split, Path(os.path.realpath(path))))
    if given and not items:
        raise ValueError(f"{key} names {given}, which holds no audio files")
    return without(items, settings.exclude)[0]


def split_other(other: list[Item], words: list[Item], settings: Settings) -> list[Item]:
    """Each goes where its speaker's keywords are. Speakers who said none are split by lot."""
    other, splits = _without_keywords(other, settings), defaultdict(set)
    for item in words:
        splits[identity(item.group or item.columns.get("speaker", ""))].add(item.split)
    # Where a speaker is on both sides already, the test side is the one to protect.
    known = {
        speaker: min(found, key=("test", "validation", "train").index) for speaker, found in splits.items()
    }
    known.pop("", None)
    speakers = [_speaker(item, settings, known) for item in other]
    free = {
        name
        for name, item in zip(speakers, other, strict=True)
        if name not in known and item.split == "train"
    }
    drawn = {} if any(item.split != "train" for item in other) else _by_lot(sorted(free), settings)
    return [
        item._replace(split=known.get(name) or drawn.get(name, item.split))
        for name, item in zip(speakers, other, strict=True)
    ]


def _without_keywords(other: list[Item], settings: Settings) -> list[Item]:
    """Another data set may have folders of our keywords, which would teach the model to ignore them."""
    keywords = set(map(identity, settings.classes))
    same = {item.name for item in other if keywords & set(map(identity, item.name.split("/")[:-1]))}
    if same:
        warnings.warn(
            f"left out {len(same):,} recordings of other that are in a keyword's folder, such as {min(same)}",
            stacklevel=5,
        )
    return [item for item in other if item.name not in same]


def _speaker(item: Item, settings: Settings, known: dict[str, str]) -> str:
    """By the pattern in `group`, as Speech Commands names its files, or by a known name within the path."""
    try:
        group = with_groups([item], settings.group)[0].group
    except ValueError:
        group = ""
    if found := group or "".join(re.findall(r"([^_/]+)_nohash_", item.name)):
        return identity(found)
    parts = (identity(part) for part in re.split(r"[/_\-. ]", item.name))
    return next((part for part in parts if part in known and not part.isdigit()), item.name)


def split_background(background: list[Item], settings: Settings) -> list[Item]:
    """Whole recordings are held out, so that the test has noise that training never heard.

    Plain noise is never held out, since training makes up its like. Fewer than three others cannot be split
    in this way: they all stay with the split "", and are cut in time.
    """
    if any(item.split != "train" for item in background):
        return background
    real = [item.name for item in background if not _LIKE_MADE_UP.search(item.name)]
    if len(real) >= 3:
        drawn = _by_lot(real, settings)
        return [item._replace(split=drawn.get(item.name, "train")) for item in background]
    if background:
        warnings.warn(
            "with fewer than three recordings of real noise, the test has the ends of those that training "
            "hears, and will flatter the model; add more to background",
            stacklevel=4,
        )
    return [item._replace(split="") for item in background]


def _by_lot(names: list[str], settings: Settings) -> dict[str, str]:
    """The names that are held out, with their splits. One at least is left for training."""
    left = sorted(names, key=lambda name: lot(settings.seed, name))
    drawn: dict[str, str] = {}
    for split, share in (("test", settings.test), ("validation", settings.validation)):
        count = min(max(round(share * len(names)), 1), max(len(left) - 1, 0)) if share else 0
        drawn, left = drawn | dict.fromkeys(left[:count], split), left[count:]
    return drawn
