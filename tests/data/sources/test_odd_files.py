import dataclasses
import warnings

import numpy as np
import pytest
import torch

from fewfire.data import Samples, Settings, encode, load, propose
from tests.data.writers import frames_of, write, write_array, write_tone

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def write_channels(root, count=8):
    """Recordings of 0.1 s on 32 channels."""
    for index in range(2 * count):
        random = np.random.default_rng(index)
        rows = zip([0, 99_999, *random.integers(0, 100_000, 60)], random.integers(0, 32, 62), strict=True)
        write(root / f"{'ab'[index % 2]}/{index}.csv", "t_us,x\n" + "".join(f"{t},{x}\n" for t, x in rows))
    return root


def append(path, row):
    write(path, path.read_text() + row + "\n")


def write_tones(root, rate=8000, count=6):
    for index in range(2 * count):
        write_tone(root / f"{'ab'[index % 2]}/{index}.wav", 150 + 20 * index, rate)
    return root


def warned(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(*arguments, **options), [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: append(path, "99999,65535"), "has x up to 65,535, and the others up to 31"),
        (lambda path: append(path, "99999,-1"), "has the address -1"),
        (lambda path: append(path, "500000000,3"), "lasts 500 s, and the others at most 0.1 s"),
        (lambda path: append(path, "-500000000,3"), "lasts 500.1 s"),
        (lambda path: write(path, "t_s,x\n500,1\n500.1,2"), "starts at 500 s"),
        (lambda path: write(path, "t_s,x,y,p\n0,1,3,0\n0.1,2,4,1"), "holds events (t, x, y, p)"),
    ],
)
def test_one_odd_file_changes_no_proposed_setting(tmp_path, spoil, message):
    clean = propose(write_channels(tmp_path))
    spoil(tmp_path / "b/3.csv")
    settings, (said,) = warned(propose, tmp_path)
    assert settings == dataclasses.replace(clean, exclude=("b/3.csv",)) and settings.sensor == (32,)
    assert said.startswith(f"b/3.csv {message}") and "left out" in said and "exclude" in said
    data, said = warned(load, settings, tmp_path)
    assert said == ["exclude leaves out b/3.csv"]
    assert len(data.train) + len(data.validation) + len(data.test) == 15
    assert propose(tmp_path, exclude=["b\\3.csv"]).sensor == (32,)


def test_what_a_whole_class_does_is_not_odd(tmp_path):
    write_channels(tmp_path)
    for index in range(3):
        write(tmp_path / f"c/{index}.csv", f"t_s,x\n0,{index}\n5,699")
    settings = propose(tmp_path)
    assert (settings.sensor, settings.exclude) == ((700,), ())
    assert load(settings, tmp_path).train.lengths.max() == 5001


def test_a_stray_address_under_written_settings(tmp_path):
    append(write_channels(tmp_path) / "b/3.csv", "99999,65535")
    with pytest.raises(ValueError, match=r"3\.csv: x runs from .* to 65535.*sensor.*exclude"):
        load(Settings.of("events", sensor=[32]), tmp_path)
    with pytest.warns(UserWarning, match=r"b/3.csv has x up to 65,535, and the others up to 31. It is kept"):
        load(Settings.of("events", sensor=[65536], resize=[4096]), tmp_path)
    _, said = warned(load, Settings.of("events", sensor=[32], exclude=["b/3.csv", "3.csv"]), tmp_path)
    assert "exclude names '3.csv', which is not in" in said[1]


def test_a_stray_time_is_cropped_under_written_settings(tmp_path):
    settings, path = Settings.of("events", sensor=[32], dt=0.001), write_channels(tmp_path) / "b/3.csv"
    clean = frames_of(encode(path, settings))
    append(path, "500000000,3")
    data, (said,) = warned(load, settings, tmp_path)
    assert said.startswith(
        "b/3.csv has 500,001 steps, and the others at most 100. It is cropped to max_steps"
    )
    lengths = torch.cat([part.lengths for part in (data.train, data.validation, data.test)])
    assert sorted(lengths.tolist()) == [100] * 15 + [200] and data.settings.max_steps == 200
    append(path, "5000000000000,3")  # Beyond the limit on steps.
    with pytest.warns(UserWarning, match="cropped 2 of 64 events.*max_steps = 200"):
        np.testing.assert_array_equal(
            frames_of(encode(path, data.settings)), np.pad(clean, ((0, 100), (0, 0)))
        )
    with pytest.raises(ValueError, match=r"3\.csv: .*exclude"):
        load(settings, tmp_path)


def test_one_long_clip(tmp_path):
    clean = propose(write_tones(tmp_path))
    write_tone(tmp_path / "a/long.wav", rate=8000, seconds=30)
    settings, (said,) = warned(propose, tmp_path)
    assert settings == dataclasses.replace(clean, exclude=("a/long.wav",)) and "lasts 30 s" in said
    data, (said,) = warned(load, clean, tmp_path)
    assert "a/long.wav has 1,875 steps" in said and data.settings.max_steps == 24
    assert max(part.lengths.max() for part in (data.train, data.validation, data.test)) == 24
    _, (said,) = warned(load, dataclasses.replace(clean, max_steps=2000), tmp_path)
    assert "kept whole" in said


@pytest.mark.parametrize(("most", "odd"), [(8000, 1000), (16000, 8000)])
def test_one_clip_of_a_low_rate(tmp_path, most, odd):
    clean = propose(write_tones(tmp_path, most))
    write_tone(tmp_path / "a/low.wav", rate=odd)
    settings, said = warned(propose, tmp_path)
    assert settings == clean and settings.sample_rate == most
    assert len(said) == 1 and said[0].startswith(f"a/low.wav has a sample rate of {odd:,} Hz")
    assert warned(load, settings, tmp_path)[1] == said


@pytest.mark.parametrize("rate", [200, 1000, 2000, 4000])
def test_a_low_rate_that_all_clips_have_is_proposed(tmp_path, rate):
    for index in range(4):
        write_tone(tmp_path / f"{index % 2}/{index}.wav", rate / (4 + index), rate, seconds=1)
    assert load(propose(tmp_path), tmp_path).settings.sample_rate == rate


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"dt": 1e6}, r"dt = 1e\+06"), ({"window": 0.001}, "^bands = 32 .*window = 0.001")],
)
def test_a_setting_is_blamed_and_no_file(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        warned(load, Settings.of("audio", **changes), write_tones(tmp_path))


def write_frames(root, shape, real):
    frames = {}
    for index in range(12):
        array = np.random.default_rng(index).poisson(0.3, shape).astype(np.float32)
        array[..., -1] = 0  # So that only the shape tells the width.
        frames[f"{index % 2}/{index}.npy"] = array * -0.375 if real and index % 3 else array
    for name, array in frames.items():
        write_array(root / name, array)
    return frames


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize(("shape", "sensor"), [((7, 2, 4, 6), (6, 4, 2)), ((9, 20), (20,))])
def test_frames_keep_their_values(tmp_path, shape, sensor, real):
    frames = write_frames(tmp_path, shape, real)
    assert propose(tmp_path).sensor == sensor
    data = load(Settings.of("events", stretch=0, drop=1e-9), tmp_path)
    expected = torch.from_numpy(np.stack([frames[name] for name in data.train.names], 1)).flatten(2)
    restored = Samples.from_state(*data.train.state(), data.settings)
    for samples in data.train, data.train.augmented(0, 0), restored:
        torch.testing.assert_close(samples.batch(range(len(samples))).x.to_dense(), expected, rtol=0, atol=0)
    noisy = load(Settings.of("events", stretch=0, drop=0, noise=1), tmp_path).train.augmented(0, 0)
    added = noisy.batch(range(len(noisy))).x.to_dense() - expected
    assert added.min() == 0 and added.sum() > 0 and torch.equal(added, added.round())


def test_frames_of_another_size_are_never_misread(tmp_path):
    write_frames(tmp_path, (7, 2, 4, 6), real=False)
    write_array(tmp_path / "0/small.npy", np.ones((7, 2, 3, 3)))
    assert warned(propose, tmp_path)[0].exclude == ("0/small.npy",)
    with pytest.raises(ValueError, match=r"small\.npy: .*sensor \[3, 3, 2\], but sensor = \[6, 4, 2\]"):
        load("events", tmp_path)


def test_a_stated_sensor_wins_over_the_pixels_that_fired(tmp_path):
    faery = pytest.importorskip("faery")
    for index in range(6):
        events = np.array([(0, 1, 2, True), (90_000 + index, 5, 3, True)], faery.EVENTS_DTYPE)
        path = write(tmp_path / f"{index % 2}/{index}.es", b"")
        faery.events_stream_from_array(events, (40, 30)).to_file(path)
    assert propose(tmp_path).sensor == load("events", tmp_path).settings.sensor == (40, 30, 2)
