"""Targets from each place, and windows that keep to their split."""

import re

import numpy as np
import pytest
import soundfile
import torch

import fewfire as ff
from fewfire.data import Settings, load, propose

WHOLE = {"test": 0, "validation": 0}


def write(file, /, **columns):
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = [columns, *zip(*columns.values(), strict=True)]
    file.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def noise(steps, seed=0):
    return np.random.default_rng(seed).normal(size=steps).round(3)


def in_units(values, mean, deviation):
    return values.double() * torch.tensor(deviation) + torch.tensor(mean)


def numbers(splits, index=0):
    settings = splits.settings
    return (
        in_units(splits.train[index][1], settings.target_mean, settings.target_deviation).flatten().tolist()
    )


def letters(splits, index=0):
    return "".join("." if k < 0 else splits.classes[k][0] for k in splits.train[index][1].tolist())


def test_one_recording_is_split_in_time_and_then_cut_and_scaled_by_its_training_part(tmp_path):
    write(tmp_path / "log.csv", x=np.arange(200), y=2 * np.arange(200))
    keys = {"signals": ["x"], "targets": ["y"], "target_type": "numbers", "window_steps": 16, "stride": 4}
    splits = load(Settings.of("series", **keys), tmp_path / "log.csv")
    settings, rows = splits.settings, []
    assert settings.signal_mean == (71.5,) and settings.target_deviation == pytest.approx(
        [2 * np.arange(144).std()]
    )
    for part in (splits.train, splits.validation, splits.test):
        x, lengths, labels = part.batch(range(len(part)))
        live = torch.arange(len(x))[:, None] < lengths
        torch.testing.assert_close(labels[live], x[live])  # Standardised, the two columns are equal.
        assert labels[~live].isnan().all()
        rows.append(
            in_units(x[live], settings.signal_mean, settings.signal_deviation).round().flatten().tolist()
        )
    assert set(rows[0]) == set(range(144)) and len(rows[0]) > 3 * 144
    assert [sorted(each) for each in rows[1:]] == [list(range(144, 160)), list(range(160, 200))]
    again = load(settings, tmp_path / "log.csv", only=["test"])
    assert torch.equal(again.test.labels, splits.test.labels) and len(again.train) == 0
    assert load(Settings.of("series", **keys, whole=True), tmp_path / "log.csv").test.names == [
        "log.csv[160:200]"
    ]


def test_people_in_one_table_stay_on_one_side_and_windows_hold_one_class(tmp_path):
    who, doing = np.repeat(["ann", "bob", "cy", "di"], 40), np.tile(np.repeat(["sit", "run"], [25, 15]), 4)
    write(tmp_path / "all.csv", user=who, time=np.tile(np.arange(40), 4), x=noise(160), activity=doing)
    settings = propose(tmp_path / "all.csv")
    assert (settings.group, settings.target_type, settings.signals) == ("user", "step-classes", ("x",))
    splits = load(Settings.of("series", group="user", window_steps=10), tmp_path / "all.csv")
    groups = [set(part.groups) for part in (splits.train, splits.validation, splits.test)]
    assert sorted(map(len, groups)) == [1, 1, 2] and len(set.union(*groups)) == 4
    windows = zip(splits.test.names, splits.test.labels, strict=True)
    assert [(re.search(r"\[.*", name)[0], splits.classes[k]) for name, k in windows] == [
        ("[0:10]", "sit"),
        ("[10:20]", "sit"),
        ("[25:35]", "run"),
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a_labels.csv", "start,end,label\n0.2,0.4,walk\n0.6,0.9,run\n"),
        ("a_labels.csv", "label,onset,duration\n,ms,ms\nwalk,200,200\nrun,600,300\n"),
        ("a_labels.csv", "start_row,end_row,activity\n2,4,walk\n6,9,run\n"),
        ("a.txt", "0.2\t0.4\twalk\n0.6\t0.9\trun\n"),
        ("list.csv", "path,start,end,label\na.csv,0.2,0.4,walk\na.csv,0.6,0.9,run\n"),
    ],
)
def test_intervals_label_the_steps_from_their_start_up_to_their_end(name, text, tmp_path):
    write(tmp_path / "a.csv", time_s=np.arange(10) * 0.1, x=noise(10))
    (tmp_path / name).write_text(text)
    assert letters(load(propose(tmp_path, **WHOLE), tmp_path)) == "nnwwnnrrrn"
    assert (
        letters(load(Settings.of("series", target_type="step-classes", between="", **WHOLE), tmp_path))
        == "..ww..rrr."
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,5,a\n4,8,b", "line 3 overlaps line 2"),
        ("0,5,a\n4000,8000,b", "line 3: its times run from 4000 to 8000, and the recording's from 0 to 9"),
        ("5,2,a", "line 2 ends at 2, before it starts"),
    ],
)
def test_a_wrong_interval_is_named(rows, message, tmp_path):
    write(tmp_path / "a.csv", x=noise(10))
    (tmp_path / "a_labels.csv").write_text(f"start,end,label\n{rows}\n")
    with pytest.raises(ValueError, match=rf"a_labels\.csv: {message}"):
        load(Settings.of("series", target_type="step-classes"), tmp_path)


def test_second_files_are_found_with_their_splits_and_must_match(tmp_path):
    for seed, split in enumerate(["train", "val", "test"]):
        write(tmp_path / f"{split}_input.csv", I=noise(6, seed), Q=noise(6, seed + 5))
        write(tmp_path / f"{split}_output.csv", I=[0.5, "", 2, 3, 4, 5], Q=[1] * 6)
    splits = load(propose(tmp_path), tmp_path)
    assert (splits.validation.names, splits.settings.targets) == (["val_input.csv"], ("I", "Q"))
    assert numbers(splits)[:6] == pytest.approx([0.5, 1, np.nan, 1, 2, 1], nan_ok=True, abs=1e-5)
    write(tmp_path / "val_output.csv", I=[1, 2], Q=[1, 2])
    with pytest.raises(ValueError, match=r"val_output\.csv: has 2 rows, and val_input\.csv has 6"):
        load(splits.settings, tmp_path)
    (tmp_path / "val_output.csv").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no file of targets, val_output\.csv"):
        load(splits.settings, tmp_path)


def test_a_list_gives_a_number_for_each_recording(tmp_path):
    for k in range(3):
        write(tmp_path / f"{k}.csv", x=noise(5, k))
    write(tmp_path / "list.csv", file=["0.csv", "1.csv", "2.csv"], age=[31.5, "", 60])
    splits = load(propose(tmp_path / "list.csv", **WHOLE), tmp_path / "list.csv")
    assert (splits.train.names, numbers(splits, 1)) == (["0.csv", "2.csv"], pytest.approx([60]))
    write(tmp_path / "list.csv", file=["0.csv", "1.csv"], age=[31.5, "old"])
    with pytest.raises(ValueError, match=r"list\.csv: line 3: expected a number for 'age', got 'old'"):
        load(splits.settings, tmp_path / "list.csv")


def test_spikes_are_decoded_against_targets_on_their_own_clock(tmp_path):
    write(tmp_path / "day_spikes.csv", t_ms=[1000, 1011, 1012, 1035, 1079], unit=[0, 1, 1, 2, 0])
    write(tmp_path / "day_hand.csv", time_s=[1.02, 1.04, 1.06], speed=[2, 4, 8])
    keys = {"pair": ["spikes", "hand"], "target_type": "numbers", "sensor": [3], "drop": 0, **WHOLE}
    assert numbers(load(Settings.of("events", **keys), tmp_path)) == pytest.approx(
        [np.nan, np.nan, 2, 3, 4, 6, 8, np.nan], nan_ok=True, abs=1e-5
    )
    windows = load(Settings.of("events", **keys, window_steps=3), tmp_path).train
    assert windows.batch([0, 1]).x.to_dense().sum(2).T.tolist() == [[1, 2, 0], [1, 0, 0]]
    with pytest.raises(ValueError, match="stretch would move the inputs away"):
        load(Settings.of("events", **keys, stretch=0.1), tmp_path)


def test_audio_takes_audacitys_labels(tmp_path):
    soundfile.write(tmp_path / "talk.wav", 0.1 * noise(1600), 16000)
    (tmp_path / "talk.txt").write_text("0.03\t0.06\tspeech\n")
    splits = load(propose(tmp_path, dt=0.01, **WHOLE), tmp_path)
    assert letters(splits) == "nnnsssnnnn" and splits.settings.deviation > 0


@pytest.fixture
def wrist(tmp_path):
    for k in range(4):
        write(
            tmp_path / "ab"[k % 2] / f"{k}.csv",
            **{name: noise(30, k + 9 * n) + n for n, name in enumerate(["ax", "ay", "az", "p"])},
        )
    return tmp_path


def test_spikes_sent_on_delta_add_up_to_the_signal(wrist):
    dense, spikes = (
        load(propose(wrist, encoding=kind, threshold=0.25, magnitudes=False), wrist).train[0][0]
        for kind in ("dense", "spikes")
    )
    rises, falls = spikes.to_dense()[:, 0].cumsum(0).split(4, dim=1)
    assert ((rises - falls) * 0.25 - dense).abs().max() <= 0.25


def test_rotation_keeps_a_vectors_length_and_depends_only_on_the_seed(wrist):
    splits = load(Settings.of("series", rotate=30), wrist)
    views = (
        splits.train,
        splits.train.augmented(0, 1),
        splits.train.augmented(0, 1),
        splits.train.augmented(0, 2),
    )
    plain, turned, same, other = (
        in_units(view[0][0], splits.settings.signal_mean, splits.settings.signal_deviation) for view in views
    )
    assert torch.equal(turned, same) and not torch.allclose(turned, other)
    torch.testing.assert_close(*((x[:, :3].norm(dim=1), x[:, 3]) for x in (plain, turned)), atol=1e-4, rtol=0)


def test_samples_with_a_target_for_each_step_collate_and_join(tmp_path):
    write(tmp_path / "a.csv", x=noise(25), label=["on", "off", "", "on", "on"] * 5)
    train = load(Settings.of("series", target_type="step-classes", window_steps=10, **WHOLE), tmp_path).train
    batch = train.batch(range(3))
    torch.testing.assert_close(ff.data.collate(list(train), per_step=True), batch)
    torch.testing.assert_close(
        ff.data.concat([train.subset([0]), train.subset([1, 2])]).batch(range(3)), batch
    )
    assert batch.labels[:, 2].tolist() == [1, 0, -1, 1, 1] + [-1] * 5


def test_magnitudes_and_lags_follow_the_signals_and_never_leave_their_window(wrist):
    keys = {"window_steps": 10, "stride": 10}
    plain, wide = (
        load(propose(wrist, **keys, magnitudes=on, lags=[2] * on, rotate=0), wrist) for on in (False, True)
    )
    x, (own, length, earlier) = plain.train[1][0], wide.train[1][0].split([4, 1, 4], dim=1)
    mean, deviation = (
        torch.tensor(each[:3]) for each in (wide.settings.signal_mean, wide.settings.signal_deviation)
    )
    expected = (x[:, :3] * deviation + mean).norm(dim=1) / (mean.square() + deviation.square()).sum().sqrt()
    torch.testing.assert_close(length[:, 0], 2 * (expected - 1))
    assert torch.equal(own, x) and torch.equal(earlier, torch.cat([torch.zeros(2, 4), x[:-2]]))
    with pytest.raises(ValueError, match="the lag 10 reaches beyond every window"):
        Settings.of("series", **keys, lags=[10])


@pytest.mark.parametrize("target_type", ["class", "step-classes"])
def test_an_augmented_window_is_not_padded_to_the_steps_of_its_recording(target_type):
    settings = Settings.of("digits", classes=["0", "1"], window_steps=10, drop=0.1, target_type=target_type)
    x, lengths, _ = load(settings, only=["train"]).train.augmented(0, 0).batch([0, 1])
    assert settings.steps == 30 and len(x) == 10 and lengths.tolist() == [10, 10]


def test_windows_with_a_target_for_each_step_cannot_be_centred(tmp_path):
    for name in "a", "b":
        (tmp_path / name).mkdir()
        soundfile.write(tmp_path / name / "0.wav", np.zeros(800), 16000)
    with pytest.raises(ValueError, match="use adapt"):
        load(Settings.of("audio", center=True, window_steps=2, target_type="step-classes"), tmp_path)
