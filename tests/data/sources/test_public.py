import gzip
import shutil
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier

from fewfire.data import Settings, encode, load
from fewfire.data.sources import digits
from fewfire.data.sources.gesture import read_labels
from tests.data.writers import (
    aedat_bytes,
    aedat_packet,
    counted,
    frames_of,
    nmnist_bytes,
    random_events,
    write,
    write_array,
    write_heidelberg,
    write_tone,
)


def sizes(data):
    return len(data.train), len(data.validation), len(data.test)


def test_digits_need_no_files_and_can_be_learnt(tmp_path):
    data = load("digits")
    assert sizes(data) == (1295, 143, 359) and data.inputs == 512 and data.classes == tuple("0123456789")
    train, test = (split.batch(range(len(split))) for split in (data.train, data.test))
    assert train.x.shape[0] == 30 and 0.02 < train.x.sum() / np.prod(train.x.shape) < 0.08
    model = RidgeClassifier(300).fit(train.x[:10].sum(0), train.labels)
    assert model.score(test.x[:10].sum(0), test.labels) > 0.9

    scans = load_digits()
    found = []
    for index, scan in enumerate(scans.images[:20]):
        page = np.pad(np.kron(255 - 15 * scan, np.ones((9, 9))), ((40, 5), (7, 60)), constant_values=255)
        Image.fromarray(page.astype(np.uint8)).save(tmp_path / f"{index}.png")
        found.append(model.predict(encode(tmp_path / f"{index}.png", data.settings)[:10].sum(0))[0])
    assert np.mean(found == scans.target[:20]) >= 0.8


def test_nmnist_below_extra_folders(tmp_path):
    for index, name in enumerate(["Train/Train/0/1.bin", "Train/Train/1/2.BIN", "Test/1/3.bin"]):
        write(tmp_path / "download/N-MNIST" / name, nmnist_bytes(random_events(index, side=34)))
    write(tmp_path / "download/N-MNIST/Test/1/._3.bin", b"resource fork")
    data = load("nmnist", tmp_path)
    assert sizes(data) == (2, 0, 1) and data.test[0][1] == 1
    np.testing.assert_array_equal(frames_of(data.test[0][0]), counted(random_events(2, side=34), 34, 3000))


def test_speech_commands_in_part(tmp_path):
    for index, name in enumerate(["no/a", "no/b", "no/c", "yes/a", "yes/b", "_background_noise_/hum"]):
        write_tone(tmp_path / f"{name}_nohash_0.wav", 400 + index)
    write(tmp_path / "testing_list.txt", "absent/a_nohash_0.wav\r\nyes/b_nohash_0.wav")
    write(tmp_path / "validation_list.txt", "\ufeffno\\c_nohash_0.wav")
    data = load("speech-commands", tmp_path)
    assert data.classes == ("no", "yes") and len(data.train) == 3
    assert data.test.names == ["yes/b_nohash_0.wav"] and data.validation.names == ["no/c_nohash_0.wav"]
    write(tmp_path / "testing_list.txt", "")
    with pytest.warns(UserWarning, match=r"testing_list\.txt names none of the clips"):
        assert len(load("speech-commands", tmp_path).test) == 2
    (tmp_path / "testing_list.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no testing_list\.txt"):
        load("speech-commands", tmp_path)


@pytest.mark.parametrize("indexed", [True, False])
def test_fluent(tmp_path, indexed):
    root = tmp_path / "fluent_speech_commands_dataset"
    for split in "train", "valid", "test":
        rows = [",path,speakerId," if indexed else "path,"]
        rows[0] += "transcription,action,object,location"
        for index, intent in enumerate(["increase,heat,kitchen", "change language,none,none"]):
            write_tone(
                root / (path := f"wavs/speakers/s/{split}{index}.wav"), 400 + len(split) + ord(split[0])
            )
            rows.append((f"{index},{path},s" if indexed else path) + f',"Please, now",{intent}')
        write(root / f"data/{split}_data.csv", "\n".join(rows))
    data = load("fluent", tmp_path)
    assert data.classes == ("change language/none/none", "increase/heat/kitchen")
    assert sizes(data) == (2, 2, 2) and data.test.labels.tolist() == [1, 0]


def write_shd(folder, name="shd", parts=("train", "test")):
    times, units = [[0.0, 1.2], [0.5], [], [0.25, 0.25]], [[0, 699], [3], [], [7, 7]]
    for part in parts:
        write_heidelberg(folder / f"{name}_{part}.h5", times, units, [1, 0, 0, 1], ["zero", "one"])


def test_float16_times_land_in_their_step(tmp_path):
    write_shd(tmp_path)
    data = load(Settings.of("shd", steps=0), tmp_path)
    assert data.classes == ("zero", "one") and sizes(data) == (2, 2, 4)
    x, lengths, labels = data.test.batch(range(4))
    assert x.to_dense().nonzero().tolist() == [[0, 0, 0], [62, 3, 7], [125, 1, 3], [300, 0, 699]]
    assert x.sum() == 5 and lengths.tolist() == [301, 126, 1, 63] and labels.tolist() == [1, 0, 0, 1]
    with pytest.warns(UserWarning, match=r"cropped 1 of 5 events in 1 of 4 recordings.*shd_test.h5\[0\]"):
        assert load("shd", tmp_path, only=["test"]).test[0][0].shape == (250, 1, 700)


def test_ssc_still_packed(tmp_path):
    write_shd(tmp_path / "plain", "ssc", ("train", "valid", "test"))
    packed = write(
        tmp_path / "packed/ssc_valid.h5.gz", gzip.compress((tmp_path / "plain/ssc_valid.h5").read_bytes())
    )
    for part in "train", "test":
        with zipfile.ZipFile(tmp_path / f"packed/ssc_{part}.h5.zip", "w") as archive:
            archive.write(tmp_path / f"plain/ssc_{part}.h5", f"ssc_{part}.h5")
            archive.writestr(f"__MACOSX/._ssc_{part}.h5", "")
    settings = Settings.of("ssc", steps=0)
    data, plain = load(settings, packed.parent), load(settings, tmp_path / "plain")
    assert sizes(data) == (4, 4, 4)
    assert torch.equal(data.validation.batch(range(4)).x.to_dense(), plain.test.batch(range(4)).x.to_dense())
    write(packed, packed.read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"ssc_valid\.h5\.gz: is truncated"):
        load(settings, packed.parent)
    with pytest.raises(ValueError, match=r"both .*packed and .*plain"):
        load(settings, tmp_path)


def test_dvs_gesture_native_and_as_clips(tmp_path):
    events = random_events(side=128, count=600, duration=3_000_000)
    spans = [(8, 2_000_000, 2_900_000), (1, 100_000, 900_000), (8, 1_000_000, 2_000_000)]
    for split in "train", "test":
        write(tmp_path / f"DvsGesture/trials_to_{split}.txt", f"user_{split}.aedat\n\n")
        write(tmp_path / f"DvsGesture/user_{split}.aedat", aedat_bytes(aedat_packet(events)))
        rows = ["class,startTime_usec,endTime_usec", *(",".join(map(str, span)) for span in spans)]
        write(tmp_path / f"DvsGesture/user_{split}_labels.csv", "\n".join(rows))
        for gesture in 0, 7:
            clip = np.stack([events["x"], events["y"], events["p"], events["t"] / 1000], axis=1)
            write_array(tmp_path / f"clips/ibmGesture{split.title()}/user01_led/{gesture}.npy", clip)
    settings = Settings.of("dvs-gesture", resize=[], steps=0, dt=0.1)
    data, clips = load(settings, tmp_path / "DvsGesture"), load(settings, tmp_path / "clips")
    assert data.classes == clips.classes == ("hand clapping", "arm roll")
    assert data.test.labels.tolist() == [1, 0, 1]
    assert data.edition.startswith("IBM's") and clips.edition.startswith("Tonic's")
    for (sample, _), (_, start, end) in zip(data.test, spans, strict=True):
        expected = counted(events, 128, 100_000, (end - start) // 100_000, start)
        np.testing.assert_array_equal(frames_of(sample), expected)
    np.testing.assert_array_equal(frames_of(clips.test[0][0]), counted(events, 128, 100_000))


def test_an_empty_or_reversed_gesture_is_skipped_with_a_warning(tmp_path):
    write(
        file := tmp_path / "labels.csv", "class,startTime_usec,endTime_usec\n1,5,9\n2,9,9\n3,20,10\n4,30,40"
    )
    with pytest.warns(UserWarning, match="labels.csv: skipped line [34]") as given:
        assert read_labels(file) == [(1, 5, 9), (4, 30, 40)]
    assert len(given) == 2


@pytest.mark.parametrize(
    "error", [RuntimeError("File not found or corrupted."), None], ids=["checked", "unchecked"]
)
def test_an_empty_download_ends_in_the_advice_to_place_the_files(error, tmp_path, monkeypatch):
    class DVSGesture:
        def __init__(self, save_to, train):
            self.url = "https://example.invalid/ibmGestureTrain.tar.gz"
            write(Path(save_to, "DVSGesture/ibmGestureTrain.tar.gz"), b"")  # The body of an HTTP 202.
            if error:
                raise error

    datasets = types.SimpleNamespace(DVSGesture=DVSGesture)
    monkeypatch.setitem(sys.modules, "tonic", types.SimpleNamespace(datasets=datasets))
    with pytest.raises(
        OSError, match=r"fetch it from https://research.ibm.com.* and put trials_to_train.txt"
    ):
        load("dvs-gesture", tmp_path)
    assert list(tmp_path.iterdir()) == []


def fake_tonic(monkeypatch, fails):
    """Stands in for Tonic, which downloads and unpacks in its constructor."""
    calls = []

    class SHD:
        def __init__(self, save_to, train):
            part = "train" if train else "test"
            calls.append(part)
            self.url = f"https://example.invalid/shd_{part}.h5.zip"
            write_shd(Path(save_to, "SHD"), parts=[part])
            if part == fails:
                raise RuntimeError("File not found or corrupted.")

    monkeypatch.setitem(sys.modules, "tonic", types.SimpleNamespace(datasets=types.SimpleNamespace(SHD=SHD)))
    return calls


def test_a_missing_data_set_is_downloaded_once(tmp_path, monkeypatch):
    calls = fake_tonic(monkeypatch, fails=None)
    write(tmp_path / "notes.txt", "mine")
    for _ in range(2):
        assert len(load(Settings.of("shd", steps=0), tmp_path).test) == 4
    assert calls == ["train", "test"] and (tmp_path / "shd/SHD/shd_test.h5").exists()


def test_a_broken_download_keeps_nothing_and_files_placed_by_hand_work(tmp_path, monkeypatch):
    calls = fake_tonic(monkeypatch, fails="test")
    with pytest.raises(OSError, match=rf"https://example.invalid/shd_test.h5.zip to {tmp_path}: File not"):
        load("shd", tmp_path)
    assert list(tmp_path.iterdir()) == []
    write_shd(tmp_path)
    assert len(load(Settings.of("shd", steps=0), tmp_path).test) == 4 and len(calls) == 2


def test_without_tonic_the_message_says_what_to_fetch_and_where():
    with pytest.raises(FileNotFoundError, match=r"zenkelab.org.*shd_train.h5.*home.fewfire.shd.*\[tonic\]"):
        load("shd")


@pytest.mark.realdata
def test_real_nmnist(real_data, tmp_path):
    data = load("nmnist", real_data)
    assert sizes(data) == (900, 100, 100)
    path = real_data / "nmnist" / data.test.names[0]
    assert data.test[0][0].sum() == path.stat().st_size // 5
    assert torch.equal(
        encode(shutil.copy(path, tmp_path), data.settings).to_dense(), data.test[0][0].to_dense()
    )


@pytest.mark.realdata
@pytest.mark.parametrize(
    ("source", "classes", "test_size"), [("fsdd", ["7", "2"], 60), ("speech-commands", ["yes"], None)]
)
def test_real_speech(real_data, source, classes, test_size):
    data = load(Settings.of(source, classes=classes, encoding="dense"), real_data)
    listed = (real_data / "speech_commands/testing_list.txt").read_text().count("yes/")
    assert list(data.classes) == classes and len(data.test) == (test_size or listed)
    frames = torch.cat([sample for sample, _ in data.train])
    assert abs(frames.mean()) < 1e-3 and abs(frames.std() - 1) < 1e-3


@pytest.mark.realdata
def test_real_gesture_labels_and_clip(real_data):
    spans = read_labels(real_data / "dvs_clips/user01_natural_labels.csv")
    assert {span[0] for span in spans} == set(range(1, 12)) and spans[0] == (1, 53036986, 59508469)
    clip = encode(real_data / "dvs_clips/clip1.bin", Settings.of("dvs-gesture"))
    assert (
        clip.shape == (100, 1, 4608) and clip.sum() == (real_data / "dvs_clips/clip1.bin").stat().st_size // 5
    )


def test_the_digits_are_those_that_scikit_learn_loads():
    images, labels = digits._bundled()
    theirs = load_digits()
    assert np.array_equal(images * 16, theirs.images) and np.array_equal(labels, theirs.target)
