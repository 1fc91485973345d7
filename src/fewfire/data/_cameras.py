"""The binary formats of event cameras."""

from pathlib import Path

import numpy as np

from fewfire.data._recording import Recording


def read_nmnist(path: Path) -> Recording:
    """Five bytes an event: x, y, a bit of polarity and 23 bits of microseconds."""
    raw = np.frombuffer(path.read_bytes(), np.uint8)
    if len(raw) % 5 or len(raw) == 0:
        raise ValueError(f"is truncated, or not in N-MNIST's format: {len(raw):,} bytes, and an event has 5")
    x, y, high, middle, low = raw.reshape(-1, 5).T.astype(np.int64, order="C")
    recording = Recording((high & 127) << 16 | middle << 8 | low, x, y, high >> 7, "us")
    overflow = y == 240
    if overflow.any():
        return recording._replace(t=recording.t + (overflow.cumsum() << 13)).take(~overflow)
    return recording
