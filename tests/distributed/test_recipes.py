"""Recipes on several processes, against one process and against their own resumed runs."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch.distributed as dist
from torch.testing import assert_close

import fewfire as ff
from fewfire.cli import main
from fewfire.training import parallel
from fewfire.training.runs.progress import Progress
from tests.distributed.cases import launch

RECIPE = """
[data]
source = "events"
path = "clips"
time_unit = "us"
sensor = [6]
dt = 0.001
validation = 0.15
test = 0.15

[model]
hidden = [12, 10]
cutoff = 0.4

[train]
epochs = 2
batch_size = 5
optimizer = "sgd"
learning_rate = 0.05
schedule = "constant"
warmup = 0.0
calibrate = 0.2
rate_penalty = 2.0
clip = 0.5
backend = "reference"
"""
MODES = ("data", "pipeline", "shard")
DELTA = {"cell": "delta-gru", "hidden": [6], "delta_penalty": 2.0, "epochs": 1}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("recipe"), np.random.default_rng(0)
    for k in range(24):
        file = folder / "clips" / "ab"[k % 2] / f"{k}.csv"
        file.parent.mkdir(parents=True, exist_ok=True)
        times = np.sort(random.integers(0, 8000 + 200 * k, 40))
        rows = [f"{t},{random.integers(4) + 2 * (k % 2)}" for t in times]
        file.write_text("\n".join(["t,unit", *rows]))
    (folder / "recipe.toml").write_text(RECIPE)
    return folder / "recipe.toml"


def weights(folder):
    return Progress.load(folder).weights


def history(folder):
    return [[entry["train_loss"], entry["train_accuracy"]] for entry in Progress.load(folder).history]


def without_a_report():
    """Drawing one takes longer than all this training."""
    ff.training.report.results.write = lambda *_: None


def straight_and_resumed(recipe, folder):
    without_a_report()
    for mode in MODES:
        changes = {"workers": dist.get_world_size(), "mode": mode}
        ff.training.train(recipe, folder / f"{mode} resumed", changes=changes | {"epochs": 1})
        ff.training.train(recipe, folder / f"{mode} resumed", changes={"epochs": 2}, resume=True)
        if mode == "pipeline":
            changes["stages"] = Progress.load(folder / f"{mode} resumed").trainer["stages"].tolist()
        ff.training.train(recipe, folder / mode, changes=changes)
    ff.training.train(recipe, folder / "delta", changes=DELTA | {"workers": 2})
    for mode, memory in [("pipeline", "256MB"), ("shard", "")]:
        changes = {"workers": 2, "mode": mode, "optimizer": "adamw", "memory": memory, "batch_size": 64}
        ff.training.train(recipe, folder / f"{mode} adamw", changes=changes | {"epochs": 1})
        ff.training.train(recipe, folder / f"{mode} adamw", changes={"epochs": 2}, resume=True)


@pytest.fixture(scope="module")
def alone(recipe):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ff.training.report.results, "write", lambda *_: None)
        return ff.training.train(recipe, recipe.parent / "alone").folder


@pytest.mark.filterwarnings("ignore:.*threads")
def test_every_mode_resumes_exactly_and_equals_one_process(recipe, alone, tmp_path, monkeypatch):
    launch(straight_and_resumed, 2, recipe, tmp_path)
    for mode in MODES:
        assert_close(weights(tmp_path / f"{mode} resumed"), weights(tmp_path / mode), rtol=0, atol=0)

    monkeypatch.setattr(ff.training.report.results, "write", lambda *_: None)
    stages = Progress.load(tmp_path / "pipeline").trainer["stages"].tolist()
    changes = {"workers": 2, "mode": "pipeline", "stages": stages, "simulate": True}
    simulated = ff.training.train(recipe, tmp_path / "simulated", changes=changes).folder
    delta = ff.training.train(recipe, tmp_path / "delta alone", changes=DELTA).folder
    for mode, oracle in [("data", alone), ("shard", alone), ("pipeline", simulated), ("delta", delta)]:
        assert_close(weights(tmp_path / mode), weights(oracle), rtol=1e-4, atol=1e-5)
        assert_close(history(tmp_path / mode), history(oracle), rtol=1e-4, atol=1e-5)

    for mode in ("pipeline", "shard"):
        assert Progress.load(tmp_path / f"{mode} adamw").trainer["1.input_weight/step"] == 2

    for folder in (tmp_path / "shard", tmp_path / "data"):  # Their saves do not depend on the ranks.
        ff.training.train(recipe, folder, changes={"epochs": 3, "workers": 1}, resume=True)
    assert_close(weights(tmp_path / "shard"), weights(tmp_path / "data"), rtol=1e-4, atol=1e-5)


def test_one_option_starts_local_workers(recipe, alone, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(parallel, "_START_METHOD", "forkserver")
    assert main(["train", str(recipe), "--out", str(tmp_path), "--workers", "2"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("model: ") == printed.count("test accuracy") == 1
    assert_close(weights(tmp_path), weights(alone), rtol=1e-4, atol=1e-5)


def test_torchrun_starts_the_same_command(recipe, alone, tmp_path):
    # With a file for torchrun's rendezvous the only store is ours, which keeps to the loopback interface.
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/meeting"]
    train = ["-m", "fewfire", "train", recipe, "--out", tmp_path / "run", "--set", "mode=shard"]
    done = subprocess.run([*torchrun, *train], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("test accuracy") == 1
    assert "test_accuracy" in json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert_close(weights(tmp_path / "run"), weights(alone), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mode": "pipline"}, "did you mean 'pipeline'"),
        ({"workers": 0}, "parallel.workers to be a whole number"),
        ({"mode": "pipeline", "simulate": True, "workers": 4}, "needs as many layers"),
        ({"mode": "pipeline", "simulate": True, "workers": 2, "stages": [3]}, "a size for each of the 2"),
    ],
)
def test_a_bad_setting_is_named(recipe, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        ff.training.train(recipe, tmp_path / "run", changes=changes)
