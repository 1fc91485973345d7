"""Handwritten digits, seen by a simulated event camera that makes three saccades."""

import functools
import importlib.metadata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fewfire.data.formats.recording import Recording
from fewfire.data.sources.items import Item

IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp"})
SIDE = 16
_FRAMES, _MICROSECONDS = 30, 10_000
_CORNERS = np.array([[-1.0, -1.0], [0.0, 1.0], [1.0, -1.0], [-1.0, -1.0]]) * 1.5  # (x, y), in pixels
_CONTRAST = 0.25  # The change in brightness for one event. A smaller one gives more events and more detail.
_ZOOM = 1.75  # Sensor pixels for each of the image's 8, which leaves a margin for the saccades.


def items() -> Iterator[Item]:
    for index, (image, label) in enumerate(zip(*_bundled(), strict=True)):
        name = f"digit {index}"
        yield Item(name, str(label), "train", Path(name), functools.partial(film, image))


@functools.cache
def _bundled() -> tuple[np.ndarray, np.ndarray]:
    """scikit-learn's 1,797 images of 8 x 8 pixels, from 0 (paper) to 1 (ink), and their labels."""
    # `load_digits` reads the same file, but importing scikit-learn takes as long as importing torch.
    file = importlib.metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(file), np.int64, delimiter=",")
    return table[:, :-1].reshape(-1, 8, 8) / 16, table[:, -1]


def film(image: np.ndarray) -> Recording:
    """A pixel sends an event whenever its brightness has moved one contrast step from the last it sent."""
    from fewfire.data._kernels import send_on_delta

    columns, rows = _views()
    frames = (rows @ image @ columns.transpose(0, 2, 1)).reshape(_FRAMES + 1, -1)
    offsets, units, sent = send_on_delta((frames[1:] - frames[0]) / _CONTRAST, [_FRAMES])
    counts = sent.astype(np.int64)
    times = np.repeat(np.arange(_FRAMES) * _MICROSECONDS, np.diff(offsets)).repeat(counts)
    units = units.repeat(counts)
    return Recording(times, units % SIDE, units // SIDE % SIDE, units < SIDE * SIDE, "us")


@functools.cache
def _views() -> np.ndarray:
    """For x and y and for each frame, the matrix that interpolates 8 image pixels to the sensor's."""
    progress = np.linspace(0, 3, _FRAMES + 1)
    gaze = np.stack([np.interp(progress, np.arange(4), axis) for axis in _CORNERS.T])
    places = (np.arange(SIDE) - (SIDE - 1) / 2 - gaze[..., None]) / _ZOOM + 3.5
    return np.maximum(1 - np.abs(places[..., None] - np.arange(8)), 0)


def read_image(path: Path) -> np.ndarray:
    """A picture of one digit, framed as the bundled ones are: it fills the height, and is centred."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened)
    except (SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot be read as a picture: {error}") from None
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    grey = np.asarray(picture.convert("F"))
    ink = np.abs(grey - np.median(np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]])))
    if not ink.any():
        raise ValueError("is a blank picture")
    if ink.shape != (8, 8):
        rows, columns = np.nonzero(ink > ink.max() / 2)
        ink = (ink > ink.max() / 2)[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        width = min(max(round(32 * ink.shape[1] / ink.shape[0]), 1), 24)
        scaled = Image.fromarray(ink.astype(np.float32)).resize((width, 32), Image.Resampling.BOX)
        ink = np.pad(np.asarray(scaled), ((0, 0), ((32 - width) // 2, (33 - width) // 2)))
        ink = ink.reshape(8, 4, 8, 4).mean(axis=(1, 3))
    return ink.astype(np.float64) / ink.max()
