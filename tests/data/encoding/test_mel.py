import numpy as np
import pytest
import soundfile
import torch

from fewfire.data import Settings, encode
from tests.data.writers import frames_of, write_tone

DECIBELS = Settings.of("speech-commands", mean=0, deviation=1, floor=-50)


def test_log_mel_follows_its_definition(tmp_path):
    wave = np.random.default_rng(0).uniform(-1, 1, 2000).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", wave, 16000, "FLOAT")
    mels = np.linspace(*(2595 * np.log10(1 + hertz / 700) for hertz in (100, 8000)), 18)
    edges, hertz = 700 * (10 ** (mels / 2595) - 1), np.arange(257) * 16000 / 512
    window = np.sin(np.pi * np.arange(512) / 512) ** 2
    padded = np.concatenate([np.zeros(512), wave, np.zeros(262)])
    expected = np.zeros((8, 16))
    for t in range(8):
        power = np.abs(np.fft.rfft(padded[(t + 1) * 262 :][:512] * window) * 2 / window.sum()) ** 2
        for band in range(16):
            low, middle, high = edges[band : band + 3]
            weights = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
            expected[t, band] = 10 * np.log10(power @ weights + 1e-5)
    np.testing.assert_allclose(encode(tmp_path / "a.wav", DECIBELS), expected, atol=1e-3)


def test_spikes_track_the_levels_within_one_threshold(tmp_path):
    path = write_tone(tmp_path / "a.wav")
    fitted = {"mean": -40, "deviation": 10, "threshold": 0.3}
    levels = encode(path, Settings.of("fsdd", encoding="dense", **fitted)).double().numpy() * 10 - 40
    spikes = frames_of(encode(path, Settings.of("fsdd", **fitted)))
    held = np.full(64, -60.0)
    for step, sent in zip(levels, spikes, strict=True):
        moves = np.trunc((step - held) / 3)
        np.testing.assert_array_equal(sent, np.concatenate([moves, -moves]).clip(0))
        held += 3 * moves
    assert spikes[:, :64].any() and spikes[:, 64:].any()


def test_steps_pads_with_silence_and_reports_cropping(tmp_path):
    path, fitted = write_tone(tmp_path / "a.wav"), DECIBELS.to_dict()
    whole, padded = encode(path, DECIBELS), encode(path, Settings.of(**fitted | {"steps": 20}))
    assert torch.equal(padded[:12], whole) and padded[12:].unique().tolist() == [-50]
    with pytest.warns(UserWarning, match="cropped 7 of 12 frames"):
        assert torch.equal(encode(path, Settings.of(**fitted | {"steps": 5})), whole[:5])
    with pytest.raises(ValueError, match="no mean and deviation"):
        encode(path, Settings.of("speech-commands"))
