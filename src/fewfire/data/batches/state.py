"""Stored samples as a few flat tensors, for saving."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewfire.data._settings import Settings, check_encoding
from fewfire.data._sparse import Sparse
from fewfire.data.encoding.store import narrow_events

VERSION = 1
Row = tuple[np.ndarray, ...]


def _columns(settings: Settings, is_real: bool) -> dict[str, type]:
    """Frames may hold real values in place of counts."""
    return (
        {"levels": np.float32}
        if settings.frame
        else {"offsets": np.int64, "units": np.int32, "counts": np.float64 if is_real else np.int32}
    )


def pack(rows: list[Row], settings: Settings) -> dict[str, Tensor]:
    tensors, is_real = {}, any(row[-1].dtype.kind == "f" for row in rows)
    for index, (name, dtype) in enumerate(_columns(settings, is_real).items()):
        joined: np.ndarray = np.concatenate([np.empty(0, dtype), *(row[index] for row in rows)]).astype(dtype)
        tensors[name] = torch.from_numpy(joined)
        tensors[f"{name}_sizes"] = torch.tensor([len(row[index]) for row in rows], dtype=torch.int64)
    return tensors


def unpack(
    tensors: Mapping[str, Tensor], info: Mapping[str, Any], settings: Settings
) -> tuple[tuple[str, ...], list[str], list[str], np.ndarray, list[Row]]:
    """Classes, names, groups, labels and rows. Everything is checked here, as the kernels check nothing."""
    if info.get("version") != VERSION:
        raise ValueError(f"expected saved samples of version {VERSION}, got {info.get('version')!r}")
    _require(isinstance(info.get("encoding"), dict), "encoding")
    check_encoding(info["encoding"], settings)
    for key in "classes", "names":
        _require(isinstance(info.get(key), list) and all(isinstance(text, str) for text in info[key]), key)
    classes, names, labels = tuple(info["classes"]), list(info["names"]), _vector(tensors, "labels", np.int64)
    _require(len(labels) == len(names) and ((labels >= 0) & (labels < len(classes))).all(), "labels")
    groups = info.get("groups", [""] * len(names))
    _require(isinstance(groups, list) and [type(group) for group in groups] == [str] * len(names), "groups")
    columns, is_real = [], "counts" in tensors and tensors["counts"].dtype == torch.float64
    for name, dtype in _columns(settings, is_real).items():
        values, sizes = _vector(tensors, name, dtype), _vector(tensors, f"{name}_sizes", np.int64)
        _require(len(sizes) == len(names) and (sizes >= 0).all() and sum(sizes.tolist()) == len(values), name)
        columns.append(np.split(values, sizes.cumsum())[:-1])
    rows = [_checked(row, settings) for row in zip(*columns, strict=True)]
    return classes, names, list(groups), labels.copy(), rows


def _checked(row: Row, settings: Settings) -> Row:
    if settings.frame:
        (levels,) = row
        most = 1000 if settings.is_audio else np.inf  # Levels are in dB, and signals in deviations.
        _require(
            len(levels) and len(levels) % settings.frame == 0 and (np.abs(levels) < most).all(), "levels"
        )
        return row
    offsets, units, counts = row
    _require(len(offsets) > 1 and offsets[0] == 0 and offsets[-1] == len(units) == len(counts), "offsets")
    _require((offsets[1:] >= offsets[:-1]).all(), "offsets")
    places = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)) * settings.inputs + units
    _require(((units >= 0) & (units < settings.inputs)).all() and (np.diff(places) > 0).all(), "units")
    valid = np.abs(counts) <= np.finfo(np.float32).max if counts.dtype.kind == "f" else counts > 0
    _require(valid.all(), "counts")
    return narrow_events(Sparse(*row), settings.inputs)


def _vector(tensors: Mapping[str, Tensor], name: str, dtype: type) -> np.ndarray:
    expected = torch.from_numpy(np.empty(0, dtype)).dtype
    _require(name in tensors and tensors[name].dim() == 1 and tensors[name].dtype == expected, name)
    return tensors[name].numpy(force=True)


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"the saved samples are damaged: {what} missing or out of range")
