"""Batches of standardised signals, with their augmentation, and of targets for each step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fewfire.data._settings import Settings
from fewfire.data._sparse import float_type
from fewfire.data.encoding.features import features_of
from fewfire.events import Events


def pad_signals(clips: Sequence[np.ndarray], settings: Settings) -> Events | Tensor:
    """From `[steps, signals]` arrays."""
    clips = [features_of(clip, settings) for clip in clips]
    if settings.encoding == "dense":
        return torch.from_numpy(_padded(clips, 0, float_type()))
    from fewfire.data._kernels import send_on_delta  # It loads the compiler.

    levels = np.concatenate(clips) / np.float32(settings.threshold)
    return send_on_delta(levels, list(map(len, clips))).events(settings.inputs, len(clips))


def pad_targets(targets: Sequence[np.ndarray]) -> Tensor:
    """`[T, B]` classes or `[T, B, columns]` numbers, in which the padding is missing: -1, or NaN."""
    is_real = targets[0].dtype.kind == "f"
    return torch.from_numpy(
        _padded(targets, np.nan, float_type()) if is_real else _padded(targets, -1, np.int64)
    )


def _padded(clips: Sequence[np.ndarray], fill: float, dtype: type) -> np.ndarray:
    batch: np.ndarray = np.full((max(map(len, clips)), len(clips), *clips[0].shape[1:]), fill, dtype)
    for index, clip in enumerate(clips):
        batch[: len(clip), index] = clip
    return batch


def augment_signals(clip: np.ndarray, settings: Settings, draws: Sequence[float]) -> np.ndarray:
    """`draws` are the sample's uniform numbers. Flips and turns act on the values in their own units."""
    stretch, gain, noise, angle, height, azimuth, seed, side, *_ = draws
    if settings.stretch:
        places = np.arange(0, len(clip) - 1 + 1e-9, 1 / (1 + (2 * stretch - 1) * settings.stretch))
        before = places.astype(np.int64)
        after, share = np.minimum(before + 1, len(clip) - 1), (places - before)[:, None]
        clip = clip[before] * (1 - share) + clip[after] * share
    if settings.gain:
        clip = clip * 10 ** ((2 * gain - 1) * settings.gain / 20)
    mean, deviation = np.array(settings.signal_mean), np.array(settings.signal_deviation)
    if settings.flip and side < 0.5:
        clip = np.where(
            [name in settings.flip for name in settings.signals], -clip - 2 * mean / deviation, clip
        )
    if settings.rotate:
        turn = _rotation(np.radians(settings.rotate) * angle, height, azimuth)
        axes = np.array([columns for columns in settings.vectors if len(columns) == 3])
        values = clip * deviation + mean
        values[:, axes] = values[:, axes] @ turn
        clip = (values - mean) / deviation
    if settings.noise:
        clip = clip + np.random.default_rng(int(seed * 2**32)).normal(0, noise * settings.noise, clip.shape)
    return clip.astype(np.float32, copy=False)


def _rotation(angle: float, height: float, azimuth: float) -> np.ndarray:
    """Rodrigues' formula, about an axis that two uniform numbers spread evenly over the sphere."""
    z = 2 * height - 1
    x, y = np.sqrt(1 - z * z) * np.cos(2 * np.pi * azimuth), np.sqrt(1 - z * z) * np.sin(2 * np.pi * azimuth)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross
