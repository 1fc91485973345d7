"""A data set of encoded samples."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fewfire.data._settings import Settings, check_encoding, encoding_of
from fewfire.data._sparse import Sparse, float_type
from fewfire.data.batches import state
from fewfire.data.batches.augment import Draws, augment_events, augment_levels, draws_for, is_augmented
from fewfire.data.batches.collate import Batch, pad_dense, pad_sparse
from fewfire.data.encoding.store import Store, steps_of
from fewfire.events import Events


@dataclass(frozen=True, eq=False, repr=False)
class Samples(Dataset[tuple[Events | Tensor, int]]):
    """(sample, label) pairs, where a sample is `Events` of shape `[T, 1, N]` or a dense `[T, N]` tensor."""

    classes: tuple[str, ...]
    _settings: Settings
    _store: Store
    _names: list[str]  # By row of the store, like the groups and labels.
    _groups: list[str]
    _labels: np.ndarray
    _rows: np.ndarray
    _draw: tuple[int, int] | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Samples({len(self)} in {len(self.classes)} classes, inputs={self._settings.inputs})"

    def __getitem__(self, index: int) -> tuple[Events | Tensor, int]:
        row = self._rows[operator.index(index)]
        return as_sample(self._encoded(row), self._settings), int(self._labels[row])

    @property
    def labels(self) -> Tensor:
        """Each sample's index into `classes`."""
        return torch.from_numpy(self._labels[self._rows])

    @property
    def names(self) -> list[str]:
        """Each sample's file, relative to the data set."""
        return [self._names[row] for row in self._rows]

    @property
    def groups(self) -> list[str]:
        """Each sample's group, such as its speaker, or "" where the setting `group` gives none."""
        return [self._groups[row] for row in self._rows]

    @property
    def lengths(self) -> Tensor:
        """Each sample's number of steps, before augmentation."""
        lengths = [steps_of(self._store[row], self._settings) for row in self._rows]
        return torch.tensor(lengths, dtype=torch.int64)

    def batch(self, indices: Iterable[int]) -> Batch:
        """Equals `collate([self[i] for i in indices])`, and is faster."""
        rows = self._select(indices)
        if len(rows) == 0:
            raise ValueError("expected at least one index")
        samples, labels = [self._encoded(row) for row in rows], torch.from_numpy(self._labels[rows])
        if sparse := [sample for sample in samples if isinstance(sample, Sparse)]:
            return pad_sparse(sparse, self._settings.inputs, labels)
        return pad_dense([torch.from_numpy(sample) for sample in samples], labels)

    def subset(self, indices: Iterable[int]) -> Samples:
        return dataclasses.replace(self, _rows=self._select(indices))

    def augmented(self, seed: int, epoch: int) -> Samples:
        """A view whose samples are changed at random, as a pure function of seed, epoch and sample."""
        draw = (operator.index(seed), operator.index(epoch))
        return dataclasses.replace(self, _draw=draw if is_augmented(self._settings) else None)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """These samples before augmentation, as tensors and as values that JSON can hold."""
        tensors = state.pack([self._store[row] for row in self._rows], self._settings)
        info = {"version": state.VERSION, "classes": list(self.classes), "names": self.names}
        info |= {"groups": self.groups} if any(self.groups) else {}
        return tensors | {"labels": self.labels}, info | {"encoding": encoding_of(self._settings)}

    @staticmethod
    def from_state(tensors: Mapping[str, Tensor], info: Mapping[str, Any], settings: Settings) -> Samples:
        """The inverse of `state`. `settings` must encode alike, and may augment differently."""
        classes, names, groups, labels, rows = state.unpack(tensors, info, settings)
        return Samples(classes, settings, Store(rows), names, groups, labels, np.arange(len(names)))

    def _select(self, indices: Iterable[int]) -> np.ndarray:
        listed = indices.tolist() if isinstance(indices, Tensor | np.ndarray) else list(indices)
        if any(isinstance(index, bool) for index in listed):
            raise TypeError("expected indices, got a mask")
        return self._rows[[operator.index(index) for index in listed]]

    def _encoded(self, row: int) -> Sparse | np.ndarray:
        draws = draws_for(*self._draw, self._names[row]) if self._draw else None
        return finish(self._store[row], self._settings, draws)


def concat(parts: Sequence[Samples]) -> Samples:
    """Joins samples that are encoded alike. Classes of one name become one; the first part's come first."""
    if not parts:
        raise ValueError("expected at least one part")
    for part in parts[1:]:
        check_encoding(encoding_of(part._settings), parts[0]._settings)
    classes = tuple(dict.fromkeys(name for part in parts for name in part.classes))
    number = {name: index for index, name in enumerate(classes)}
    labels = np.array([number[part.classes[k]] for part in parts for k in part.labels.tolist()], np.int64)
    store = Store(part._store[row] for part in parts for row in part._rows)
    names = [name for part in parts for name in part.names]
    groups = [group for part in parts for group in part.groups]
    return Samples(classes, parts[0]._settings, store, names, groups, labels, np.arange(len(names)))


def finish(
    stored: tuple[np.ndarray, ...], settings: Settings, draws: Draws | None = None
) -> Sparse | np.ndarray:
    """The part of the encoding that follows augmentation, and so cannot be stored."""
    if not settings.is_audio:
        return Sparse(*stored) if draws is None else augment_events(Sparse(*stored), settings, draws)
    levels = stored[0].reshape(-1, settings.bands)
    if draws is not None:
        levels = augment_levels(levels, settings, draws)
    if settings.encoding == "dense":
        return ((levels - settings.mean) / settings.deviation).astype(float_type(), copy=False)
    from fewfire.data._kernels import send_on_delta

    return Sparse(*send_on_delta((levels - settings.floor) / (settings.deviation * settings.threshold)))


def as_sample(encoded: Sparse | np.ndarray, settings: Settings) -> Events | Tensor:
    return encoded.events(settings.inputs) if isinstance(encoded, Sparse) else torch.from_numpy(encoded)
