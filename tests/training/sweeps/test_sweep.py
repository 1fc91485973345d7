import csv
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import fewfire as ff
from fewfire.cli.sweep import _axis
from fewfire.training import load_run, sweep
from fewfire.training.report import page
from fewfire.training.sweeps import grid, outputs, summary, workers
from tests.training import signals, toy


@pytest.fixture
def in_process(monkeypatch):
    """Gives the names of the runs that are trained."""
    names = []

    def train_all(trials, home, jobs, threads):
        names.extend(trial.name for trial in trials)
        return ((trial, workers.train_one(trial, home)) for trial in trials)

    monkeypatch.setattr(workers, "train_all", train_all)
    return names


def test_the_command_names_a_failed_run_and_resumes(fewfire, folder, in_process, tmp_path, capsys):
    toy.recipe(folder, epochs=1).write("toy.toml")
    command = [
        "sweep",
        "toy.toml",
        "--out",
        "grid",
        "--grid",
        "hidden=[4],[4,4]",
        "--grid",
        "device=cpu,=<b>",
    ]
    assert "these runs failed" in fewfire(*command, fails=True)
    rows = list(csv.DictReader((tmp_path / "grid/runs.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["train.device"], "cannot use the device" in row["error"]) for row in rows] == [
        ("cpu", False),
        ("'=<b>", True),
    ] * 2
    assert load_run(tmp_path / "grid" / rows[2]["run"]).recipe.model.hidden == (4, 4)
    assert "=&lt;b&gt;" in (text := (tmp_path / "grid/sweep.html").read_text("utf-8")) and "<b>" not in text

    in_process.clear()
    (tmp_path / "grid" / rows[0]["run"] / "report.html").unlink()  # As if it had been stopped.
    printed = fewfire(*command[:-1], "device=cpu", "--seeds", 2)
    assert in_process == [rows[0]["run"], *(rows[k]["run"].replace("seed-0", "seed-1") for k in (0, 2))]
    assert printed.count(" +- ") == 4
    settings = json.loads((tmp_path / "grid/sweep.json").read_text())["settings"]
    scores = [load_run(tmp_path / "grid" / name).metrics["test_accuracy"] for name in settings[0]["runs"]]
    assert settings[0]["test"]["mean"] == pytest.approx(sum(scores) / 2)
    assert "was trained with train.epochs = 1, not 2" in fewfire(*command, "--epochs", 2, fails=True)


class Fatal(ff.tasks.Regress):
    """Its process dies, as one that runs out of memory does, if the warm-up is 2 steps."""

    def fitted(self, targets):
        page.render = lambda *_: ""
        if self.warmup_steps == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return self


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL and a fork server")
def test_runs_go_on_side_by_side_after_a_process_dies(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_START_METHOD", "forkserver")
    monkeypatch.setattr(outputs, "image", lambda *_: "")
    recipe = signals.recipe(signals.write(tmp_path / "data"))
    result = sweep(recipe, {"warmup_steps": [2, 0, 1]}, tmp_path / "grid", jobs=2, task=Fatal())
    assert (
        list(result.failed) == ["warmup_steps=2/seed-0"]
        and "SIGKILL" in result.failed["warmup_steps=2/seed-0"]
    )
    assert [(len(row.runs), row.failed) for row in result.rows] == [(1, 0), (1, 0), (0, 1)]


def test_only_validation_ranks_and_an_incomplete_setting_comes_last():
    recipe = toy.recipe()
    trials = grid.trials(recipe, {"epochs": [1, 2, 3]}, seeds=2, folds=0)
    scores = [(0.5, 1.0), (0.6, 0.1), (0.9, 0.9), (0.7, 1.0), (0.8, 0.1)]
    rest = {"layers": {}, "sparsity": 0, "parameters": 1, "training_seconds": 1, "validation_loss": 1}
    finished = {
        t.name: {"validation_accuracy": v, "test_accuracy": s, **rest}
        for t, (v, s) in zip(trials, scores, strict=False)
    }
    rows = summary.ranked(trials, finished, summary.figure_of(recipe))
    assert [row.setting["train.epochs"] for row in rows] == [2, 1, 3]
    assert rows[0].validation == pytest.approx((0.7, 0.02**0.5))


def test_each_group_is_tested_in_one_fold(tmp_path):
    trials = grid.trials(signals.recipe(signals.write(tmp_path)), {}, seeds=1, folds=3)
    splits = [ff.data.load(trial.recipe.data, tmp_path) for trial in trials]
    assert sorted(group for each in splits for group in each.test.groups) == list("012345")
    for each in splits:
        assert sorted(each.train.groups + each.validation.groups + each.test.groups) == list("012345")
    with pytest.raises(ValueError, match="6 groups: too few for 7 folds"):
        grid.trials(signals.recipe(tmp_path), {}, seeds=1, folds=7)


def test_values_become_folders_of_their_own_within_the_sweep():
    values = ["../../up", "a/b", "a_b", "A_b", "x" * 300]
    names = [trial.name for trial in grid.trials(toy.recipe(), {"group": values}, 1, 0)]
    assert len({name.lower() for name in names}) == 5
    assert all(len(Path(name).parts) == 2 and len(name) < 120 for name in names)


def test_commas_divide_values_outside_brackets_and_quotes():
    assert _axis("hidden=[64],[64, 32]") == ("hidden", [[64], [64, 32]])
    assert _axis('group="a,b", .5,true') == ("group", ["a,b", 0.5, True])
    with pytest.raises(ValueError, match="closed brackets"):
        _axis("hidden=[64,32")


def test_a_mistake_in_any_setting_shows_before_any_run(tmp_path):
    with pytest.raises(ValueError, match=r"with cell=lfi: .*did you mean 'lif'"):
        sweep(toy.recipe(), {"cell": ["egru", "lfi"]}, tmp_path / "grid")
    assert not (tmp_path / "grid").exists()


def test_a_sweep_of_version_1_is_continued(folder, in_process, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "image", lambda *_: "")
    home = shutil.copytree(Path(__file__).with_name("version1"), tmp_path / "grid")
    result = sweep(toy.recipe(folder, epochs=1), {"hidden": [[4], [5]]}, home)
    assert in_process == ["hidden=5/seed-0"] and [len(row.runs) for row in result.rows] == [1, 1]
