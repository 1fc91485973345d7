"""DVS128 Gesture: IBM's long recordings with their label files, or the clips that Tonic downloads."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fewfire.data._files import child, files, folders, naming, needed
from fewfire.data.formats.event_files import read_events
from fewfire.data.formats.recording import Recording
from fewfire.data.formats.tables import key_of, numbers, read_columns, read_text
from fewfire.data.sources.items import Item

GESTURES = (
    *("hand clapping", "right hand wave", "left hand wave"),
    *("right arm clockwise", "right arm counterclockwise", "left arm clockwise", "left arm counterclockwise"),
    *("arm roll", "air drums", "air guitar", "other gestures"),
)
_COLUMNS = ("class", "startTime_usec", "endTime_usec")


def items(root: Path) -> Iterator[Item]:
    return _trials(root) if child(root, "trials_to_train.txt") else _clips(root)


def edition(names: Sequence[str]) -> str:
    """Which of the two forms of the data set has recordings of these names. Their test sets differ."""
    if any(name.endswith(".npy") for name in names):
        return "Tonic's clips, 264 in a whole test set"
    return "IBM's recordings, 288 in a whole test set"


def _trials(root: Path) -> Iterator[Item]:
    whole = functools.lru_cache(maxsize=1)(read_events)  # A trial's gestures are read one after another.
    for split in ("train", "test"):
        with naming(listing := needed(root, f"trials_to_{split}.txt")):
            trials = list(dict.fromkeys(re.findall(r"(?i)([\w-]{1,200})\.aedat", read_text(listing))))
        paths = [path for trial in trials if (path := child(root, f"{trial}.aedat"))]
        if not paths:
            raise FileNotFoundError(f"{root} has none of the recordings that {listing.name} names")
        if len(paths) < len(trials):
            warnings.warn(f"{root} has {len(paths)} of the {len(trials)} in {listing.name}", stacklevel=2)
        for path in paths:
            with naming(labels := needed(root, f"{path.stem}_labels.csv")):
                spans = read_labels(labels)
            for number, (gesture, start, end) in enumerate(spans):
                read = functools.partial(_cut, whole, path, start, end)
                name = f"{path.name}[{number}]"
                yield Item(name, GESTURES[gesture - 1], split, path, read, gesture, _subject(path))


def _subject(trial: Path) -> dict[str, str]:
    """A trial is named for its subject and its lighting, as in user03_fluorescent_led."""
    return {"subject": trial.stem.split("_")[0]}


def read_labels(path: Path) -> list[tuple[int, int, int]]:
    """Each gesture's class, from 1, and its start and end in microseconds."""
    table, rows = read_columns(path, _COLUMNS)
    if not rows:
        raise ValueError("lists no gestures")
    lines = [line for line, _ in rows]
    columns = [
        numbers([cells[key_of(name)] for _, cells in rows], lines, name, table.delimiter).tolist()
        for name in _COLUMNS
    ]
    spans = []
    for line, gesture, start, end in zip(lines, *columns, strict=True):
        if gesture not in range(1, len(GESTURES) + 1) or not all(
            0 <= t < 2**62 and not t % 1 for t in (start, end)
        ):
            raise ValueError(
                f"line {line}: expected a class from 1 to 11, and whole microseconds from 0, "
                f"got {gesture}, {start} and {end}"
            )
        if start < end:
            spans.append((int(gesture), int(start), int(end)))
        else:
            warnings.warn(
                f"{path}: skipped line {line}, whose gesture does not start before it ends", stacklevel=2
            )
    return spans


def _cut(whole: Callable[[Path], Recording], path: Path, start: int, end: int) -> Recording:
    recording = whole(path)
    gesture = recording.take((recording.t >= start) & (recording.t < end))
    if len(gesture.t) == 0:
        raise ValueError(f"has no events from {start} to {end}, where its labels have a gesture; truncated?")
    return gesture._replace(t=gesture.t - start)


def _clips(root: Path) -> Iterator[Item]:
    for split in ("train", "test"):
        for trial in folders(needed(root, f"ibmGesture{split.title()}")):
            for path in files(trial, {".npy"}):
                if path.stem not in map(str, range(len(GESTURES))):
                    raise ValueError(f"{path}: expected a name from 0.npy to 10.npy")
                read, gesture = functools.partial(read_events, path, ("x", "y", "p", "t_ms")), int(path.stem)
                name = f"{trial.name}/{path.name}"
                yield Item(name, GESTURES[gesture], split, path, read, gesture, _subject(trial))
