import shutil

import h5py
import numpy as np
import pytest

from fewfire.data import Samples, Settings, load, load_examples, propose
from tests.data.writers import random_events, write, write_array, write_heidelberg, write_tone

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PEOPLE = ("ann", "bob", "cy", "di", "ed", "flo", "gus", "hal", "ida", "jo")


def listed(root, people=PEOPLE, header="path,label,Speaker ID", labels=lambda person: "ab", extra=None):
    rows = [header]
    for person in people:
        for label in labels(person):
            for take in range(2):
                name = f"{label}/{person}_{take}.npy"
                write_array(root / name, random_events(len(rows), count=20))
                rows.append(f"{name},{label},{person}" + (f",{extra(person, take)}" if extra else ""))
    return write(root / "list.csv", "\n".join(rows))


def settings(**changes):
    return Settings.of("events", sensor=[8, 8, 2], time_unit="us", **{"group": "speaker_id"} | changes)


def sides(data):
    return [set(part.groups) for part in (data.train, data.validation, data.test)]


@pytest.mark.parametrize("group", ["speaker_id", r"/([a-z]+)_\d"])
def test_no_group_is_in_two_splits(tmp_path, group):
    table, tests = listed(tmp_path), set()
    for seed in range(5):
        data = load(settings(group=group, seed=seed), table)
        assert list(map(len, sides(data))) == [7, 1, 2] and set().union(*sides(data)) == set(PEOPLE)
        assert data.test.groups == [name[2:].split("_")[0] for name in data.test.names]
        tests.add(frozenset(data.test.groups))
    assert len(tests) > 1
    assert sides(load(settings(group=group, seed=4, classes=["b"]), table)) == sides(data)


def test_every_split_has_every_class_where_a_group_has_one(tmp_path):
    table = listed(tmp_path, labels=lambda person: "a" if person < "d" else "b")
    for seed in range(5):
        data = load(settings(seed=seed), table)
        assert [set(part.labels.tolist()) for part in (data.train, data.validation, data.test)] == [
            {0, 1}
        ] * 3


def test_named_groups_replace_the_given_splits(tmp_path):
    split = lambda person, take: "test" if take else "val" if person == "jo" else "train"  # noqa: E731
    table = listed(tmp_path, header="path,label,speaker id,split", extra=split)
    with pytest.warns(UserWarning, match=r"own test split shares 9 groups \(ann, bob.*set test_groups"):
        assert len(load(settings(), table).test) == 20
    train, validation, test = sides(load(settings(test_groups=["Bob", "ann"]), table))
    assert test == {"ann", "bob"} and len(validation) == 1 and len(train) == 7
    data = load(settings(test_groups=["ann"], validation_groups=["cy", "di"]), table)
    assert sides(data)[1:] == [{"cy", "di"}, {"ann"}] and (len(data.validation), len(data.test)) == (8, 4)


def test_spellings_of_one_group_stay_together(tmp_path):
    table = listed(tmp_path, ["s01", "s2", "s3", "s4"])
    write(table, table.read_text().replace("a,s01", "a,S1"))
    assert load(settings(test_groups=[1]), table).test.groups == ["S1"] * 4


@pytest.mark.parametrize(
    ("people", "changes", "message"),
    [
        (2, {}, r"gives 2 groups \(ann, bob\): too few for the splits train and test and validation"),
        (3, {"test_groups": ["ann", "cy"]}, r"gives 3 groups .* leave 1 group \(bob\): too few"),
        (2, {"test_groups": ["ann", "bob"]}, "none of the 2 groups to train on"),
        (3, {"group": "(.)/"}, "gives 2 groups"),
        (3, {"group": "speakr id"}, "no column .*did you mean 'Speaker ID'"),
        (3, {"group": "(ann"}, "nor a regular expression"),
        (3, {"group": "(ann)"}, "no group for a/bob_0.npy"),
        (3, {"test_groups": ["anne"]}, "none of the 3 groups; did you mean 'ann'"),
        (3, {"test_groups": ["cy"], "validation_groups": ["cy"]}, "'cy' is in both"),
        (3, {"group": "", "test_groups": ["cy"]}, "need group"),
        (3, {"group": 3}, "group to be text"),
    ],
)
def test_mistakes_are_named(tmp_path, people, changes, message):
    with pytest.raises(ValueError, match=message):
        load(settings(**changes), listed(tmp_path, PEOPLE[:people]))


def test_a_column_of_people_is_proposed_unless_it_is_the_label(tmp_path):
    table = listed(tmp_path / "words")
    assert propose(table, time_unit="us", test_groups=["jo"]).group == "Speaker ID"
    assert propose(table, time_unit="us", group="").group == ""
    voices = listed(tmp_path / "voices", labels=lambda person: [person])
    assert propose(voices, time_unit="us").group == ""


def test_groups_are_saved_with_samples_and_optional_in_new_recordings(tmp_path):
    data = load(settings(), table := listed(tmp_path))
    assert Samples.from_state(*data.test.state(), data.settings).groups == data.test.groups
    assert set(load_examples(table, data.settings).groups) == set(PEOPLE)
    assert set(load_examples(tmp_path / "a", data.settings).groups) == {""}


def test_copies_in_two_splits_are_named(tmp_path):
    data = load(settings(), table := listed(tmp_path))
    shutil.copy(tmp_path / data.train.names[0], tmp_path / data.train.names[1])
    np.save(tmp_path / data.test.names[1], np.load(tmp_path / data.train.names[2])[::-1])
    load(settings(), table)
    shutil.copy(tmp_path / data.train.names[3], tmp_path / data.test.names[0])
    with pytest.warns(UserWarning, match="2 files have an identical copy") as caught:
        load(settings(), table)
    assert f"{data.train.names[3]} (train)" in str(caught[0].message)
    assert f"{data.test.names[0]} (test)" in str(caught[0].message)


@pytest.mark.parametrize("source", ["fsdd", "speech-commands", "fluent", "shd", "dvs-gesture"])
def test_built_in_sources_know_their_groups(tmp_path, source):
    """Each of four people says two words in every one of the official splits."""
    parts, people = ("train", "valid", "test"), ["1", "2", "3", "4"]
    takes = [(part, person, word) for part in parts for person in people for word in (0, 1)]
    lists = dict.fromkeys(parts, "")
    for index, (part, person, word) in enumerate(takes):
        if source == "dvs-gesture":
            path = f"ibmGesture{'Test' if part == 'test' else 'Train'}/user0{person}_{part}/{word}.npy"
            write_array(tmp_path / path, np.array([[1, 2, 0, 50.0 + index], [1, 2, 0, 0]]))
        elif source != "shd":
            path = {
                "fsdd": f"{word}_{person}_{0 if part == 'test' else 5 + index}.wav",
                "speech-commands": f"{word}/{person}_nohash_{index}.wav",
                "fluent": f"wavs/speakers/{person}/{index}.wav",
            }[source]
            write_tone(tmp_path / path, 300 + index, seconds=0.05)
            lists[part] += f"{path},{word},x,y\n" if source == "fluent" else f"{path}\n"
    write(tmp_path / "testing_list.txt", lists["test"] if source == "speech-commands" else "")
    write(tmp_path / "validation_list.txt", lists["valid"] if source == "speech-commands" else "")
    for part in parts:
        write(tmp_path / f"data/{part}_data.csv", "path,action,object,location\n" + lists[part])
        path = write_heidelberg(tmp_path / f"shd_{part}.h5", [[0, 0.5]] * 8, [[0, 1]] * 8, [0, 1] * 4)
        with h5py.File(path, "a") as file:
            file["extra/speaker"] = np.repeat(np.arange(1, 5, dtype=np.uint16), 2)
    group, prefix = ("subject", "user0") if source == "dvs-gesture" else ("speaker", "")
    data = load(Settings.of(source, group=group, test_groups=[3]), tmp_path)
    assert data.test.groups == [f"{prefix}3"] * 6 and list(map(len, sides(data))) == [2, 1, 1]
    assert len(set().union(*sides(data))) == 4 and len(data.train) == 12
