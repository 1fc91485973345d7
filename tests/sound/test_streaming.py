"""The front end, the detector and the resampler give the same in any chunks as plain loops over the whole."""

import dataclasses

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

from fewfire import data
from fewfire.sound import Detector, FrontEnd, Resampler

FRONT_END = FrontEnd(8000, 80, 200, 12, 100, 4000, -80, -50, 15)


def chunks(whole, seed):
    """Some are empty, and some hold one item."""
    cuts = np.random.default_rng(seed).integers(0, len(whole), 30)
    return np.split(whole, np.sort([0, *cuts, *cuts[:3], *cuts[:5] + 1]))


def sound(length=8000):
    swell = np.sin(np.arange(length) / 500) ** 4
    return (0.2 * swell * np.random.default_rng(0).standard_normal(length)).astype(np.float32)


@pytest.mark.parametrize(("hop", "adapt"), [(80, 0), (80, 0.03), (200, 0), (333, 0.5)])
def test_the_front_end_follows_its_equations(hop, adapt):
    front_end, wave = dataclasses.replace(FRONT_END, hop=hop, adapt=adapt), sound()
    window, size, filters = front_end.tables
    padded = np.concatenate([np.zeros(200), wave])
    spectra = [np.fft.rfft(padded[end : end + 200] * window, size) for end in range(hop, len(wave) + 1, hop)]
    levels, offset = 10 * np.log10(np.abs(spectra) ** 2 @ filters + 1e-8), 0
    for level in levels:
        level -= offset
        offset += adapt * (level + 50)
    expected = (levels + 50) / 15
    state = front_end.start()
    found = np.concatenate([state.push(chunk) for chunk in chunks(wave, hop)])
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("adapt", [0, 0.5])
@pytest.mark.parametrize("encoding", ["dense", "spikes"])
def test_the_front_end_gives_what_training_reads_from_a_file(encoding, adapt, tmp_path):
    changes = {
        "sample_rate": 8000,
        "high": 4000,
        "dt": 0.01,
        "window": 0.025,
        "bands": 12,
        "normalize": False,
    }
    settings = data.Settings.of("audio", **changes, encoding=encoding, adapt=adapt, mean=-50, deviation=15)
    soundfile.write(tmp_path / "a.wav", sound(), 8000, "FLOAT")
    expected = np.asarray(data.encode(tmp_path / "a.wav", settings)).reshape(100, -1)
    state = data.front_end(settings).start()
    found = np.concatenate([state.push(chunk) for chunk in chunks(sound(), 1)])
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_front_end_that_needs_the_whole_clip_is_refused():
    with pytest.raises(ValueError, match="normalize needs the whole clip"):
        data.front_end(data.Settings.of("audio", mean=-50, deviation=15))


@pytest.mark.parametrize("hold", [1, 4, 30])
def test_the_detector_follows_its_equations(hold):
    outputs = np.repeat(4 * np.random.default_rng(hold).standard_normal((300, 6)), 3, axis=0)
    outputs[:, 4:] += 4
    score, wait, expected = np.zeros(3), 0, []
    for step, y in enumerate(outputs):
        score += 0.5 * (np.exp(y[:3]) / np.exp(y).sum() - score)
        if score.max() >= 0.6:
            if wait == 0:
                expected.append(((step + 1) * 0.02, "abc"[score.argmax()], pytest.approx(score.max())))
            wait = hold
        elif wait:
            wait -= 1
    assert len(expected) > 5
    for pieces in [outputs], chunks(outputs, 0), outputs[:, None]:
        state = Detector(("a", "b", "c"), 0.6, 0.5, hold, 0.02).start()
        assert [report for piece in pieces for report in state.push(piece)] == expected


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 44100, 48000, 16001])
def test_the_resampler_equals_scipy_on_the_whole(rate):
    resampler, wave = Resampler(rate, 16000), sound(5003)
    state = resampler.start()
    found = np.concatenate([*map(state.push, chunks(wave, rate)), state.finish()])
    np.testing.assert_allclose(found, resample_poly(wave.astype(float), *resampler.ratio), atol=1e-6)
