"""Arrays of frames that are already binned, and how they are told from arrays with a row for each event."""

import math

import numpy as np

from fewfire.data._settings import MAX_STEPS, check_sensor
from fewfire.data.formats.recording import FRAME, Recording, check_count

_EVENT_FIELDS = 4  # Time, x, y and polarity.
_EXTRA_FIELDS = 2  # Some lists add a label or a weight to each event.
_CLOCK_VALUES = 8  # A column that rises through more values than this is a clock, and hardly a unit's input.


def may_list_events(array: np.ndarray) -> bool:
    """Whether a matrix that nobody has called frames could as well hold an event in each row or column."""
    if array.ndim != 2 or array.dtype.kind not in "iuf" or min(array.shape) > _EVENT_FIELDS + _EXTRA_FIELDS:
        return False
    if 2 <= array.shape[1] <= _EVENT_FIELDS:
        return not np.isin(array, (0, 1)).all()
    fields = array if len(array) < array.shape[1] else array.T
    return any((each[1:] >= each[:-1]).all() and len(np.unique(each)) > _CLOCK_VALUES for each in fields)


def recording_of_frames(frames: np.ndarray) -> Recording:
    """Lists what is not zero in `[T, N]`, `[T, H, W]` or `[T, C, H, W]`."""
    if not 2 <= frames.ndim <= 4 or frames.dtype.kind not in "biuf" or frames.size == 0:
        raise ValueError(
            "expected frames of numbers with the shape [T, N], [T, H, W] or [T, C, H, W], one recording in "
            f"each file, got {frames.dtype} {list(frames.shape)}"
        )
    if len(frames) > MAX_STEPS:
        raise ValueError(f"holds {len(frames):,} frames, and the limit is {MAX_STEPS:,}; cut it into clips")
    if frames.ndim == 3:
        frames = frames[:, None]
    # A sensor has at most two polarities, so other frames become a row of channels, in the same order.
    is_camera = frames.ndim == 4 and frames.shape[1] <= 2
    sensor = frames.shape[:0:-1] if is_camera else (math.prod(frames.shape[1:]),)
    check_sensor(sensor)
    check_count(int(np.count_nonzero(frames)))
    frames = frames if is_camera else frames.reshape(len(frames), -1)
    places = np.nonzero(frames)
    values = frames[places].astype(np.float64)
    if (wrong := ~(np.abs(values) <= np.finfo(np.float32).max)).any():
        raise ValueError(f"expected finite numbers, got {values[wrong][0]} in frame {places[0][wrong][0]}")
    y, p = (places[2], places[1]) if is_camera else (None, None)
    return Recording(places[0], places[-1], y, p, FRAME, sensor, values, len(frames))
