"""A language of whistles, in which a spotter learns its words within seconds."""

import numpy as np
import soundfile

RATE = 8000
# The pitch at the start, middle and end of each word, in Hz.
TUNES = {"rise": (500, 1000, 2000), "fall": (2000, 1000, 500), "flat": (1000,) * 3, "low": (300, 400, 300)}
SPEAKERS = ("ann", "bob", "cy", "di", "ed", "flo")


def whistle(word, random, rate=RATE):
    samples = int(random.uniform(0.3, 0.4) * rate)
    pitch = np.interp(np.linspace(0, 2, samples), range(3), TUNES[word]) * random.uniform(0.93, 1.07)
    return 0.2 * np.sin(2 * np.pi * pitch.cumsum() / rate) * np.hanning(samples) ** 0.3


def hiss(seconds, random, rate=RATE):
    return 0.02 * np.convolve(random.standard_normal(int(seconds * rate)), [0.7, 0.5, 0.3], "same")


def save(path, wave, rate=RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, wave, rate)
    return path


def clip(word, random):
    return np.pad(whistle(word, random), random.integers(400, 4000, 2))


def write(root):
    """The keywords rise and fall in words/, the others in other/, and three recordings in noise/."""
    random = np.random.default_rng(0)
    for speaker in SPEAKERS:
        for word in TUNES:
            folder = f"words/{word}/" if word in ("rise", "fall") else f"other/{word}_"
            for take in range(2):
                save(root / f"{folder}{speaker}_{take}.wav", clip(word, random))
    for name in "fan", "rain", "road":
        save(root / "noise" / f"{name}.wav", hiss(2, random))
    return root


def spoken(script, seconds, rate=RATE):
    """Noise with a word that ends at each of the script's times."""
    random = np.random.default_rng(1)
    wave = hiss(seconds, random, rate)
    for end, word in script.items():
        sound = whistle(word, random, rate)
        wave[: round(end * rate)][-len(sound) :] += sound
    return wave
