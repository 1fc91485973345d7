"""How recordings become samples, as plain values that a recipe can store."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fewfire import _schema
from fewfire._schema import Names, key, suggest

TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
MAX_STEPS = 1_000_000
MAX_INPUTS = 2**26
MAX_CLASSES = 2000  # The confusion matrix grows with the square.
_MOST_LAG = 10_000
# The settings that `load` fills in from the data where they are left empty.
FITTED = (
    *("classes", "mean", "deviation", "max_steps", "sensor", "dt", "split_in_time"),
    *("signals", "time_column", "signal_mean", "signal_deviation"),
    *("targets", "targets_from", "pair", "target_mean", "target_deviation"),
)
OWN_SOURCES = ("audio", "events", "series")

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
# Any audio is given these for a spotter, in the place of its own source's encoding and augmentation.
_SPOTTING = {
    **{"dt": 0.03, "window": 0.04, "bands": 32, "adapt": 1.0},
    **{"stretch": 0.25, "jitter": 1.6, "drop": 0.1, "gain": 20, "colour": 4},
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
_PRESETS = _EVENT_PRESETS | _AUDIO_PRESETS | {"series": {"dt": 0.0}}
SOURCES = tuple(_PRESETS)
_EVENTS, _AUDIO, _BOTH = ("events",), ("audio",), ("events", "audio")
_SERIES, _TABLES, _LEVELS = ("series",), ("events", "series"), ("audio", "series")
_TARGET_TYPES = ("class", "step-classes", "numbers", "words")
_PLACES = ("", "list", "columns", "file", "intervals")
_GAPS = ("refuse", "fill", "join")
# These move a recording in time, and would leave the targets of its steps behind.
MOVE_IN_TIME = ("shift", "stretch", "trim")
# Audio and events with a class for each recording use none of these, so their recipes are spared them.
_BEYOND_CLIPS = (
    *("target_type", "targets", "targets_from", "pair", "between", "target_mean", "target_deviation"),
    *("window_steps", "stride", "whole", "split_in_time"),
)
# Only a spotter uses the first of these, and it has no use for the second, as its sound has no start or end.
OF_SPOTTING = ("background", "other", "scenes", "snr", "test_snr")
NOT_OF_SPOTTING = (
    *("steps", "frames", "normalize", "trim", "pause", "center", "shift", "noise"),
    *(name for name in _BEYOND_CLIPS if name != "target_type"),
)


@dataclass(frozen=True)
class Settings:
    """Where samples come from, and how they are split, encoded and augmented. Start from `Settings.of`.

    Its fields are the keys of a recipe's `[data]` section, which the page "Recipe keys" lists.

    Example:
        >>> settings = ff.data.Settings.of("nmnist", dt=0.002)
        >>> settings.shape, settings.inputs
        ((2, 34, 34), 2312)
        >>> settings.to_dict()["dt"], "bands" in settings.describe()
        (0.002, False)
    """

    source: str = key("events", "the kind of data set", SOURCES)
    """The kind of [data set](data-sets.md#sources), which every recipe must give. `audio`, `events` and
    `series` are your own data."""
    classes: Names = key((), "the classes to use, in the order of their labels; empty for all")
    validation: float = key(0.1, "share of training data held out, if there is no validation set", (0, 0.9))
    """The share of the training data that is held out, where the data has no validation set."""
    test: float = key(0.2, "share of the data held out, if there is no test set", (0, 0.9))
    """The share of the data that is held out, where the data has no test set."""
    seed: int = key(0, "chooses what is held out", (0, 2**63 - 1))
    """Chooses what is held out. No other seed changes the splits."""
    group: str = key("", "keep each on one side of a split: a column, or a (pattern) in the path", named=True)
    """Keeps each [speaker, subject or session](data.md#groups) on one side of every split. It is a column of
    the list of recordings, or a regular expression whose first group is found in each path."""
    test_groups: Names = key((), "the groups to test on, in place of any other test set", named=True)
    validation_groups: Names = key((), "the same for validation", named=True)
    """The groups to validate on."""
    exclude: Names = key((), "recordings to leave out, by their paths within the data", named=True)
    """Recordings to leave out, by their paths within the data, as `Samples.names` spells them. Each load says
    that it left them out."""
    dt: float = key(0.01, "seconds in one step; for a series, 0 takes it from the files", (0, 1e9))
    """The seconds in one step. For a series, 0 takes it from the first training file, and a file whose rate
    is over a tenth off is refused, as nothing is resampled."""
    steps: int = key(
        0, "crop or pad each sample to this many steps; 0 keeps its length", (0, MAX_STEPS), _BOTH
    )
    """Crops or pads each sample to this many steps, and 0 keeps each one's own length. Cropping gives one
    warning, with counts."""
    max_steps: int = key(
        0, "crop longer samples; 0 crops those far beyond the rest", (0, MAX_STEPS), _BOTH, named=True
    )
    """Without `steps`, crops longer samples to this length. At 0, loading sets it from any
    [files](data.md#odd-files) that are far longer than the rest, or else to the limit."""
    frames: int = key(
        0, "cut each recording into this many steps, whatever its length", (0, MAX_STEPS), _BOTH, named=True
    )
    """In the place of `steps`, [cuts each recording](data-sets.md#encoding) into this many steps, whatever
    its length."""
    frames_by: str = key(
        "time", 'frames of equal "time", or "count" of events', ("time", "count"), _EVENTS, True
    )
    """Whether those frames are of equal time, or hold an equal count of events."""

    sensor: tuple[int, ...] = key((), "[channels] or [width, height, polarities]", only=_EVENTS)
    """The sensor's size, as `[channels]` or `[width, height, polarities]`. With 1 polarity, both count alike.
    Empty takes the size that the files state."""
    resize: tuple[int, ...] = key((), "pool to [channels] or [width, height]; empty for none", only=_EVENTS)
    """Pools the sensor to `[channels]` or `[width, height]`. Empty leaves it as it is."""
    columns: Names = key((), 'for files without a header, as ["t", "x", "y", "p"]', only=_TABLES)
    """Names the columns of files that have no header, as in `["t", "x", "y", "p"]`. Without it, those of a
    series are `0`, `1` and so on."""
    time_unit: str = key("", "s, ms, us or ns, for files that state none", ("", *TICKS_PER_SECOND), _TABLES)
    """The unit of the times, for files that state none."""
    origin: str = key("zero", 'step 0 starts at time "zero" or the "first" event', ("zero", "first"), _EVENTS)
    """Whether step 0 starts at time zero, or at the first event."""

    encoding: str = key(
        "dense", '"dense" values, or "spikes" sent as they change', ("dense", "spikes"), _LEVELS
    )
    """Whether the model gets dense values, or spikes that are sent as the values change. Rises and falls then
    have an input each."""
    threshold: float = key(0.5, "the change, in deviations, that sends one spike", (1e-3, 100), _LEVELS)
    sample_rate: int = key(16000, "audio is resampled to this rate, in Hz", (100, 768_000), _AUDIO)
    """Audio is mixed to mono and resampled to this rate, in Hz."""
    bands: int = key(16, "number of mel bands", (1, 1024), _AUDIO)
    """The number of mel bands."""
    low: float = key(100.0, "lower edge of the lowest band, in Hz", (0, 384_000), _AUDIO)
    """The lower edge of the lowest band, in Hz."""
    high: float = key(8000.0, "upper edge of the highest band, in Hz", (1, 384_000), _AUDIO)
    """The upper edge of the highest band, in Hz."""
    window: float = key(0.032, "seconds of audio in each spectrum", (1e-4, 2), _AUDIO)
    """The seconds of audio in each spectrum."""
    floor: float = key(-80.0, "the level of silence, in dB below full scale", (-200, 0), _AUDIO)
    normalize: bool = key(False, "scale each clip so that its peak is full scale", only=_AUDIO)
    """Scales each clip so that its peak is full scale. This needs the whole clip, so it does not suit a
    stream."""
    trim: float = key(0.0, "cut off the ends that are this many dB below the peak", (0, 200), _AUDIO, True)
    """Cuts off the ends of a clip that are this many dB below its loudest step, but for 20 ms. From a clip of
    0.8 s or more, it also cuts those within 6 dB of its quietest fifth. This needs the whole clip, and 0 cuts
    nothing."""
    pause: float = key(0.0, "with trim: keep one sound, which a pause this long ends", (0, 1e9), _AUDIO, True)
    """With `trim`, for clips of one word, splits the clip at pauses of this many seconds and keeps the
    strongest sound."""
    center: bool = key(False, "move each clip's own mean level to the data's", only=_AUDIO, named=True)
    """Moves each clip's own mean level to `mean`, after augmentation. This needs the whole clip, so it
    does not combine with windows that have a target for each step."""
    adapt: float = key(
        0.0, "take away each band's running mean over so many seconds; 0 not to", (0, 1e3), _AUDIO, True
    )
    """Takes away each band's running mean, which has this time constant in seconds. That removes the loudness
    and a microphone's colour without looking ahead, so a stream can do it. 0 turns it off."""
    differences: int = key(0, "also give each band's slope (1), and its curvature (2)", (0, 2), _AUDIO, True)
    """With the dense encoding, 1 adds each band's slope to the inputs, and 2 also its curvature. A stream's
    front end does not offer them."""
    mean: float = key(0.0, "mean level of the training data, in dB", (-1000, 1000), _AUDIO)
    """The mean level of the training data, in dB."""
    deviation: float = key(0.0, "its standard deviation; 0 fits both", (0, 1000), _AUDIO)
    """The standard deviation of that level. At 0, loading fits both it and `mean`."""

    shift: float = key(0.0, "augmentation: move in time by up to this many seconds", (0, 1e9), _BOTH)
    """Augmentation moves a sample earlier or later by up to this many seconds."""
    stretch: float = key(0.0, "augmentation: change the duration by up to this share", (0, 0.9))
    """Augmentation makes a sample longer or shorter by up to this share."""
    jitter: float = key(
        0.0, "augmentation: move by up to this many channels, bands or pixels", (0, 1e6), _BOTH
    )
    """Augmentation moves a sample by up to this many channels, bands or pixels."""
    drop: float = key(
        0.0, "augmentation: share of events dropped, or of audio masked at most", (0, 0.9), _BOTH
    )
    """Augmentation drops this share of the events, or masks up to this share of the audio."""
    noise: float = key(0.0, "augmentation: add noise of up to this share of the signal", (0, 10))
    """Augmentation adds noise of up to this share of the signal. For a series it is Gaussian, and counted in
    deviations."""
    gain: float = key(0.0, "augmentation: change the loudness by up to this many dB", (0, 100), _LEVELS)
    """Augmentation changes the loudness by up to this many dB. A series is scaled about its mean."""
    colour: float = key(0.0, "augmentation: a smooth filter of about this many dB", (0, 40), _AUDIO, True)
    """Augmentation applies a smooth random filter of about this many dB, as another microphone would."""
    rotate: float = key(0.0, "augmentation: turn x, y, z by up to so many degrees", (0, 180), _SERIES, True)
    """Augmentation turns all triples named like `ax`, `ay` and `az` about one random axis, by up to this many
    degrees."""

    flip: Names = key((), "augmentation: negate these signals in half of the samples", (), _SERIES, True)
    """Augmentation negates these signals, all together, in half of the samples. Moving a watch to the other
    wrist mirrors it along x, which negates `ax` and, of a gyroscope, `wy` and `wz`."""

    signals: Names = key((), "the input columns; empty for all that hold numbers", (), _SERIES, True)
    """The input columns. Empty takes all that hold numbers, except for the time, a row counter, the group,
    labels and the targets."""
    time_column: str = key("", 'the column of times, or "none"; empty to find it', (), _SERIES, True)
    """The column of times, or "none". Empty finds it by its name or because it rises evenly, so a temperature
    called `T` stays a signal. It may hold numbers, ISO dates or times of day."""
    gaps: str = key(
        "refuse", '"refuse", "fill" with the last value, or "join" the rows', _GAPS, _SERIES, True
    )
    """What to do with an empty or NaN signal, or a jump in time of over 1.75 steps. "refuse" names the file
    and the line in an error. "fill" repeats the last value there. "join" does that for cells, and takes the
    rows as they come whatever their times."""
    magnitudes: bool = key(False, "add the length of each x, y, z or I, Q as an input", (), _SERIES, True)
    """Adds as an input the length of each vector, which is signals named like `ax`, `ay` and `az`, or `I` and
    `Q`. It goes in as 2 (length / root mean square - 1)."""
    lags: tuple[int, ...] = key(
        (), "add the rows so many steps back as inputs", (1, _MOST_LAG), _SERIES, True
    )
    """Adds as inputs the signals of the rows so many steps back, as in `[1, 2, 4]`, for a memory that a small
    network is slow to learn. Before a window's start they are the mean, so make `task.warmup_steps` as
    long."""
    signal_mean: tuple[float, ...] = key((), "of each signal in the training data", (), _SERIES, True)
    """The mean of each signal, which goes in as (value - mean) / deviation."""
    signal_deviation: tuple[float, ...] = key((), "their deviations; empty fits both", (), _SERIES, True)
    """The deviation of each signal. If both are empty they are fitted on the training data alone, and the run
    stores them."""

    target_type: str = key(
        "class", "class, step-classes, numbers or words; a task sets it", _TARGET_TYPES, named=True
    )
    """The kind of target, for `fewfire.data.load`. A recipe does not set it, because its task decides."""
    targets: Names = key((), "the columns to predict; empty to find them", named=True)
    """The columns to predict. Empty looks for `label`, `activity`, `target` and the like, or takes all of a
    second file but its time."""
    targets_from: str = key("", "list, columns, file or intervals; empty to find out", _PLACES, named=True)
    """Where the [targets](series.md#targets) are. They may be in the list of recordings, in columns of the
    table itself, in a second file, or in labelled intervals. Empty works it out."""
    pair: Names = key((), 'how a file of targets is named, as ["_input", "_output"]', named=True)
    """A part of a recording's name, and what its file of targets has in that place, as in
    `["_input", "_output"]` or `[".wav", ".txt"]`. Empty tries the usual ones."""
    between: str = key("none", 'the label of steps outside all intervals; "" not to score them', named=True)
    """The label of steps that lie outside all intervals. If it is empty, they are not scored."""
    target_mean: tuple[float, ...] = key((), "of each number to predict, in the training data", named=True)
    """The mean of each number to predict. Numbers are learnt standardised, and are reported in their own
    units."""
    target_deviation: tuple[float, ...] = key((), "their deviations; empty fits both", named=True)
    """The deviation of each number to predict. If both are empty they are fitted on the training data."""

    window_steps: int = key(0, "cut recordings into windows this long; 0 not to", (0, MAX_STEPS), named=True)
    """Cuts recordings into windows of this many steps, each of which starts from a fresh state. 0 keeps them
    whole."""
    stride: int = key(0, "steps between training windows; 0 for no overlap", (0, MAX_STEPS), named=True)
    """The steps between training windows, where 0 means no overlap. Validation and test windows never
    overlap."""
    whole: bool = key(False, "validate and test on whole recordings, with the state carried", named=True)
    """Validates and tests on whole recordings, with the state carried. `fewfire eval --whole` does so for any
    run."""
    split_in_time: bool = key(False, "hold out the end of each recording, not whole recordings", named=True)
    """Tests on the end of each recording, and validates on the part before. Loading sets it where there is no
    `group` and the recordings are too few for each split to have its own."""

    background: str = key("", "a spotter's folder of noise, relative to this file", (), _AUDIO, True)
    """The folder of a [spotter's](spotting.md) noise, relative to the recipe. If it is empty, a folder such
    as `_background_noise_` among the words is used."""
    other: str = key("", "its folder of speech without keywords, relative to this file", (), _AUDIO, True)
    """The folder of speech that a spotter must ignore, relative to the recipe. The classes that `classes`
    leaves out are added to it."""
    scenes: int = key(1200, "training scenes in an epoch, of about four words each", (1, 10**6), _AUDIO, True)
    """The number of scenes, of about four words each, that a spotter trains on in an epoch."""
    snr: tuple[float, ...] = key(
        (3.0, 35.0),
        "the least and most dB that words are above noise in training",
        (-40.0, 200.0),
        _AUDIO,
        True,
    )
    """The least and the most dB by which a spotter's training words are above the noise."""
    test_snr: float = key(
        10.0, "the dB that words are above noise in validation and tests", (-40.0, 200.0), _AUDIO, True
    )
    """The dB by which each word is above the noise in a spotter's validation and test streams."""

    @staticmethod
    def of(source: str, **changes: Any) -> "Settings":
        """Makes the settings that suit a source.

        Args:
            source: One of `SOURCES`.
            **changes: Values to take the place of that source's defaults.

        Returns:
            The settings.

        Raises:
            ValueError: A name is misspelt or does not apply to the source, or a value is out of range.
        """
        if source not in SOURCES:
            raise ValueError(f"unknown data source {source!r}; {suggest(source, SOURCES)}")
        known = Settings(source).describe()
        for name in changes:
            if name in Settings.__dataclass_fields__ and name not in known:
                raise ValueError(f"the data setting {name!r} does not apply to the source {source!r}")
            if name not in known:
                raise ValueError(f"unknown data setting {name!r}; {suggest(name, known)}")
        preset = _PRESETS[source]
        if changes.get("target_type", "class") != "class":
            preset = {name: value for name, value in preset.items() if name not in MOVE_IN_TIME}
        if changes.get("target_type") == "words" and source in _AUDIO_PRESETS:
            preset = _SPOTTING | {name: preset[name] for name in ("sample_rate", "high") if name in preset}
        return Settings(source, **(preset | changes))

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
        if self.dt < 1e-9 and not self.is_series:
            raise ValueError(f"expected dt to be a number from 1e-09 to 1e+09, got {self.dt:g}")
        if self.is_audio:
            self._check_audio()
        elif self.is_series:
            self._check_series()
        else:
            self._check_sensor()
        self._check_targets()

    def _check_series(self) -> None:
        names = list(self.signals)[:12]
        if names and self.rotate and 3 not in map(len, self.vectors):
            raise ValueError(f"rotate needs three signals named like ax, ay and az, got {names}")
        if names and (unknown := [name for name in self.flip if name not in self.signals]):
            raise ValueError(
                f"flip names {unknown[0]!r}, which is no signal; {suggest(unknown[0], self.signals)}"
            )
        if names and self.magnitudes and not self.vectors:
            raise ValueError(f"magnitudes needs signals named like ax, ay and az, or I and Q, got {names}")
        if self.window_steps and max(self.lags, default=0) >= self.window_steps:
            raise ValueError(
                f"the lag {max(self.lags):,} reaches beyond every window of {self.window_steps:,} steps, so "
                "its inputs would never be trained; raise window_steps"
            )

    def _check_targets(self) -> None:
        for role, names in (("signal", self.signals), ("target", self.targets)):
            mean, deviation = getattr(self, f"{role}_mean"), getattr(self, f"{role}_deviation")
            if len(set(names)) < len(names):
                raise ValueError(f"expected each {role} once, got {role}s = {list(names)}")
            if (mean or deviation) and not len(mean) == len(deviation) == len(names):
                raise ValueError(
                    f"expected {role}_mean and {role}_deviation to have a number for each of {role}s = "
                    f"{list(names)}; set both to [] to fit them anew"
                )
            if not all(map(math.isfinite, mean + deviation)) or min(deviation, default=1) <= 0:
                raise ValueError(
                    f"expected {role}_mean to be finite, and {role}_deviation above 0 and finite"
                )
        if self.pair and (len(self.pair) != 2 or not self.pair[0] or self.pair[0] == self.pair[1]):
            raise ValueError(
                "expected pair to be a part of a recording's name and what its file of targets has in that "
                f'place, as ["_input", "_output"], got {list(self.pair)}'
            )
        if self.classes and self.target_type == "numbers":
            raise ValueError("the targets are numbers, which have no classes; set classes = []")
        if self.frames and not self.is_clips:
            raise ValueError("frames needs one class for each whole recording; set frames = 0, and use dt")
        if self.split_in_time and self.group:
            raise ValueError("split_in_time puts each recording in every split; set it to false to use group")

    def _check_audio(self) -> None:
        if len(self.snr) != 2 or self.snr[0] > self.snr[1]:
            raise ValueError(f"expected snr to be [lowest, highest] in dB, got {list(self.snr)}")
        if self.differences and self.encoding == "spikes":
            raise ValueError('encoding = "spikes" already sends only changes; set differences = 0')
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
    def is_series(self) -> bool:
        return self.source == "series"

    @property
    def kind(self) -> str:
        """What a recording is: "audio", "events" or "series"."""
        return "audio" if self.is_audio else "series" if self.is_series else "events"

    @property
    def is_clips(self) -> bool:
        """Whether a sample is a whole recording of audio or events, with a class from its folder or list."""
        is_cut = self.window_steps or self.split_in_time
        has_targets = self.target_type != "class" or self.targets or self.targets_from or self.pair
        return not (self.is_series or is_cut or has_targets)

    @property
    def is_spotting(self) -> bool:
        """Whether clips of words are made into continuous sound."""
        return self.target_type == "words"

    @property
    def per_step(self) -> bool:
        """Whether each step has a target of its own. Numbers do, unless the list of recordings gives them."""
        return self.target_type in ("step-classes", "words") or (
            self.target_type == "numbers" and self.targets_from != "list"
        )

    @property
    def frame(self) -> int:
        """The numbers that are stored for each step: bands or signals. Events have lists instead, and 0."""
        return self.bands if self.is_audio else len(self.signals)

    @property
    def vectors(self) -> tuple[tuple[int, ...], ...]:
        """The indices of signals whose names differ only in a letter x, y and z, or I and Q, as in acc_x."""
        return _vectors(self.signals)

    @property
    def is_fitted(self) -> bool:
        """Whether they hold everything that `load` learns from the training data."""
        of_inputs = {"audio": self.deviation, "series": self.signal_deviation}.get(self.kind, True)
        return bool(of_inputs and (self.target_deviation if self.target_type == "numbers" else self.classes))

    @property
    def is_augmented(self) -> bool:
        amounts = (self.shift, self.stretch, self.jitter, self.drop, self.noise, self.gain)
        return any((*amounts, self.colour, self.rotate, self.flip))

    @property
    def inputs(self) -> int:
        """The number of units in a sample."""
        return math.prod(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """How those units lie: a camera's (polarities, height, width), or else (channels, length)."""
        if self.is_series and not self.signals:
            raise ValueError("set signals to the names of the input columns; fewfire.data.load finds them")
        if self.is_series:
            width = len(self.signals) * (1 + len(self.lags)) + self.magnitudes * len(self.vectors)
            return 2 if self.encoding == "spikes" else 1, width
        if self.is_audio:
            return 2 if self.encoding == "spikes" else 1 + self.differences, self.bands
        width, height, polarities = grid_of(self)
        return (polarities, height, width) if height > 1 else (polarities, width)

    def to_dict(self) -> dict[str, Any]:
        """Gives the settings that apply to this source.

        Returns:
            Plain values by name, such that `Settings.of(**s.to_dict()) == s`.
        """
        fields = Settings.__dataclass_fields__
        idle = NOT_OF_SPOTTING if self.is_spotting else OF_SPOTTING + _BEYOND_CLIPS * self.is_clips
        spared = [name for name in idle if getattr(self, name) == fields[name].default]
        return {name: value for name, value in _schema.values(self, self.kind).items() if name not in spared}

    def describe(self) -> dict[str, str]:
        """Says what each setting that applies to this source means.

        Returns:
            A line of text by name.
        """
        return _schema.meanings(self, self.kind)


@functools.lru_cache(maxsize=8)
def _vectors(signals: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    index, found = {name.lower(): k for k, name in enumerate(signals)}, []
    for name in index:
        for letter in re.finditer("[xi]", name):
            axes = "xyz" if letter[0] == "x" else "iq"
            others = [name[: letter.start()] + axis + name[letter.end() :] for axis in axes]
            if all(other in index for other in others):
                found.append(tuple(index[other] for other in others))
                break
    return tuple(found)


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
    names = {
        "audio": "dt steps frames encoding threshold sample_rate bands low high window floor normalize "
        "mean deviation trim pause center adapt differences",
        "events": "dt steps frames sensor resize frames_by",
        "series": "dt encoding threshold magnitudes lags signal_mean signal_deviation",
    }[settings.kind]
    if settings.target_type != "class":
        names += " target_type target_mean target_deviation"
    values = _schema.values(settings, settings.kind)
    return {name: values[name] for name in names.split()}


def check_encoding(found: Mapping[str, Any], settings: Settings) -> None:
    for name, value in encoding_of(settings).items():
        # Samples that were saved before a setting existed were encoded as its default does.
        if found.get(name, Settings.__dataclass_fields__[name].default) != value:
            raise ValueError(f"expected samples encoded with {name} = {value!r}, got {found.get(name)!r}")
