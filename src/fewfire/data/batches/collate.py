"""Pads samples into one time-major batch."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewfire.data._settings import MAX_STEPS, check_sensor
from fewfire.data._sparse import Sparse
from fewfire.data.batches.series import pad_targets
from fewfire.data.encoding.binning import bin_recording
from fewfire.data.formats.recording import recording_of
from fewfire.events import Events


class Batch(NamedTuple):
    """`x` is `[T, B, N]`; sample b fills its first `lengths[b]` steps, and the rest is empty or zero.

    `labels` are the targets: `[B]` classes or `[B, columns]` numbers, or for each step `[T, B]` classes or
    `[T, B, columns]` numbers. One that is missing, as in the padding, is -1 or NaN.
    """

    x: Events | Tensor
    lengths: Tensor
    labels: Tensor

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """The same batch on a device, as in `x, lengths, labels = batch.to("cuda")`."""
        return Batch(*(part.to(torch.device(device), non_blocking=non_blocking) for part in self))


torch.serialization.add_safe_globals([Batch])


def collate(
    samples: Sequence[tuple[Any, Any]],
    *,
    sensor: Sequence[int] | None = None,
    dt: float | None = None,
    t0: float | None = 0,
    steps: int | None = None,
    per_step: bool = False,
) -> Batch:
    """A `collate_fn` for (sample, label) pairs.

    A sample is `Events` of shape `[T, 1, N]`, a dense `[T, ...]` array, or a structured array of events with
    fields t, x and perhaps y and p. Only the last kind reads the other arguments: `sensor` is (width, height,
    polarities) or (channels,), `dt` and `t0` are in the unit of t, and `t0=None` starts at the first event.
    With `per_step`, each label has a row for each step of its sample, and is padded like it.
    """
    if len(samples) == 0 or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in samples):
        raise ValueError("expected at least one (sample, label) pair, and nothing else")
    items, labels = zip(*samples, strict=True)
    targets = pad_targets([np.asarray(label) for label in labels]) if per_step else _stack(labels)
    kinds = {_kind(item) for item in items}
    if len(kinds) > 1:
        raise TypeError(f"expected samples of one kind, got {' and '.join(sorted(kinds))}")
    if kinds == {"dense arrays"}:
        return _pad_dense([_frames(item) for item in items], targets)
    if kinds == {"Events"}:
        shapes = {tuple(item.shape[1:]) for item in items}
        if shapes != {(1, items[0].shape[2])}:
            raise ValueError(f"expected events of shape [steps, 1, N] with one N, got {sorted(shapes)}")
        if any(item.requires_grad or item.device.type != "cpu" for item in items):
            raise ValueError("expected events on the CPU that need no gradient; join others with Events.cat")
        return pad_sparse([Sparse.of(item) for item in items], items[0].shape[2], targets)
    if sensor is None or dt is None:
        raise ValueError(
            "event arrays need a sensor size and a step in the unit of their times, for example "
            "functools.partial(fewfire.data.collate, sensor=dataset.sensor_size, dt=1000)"
        )
    sensor = tuple(map(int, sensor))
    check_sensor(sensor)
    if not (0 < dt < math.inf and math.isfinite(t0 or 0) and 0 <= (steps or 0) <= MAX_STEPS):
        raise ValueError(
            f"expected a positive dt, a finite t0 and at most {MAX_STEPS:,} steps, got {dt}, {t0} and {steps}"
        )
    binned = [bin_recording(recording_of(item), sensor, dt, t0, steps) for item in items]
    if any(cropped for _, cropped in binned):  # Without counts, so that Python shows it once.
        warnings.warn(f"cropped events that lie before t0={t0} or after steps={steps}", stacklevel=2)
    return pad_sparse([sample for sample, _ in binned], math.prod(sensor), targets)


def pad_sparse(samples: Sequence[Sparse], size: int, labels: Tensor) -> Batch:
    lengths = np.array([sample.steps for sample in samples])
    if len(samples) == 1:
        return Batch(samples[0].events(size), torch.from_numpy(lengths), labels)
    ends = np.empty((len(samples), lengths.max() + 1), np.int64)
    for row, sample in zip(ends, samples, strict=True):
        row[: len(sample.offsets)] = sample.offsets
        row[len(sample.offsets) :] = sample.offsets[-1]
    starts = ends[:, :-1] + (ends[:, -1].cumsum() - ends[:, -1])[:, None]
    counts = np.diff(ends).T.ravel()
    offsets = np.concatenate([[0], counts.cumsum()])
    # Where each entry of the batch is among the samples' entries, laid end to end.
    order = np.repeat(starts.T.ravel() - offsets[:-1], counts)
    order += np.arange(len(order))
    units = np.concatenate([sample.units for sample in samples]).take(order)
    real = {sample.values.dtype for sample in samples if sample.values.dtype.kind == "f"}
    dtype = np.result_type(*real) if real else None  # Counts beside float32 must not widen it.
    values = np.concatenate([sample.values for sample in samples], dtype=dtype).take(order)
    return Batch(Sparse(offsets, units, values).events(size, len(samples)), torch.from_numpy(lengths), labels)


def _pad_dense(samples: list[Tensor], labels: Tensor) -> Batch:
    if len(widths := {sample.shape[1] for sample in samples}) > 1:
        raise ValueError(f"expected samples with one number of units, got {sorted(widths)}")
    return Batch(torch.nn.utils.rnn.pad_sequence(samples), torch.tensor(list(map(len, samples))), labels)


def _kind(item: Any) -> str:
    if isinstance(item, Events):
        return "Events"
    if not isinstance(item, np.ndarray | Tensor):
        raise TypeError(f"expected Events, a dense array or an array of events, got {type(item).__name__}")
    return "event arrays" if getattr(item.dtype, "names", None) else "dense arrays"


def _frames(item: np.ndarray | Tensor) -> Tensor:
    if item.ndim < 2:
        raise ValueError(f"expected a dense sample of shape [steps, units], got {list(item.shape)}")
    frames = (item if isinstance(item, Tensor) else torch.from_numpy(item.copy())).flatten(1)
    return frames if frames.is_floating_point() else frames.to(torch.get_default_dtype())


def _stack(labels: Sequence[Any]) -> Tensor:
    array = np.array([label.numpy(force=True) if isinstance(label, Tensor) else label for label in labels])
    if array.dtype.kind not in "biuf":
        raise TypeError(f"expected labels to be numbers, got {labels[0]!r}; map class names to indices first")
    return torch.from_numpy(array if array.dtype.kind == "f" else array.astype(np.int64))
