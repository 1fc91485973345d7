"""The scenes and streams that are made from clips, and who and what is in each split."""

import dataclasses
import pickle
import shutil

import numpy as np
import pytest
import torch

from fewfire import data
from fewfire.data.encoding.store import Store
from fewfire.data.spotting import clips, loading, streams
from tests.training import words


@pytest.fixture
def listed(monkeypatch):
    """Loads, and gives the words and the noise that were chosen, without reading them."""

    def load(path, source="audio", **changes):
        found = []

        def keep(words, background, settings, wanted):
            found.extend([words, background, settings])
            return dict.fromkeys(wanted), settings

        monkeypatch.setattr(loading, "load", keep)
        data.load(data.Settings.of(source, target_type="words", **changes), path)
        return found

    return load


@pytest.mark.parametrize("group", ["/([a-z]+)_[0-9]", "([a-z]+)_[0-9]"])
def test_no_speaker_or_noise_is_in_two_splits(listed, whistles, group):
    said, noise, _ = listed(
        whistles / "words", other=str(whistles / "other"), background=str(whistles / "noise"), group=group
    )
    assert len(said) == 48 and len({(item.path.stem.split("_")[-2], item.split) for item in said}) == 6
    assert sorted(item.split for item in noise) == ["test", "train", "validation"]


def test_a_full_speech_commands_folder_supplies_both(listed, tmp_path):
    for speaker in "a1", "b2", "c3":
        for word in "yes", "no", "bed":
            words.save(tmp_path / word / f"{speaker}_nohash_0.wav", np.zeros(8))
    for name in "dishes", "tap", "bike", "white_noise", "pink_noise":
        words.save(tmp_path / "_background_noise_" / f"{name}.wav", np.zeros(8))
    for name, speaker in ("testing", "a1"), ("validation", "b2"):
        lines = [f"{word}/{speaker}_nohash_0.wav" for word in ("yes", "no", "bed")]
        (tmp_path / f"{name}_list.txt").write_text("\n".join(lines))
    said, noise, settings = listed(tmp_path, "speech-commands", classes=["yes", "no"])
    assert settings.classes == ("yes", "no")
    assert [item.split for item in said if item.label == "bed"] == ["test", "validation", "train"]
    held = [item.name for item in noise if item.split != "train"]
    assert len(noise) == 5 and len(held) == 2 and not any("noise" in name for name in held)

    words.save(tmp_path / "_more" / "cat_a1_nohash_3.flac", np.zeros(8))
    said, _, _ = listed(tmp_path, "speech-commands", other=str(tmp_path / "_more"))
    assert (said[-1].name, said[-1].split) == ("cat_a1_nohash_3.flac", "test")


@pytest.mark.parametrize(
    ("other", "noise", "named"),
    [("Unknown", "noise", False), ("_unknown_", "_background_noise_", False), ("chat", "hum", True)],
)
def test_folders_among_the_words_are_no_keywords(listed, whistles, tmp_path, other, noise, named):
    shutil.copytree(whistles / "words", tmp_path, dirs_exist_ok=True)
    shutil.copytree(whistles / "other", tmp_path / other)
    shutil.copytree(whistles / "noise", tmp_path / noise)
    folders = {"other": str(tmp_path / other), "background": str(tmp_path / noise)} if named else {}
    said, background, settings = listed(tmp_path, **folders)
    assert (settings.classes, len(said), len(background)) == (("fall", "rise"), 48, 3)


def test_keywords_among_the_other_words_are_left_out(listed, whistles, tmp_path):
    for word in "Rise", "hum":
        words.save(tmp_path / word / "0.wav", np.zeros(8))
    with pytest.warns(UserWarning, match="such as Rise/0.wav"):
        said, _, _ = listed(whistles / "words", other=str(tmp_path))
    assert [item.name for item in said if not item.label] == ["hum/0.wav"]


def test_what_is_lacking_is_said(whistles):
    settings = data.Settings.of("audio", target_type="words", classes=["rise"], scenes=4)
    with pytest.warns(UserWarning, match="all noise is made up"):
        splits = data.load(settings, whistles / "words")
    assert set(splits.test.labels.tolist()) == {-1, 0, 1, 2}  # The word "fall" serves as the other word.
    one_noise = dataclasses.replace(settings, classes=(), background=str(whistles / "noise/fan.wav"))
    with (
        pytest.warns(UserWarning, match="no other words"),
        pytest.warns(UserWarning, match="fewer than three"),
    ):
        data.load(one_noise, whistles / "words")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"normalize": True}, "no use for normalize"),
        ({"source": "events"}, "listens to audio"),
        ({"other": "nowhere"}, "other names nowhere, which does not exist"),
        ({"snr": [20, 10]}, r"\[lowest, highest\]"),
    ],
)
def test_refusals(whistles, changes, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        data.load(
            data.Settings.of(**{"source": "audio", "target_type": "words"} | changes), whistles / "words"
        )


def test_a_scene_follows_from_seed_epoch_and_number(recipe):
    train = data.load(recipe.data, recipe.path, only=["train"]).train
    batch = train.augmented(1, 2).batch([5, 3])
    x, targets = pickle.loads(pickle.dumps(train)).augmented(1, 2).subset([3])[0]
    assert torch.equal(batch.x[:, 1], x) and torch.equal(batch.labels[:, 1], targets)
    assert batch.lengths.tolist() == train.lengths[:2].tolist()
    assert not torch.equal(batch.x, train.augmented(1, 3).batch([5, 3]).x)
    assert set(train.labels.tolist()) == {-1, 0, 1, 2, 3}


def test_a_word_is_found_in_its_clip(recipe):
    wave = words.spoken({2.0: "rise"}, 4).astype(np.float32)
    wave[4000] = 1  # A click is not the word.
    (word,) = clips.words_in(wave, data.front_end(recipe.data), is_keyword=True)
    assert 0.27 <= (word.end - word.start) * recipe.data.dt <= 0.45
    first = next(k for k in range(0, len(wave), 240) if np.array_equal(wave[k : k + 99], word.wave[:99]))
    assert first / words.RATE + word.end * recipe.data.dt == pytest.approx(2.0, abs=0.05)


def test_a_stream_has_the_stated_noise(recipe):
    front_end, random = data.front_end(recipe.data), np.random.default_rng(0)
    spoken = Store([(0.01 * np.sin(np.arange(40 * front_end.hop, dtype=np.float32)), np.array([0, 40]))] * 20)
    mixer = streams.Mixer(front_end, [words.hiss(3, random).astype(np.float32)], 10, -20, 0)
    ((levels, _),) = streams.with_words(spoken, np.zeros(20, int), mixer, 1)
    power = clips.power_of(levels).sum(1)
    loud = power > 4 * power.min()
    noise, both = np.median(power[~loud]), np.median(power[loud])
    assert 10 * np.log10(both / noise - 1) == pytest.approx(10, abs=0.5)


def test_noise_among_the_words_needs_no_speaker_and_is_in_no_fold(recipe, whistles, tmp_path):
    shutil.copytree(whistles / "words", tmp_path, dirs_exist_ok=True)
    shutil.copytree(whistles / "noise", tmp_path / "noise")
    settings = dataclasses.replace(recipe.data, background="")
    assert data.groups_in(settings, tmp_path) == sorted(words.SPEAKERS)
    assert "made-up" not in data.load(settings, tmp_path, only=["validation"]).validation.names[0]
