import os
import unicodedata

import numpy as np
import pytest
import torch

from fewfire.data import Settings, encode, load, load_examples, propose
from tests.data.writers import csv_text, random_events, write, write_array, write_heidelberg, write_tone

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def write_classes(root, classes=("café", "tea 2", "tea 10"), count=10, seconds=0.05):
    for number, name in enumerate(classes):
        for index in range(count):
            write_tone(root / name / f"take {index}.wav", 300 * (number + 1) + index, seconds=seconds)
    return root


def contents(samples):
    return {name: samples.classes[label] for name, label in zip(samples.names, samples.labels, strict=True)}


def test_a_folder_as_an_archive_leaves_it(tmp_path):
    clean = load("audio", write_classes(tmp_path / "clean"))
    root = write_classes(
        tmp_path / "messy/archive/data", [unicodedata.normalize("NFD", c) for c in clean.classes]
    )
    for litter in [
        ".DS_Store",
        "tea 2/._take 1.wav",
        "tea 2/Thumbs.db",
        "README.txt",
        "../../__MACOSX/x.wav",
    ]:
        write(root / litter, "litter")
    os.symlink(root, root / "tea 2/loop")
    messy = load("audio", tmp_path / "messy")
    assert messy.classes == ("café", "tea 2", "tea 10") and messy.settings == clean.settings
    assert contents(messy.test) == contents(clean.test) and len(messy.train) == len(clean.train)


def test_splits_are_stratified_seeded_and_independent_of_other_classes(tmp_path):
    data = load("audio", write_classes(tmp_path))
    splits = data.train, data.validation, data.test
    assert [split.labels.bincount().tolist() for split in splits] == [[7] * 3, [1] * 3, [2] * 3]
    assert len({name for split in splits for name in split.names}) == 30
    assert load(Settings.of("audio", seed=1), tmp_path).test.names != data.test.names
    part = load(Settings.of("audio", classes=["tea 10", "café"]), tmp_path)
    assert contents(part.test).items() < contents(data.test).items() and part.classes == ("tea 10", "café")
    with pytest.raises(ValueError, match="no class 'cafe'; did you mean 'café'"):
        load(Settings.of("audio", classes=["cafe"]), tmp_path)


def test_statistics_come_from_training_data_alone_and_are_kept(tmp_path):
    data = load("audio", write_classes(tmp_path))
    for index, name in enumerate(data.test.names + data.validation.names):
        write_tone(tmp_path / name, 5001 + index)
    assert load("audio", tmp_path, only=["test"]).settings == data.settings
    write_tone(tmp_path / data.train.names[0], 5000)
    assert load("audio", tmp_path).settings.mean != data.settings.mean
    assert load(data.settings, tmp_path).settings == data.settings


def test_a_changed_file_or_setting_changes_the_data(tmp_path):
    data = load("audio", write_classes(tmp_path, count=3))
    path, before = tmp_path / data.train.names[0], data.train[0][0]
    assert torch.equal(encode(path, data.settings), before)
    narrower = Settings.of(**data.settings.to_dict() | {"high": 4000})
    assert not torch.equal(load(narrower, tmp_path).train[0][0], before)
    stat = path.stat()
    write_tone(path, 3000, seconds=0.05)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # The same size and time.
    assert not torch.equal(load(data.settings, tmp_path).train[0][0], before)


def test_folders_named_after_splits_are_splits_unless_they_are_classes(tmp_path):
    (
        write_classes(tmp_path / "a/Train", count=4),
        write_classes(tmp_path / "a/test_set", count=1, seconds=0.06),
    )
    data = load("audio", tmp_path / "a")
    assert (len(data.train), len(data.validation)) == (9, 3)
    assert [name.split("/")[0] for name in data.test.names] == ["test_set"] * 3
    assert load("audio", write_classes(tmp_path / "b", ["bus", "train"], 2)).classes == ("bus", "train")
    write_tone(tmp_path / "a/test_set/juice/a.wav")
    with pytest.raises(ValueError, match="no training recordings of the class 'juice'"):
        load("audio", tmp_path / "a")


def test_what_is_left_out_is_reported(tmp_path):
    write(write_classes(tmp_path, count=2) / "café/clip.xyz", "")
    write_tone(tmp_path / "unsorted.wav")
    with pytest.warns(UserWarning, match=r"ignored 2 files.*clip\.xyz"):
        load("audio", tmp_path)


def test_new_classes_are_encoded_as_in_training(tmp_path):
    settings = load("audio", write_classes(tmp_path / "old", count=2)).settings
    write_classes(tmp_path / "new", ["milk"], 3)
    for path in tmp_path / "new", tmp_path / "new/milk":
        examples = load_examples(path, settings)
        assert examples.classes == ("milk",) and examples.labels.tolist() == [0, 0, 0]
        assert torch.equal(examples[2][0], encode(tmp_path / "new/milk/take 2.wav", settings))
    with pytest.raises(ValueError, match="only the class 'milk'"):
        load("audio", tmp_path / "new")


LISTING = "path,label\nclips/é 1.wav,thé\nclips/b.WAV,no\n"
FITTED = Settings.of("audio", deviation=1)


@pytest.fixture
def clips(tmp_path):
    write_tone(tmp_path / "clips" / unicodedata.normalize("NFD", "é 1.wav"))
    write_tone(tmp_path / "clips/b.WAV")
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        LISTING,
        "\ufeffMy recordings;\n\n" + LISTING.replace(",", ";").replace("\n", "\r\n") + ";\r\n",
        LISTING.replace(",", "\t").encode("utf-16"),
        LISTING.replace("/", "\\").replace("WAV", "wav").replace(",", " , "),
        LISTING.replace("clips/", ""),
        LISTING.removeprefix("path,label\n"),
        ',Class,Notes,File Name\n0,thé,"loud, and\nclose",clips/é 1.wav\n1,no,,./clips/b.WAV',
    ],
    ids=["plain", "excel", "utf16", "windows", "bare", "headless", "pandas"],
)
def test_listings_as_people_save_them(clips, text):
    examples = load_examples(write(clips / "labels.csv", text), FITTED)
    assert contents(examples) == {"clips/é 1.wav": "thé", "clips/b.WAV": "no"}


def test_a_listing_in_the_folder_is_found_and_gives_splits(clips):
    write_tone(clips / "clips/c.wav", 500)
    rows = ["file,label,split", "clips/é 1.wav,thé,Train", "clips/b.WAV,no,train", "clips/c.wav,no,test"]
    write(clips / "labels.csv", "\n".join(rows).encode("cp1252"))
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert contents(load("audio", clips).test) == {"clips/c.wav": "no"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LISTING + "clips/gone.wav,no\n", "line 4: there is no file 'clips/gone.wav'"),
        (LISTING + "clips/b.WAV,yes\n", "line 4 repeats clips/b.WAV from line 3"),
        (LISTING.removesuffix("no\n"), "line 3 has no label"),
        (LISTING.replace(",no", ",no, thanks"), "line 3 has 3 values"),
        (LISTING.replace(",thé", ',"thé'), "line 2 opens a quote"),
        ("path,label,split\nclips/b.WAV,no,fold1\n", "line 2: expected train, validation or test"),
        ("a,b,c\nclips/b.WAV,no,1\n", 'columns "path" and "label"'),
        ("path,split\nclips/b.WAV,train\n", 'columns "path" and "label"'),
        (LISTING.replace(",no", ",\x1b[32mno"), "line 3: .* control code"),
        ("path,label\n", "lists no recordings"),
        ("", 'columns "path" and "label"'),
    ],
)
def test_mistakes_in_a_listing_name_the_line(clips, text, message):
    with pytest.raises((ValueError, FileNotFoundError), match=rf"labels\.csv: .*{message}"):
        load_examples(write(clips / "labels.csv", text), FITTED)


@pytest.mark.parametrize("slip", ["No", "no.", "\uff4e\uff4f"])
def test_two_spellings_of_a_label_are_reported(clips, slip):
    with pytest.warns(UserWarning, match="count as two classes"):
        load_examples(write(clips / "labels.csv", LISTING.replace(",thé", f",{slip}")), FITTED)


def test_proposal_for_audio(tmp_path):
    write_tone(write_classes(tmp_path, count=3) / "café/phone.FLAC", rate=8000)
    settings = propose(tmp_path)
    assert (settings.source, settings.sample_rate, settings.high) == ("audio", 8000, 4000)
    assert len(load(settings, tmp_path).train) == 4
    write_array(tmp_path / "café/a.npy", random_events())
    with pytest.raises(ValueError, match="set source"):
        propose(tmp_path)


def test_proposal_for_events_asks_for_the_time_unit(tmp_path):
    for index in range(6):
        events = random_events(index, count=2000, side=128, duration=500_000)
        events["t"] += 1_700_000_000_000_000
        write(tmp_path / f"{index % 2}/{index}.csv", csv_text(events))
    with pytest.raises(ValueError, match="set time_unit"):
        propose(tmp_path)
    settings = propose(tmp_path, time_unit="us")
    assert (settings.sensor, settings.resize, settings.dt) == ((128, 128, 2), (64, 64), 0.005)
    sample, _ = load(settings, tmp_path).train[0]
    assert sample.shape == (100, 1, 8192) and sample.sum() == 2000


def test_proposal_for_channels_and_for_a_public_set(tmp_path):
    for label in "ab":
        np.savez(write(tmp_path / "own" / label / "0.npz", b""), times_ms=[20.0, 220.0], units=[4, 11])
    settings = propose(tmp_path / "own")
    assert (settings.sensor, settings.origin, settings.dt) == ((12,), "zero", 0.002)
    write_heidelberg(tmp_path / "public/shd_train.h5", [], [], [])
    assert propose(tmp_path / "public") == Settings.of("shd")


def test_splits_are_never_taken_for_classes(tmp_path):
    write_classes(tmp_path / "flat", ["train", "test"], count=2)
    with pytest.raises(ValueError, match="splits test, train but no labels"):
        load("audio", tmp_path / "flat")

    write_classes(tmp_path / "contest/train", ["no", "yes"], count=3)
    write_classes(tmp_path / "contest", ["test"], count=2)
    (tmp_path / "contest/val").mkdir()
    with pytest.warns(UserWarning, match="ignored 2 files"):
        assert load("audio", tmp_path / "contest").classes == ("no", "yes")
