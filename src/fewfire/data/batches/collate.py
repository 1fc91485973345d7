"""Pads samples into one time-major batch."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewfire import engine
from fewfire.data._settings import MAX_STEPS, check_sensor
from fewfire.data._sparse import Sparse
from fewfire.data.batches.series import pad_targets
from fewfire.data.encoding.binning import bin_recording
from fewfire.data.formats.recording import recording_of
from fewfire.events import Events


class Batch(NamedTuple):
    """Samples that are padded to one length, with their lengths and targets.

    Attributes:
        x: `Events` or a dense tensor of `[T, B, N]`. Sample b fills its first `lengths[b]` steps, and the
            rest is empty or zero.
        lengths: The steps of each sample, `[B]`.
        labels: The targets. They are `[B]` classes or `[B, columns]` numbers, or for each step `[T, B]`
            classes or `[T, B, columns]` numbers. One that is missing, as in the padding, is -1 or NaN.

    Example:
        >>> batch = ff.data.collate([(torch.ones(3, 8), 0), (torch.ones(5, 8), 1)])
        >>> x, lengths, labels = batch.to("cpu")
    """

    x: Events | Tensor
    lengths: Tensor
    labels: Tensor

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """Moves the batch to a device.

        Args:
            device: The device, such as "cuda".
            non_blocking: Whether the copy may run beside other work, as in `Tensor.to`.

        Returns:
            The batch, with all three of its parts there.
        """
        device = torch.device(device)
        x, labels = (part.to(device, non_blocking=non_blocking) for part in (self.x, self.labels))
        # Layers check lengths on the host, which this spares a read from the device.
        return Batch(x, engine.to_device(engine.on_host(self.lengths), device), labels)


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
    """Pads (sample, label) pairs into a batch. It serves as a `DataLoader`'s `collate_fn`.

    Args:
        samples: The pairs. A sample is `Events` of the shape `[T, 1, N]`, a dense `[T, ...]` array, or a
            structured array of events with the fields t, x and perhaps y and p. Only the last kind reads the
            next four arguments, and it needs the first two of them.
        sensor: `(width, height, polarities)`, or `(channels,)`.
        dt: The length of a step, in the unit of t.
        t0: The time at which step 0 begins. None is that of each sample's first event.
        steps: The length to crop or pad each sample to. By default each keeps its own.
        per_step: Whether each label has a row for each step of its sample, and is padded like it.

    Returns:
        A `Batch`, whose `x` is dense for dense samples and `Events` otherwise.

    Example:
        >>> events = np.array([(100, 3), (2500, 5)], dtype=[("t", int), ("x", int)])
        >>> x, lengths, labels = ff.data.collate([(events, 0), (events[:1], 1)], sensor=(8,), dt=1000)
        >>> x.shape, lengths
        (torch.Size([3, 2, 8]), tensor([3, 1]))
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
