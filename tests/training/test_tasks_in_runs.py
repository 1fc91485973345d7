"""Everything follows the task: the loop, the files, the commands and the report."""

import csv
import dataclasses
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fewfire as ff
from fewfire.training import Recipe, load_run, parallel, teach, train
from fewfire.training.loop import fit, penalties
from fewfire.training.loop.trainer import Trainer
from fewfire.training.runs import evaluation
from tests.training import signals, toy

SLOW = ("--backend", "reference")
LEARNS = {"epochs": 5, "window_steps": 4, "stride": 2, "whole": True, "batch_size": 8}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    return signals.write(tmp_path_factory.mktemp("tables"))


@pytest.fixture(scope="module")
def regressed(tables, tmp_path_factory):
    return train(signals.recipe(tables, **LEARNS, keep="nmse_db"), tmp_path_factory.mktemp("regressed"))


def test_a_regression_reports_what_its_predictions_show(regressed, tables, fewfire):
    metrics, (name,) = regressed.metrics, regressed.samples().names
    rows = list(csv.DictReader(io.StringIO(fewfire("predict", regressed.folder, tables / name, *SLOW))))
    assert [float(row["time"]) for row in rows] == [20 * t for t in range(len(rows))]
    true = np.genfromtxt(tables / name, delimiter=",", skip_header=1, usecols=3)[1:]
    errors = np.nansum(np.square(true - [float(row["y"]) for row in rows[1:]]))
    assert metrics["test_r2"] == pytest.approx(
        1 - errors / np.nansum(np.square(true - np.nanmean(true))), abs=1e-4
    )
    assert metrics["test_nmse_db"] == pytest.approx(
        10 * np.log10(errors / np.nansum(np.square(true))), abs=0.01
    )
    assert metrics["test_r2"] > 0.8 and "test_accuracy" not in metrics
    assert metrics["validation_nmse_db"] == min(entry["validation_nmse_db"] for entry in metrics["history"])
    assert json.loads(fewfire("eval", regressed.folder, "--json", *SLOW))["test_r2"] == metrics["test_r2"]
    assert re.match(
        r"test R2 0\.\d+, NMSE -[\d.]+ dB on 1 sequence", fewfire("eval", regressed.folder, *SLOW)
    )
    assert Recipe.read(regressed.folder / "recipe.toml") == regressed.recipe


def test_a_regression_of_version_1_predicts_as_it_did(tables):
    saved = Path(__file__).parent / "runs" / "version1-series"
    (predicted,) = load_run(saved, backend="reference").predict(tables / "s0.csv")
    assert_close(predicted[:, 0].numpy(), np.loadtxt(saved / "predicted.txt"), rtol=0, atol=1e-4)


def test_a_long_recording_is_evaluated_in_spans_with_its_state_carried(regressed, monkeypatch):
    whole = regressed.evaluate()
    monkeypatch.setattr(evaluation, "_SPAN", 5)
    assert regressed.evaluate().metrics == pytest.approx(whole.metrics, rel=1e-5)


def test_labels_of_steps_stay_text_in_the_table_and_the_report(tables, fewfire, reports, tmp_path):
    run = train(signals.recipe(tables, "label-steps", **LEARNS, balance=True), tmp_path / "run")
    assert run.metrics["test_f1"] > 0.8 and run.metrics["test_interval"] is None
    assert load_run(run.folder, backend="reference").evaluate().loss == run.metrics["test_loss"]
    page = (run.folder / "report.html").read_text("utf-8")
    assert 'alt="prediction and target"' in page and "&lt;b&gt;up" in page and "<b>" not in page
    fewfire("predict", run.folder, tables / "s0.csv", "--out", "steps.csv", *SLOW)
    rows = list(csv.DictReader(io.StringIO((tmp_path / "steps.csv").read_text("utf-8-sig"))))
    assert len(rows) == 24 and {row["class"] for row in rows} == {"'=1+1", "<b>up"}
    assert "already exists" in fewfire(
        "predict", run.folder, tables / "s0.csv", "--out", "steps.csv", fails=True
    )
    with pytest.raises(ValueError, match="only a classifier can be taught"):
        teach(run, tables)


class Absolute(ff.tasks.Task):
    reads = "numbers"
    figures = (ff.tasks.Figure("mae", "mean error", higher=False),)

    def __init__(self, scale):
        self.scale = scale

    def loss(self, outputs, targets):
        return self.scale * (outputs - targets).abs().mean()

    def tally(self, outputs, targets):
        return {"error": (self.decode(outputs) - self.in_units(targets)).abs().sum(), "rows": len(targets)}

    def metrics(self, tally):
        return {"mae": float(tally["error"] / tally["rows"])}


def test_a_task_of_ones_own_trains_resumes_and_loads(tables, tmp_path):
    lines, options = [], {"task": Absolute(2), "changes": {"keep": "mae"}}
    train(
        spelt_otherwise := signals.recipe(tables, signals=["A", "B"]), tmp_path, log=lines.append, **options
    )
    train(spelt_otherwise, tmp_path, resume=True, **options)
    run = train(tmp_path / "recipe.toml", tmp_path, resume=True, task=Absolute(2), changes={"epochs": 2})
    assert re.search(r"train +[\d.]+  validation +[\d.]+", lines[-1]) and run.task.warmup_steps == 1
    (deviation,) = run.recipe.data.target_deviation
    assert run.metrics["test_mae"] == pytest.approx(run.metrics["test_loss"] / 2 * deviation)
    assert (
        load_run(tmp_path, backend="reference", task=Absolute(2)).evaluate().metrics["mae"]
        == run.metrics["test_mae"]
    )
    with pytest.raises(ValueError, match=r"unknown task.kind 'Absolute'.*task="):
        load_run(tmp_path)


def prepared(recipe):
    splits = ff.data.load(recipe.data, recipe.path)
    return fit._fitted(recipe, splits), splits


def after_one_update(recipe, splits, batches, kind=Trainer):
    trainer = kind(recipe, fit.initial_model(recipe, splits))
    for indices in batches:
        trainer.step(splits.train.batch(indices), indices, 1.0)
    totals = trainer.drain()
    return trainer.model.state_dict(), totals.mean, totals.tally


PLAIN = {"optimizer": "sgd", "momentum": 0, "clip": 0}
KINDS = [("regress", {}), ("label-steps", {"class_weights": [1, 5]})]
PIPELINE = {"mode": "pipeline", "workers": 2, "stages": [1, 1], "accumulate": 2, "simulate": True}


@pytest.mark.parametrize(("kind", "keys"), KINDS)
def test_a_synchronous_pipeline_makes_the_update_of_the_whole_batch(kind, keys, tables):
    recipe, splits = prepared(signals.recipe(tables, kind, **PLAIN, **keys))
    with ff.backend("reference"):
        whole = after_one_update(recipe, splits, [[0, 1, 2]])
        assert_close(
            after_one_update(recipe.replace(PIPELINE), splits, [[0], [1, 2]], parallel._Simulated), whole
        )


@pytest.mark.parametrize(("kind", "keys"), KINDS)
def test_a_budget_scores_a_span_at_a_time_and_changes_no_update(kind, keys, tmp_path):
    long = signals.write(tmp_path, steps=(6000, 5000, 5500, 5800))
    changes = {"cell": "lif", "hidden": [64], "warmup_steps": 700, "backend": "cpu", "validation": 0}
    recipe, splits = prepared(signals.recipe(long, kind, **PLAIN, **keys, **changes))
    rows = []

    class Watched(type(recipe.task)):
        def loss(self, outputs, targets):
            rows.append(len(outputs))
            return super().loss(outputs, targets)

    recipe = dataclasses.replace(recipe, task=Watched(**dataclasses.asdict(recipe.task)))
    with pytest.raises(ValueError, match="the least budget is") as refusal:
        after_one_update(recipe.replace({"memory": "1kB"}), splits, [[0, 1, 2]])
    least = ff.checkpoint.parse_size(re.search(r"least budget is ([\d.]+\w+)", str(refusal.value))[1])
    pieces, most = (
        after_one_update(recipe.replace({"memory": f"{1.05 * least:.0f}B"}), splits, [[0, 1, 2]]),
        max(rows),
    )
    assert_close(pieces, after_one_update(recipe, splits, [[0, 1, 2]]), atol=1e-4, rtol=1e-3)
    assert most < rows[-1] / 2


def test_rate_and_delta_penalties_add_up():
    model = ff.nn.Sequential(ff.nn.DeltaRNN(3, 4, track_activity=True), ff.nn.LIF(4, 5, track_activity=True))
    with ff.backend("reference"):
        _, state = model(3 * torch.randn(9, 2, 3))
    settings = dataclasses.replace(toy.recipe().train, rate_penalty=2, delta_penalty=3, target_rate=0.9)
    rates, changes = 2 * ff.nn.rate_penalty(state, 0.9), 3 * ff.nn.delta_penalty(state)
    assert rates > 0 and changes > 0
    found = [penalties.penalty(part, settings) for part in (state, state[:1], state[1:])]
    assert_close(found, [rates + changes, changes, rates])


def test_recipe_proposes_a_task_and_windows_are_predicted_one_by_one(fewfire, tmp_path):
    for k in range(6):
        (folder := tmp_path / "wrist" / ("still", "moving")[k % 2]).mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(k).normal(3 * (k % 2), size=(12, 3))
        np.savetxt(
            folder / f"{k}.csv", np.c_[np.arange(12) / 50, values], "%.3f", ",", header="t,x,y,z", comments=""
        )
    said = fewfire(
        "recipe", "wrist", "--set", "window_steps=4", "--set", "epochs=2", "--set", "backend=reference"
    )
    assert "signals: x, y, z, with the time in t" in said and "task: classify" in said
    assert "test accuracy 100.00% on 6 samples" in fewfire("train", "wrist.toml", "--out", "run")
    assert "on 2 samples" in fewfire("eval", "run", "--whole", *SLOW)
    assert fewfire("predict", "run", "wrist/moving/1.csv", *SLOW).split("\t")[1] == "moving"
    table = fewfire("predict", "run", "wrist/moving/1.csv", "--out", "-", *SLOW).splitlines()
    assert [row.split(",")[1:4] for row in table[1:]] == [[str(t), str(t / 50), "moving"] for t in (0, 4, 8)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "regres"}, "did you mean 'regress'"),
        ({"balance": True}, "the task 'regress' has no key 'balance'"),
        ({"keep": "accuracy"}, "unknown train.keep 'accuracy' for the task 'regress'"),
        ({"warmup_steps": 30}, "leaves nothing of samples of 24 steps"),
        ({"targets": ["a"]}, "the model would be told the answer"),
        ({"targets": ["state"]}, r"s\d\.csv: line \d: expected a number for 'state'"),
        ({"targets": []}, "found nothing to predict"),
    ],
)
def test_a_mistake_in_the_task_is_named(changes, message, tables, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(signals.recipe(tables), tmp_path, changes=changes)
