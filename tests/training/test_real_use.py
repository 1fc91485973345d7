"""Groups, odd files and refusals, from the recipe to the report."""

import json

import numpy as np
import pytest
from scipy.stats import binomtest

from fewfire.training import Evaluation, Recipe, load_run, teach, train
from fewfire.training.loop import trainer
from fewfire.training.recipes import capacity
from fewfire.training.runs import storage
from tests.training import toy

SLOW = ("--backend", "reference")
PEOPLE = ("ann", "bob", "cy", "di", "<e\td>")


def listed(root, classes=toy.FIRST, people=PEOPLE):
    """The last person's recordings are those of the next class, so a good model gets them all wrong."""
    rows = ["path,label,speaker"]
    for seed, person in enumerate(people):
        for name in classes:
            k = toy.CLASSES.index(name)
            toy.write_class(root / f"{seed}/{name}", (k + 1) % 3 if person == PEOPLE[-1] else k, 4, seed)
            rows += [f"{seed}/{name}/{index}.npz,{name},{person}" for index in range(4)]
    (root / "list.csv").write_text("\n".join(rows))
    return root / "list.csv"


@pytest.mark.parametrize(("right", "samples"), [(0, 5), (12, 24), (630, 1000), (40, 40)])
def test_the_interval_is_wilsons(right, samples):
    expected = binomtest(right, samples).proportion_ci(method="wilson")
    assert Evaluation(right / samples, 0, samples, (), []).interval == pytest.approx(expected, abs=1e-7)


def test_each_group_is_scored_and_stays_on_its_side_when_taught(fewfire, reports, tmp_path):
    recipe = toy.recipe(listed(tmp_path / "data"), group="speaker", test_groups=["bob", PEOPLE[-1]], epochs=8)
    with pytest.warns(UserWarning, match="validation is the one group"):
        run = train(recipe, "run")
    groups = {"<e d>": {"accuracy": 0.0, "samples": 12}, "bob": {"accuracy": 1.0, "samples": 12}}
    assert run.metrics["groups"] == json.loads(fewfire("eval", "run", "--json", *SLOW))["groups"] == groups
    lines = fewfire("eval", "run", *SLOW).splitlines()
    assert lines[0].startswith("test accuracy 50.00% on 24 samples, 95% interval 31.4% to 68.6%")
    assert lines[-3:] == ["by group:", "  <e d>    0.0% of 12", "  bob    100.0% of 12"]
    page = (run.folder / "report.html").read_text("utf-8")
    assert "31.4% to 68.6%" in page and "&lt;e d&gt;</td><td>12</td><td>0.0%" in page

    taught = teach(run, listed(tmp_path / "new", ["dog"], ["ann", "Bob", "zoe"]), changes={"epochs": 1})
    tested = taught.samples("test")
    assert [g for g, label in zip(tested.groups, tested.labels, strict=True) if label == 3] == ["Bob"] * 4


def test_recipe_sets_the_group_or_says_that_it_can(fewfire, folder, tmp_path):
    assert "group = 'speaker'" in fewfire("recipe", listed(tmp_path / "data"), "--time-unit", "ms")
    assert Recipe.read("list.toml").data.group == "speaker"
    assert "set data.group" in fewfire("recipe", folder, "--time-unit", "ms")
    few = ("recipe", listed(tmp_path / "few", people=PEOPLE[:2]), "--time-unit", "ms", "--out", "few.toml")
    assert "gives 2 groups" in fewfire(*few, fails=True)
    assert "set data.group" in fewfire(*few, "--set", "group=")


def test_frames_from_a_folder_to_a_new_class(fewfire, tmp_path):
    for k, top in enumerate(["data/a", "data/b", "new/c"]):
        (tmp_path / top).mkdir(parents=True)
        for index in range(10):
            frames = np.random.default_rng([k, index]).random((6, 2, 3, 12)) * (np.arange(12) // 4 == k)
            np.savez(tmp_path / top / f"{index}.npz", frames=frames)
    assert "72 inputs" in fewfire("recipe", "data", "--set", "hidden=16", "--set", "jitter=0")
    fast = ("--epochs", 12, "--set", "backend=reference", "--set", "learning_rate=0.05")
    assert "test accuracy 100.00%" in fewfire("train", "data.toml", "--out", "run", *fast)
    fewfire("teach", "run", "new", "--epochs", 2, *SLOW)
    assert "\tc\t" in fewfire("predict", "run-taught", "new/c/0.npz", *SLOW)
    (tmp_path / "short.toml").write_text('[data]\nsource = "events"\npath = "data"')
    fewfire("train", "short.toml", "--epochs", 1, "--set", "backend=reference")
    assert "72-128-2" in fewfire("train", "short.toml", "--resume", "--epochs", 2)


def test_a_run_keeps_its_cropping_and_an_older_run_has_none(tmp_path):
    np.savez(toy.write(tmp_path / "data") / "test/ant/long.npz", t=[0, 1500], x=[0, 1])
    recipe = toy.recipe(tmp_path / "data", epochs=1)
    with pytest.warns(UserWarning, match="long.npz has 1,501 steps.*cropped to max_steps = 16"):
        train(recipe, tmp_path / "run")
        assert train(recipe, tmp_path / "run", resume=True).samples().lengths.max() == 16
    for kind in "model", "resume":
        tensors, info = storage.load(file := tmp_path / f"run/{kind}.safetensors", kind)
        del info["recipe"]["data"]["max_steps"]
        storage.save(file, kind, tensors, info)
    with pytest.warns(UserWarning, match="kept whole"):
        assert load_run(tmp_path / "run").samples().lengths.max() == 1501
        assert train(recipe, tmp_path / "run", resume=True).samples().lengths.max() == 1501


def test_a_model_too_large_for_the_machine_is_refused_at_once(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "machine_memory", lambda: 16e9)
    with pytest.raises(MemoryError, match=r"model.hidden = \[60000, 60000\].*115 GB.*16 GB"):
        train(toy.recipe(folder, hidden=[60000, 60000]), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("error", [MemoryError("could not allocate"), RuntimeError("can't allocate memory")])
def test_running_out_of_memory_names_the_settings_and_the_longest_file(error, folder, tmp_path, monkeypatch):
    def step(*_):
        raise error

    monkeypatch.setattr(trainer.Trainer, "step", step)
    with pytest.raises(MemoryError, match=r"hidden = \[16\] and train.batch_size = 8.*\.npz, has 8 steps"):
        train(toy.recipe(folder), tmp_path)


def test_a_failed_calibration_names_its_settings(tmp_path):
    for label in "ab":
        (tmp_path / label).mkdir()
        np.savez(tmp_path / label / "silent.npz", t=np.zeros(0), x=np.zeros(0))
    with (
        pytest.warns(UserWarning, match="no validation"),
        pytest.raises(ValueError, match=r"train.calibrate = 0.05 failed.*data.dt = 0.001"),
    ):
        train(toy.recipe(tmp_path), tmp_path / "run")


def test_tabs_and_line_breaks_in_names_add_no_column_or_row(fewfire, tmp_path):
    for k, name in enumerate(["a\tb", "c\nd"]):
        toy.write_class(tmp_path / "data" / name, k, 12)
    train(toy.recipe(tmp_path / "data"), "run")
    rows = fewfire("predict", "run", "data/a\tb/0.npz", "data/c\nd/0.npz", *SLOW).splitlines()
    cells = [["data/a\\tb/0.npz", "a\\tb"], ["data/c\\nd/0.npz", "c\\nd"]]
    assert [row.split("\t")[:-1] for row in rows] == cells
    assert [row.split()[0] for row in fewfire("eval", "run", *SLOW).splitlines()] == [
        "test",
        "a\\tb",
        "c\\nd",
    ]
