"""A fixed number of frames for each recording, and the front end that goes with it for audio."""

import numpy as np
import pytest
import soundfile
import torch

from fewfire import data
from fewfire.data import Settings
from tests.data import writers

RATE = 8000
AUDIO = {"sample_rate": RATE, "high": 4000, "bands": 12, "dt": 0.01, "mean": -50, "deviation": 10}
STILL = dict.fromkeys(["shift", "stretch", "jitter", "drop", "noise", "gain"], 0)


def events(tmp_path, t, **changes):
    np.savez(tmp_path / "a.npz", t=t, x=np.arange(len(t)) % 2)
    settings = Settings.of("events", sensor=[2], time_unit="us", **changes)
    return data.encode(tmp_path / "a.npz", settings).to_dense()[:, 0]


@pytest.mark.parametrize(
    ("t", "by", "counts"),
    [
        ([0, 1, 2, 3, 9], "time", [3, 1, 1]),
        ([9, 3, 0, 1, 2], "time", [3, 1, 1]),
        (np.array([0, 1, 2, 3, 9]) + 2**60, "time", [3, 1, 1]),
        (np.array([0, 0.5, 1, 1.5, 4.5], np.float16), "time", [3, 1, 1]),
        ([0, 1, 2, 3, 9, 50], "count", [2, 2, 2]),
        ([5, 5], "time", [2, 0, 0]),
        ([5], "count", [1, 0, 0]),
    ],
)
def test_every_event_lands_in_one_of_the_frames(t, by, counts, tmp_path):
    assert events(tmp_path, t, frames=3, frames_by=by).sum(1).tolist() == counts


def test_frames_by_count_follow_time_and_not_the_order_in_the_file(tmp_path):
    assert events(tmp_path, [8, 1, 9, 2], frames=2, frames_by="count").tolist() == [[0, 2], [2, 0]]


def test_a_files_own_frames_are_added_up(tmp_path):
    frames = np.arange(48, dtype=np.float32).reshape(6, 2, 2, 2)
    file = writers.write_array(tmp_path / "a.npy", frames)
    found = data.encode(file, Settings.of("events", sensor=[2, 2, 2], frames=2))
    assert np.array_equal(writers.frames_of(found), frames.reshape(2, 3, 8).sum(1))


def test_frames_exclude_steps():
    with pytest.raises(ValueError, match="set steps = 0"):
        Settings.of("dvs-gesture", frames=20)


def clip(file, *parts, **changes):
    soundfile.write(writers.write(file, b""), np.concatenate(parts), RATE, subtype="FLOAT")
    return data.encode(file, Settings.of("audio", **AUDIO | changes))


def test_trimming_finds_the_word_in_silence_in_noise_and_beside_a_click(tmp_path):
    file, word, gap = tmp_path / "a.wav", writers.tone(rate=RATE, seconds=0.3), np.zeros(RATE // 2)
    alone = clip(file, gap[:800], word, gap[:800], trim=30)
    assert 26 <= len(alone) <= 34
    torch.testing.assert_close(clip(file, gap, word, gap, trim=30), alone, atol=1e-2, rtol=0)
    noise = np.random.default_rng(0).normal(0, 0.03, len(gap))
    assert abs(len(clip(file, noise, word, noise, trim=30)) - len(alone)) <= 6
    clicked = gap, word, gap, writers.tone(rate=RATE, seconds=0.03), gap
    assert len(clip(file, *clicked, trim=30)) > len(alone) + 50
    assert len(clip(file, *clicked, trim=30, pause=0.15)) == len(alone)
    assert len(clip(file, gap, trim=30, pause=0.15)) == 50


def test_a_slow_and_a_quick_word_fill_the_same_frames(tmp_path):
    words = [[writers.tone(f, RATE, seconds) for f in (300, 2000)] for seconds in (0.4, 0.8)]
    quick, slow = (clip(tmp_path / "a.wav", *word, frames=4, center=True) for word in words)
    assert quick.argmax(1).tolist() == slow.argmax(1).tolist() == [1, 1, 8, 8]
    assert quick.mean().item() == pytest.approx(0, abs=1e-5)


def test_augmentation_keeps_the_frames_and_at_its_least_changes_nothing(tmp_path):
    for index, seconds in enumerate((0.1, 0.5)):
        writers.write_tone(tmp_path / "word" / f"{index}.wav", rate=RATE, seconds=seconds)

    def batches(**changes):
        settings = Settings.of("audio", **AUDIO | STILL | changes, frames=16, center=True)
        samples = data.load_examples(tmp_path, settings)
        assert samples.lengths.tolist() == [16, 16]
        return samples.batch([0, 1]).x, samples.augmented(0, 0).batch([0, 1]).x, samples.augmented(0, 0)[1][0]

    plain, changed, _ = batches(stretch=1e-9, colour=1e-9)
    torch.testing.assert_close(changed, plain, atol=1e-4, rtol=0)
    plain, changed, alone = batches(stretch=0.2, shift=0.02, colour=6)
    assert changed.shape == plain.shape
    assert torch.equal(changed[:, 1], alone)
    plain, changed, _ = batches(colour=6, floor=-200)
    response = 10 * (changed - plain)
    assert response.std(0).max() < 1e-2 < 1 < response.abs().max() <= 12  # One filter for the whole clip.


def test_differences_follow_the_levels_and_stay_within_each_clip(tmp_path):
    for index, (pitch, seconds) in enumerate([(300, 0.1), (2000, 0.3), (900, 0.2)]):
        writers.write_tone(tmp_path / "word" / f"{index}.wav", frequency=pitch, rate=RATE, seconds=seconds)
    plain, settings = (Settings.of("audio", **AUDIO, differences=order) for order in (0, 2))
    batch = data.load_examples(tmp_path, settings).batch(range(3))
    assert settings.shape == (3, 12)
    for index, (levels, _) in enumerate(data.load_examples(tmp_path, plain)):
        expected = torch.zeros(len(batch.x), 3, 12)
        expected[: len(levels), 0] = levels
        for t in range(1, len(levels)):
            expected[t, 1] = 2 * (levels[t] - levels[t - 1])
            expected[t, 2] = 0.75 * (expected[t, 1] - expected[t - 1, 1])
        torch.testing.assert_close(batch.x[:, index], expected.flatten(1))
    with pytest.raises(ValueError, match="set differences = 0"):
        Settings.of("fsdd", differences=1)
    with pytest.raises(ValueError, match="differences = 0"):
        data.front_end(Settings.of("speech-commands", differences=1))
