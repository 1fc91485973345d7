"""How recordings become samples, as plain values that a recipe can store."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fewfire import _schema
from fewfire._schema import Names, key, suggest

TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
MAX_STEPS = 1_000_000
MAX_INPUTS = 2**26
# The settings that `load` fills in from the data where they are left empty.
FITTED = ("classes", "mean", "deviation", "max_steps", "sensor")

_SPEECH = {"dt": 0.0164, "shift": 0.1, "stretch": 0.15, "jitter": 0.7, "drop": 0.1, "noise": 0.1, "gain": 10}
_COCHLEA = {"sensor": (700,), "dt": 0.004, "steps": 250, "time_unit": "s"}
_COCHLEA_AUGMENTATION = {"shift": 0.04, "stretch": 0.15, "jitter": 20, "drop": 0.1, "noise": 0.02}
_AUDIO_PRESETS: dict[str, dict[str, Any]] = {
    "fsdd": {
        **{"encoding": "spikes", "sample_rate": 8000, "bands": 64, "low": 60, "high": 4000},
        **{"normalize": True, "floor": -60, "stretch": 0.15, "jitter": 1},
    },
    "speech-commands": _SPEECH,
    "fluent": _SPEECH,
    "audio": {**_SPEECH, "bands": 32, "normalize": True, "shift": 0.03, "gain": 3},
}
_EVENT_PRESETS: dict[str, dict[str, Any]] = {
    "digits": {"sensor": (16, 16, 2), "steps": 30},
    "nmnist": {"sensor": (34, 34, 2), "dt": 0.003, "stretch": 0.1, "jitter": 2, "drop": 0.1},
    "shd": _COCHLEA | _COCHLEA_AUGMENTATION,
    "ssc": _COCHLEA | _COCHLEA_AUGMENTATION,
    "dvs-gesture": {
        **{"sensor": (128, 128, 2), "resize": (48, 48), "dt": 0.015, "steps": 100},
        **{"shift": 0.1, "stretch": 0.15, "jitter": 4, "drop": 0.1},
    },
    "events": {"origin": "first", "stretch": 0.1, "drop": 0.1},
}
_PRESETS = _EVENT_PRESETS | _AUDIO_PRESETS
SOURCES = tuple(_PRESETS)
_EVENTS, _AUDIO, _BOTH = ("events",), ("audio",), ("events", "audio")


@dataclass(frozen=True)
class Settings:
    """Where samples come from, and how they are split, encoded and augmented. Start from `Settings.of`."""

    source: str = key("events", "the kind of data set", SOURCES)
    classes: Names = key((), "the classes to use, in the order of their labels; empty for all")
    validation: float = key(0.1, "share of training data held out, if there is no validation set", (0, 0.9))
    test: float = key(0.2, "share of the data held out, if there is no test set", (0, 0.9))
    seed: int = key(0, "chooses what is held out", (0, 2**63 - 1))
    group: str = key("", "keep each on one side of a split: a column, or a (pattern) in the path", named=True)
    test_groups: Names = key((), "the groups to test on, in place of any other test set", named=True)
    validation_groups: Names = key((), "the same for validation", named=True)
    exclude: Names = key((), "recordings to leave out, by their paths within the data", named=True)
    dt: float = key(0.01, "seconds in one step", (1e-9, 1e9))
    steps: int = key(0, "crop or pad each sample to this many steps; 0 keeps its length", (0, MAX_STEPS))
    max_steps: int = key(
        0, "crop longer samples; 0 crops those far beyond the rest", (0, MAX_STEPS), named=True
    )
    frames: int = key(
        0, "cut each recording into this many steps, whatever its length", (0, MAX_STEPS), _BOTH, named=True
    )
    frames_by: str = key(
        "time", 'frames of equal "time", or "count" of events', ("time", "count"), _EVENTS, True
    )

    sensor: tuple[int, ...] = key((), "[channels] or [width, height, polarities]", only=_EVENTS)
    resize: tuple[int, ...] = key((), "pool to [channels] or [width, height]; empty for none", only=_EVENTS)
    columns: Names = key((), 'for files without a header, as ["t", "x", "y", "p"]', only=_EVENTS)
    time_unit: str = key("", "s, ms, us or ns, for files that state none", ("", *TICKS_PER_SECOND), _EVENTS)
    origin: str = key("zero", 'step 0 starts at time "zero" or the "first" event', ("zero", "first"), _EVENTS)

    encoding: str = key("dense", '"dense" log-mel bands, or their "spikes"', ("dense", "spikes"), _AUDIO)
    threshold: float = key(0.5, "the change, in deviations, that sends one spike", (1e-3, 100), _AUDIO)
    sample_rate: int = key(16000, "audio is resampled to this rate, in Hz", (100, 768_000), _AUDIO)
    bands: int = key(16, "number of mel bands", (1, 1024), _AUDIO)
    low: float = key(100.0, "lower edge of the lowest band, in Hz", (0, 384_000), _AUDIO)
    high: float = key(8000.0, "upper edge of the highest band, in Hz", (1, 384_000), _AUDIO)
    window: float = key(0.032, "seconds of audio in each spectrum", (1e-4, 2), _AUDIO)
    floor: float = key(-80.0, "the level of silence, in dB below full scale", (-200, 0), _AUDIO)
    normalize: bool = key(False, "scale each clip so that its peak is full scale", only=_AUDIO)
    trim: float = key(0.0, "cut off the ends that are this many dB below the peak", (0, 200), _AUDIO, True)
    pause: float = key(0.0, "with trim: keep one sound, which a pause this long ends", (0, 1e9), _AUDIO, True)
    center: bool = key(False, "move each clip's own mean level to the data's", only=_AUDIO, named=True)
    mean: float = key(0.0, "mean level of the training data, in dB", (-1000, 1000), _AUDIO)
    deviation: float = key(0.0, "its standard deviation; 0 fits both", (0, 1000), _AUDIO)

    shift: float = key(0.0, "augmentation: move in time by up to this many seconds", (0, 1e9))
    stretch: float = key(0.0, "augmentation: change the duration by up to this share", (0, 0.9))
    jitter: float = key(0.0, "augmentation: move by up to this many channels, bands or pixels", (0, 1e6))
    drop: float = key(0.0, "augmentation: share of events dropped, or of audio masked at most", (0, 0.9))
    noise: float = key(0.0, "augmentation: add noise of up to this share of the signal", (0, 10))
    gain: float = key(0.0, "augmentation: change the loudness by up to this many dB", (0, 100), _AUDIO)
    colour: float = key(0.0, "augmentation: a smooth filter of about this many dB", (0, 40), _AUDIO, True)

    @staticmethod
    def of(source: str, **changes: Any) -> "Settings":
        """The settings that suit one of `SOURCES`, with `changes`."""
        if source not in SOURCES:
            raise ValueError(f"unknown data source {source!r}; {suggest(source, SOURCES)}")
        known = Settings(source).describe()
        for name in changes:
            if name in Settings.__dataclass_fields__ and name not in known:
                raise ValueError(f"the data setting {name!r} does not apply to the source {source!r}")
            if name not in known:
                raise ValueError(f"unknown data setting {name!r}; {suggest(name, known)}")
        return Settings(source, **(_PRESETS[source] | changes))

    def __post_init__(self) -> None:
        _schema.check(self)
        if len(set(self.classes)) < len(self.classes):
            raise ValueError(f"expected each class once, got classes = {list(self.classes)}")
        if (self.test_groups or self.validation_groups) and not self.group:
            raise ValueError('test_groups and validation_groups need group, such as group = "speaker"')
        if self.frames and self.steps:
            raise ValueError(
                "expected frames or steps, not both; set steps = 0 to cut recordings into frames"
            )
        if self.is_audio:
            self._check_audio()
        else:
            self._check_sensor()

    def _check_audio(self) -> None:
        if not self.low < self.high <= self.sample_rate / 2:
            raise ValueError(
                f"expected low < high <= sample_rate / 2, got low = {self.low:g}, high = {self.high:g} "
                f"and sample_rate = {self.sample_rate}"
            )
        if self.dt * self.sample_rate < 1 or self.window * self.sample_rate < 4:
            raise ValueError(
                f"expected dt to span at least 1 audio sample and window 4, got dt = {self.dt:g} and "
                f"window = {self.window:g} seconds at {self.sample_rate} Hz"
            )

    def _check_sensor(self) -> None:
        if self.sensor:
            check_sensor(self.sensor)
        space = self.sensor[:2]
        if self.resize and not (
            len(self.resize) == len(space)
            and all(0 < a <= b for a, b in zip(self.resize, space, strict=True))
        ):
            raise ValueError(f"expected resize to be like {list(space)} or smaller, got {list(self.resize)}")

    @property
    def is_audio(self) -> bool:
        return self.source in _AUDIO_PRESETS

    @property
    def is_augmented(self) -> bool:
        return any((self.shift, self.stretch, self.jitter, self.drop, self.noise, self.gain, self.colour))

    @property
    def inputs(self) -> int:
        """The number of units in a sample."""
        return math.prod(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """How those units lie: a camera's (polarities, height, width), or else (channels, length)."""
        if self.is_audio:
            return 2 if self.encoding == "spikes" else 1, self.bands
        width, height, polarities = grid_of(self)
        return (polarities, height, width) if height > 1 else (polarities, width)

    def to_dict(self) -> dict[str, Any]:
        """The settings that apply to this source, such that `Settings.of(**s.to_dict()) == s`."""
        return _schema.values(self, "audio" if self.is_audio else "events")

    def describe(self) -> dict[str, str]:
        """A line on the meaning of each setting that applies to this source."""
        return _schema.meanings(self, "audio" if self.is_audio else "events")


def check_sensor(sensor: tuple[int, ...]) -> None:
    if len(sensor) not in (1, 3) or min(sensor) < 1 or sensor[2:] not in ((), (1,), (2,)):
        raise ValueError(
            f"expected sensor to be [channels] or [width, height, 1 or 2 polarities], got {list(sensor)}"
        )
    if math.prod(sensor) > MAX_INPUTS:
        raise ValueError(f"the sensor {list(sensor)} has more inputs than the limit of {MAX_INPUTS:,}")


def grid_of(settings: Settings) -> tuple[int, int, int]:
    """Width, height and polarities after resizing; a row of channels has height 1."""
    if not settings.sensor:
        raise ValueError("set sensor to [channels] or [width, height, polarities]; the files state none")
    width, height, polarities = (*settings.resize, *settings.sensor[len(settings.resize) :], 1, 1)[:3]
    return width, height, polarities


def encoding_of(settings: Settings) -> dict[str, Any]:
    """The settings that decide what a sample means."""
    audio = "encoding threshold sample_rate bands low high window floor normalize mean deviation"
    values = settings.to_dict()
    names = (
        f"dt steps frames {f'{audio} trim pause center' if settings.is_audio else 'sensor resize frames_by'}"
    )
    return {name: values[name] for name in names.split()}


def check_encoding(found: Mapping[str, Any], settings: Settings) -> None:
    for name, value in encoding_of(settings).items():
        # Samples that were saved before a setting existed were encoded as its default does.
        if found.get(name, Settings.__dataclass_fields__[name].default) != value:
            raise ValueError(f"expected samples encoded with {name} = {value!r}, got {found.get(name)!r}")
