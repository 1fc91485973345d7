"""What most recordings of a data set agree on, and which few stand far outside it."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fewfire.data._settings import TICKS_PER_SECOND, Settings
from fewfire.data.formats.recording import FRAME, Recording, missing_unit
from fewfire.data.sources.items import Item

# Files that differ count as odd only while they are at most a quarter of all, and at most this many.
_MOST_ODD = 100
# Spoken words differ in length by a factor of five, which must pass. Far more wastes memory on padding.
_FAR_LONGER = 10
# Edge pixels may stay dark, so a file is odd only if its highest address exceeds the others' by both.
_FAR_WIDER, _SPARE_CHANNELS = 1.5, 8
FULL_RATE = 16000  # Speech and most other sounds lose little at this rate.

Odd = dict[int, str]  # What is wrong with each odd recording, by its place in the list.


class Outline(NamedTuple):
    """A recording without its contents. Times are in seconds."""

    start: float = 0.0
    duration: float = 0.0
    rate: int = 0
    kind: str = ""  # Its fields and the sensor that it states, in words. Empty for audio and for no events.
    lowest: int = 0  # Of x and y.
    extent: tuple[int, int] = (1, 1)
    polarities: frozenset[bool] = frozenset()
    sensor: tuple[int, ...] = ()
    frames: int = 0


def outline_of(recording: Recording, settings: Settings) -> Outline:
    t, sensor = recording.t, recording.sensor
    if recording.unit == FRAME:
        kind, duration = f"frames for the sensor {list(sensor)}", recording.frames * settings.dt
        return Outline(0.0, duration, kind=kind, sensor=sensor, frames=recording.frames)
    if len(t) == 0:
        return Outline()
    if not (unit := recording.unit or settings.time_unit):
        raise ValueError(missing_unit(recording))
    first, last = (float(time) / TICKS_PER_SECOND[unit] for time in (t.min(), t.max()))
    x, y, p = recording.x, recording.y, recording.p
    fields = "t, x" + ", y" * (y is not None) + ", p" * (p is not None)
    return Outline(
        first,
        last - first,
        kind=f"events ({fields})" + f" of the sensor {list(sensor)}" * bool(sensor),
        lowest=min(int(x.min()), 0 if y is None else int(y.min())),
        extent=(int(x.max()) + 1, 1 if y is None else int(y.max()) + 1),
        polarities=frozenset(() if p is None else (bool(p.min() > 0), bool(p.max() > 0))),
        sensor=sensor,
    )


def _are_few(odd: int, total: int) -> bool:
    return odd <= _most_odd(total)


def _most_odd(total: int) -> int:
    return min((total + 1) // 4, _MOST_ODD)


def _usual(values: Mapping[int, float], items: Sequence[Item]) -> float:
    """The largest value that is certainly no accident: many files reach it, or most of one class does."""
    by_class = defaultdict(list)
    for index, value in values.items():
        by_class[items[index].label].append(value)
    medians = [sorted(each)[(len(each) - 1) // 2] for each in by_class.values() if len(each) > 1]
    return max([sorted(values.values())[-1 - _most_odd(len(values))], *medians]) if values else 0


def far_longer(lengths: Sequence[float], items: Sequence[Item]) -> tuple[list[int], float]:
    """The recordings that are far longer than most, and the longest length among the others."""
    known = {index: length for index, length in enumerate(lengths) if length}
    limit = _FAR_LONGER * _usual(known, items)
    others = max((length for length in lengths if length <= limit), default=0)
    return [index for index, length in known.items() if length > limit], others


def odd_durations(outlines: Sequence[Outline], items: Sequence[Item]) -> Odd:
    odd, longest = far_longer([outline.duration for outline in outlines], items)
    if odd and outlines[odd[0]].frames:
        most = round(longest / outlines[odd[0]].duration * outlines[odd[0]].frames)
        return {i: f"has {outlines[i].frames:,} frames, and the others at most {most:,}" for i in odd}
    return {i: f"lasts {outlines[i].duration:,.6g} s, and the others at most {longest:.3g} s" for i in odd}


def odd_starts(outlines: Sequence[Outline], duration: float) -> Odd:
    """Where nearly all recordings start within `duration` of time zero, those that start far from it."""
    starts = {index: outline.start for index, outline in enumerate(outlines) if outline.kind}
    away = {index: start for index, start in starts.items() if not 0 <= start <= duration}
    if not _are_few(len(away), len(starts)) or any(abs(s) < _FAR_LONGER * duration for s in away.values()):
        return {}
    return {index: f"starts at {start:,.6g} s, and the others near 0" for index, start in away.items()}


def odd_sensors(outlines: Sequence[Outline], items: Sequence[Item]) -> Odd:
    """The recordings of another kind than most, or with addresses far from those of the others."""
    known = {index: outline for index, outline in enumerate(outlines) if outline.kind}
    if not known:
        return {}
    kind, count = Counter(outline.kind for outline in known.values()).most_common(1)[0]
    odd: Odd = {}
    if _are_few(len(known) - count, len(known)):
        odd = {i: f"holds {o.kind}, and the others {kind}" for i, o in known.items() if o.kind != kind}
    negative = {i: f"has the address {o.lowest}" for i, o in known.items() if o.lowest < 0}
    odd |= negative if _are_few(len(negative), len(known)) else {}
    for axis, name in enumerate("xy"):
        extents = {i: o.extent[axis] for i, o in known.items() if i not in odd}
        reach = _usual(extents, items)
        for extent in sorted(extents.values()):
            if reach < extent <= max(_FAR_WIDER * reach, reach + _SPARE_CHANNELS):
                reach = extent
        for index, extent in extents.items():
            sensor = (*known[index].sensor, 1)[:2] if known[index].sensor else ()
            if extent > (sensor[axis] if sensor else reach):
                limit = "its sensor" if sensor else "the others"
                highest = (sensor[axis] if sensor else reach) - 1
                odd[index] = f"has {name} up to {extent - 1:,}, and {limit} up to {highest:,}"
    return odd


def common_rate(outlines: Sequence[Outline]) -> int:
    """The lowest rate up to 16 kHz that is no accident.

    Bands that only some recordings have would tell a model which microphone was used, so a tenth of the files
    can halve the rate. A few files cannot take most of the spectrum from all the others.
    """
    rates = sorted(min(outline.rate, FULL_RATE) for outline in outlines)
    usual = rates[_most_odd(len(rates))]
    near = [rate for rate in rates if 2 * rate >= usual]
    return min(near[(len(near) - 1) // 10], usual)


def warn_of_rates(outlines: Sequence[Outline], items: Sequence[Item], settings: Settings) -> None:
    needed = min(common_rate(outlines), 2 * settings.high) if outlines else 0
    odd = {
        index: f"has a sample rate of {outline.rate:,} Hz, and most have {needed:,.0f} Hz or more"
        for index, outline in enumerate(outlines)
        if outline.rate < needed
    }
    done = f"It is resampled to sample_rate = {settings.sample_rate}, with its upper bands empty"
    warn_of(odd, items, f"{done}; list it in exclude to leave it out")


def warn_of(odd: Odd, items: Sequence[Item], done: str) -> None:
    """`done` says what became of such a recording, and which setting changes that."""
    for index in sorted(odd):
        warnings.warn(f"{items[index].name} {odd[index]}. {done}", stacklevel=3)
