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
from fewfire.data.batches import series, state
from fewfire.data.batches.collate import Batch, pad_sparse
from fewfire.data.encoding import causal, mel
from fewfire.data.encoding.store import Store, steps_of
from fewfire.events import Events


@dataclass(frozen=True, eq=False, repr=False)
class Samples(Dataset[tuple[Events | Tensor, Any]]):
    """The (sample, label) pairs of one split, as a torch `Dataset`. `load` and `load_examples` make them.

    A sample is `Events` of the shape `[T, 1, N]`, or a dense `[T, N]` tensor. A label is the index of a
    class, or a tensor. That is `[columns]` numbers, or for each step `[T]` classes or `[T, columns]` numbers.

    Attributes:
        classes: The names of the classes, in the order of their labels.

    Example:
        >>> data = ff.data.load("digits")
        >>> samples = data.train.subset(range(100)).augmented(seed=0, epoch=3)
        >>> x, lengths, labels = samples.batch([0, 1, 2])
        >>> x.shape
        torch.Size([30, 3, 512])
        >>> tensors, info = samples.state()
        >>> len(ff.data.Samples.from_state(tensors, info, data.settings))
        100
    """

    classes: tuple[str, ...]
    _settings: Settings
    _store: Store
    _names: list[str]  # By row of the store, like the groups and labels.
    _groups: list[str]
    _labels: np.ndarray
    _rows: np.ndarray
    _draw: tuple[int, int] | None = None
    _targets: Store | None = None  # In the place of `_labels`, where each step has its own.

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        of = (
            f"in {len(self.classes)} classes"
            if self.classes
            else f"with targets {list(self._settings.targets)}"
        )
        return f"Samples({len(self)} {of}, inputs={self._settings.inputs})"

    def __getitem__(self, index: int) -> tuple[Events | Tensor, Any]:
        row = self._rows[operator.index(index)]
        x = self._batch([row], torch.empty(0)).x
        label = self._labels_of(np.array([row]))
        label = label[0] if self._targets is None else label[:, 0]
        return x if isinstance(x, Events) else x[:, 0], label if label.dim() else int(label)

    @property
    def labels(self) -> Tensor:
        """Each sample's index into `classes`, or its numbers. Those of steps are laid end to end."""
        if self._targets is None:
            return self._labels_of(self._rows)
        if len(self) == 0:
            return torch.empty(0)
        return series.pad_targets([np.concatenate(self._steps_targets(self._rows))])[:, 0]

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
        """Makes a batch. It equals `collate([self[i] for i in indices])`, and is faster.

        Args:
            indices: The places of the samples.

        Returns:
            A `Batch`.
        """
        rows = self._select(indices)
        if len(rows) == 0:
            raise ValueError("expected at least one index")
        return self._batch(rows.tolist(), self._labels_of(rows))

    def subset(self, indices: Iterable[int]) -> Samples:
        """Picks some of the samples, without copying them.

        Args:
            indices: Their places, in the order wanted.

        Returns:
            Those samples.
        """
        return dataclasses.replace(self, _rows=self._select(indices))

    def augmented(self, seed: int, epoch: int) -> Samples:
        """Changes the samples at random, as the settings say.

        The change is a pure function of the seed, the epoch and the sample's name.

        Args:
            seed: The seed of the run.
            epoch: The number of the epoch.

        Returns:
            A view whose samples are changed as they are read.
        """
        draw = (operator.index(seed), operator.index(epoch))
        return dataclasses.replace(self, _draw=draw if self._settings.is_augmented else None)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Gives the samples, before augmentation, in a form to save. Each must have one class.

        Returns:
            A dict of tensors, and a dict of values that JSON can hold.
        """
        if self._settings.target_type != "class":
            raise ValueError(
                "only samples with one class each can be saved; load the others from their files"
            )
        tensors = state.pack([self._store[row] for row in self._rows], self._settings)
        info = {"version": state.VERSION, "classes": list(self.classes), "names": self.names}
        info |= {"groups": self.groups} if any(self.groups) else {}
        return tensors | {"labels": self.labels}, info | {"encoding": encoding_of(self._settings)}

    @staticmethod
    def from_state(tensors: Mapping[str, Tensor], info: Mapping[str, Any], settings: Settings) -> Samples:
        """Checks and restores what `state` gave.

        Args:
            tensors: Its first result.
            info: Its second result.
            settings: Settings that encode alike. They may augment differently.

        Returns:
            The samples.
        """
        classes, names, groups, labels, rows = state.unpack(tensors, info, settings)
        return Samples(classes, settings, Store(rows), names, groups, labels, np.arange(len(names)))

    def _select(self, indices: Iterable[int]) -> np.ndarray:
        listed = indices.tolist() if isinstance(indices, Tensor | np.ndarray) else list(indices)
        if any(isinstance(index, bool) for index in listed):
            raise TypeError("expected indices, got a mask")
        return self._rows[[operator.index(index) for index in listed]]

    def _labels_of(self, rows: np.ndarray) -> Tensor:
        if self._targets is not None:
            return series.pad_targets(self._steps_targets(rows))
        labels = torch.from_numpy(self._labels[rows])
        return labels.to(torch.get_default_dtype()) if labels.is_floating_point() else labels

    def _steps_targets(self, rows: np.ndarray) -> list[np.ndarray]:
        assert self._targets is not None
        columns = [len(self._settings.targets)] if self._settings.target_type == "numbers" else []
        return [self._targets[row][0].reshape(-1, *columns) for row in rows]

    def _series_batch(self, rows: list[int], labels: Tensor) -> Batch:
        settings = self._settings
        clips = [self._store[row][0].reshape(-1, settings.frame) for row in rows]
        if self._draw is not None:
            from fewfire.data.batches.augment import draws_for

            draws = (draws_for(*self._draw, self._names[row]) for row in rows)
            clips = [
                series.augment_signals(clip, settings, own) for clip, own in zip(clips, draws, strict=True)
            ]
        return Batch(series.pad_signals(clips, settings), torch.tensor(list(map(len, clips))), labels)

    def _batch(self, rows: list[int], labels: Tensor) -> Batch:
        """The part of the encoding that follows augmentation, and so cannot be stored."""
        store, settings = self._store, self._settings
        if settings.is_series:
            return self._series_batch(rows, labels)
        if self._draw is None and not settings.is_audio:
            return pad_sparse([Sparse(*store[row]) for row in rows], settings.inputs, labels)
        if self._draw is None:
            clips = [store[row][0].reshape(-1, settings.bands) for row in rows]
            clips = [mel.in_frames(clip, settings.frames) for clip in clips] if settings.frames else clips
            steps = list(map(len, clips))
            return _audio_batch(mel.centered(np.concatenate(clips), steps, settings), steps, settings, labels)
        from fewfire.data.batches import augment  # It loads the compiler.

        draws = [augment.draws_for(*self._draw, self._names[row]) for row in rows]
        if settings.is_audio:
            return _audio_batch(*augment.augment_levels(store, rows, settings, draws), settings, labels)
        lists, lengths = augment.augment_events(store, rows, settings, draws)
        return Batch(lists.events(settings.inputs, len(rows)), torch.from_numpy(np.array(lengths)), labels)


def concat(parts: Sequence[Samples]) -> Samples:
    """Joins samples that are encoded alike.

    Args:
        parts: The `Samples` to join. The augmentation of the first applies to all.

    Returns:
        `Samples` in which classes of one name have become one. The first part's classes come first.

    Example:
        >>> data = ff.data.load("digits")
        >>> len(ff.data.concat([data.train, data.validation, data.test]))
        1797
    """
    if not parts:
        raise ValueError("expected at least one part")
    for part in parts[1:]:
        check_encoding(encoding_of(part._settings), parts[0]._settings)
    classes, settings = (
        tuple(dict.fromkeys(name for part in parts for name in part.classes)),
        parts[0]._settings,
    )
    if settings.target_type == "class":
        number = {name: index for index, name in enumerate(classes)}
        labels = np.array([number[part.classes[k]] for part in parts for k in part.labels.tolist()], np.int64)
    elif all(part.classes == classes for part in parts):
        labels = np.concatenate([part._labels[part._rows] for part in parts])
    else:
        raise ValueError("expected samples that label each step to have the same classes, in the same order")
    steps = (part._targets[row] for part in parts if part._targets is not None for row in part._rows)
    targets = Store(steps) if settings.per_step else None
    store = Store(part._store[row] for part in parts for row in part._rows)
    names = [name for part in parts for name in part.names]
    groups = [group for part in parts for group in part.groups]
    return Samples(classes, settings, store, names, groups, labels, np.arange(len(names)), None, targets)


def _audio_batch(levels: np.ndarray, lengths: list[int], settings: Settings, labels: Tensor) -> Batch:
    """`levels` has the rows of one clip after another."""
    steps, levels = np.array(lengths), causal.adapted(levels, lengths, settings)
    if settings.encoding == "spikes":
        from fewfire.data._kernels import send_on_delta

        lists = send_on_delta((levels - settings.floor) / (settings.deviation * settings.threshold), lengths)
        return Batch(lists.events(settings.inputs, len(lengths)), torch.from_numpy(steps), labels)
    rows = mel.with_differences((levels - settings.mean) / settings.deviation, lengths, settings.differences)
    x: np.ndarray = np.zeros((max(lengths), len(lengths), settings.inputs), float_type())
    x.swapaxes(0, 1)[np.arange(len(x)) < steps[:, None]] = rows
    return Batch(torch.from_numpy(x), torch.from_numpy(steps), labels)
