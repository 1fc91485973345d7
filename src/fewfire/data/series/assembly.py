"""From whole recordings to samples: splits in time, fits, and cuts."""

import dataclasses
import warnings

import numpy as np

from fewfire.data._files import natural, text_of
from fewfire.data._settings import MAX_CLASSES, Settings
from fewfire.data.batches.samples import Samples
from fewfire.data.encoding.mel import fit_levels
from fewfire.data.encoding.store import Store
from fewfire.data.series import cutting
from fewfire.data.series.cutting import Piece
from fewfire.data.series.reading import Recordings
from fewfire.data.series.scaling import fit_columns, standardised
from fewfire.data.sources.own import warn_of_slips

_MOST_REPEATED = 2**28  # Steps. Each window is stored by itself, so an overlap is stored again.
_MOST_WINDOWS = 2**22  # Each is an entry in several lists, and takes some microseconds to make.


def pieces_of(found: Recordings, shares: dict[str, float]) -> list[Piece]:
    """`shares` are held out from the end of each training recording."""
    wholes = (Piece(row, 0, found.steps[row], item.split) for row, item in enumerate(found.items))
    return [piece for whole in wholes for piece in cutting.in_time(whole, shares)]


def _targets_in(found: Recordings, piece: Piece) -> np.ndarray:
    """With a row for each step, or one row for the whole piece."""
    targets = found.targets[piece.recording]
    if found.settings.targets_from != "list":
        return targets[piece.start : piece.stop]
    return targets[None] if found.settings.target_type == "numbers" else targets


def fitted(found: Recordings, pieces: list[Piece]) -> Settings:
    """The settings with the classes and with the scaling of signals and targets, where they lack them."""
    settings, trained = found.settings, [piece for piece in pieces if piece.split == "train"]
    if not trained:
        raise ValueError("there are no training recordings; see data.test, data.validation and data.classes")
    if settings.is_series and not settings.signal_deviation:
        parts = [
            cutting.cut_out(found.store[p.recording], p, settings)[0].reshape(-1, settings.frame)
            for p in trained
        ]
        mean, deviation = fit_columns(parts, settings.signals)
        settings = dataclasses.replace(settings, signal_mean=mean, signal_deviation=deviation)
    if settings.is_audio and not settings.deviation:
        settings = fit_levels(
            (cutting.cut_out(found.store[p.recording], p, settings)[0] for p in trained), settings
        )
    if settings.target_type == "numbers":
        if settings.target_deviation:
            return settings
        mean, deviation = fit_columns([_targets_in(found, piece) for piece in trained], settings.targets)
        return dataclasses.replace(settings, target_mean=mean, target_deviation=deviation)
    first = found.items[0]
    classes = tuple(map(text_of, settings.classes)) or tuple(sorted(filter(None, found.labels), key=natural))
    if not classes:
        column = f" for {settings.targets[0]!r}" if settings.targets else ""
        raise ValueError(f"found no label{column} in {first.second or first.path}, nor in any other file")
    if not settings.classes and (first.listed or settings.targets_from != "list"):
        warn_of_slips(classes, "the labels")
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f'found {len(classes):,} different labels; if they are numbers, set task.kind = "regress"'
        )
    seen = {code for piece in trained for code in np.unique(_targets_in(found, piece)).tolist()}
    if untrained := [name for name in classes if found.labels.get(name) not in seen]:
        late = ", since the ends of the recordings are held out" if settings.split_in_time else ""
        raise ValueError(
            f"the training data has nothing of the class {untrained[0]!r}{late}; see data.classes"
        )
    return dataclasses.replace(settings, classes=classes)


def samples_of(found: Recordings, pieces: list[Piece], settings: Settings) -> tuple[Samples, list[Piece]]:
    """The windows of these pieces, without any that has no target, and where each of them lies."""
    if settings.target_type == "class" and settings.targets_from != "list":
        pieces = [part for p in pieces for part in cutting.of_one_class(p, found.targets[p.recording])]
    _check_size(pieces, settings)
    pieces = [window for piece in pieces for window in cutting.windows(piece, settings)]
    number = {name: index for index, name in enumerate(settings.classes)}
    # The index -1 of a missing label picks the last item, and so stays -1.
    recoded = np.array([*(number.get(name, -1) for name in found.labels if name), -1], np.int32)
    if settings.targets_from != "list" and (
        unknown := [name for name in found.labels if name and name not in number]
    ):
        warnings.warn(
            f"steps labelled {unknown[:5]} are not scored, as data.classes lacks them", stacklevel=4
        )

    def targets_of(piece: Piece) -> np.ndarray:
        raw = _targets_in(found, piece)
        if settings.target_type == "numbers":
            return standardised(raw, settings.target_mean, settings.target_deviation)
        return (
            np.broadcast_to(recoded[raw], piece.stop - piece.start) if settings.per_step else recoded[raw[:1]]
        )

    def has_target(piece: Piece) -> bool:
        targets = targets_of(piece)
        return not (np.isnan(targets) if settings.target_type == "numbers" else targets < 0).all()

    pieces = list(filter(has_target, pieces))
    samples = unlabelled(found, pieces, settings)
    if settings.per_step:
        return dataclasses.replace(samples, _targets=Store((targets_of(p).ravel(),) for p in pieces)), pieces
    labels = np.array([targets_of(piece)[0] for piece in pieces])
    if settings.target_type == "numbers":
        return dataclasses.replace(samples, _labels=labels.reshape(-1, len(settings.targets))), pieces
    return dataclasses.replace(samples, _labels=labels.astype(np.int64)), pieces


def _check_size(pieces: list[Piece], settings: Settings) -> None:
    counts = [len(cutting.starts_of(piece, settings)) for piece in pieces]
    if sum(counts) > _MOST_WINDOWS:
        raise ValueError(
            f"the data makes {sum(counts):,} windows, and the limit is {_MOST_WINDOWS:,}; raise stride or "
            "window_steps"
        )
    sizes = zip(counts, pieces, strict=True)
    repeated = sum(
        max(count * settings.window_steps - (p.stop - p.start), 0) for count, p in sizes if count > 1
    )
    if repeated > _MOST_REPEATED:
        raise ValueError(
            f"the windows overlap by {repeated:,} steps in all, and the limit is {_MOST_REPEATED:,}; "
            "raise stride"
        )


def unlabelled(found: Recordings, pieces: list[Piece], settings: Settings) -> Samples:
    def row_of(piece: Piece) -> tuple[np.ndarray, ...]:
        row = cutting.cut_out(found.store[piece.recording], piece, settings)
        if settings.is_series:
            return (standardised(row[0], settings.signal_mean, settings.signal_deviation).ravel(),)
        return row

    def name_of(piece: Piece) -> str:
        is_whole = piece.stop - piece.start == found.steps[piece.recording]
        return found.items[piece.recording].name + ("" if is_whole else f"[{piece.start}:{piece.stop}]")

    names, groups = list(map(name_of, pieces)), [found.items[piece.recording].group for piece in pieces]
    labels, rows = np.zeros(len(pieces), np.int64), np.arange(len(pieces))
    return Samples(settings.classes, settings, Store(map(row_of, pieces)), names, groups, labels, rows)
