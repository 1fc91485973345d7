"""Training sound: a few seconds of words over noise, drawn anew each time.

Everything here works on the power of the bands, in which independent sounds add. That is far cheaper than
mixing samples and analysing them, and the streams for validation and tests, which do so, check it.
"""

import functools
from dataclasses import dataclass

import numpy as np

from fewfire.data._settings import Settings
from fewfire.data.encoding import mel
from fewfire.data.encoding.store import Store
from fewfire.data.spotting import noises
from fewfire.data.spotting.clips import NEPERS, power_of
from fewfire.sound import FrontEnd
from fewfire.tasks import Spot

# What a word of a scene is. A few hundred other words cannot show a model all that is no keyword, so more are
# made by joining half of one to half of any word, and by playing words backwards. Halves of one keyword are
# joined as well, or the seam itself would give the others away.
_SHARES = {"keyword": 0.5, "joined keyword": 0.15, "other": 0.13, "joined": 0.17, "backwards": 0.05}
_WORDLESS, _NOISELESS, _ECHOING, _RECORDED, _CUT_OFF = 0.08, 0.1, 0.3, 0.35, 0.1  # Shares of the scenes.
_LEAST_PAUSE, _MEAN_PAUSE = 0.2, 0.55  # Seconds between words.
_WORDS_DIFFER = 4.0  # The deviation of the loudness of a scene's words, in dB.
_WARPS = 41

Said = tuple[np.ndarray, int, int]  # Levels, with the steps at which the word starts and ends.


@dataclass(frozen=True, eq=False)
class Scenes:
    settings: Settings
    front_end: FrontEnd
    words: Store  # The levels of each, and its start and end.
    members: list[np.ndarray]  # The rows of each keyword, and then those of the other words.
    background: list[np.ndarray]  # Levels.
    loudness: float  # Of a typical word: the mean of its steps' power, in dB.
    word_seconds: float

    @property
    def dt(self) -> float:
        return self.front_end.dt

    @property
    def steps(self) -> int:
        """Room for four words. Shorter scenes would leave a model unused to a state with a past."""
        return max(round(4 * (self.word_seconds + _MEAN_PAUSE) / self.dt), 1)

    def draw(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A scene's `[steps, bands]` levels and `[steps]` targets."""
        settings, steps, dt = self.settings, self.steps, self.dt
        power, marks = np.zeros((steps, settings.bands), np.float32), []
        at = int(random.exponential(_MEAN_PAUSE) / dt) if random.random() > _WORDLESS else steps
        while at < steps:
            said, label = self._choose(random)
            sound, start, end = self._spoken(said, random)
            sound = sound[max(start - at, 0) :][: steps - max(at - start, 0)]
            power[max(at - start, 0) :][: len(sound)] += sound
            marks.append((at + end - start, label))
            at += end - start + int((_LEAST_PAUSE + random.exponential(_MEAN_PAUSE - _LEAST_PAUSE)) / dt)
        if random.random() < _ECHOING:
            power = _with_echo(power, random, dt)
        if random.random() > _NOISELESS:
            # Noise alone may be as loud as any word. Otherwise, low ratios are drawn most, being the hardest.
            low, high = settings.snr
            snr = low + (high - low) * random.random() ** 1.5 if marks else random.uniform(-10, 10)
            power += self._noise(random) * np.float32(10 ** (-snr / 10))
        power *= np.float32(10 ** ((self.loudness + settings.gain * random.uniform(-1, 1)) / 10))
        levels = np.log(power + np.float32(10 ** (settings.floor / 10))) / NEPERS
        return levels, Spot.targets(steps, marks, len(self.members) - 1, dt)

    def _choose(self, random: np.random.Generator) -> tuple[Said, int]:
        other, lot = len(self.members) - 1, random.random()
        kind = next((name for name, share in _SHARES.items() if (lot := lot - share) < 0), "keyword")
        label, has_others = int(random.integers(other)), len(self.members[other]) > 0
        if kind == "keyword":
            return self._one_of(label, random), label
        if kind == "joined keyword":
            return _joined(self._one_of(label, random), self._one_of(label, random), random), label
        if kind == "other" and has_others:
            return self._one_of(other, random), other
        if kind != "backwards" and has_others:
            # Never two keywords, since the start of "on" and the rest of "off" would be "off".
            pair = [(other, other), (other, label), (label, other)][random.integers(3)]
            return _joined(self._one_of(pair[0], random), self._one_of(pair[1], random), random), other
        levels, start, end = self._one_of(other if has_others and random.random() < 0.5 else label, random)
        return (levels[::-1], len(levels) - end, len(levels) - start), other

    def _one_of(self, label: int, random: np.random.Generator) -> Said:
        rows = self.members[label]
        levels, (start, end) = self.words[rows[random.integers(len(rows))]]
        return levels.reshape(-1, self.settings.bands), int(start), int(end)

    def _spoken(self, said: Said, random: np.random.Generator) -> Said:
        """The power of a word at another pace, from another throat and through another microphone."""
        (levels, start, end), settings = said, self.settings
        # Half of the words lose their clips' own background, which would otherwise announce each of them.
        margin = round(0.06 / self.dt) if random.random() < 0.5 else len(levels)
        old = np.array(
            [max(start - margin, 0), start, (start + end) / 2, end, min(end + margin, len(levels))]
        )
        pace = 1 + settings.stretch * (0.7 * random.uniform(-1, 1) + 0.5 * random.uniform(-1, 1, 4)).clip(
            -1, 1
        )
        new = np.concatenate([[0], ((old[1:] - old[:-1]) * pace).cumsum()])
        levels = mel.rows_at(levels, np.interp(np.arange(max(round(new[-1]), 1)), new, old))
        levels = levels @ self._warps[random.integers(_WARPS)]
        levels += noises.colouring(random, settings.bands, settings.colour)
        masked = int(random.random() * (settings.drop * settings.bands + 1))
        levels[:, random.integers(settings.bands - masked + 1) :][:, :masked] -= 20
        start = min(round(new[1]), len(levels) - 1)
        end, power = max(round(new[3]), start + 1), power_of(levels)
        gain = 10 ** (random.normal(0, _WORDS_DIFFER) / 10) * (end - start) / power[start:end].sum()
        return power * np.float32(gain), start, end

    def _noise(self, random: np.random.Generator) -> np.ndarray:
        """One or two noises, whose mean power is 1 in each step."""
        total = np.zeros((self.steps, self.settings.bands), np.float32)
        for weight in (1, random.random() ** 2)[: random.integers(1, 3)]:
            tracks = self.background if self.background and random.random() < _RECORDED else self._made_up
            track = tracks[random.integers(len(tracks))]
            steps = random.integers(len(track)) + random.uniform(0.7, 1.3) * np.arange(self.steps)
            levels = track.take(steps.astype(np.intp), 0, mode="wrap") @ self._warps[random.integers(_WARPS)]
            power = power_of(levels + noises.colouring(random, self.settings.bands, 6))
            total += power * np.float32(weight / power.sum())
        total *= self.steps / total.sum()
        if random.random() < _CUT_OFF:  # Machines start and stop, and so do recordings.
            total[slice(*np.sort(random.integers(self.steps, size=2)))] *= 10 ** random.uniform(-10, -1)
        return total

    @functools.cached_property
    def _made_up(self) -> list[np.ndarray]:
        return noises.made_up(self.front_end, 2 * self.steps)

    @functools.cached_property
    def _warps(self) -> np.ndarray:
        """Matrices that scale all frequencies, as a longer or shorter throat does.

        On the mel scale that moves the high bands by about as much as one another, and the lowest by less.
        """
        bands, place = self.settings.bands, np.arange(self.settings.bands)
        reach = self.settings.jitter * (1 - np.exp(-3 * (place + 2) / bands))
        sources = (place + np.linspace(-1, 1, _WARPS)[:, None] * reach).clip(0, bands - 1)
        return np.maximum(1 - abs(place[:, None] - sources[:, None, :]), 0).astype(np.float32)


def _joined(first: Said, second: Said, random: np.random.Generator) -> Said:
    """The start of one word and the rest of another, as loud as each other."""
    share, parts, cuts = random.uniform(0.3, 0.6), [], []
    for levels, start, end in (first, second):
        parts.append(levels - np.log(power_of(levels[start:end]).mean()) / NEPERS)
        cuts.append(start + int(share * (end - start)))
    return np.concatenate([parts[0][: cuts[0]], parts[1][cuts[1] :]]), first[1], cuts[0] + second[2] - cuts[1]


def _with_echo(power: np.ndarray, random: np.random.Generator, dt: float) -> np.ndarray:
    """In a room whose echo falls by 60 dB in 0.1 to 0.7 seconds."""
    from scipy.signal import lfilter

    kept = 10 ** (-6 * dt / random.uniform(0.1, 0.7))
    echo = lfilter([0, (1 - kept) * 10 ** random.uniform(-1.5, 0)], [1, -kept], power, axis=0)
    return (power + echo).astype(np.float32)
