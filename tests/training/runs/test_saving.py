import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fewfire.training import Recipe, load_run, teach, train
from fewfire.training.runs import folders, storage
from tests.training import toy

SAVED = Path(__file__).with_name("version1")
NOISY = {"dropout": 0.2, "cap": 6, "cutoff": 0.3, "learn": True, "drop": 0.2, "stretch": 0.2}


def weights(folder):
    """The model's file, and the last weights and the optimiser's state."""
    tensors, _ = storage.load(folder / "resume.safetensors", "resume")
    return (folder / "model.safetensors").read_bytes(), safetensors.torch.save(tensors)


def fail_at(patch, name, call, error):
    real, calls = getattr(os, name), itertools.count()

    def failing(*arguments):
        if next(calls) == call:
            raise error
        return real(*arguments)

    patch.setattr(os, name, failing)


@pytest.mark.parametrize("changes", [NOISY, {"cell": "delta-lstm", "optimizer": "sgd", "dropout": 0.2}])
def test_a_run_stopped_before_any_write_resumes_bit_for_bit(changes, folder, tmp_path):
    recipe = toy.recipe(folder, epochs=2, **changes)
    train(recipe, tmp_path / "straight")
    for write in itertools.count():
        out = tmp_path / str(write)
        with pytest.MonkeyPatch.context() as patch:
            fail_at(patch, "replace", write, KeyboardInterrupt)
            try:
                train(recipe, out)
                break
            except KeyboardInterrupt:
                pass
        train(recipe, out, resume=True)
        assert weights(out) == weights(tmp_path / "straight")
    assert write >= 8


def test_a_killed_process_resumes_bit_for_bit(folder, tmp_path):
    toy.recipe(folder, dropout=0.2, epochs=25).write(file := tmp_path / "toy.toml")
    command = [sys.executable, "-m", "fewfire", "train", file, "--out", tmp_path / "killed"]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert any(line.startswith("epoch  2/") for line in process.stdout)
        finally:
            process.kill()
    assert not (tmp_path / "killed" / "metrics.json").exists()
    lines = []
    train(file, tmp_path / "killed", resume=True, log=lines.append)
    train(file, tmp_path / "straight")
    assert "resuming after epoch" in lines[1]
    assert weights(tmp_path / "killed") == weights(tmp_path / "straight")


def test_an_epoch_is_logged_once_it_is_saved_however_slow_the_disk(folder, tmp_path, monkeypatch):
    recipe, save, seen = toy.recipe(folder), storage.save, []
    train(recipe, tmp_path / "straight")

    def slowly(*arguments):
        time.sleep(0.2)  # Meanwhile the next epoch changes the weights and the optimiser's state.
        save(*arguments)

    def log(line):
        if line.startswith("epoch"):
            seen.append(
                (storage.load(tmp_path / "slow/resume.safetensors", "resume"), threading.current_thread())
            )

    monkeypatch.setattr(storage, "save", slowly)
    train(recipe, tmp_path / "slow", log=log)
    for epoch, ((tensors, info), thread) in enumerate(seen, 1):
        assert (len(info["history"]), tensors["trainer/0.input_weight/step"]) == (epoch, 3 * epoch)
        assert thread is threading.main_thread()
    assert len(seen) == 3 and weights(tmp_path / "slow") == weights(tmp_path / "straight")


def test_a_full_disk_leaves_the_last_good_save(trained, tmp_path):
    out = shutil.copytree(trained.folder, tmp_path / "run")
    before = weights(out)
    with pytest.MonkeyPatch.context() as patch:
        fail_at(patch, "fsync", 4, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))  # The sixth epoch's.
        with pytest.raises(OSError, match=r"resume\.safetensors: No space left"):
            train(trained.recipe, out, changes={"epochs": 6}, resume=True)
    assert weights(out) == before
    assert not list(out.glob(".*.partial"))
    assert train(trained.recipe, out, changes={"epochs": 6}, resume=True).metrics["epochs"] == 6


def test_nothing_is_overwritten(trained, tmp_path):
    before = toy.contents(trained.folder)
    with pytest.raises(FileExistsError, match="--resume"):
        train(trained.recipe, trained.folder)
    assert toy.contents(trained.folder) == before
    (tmp_path / "model.safetensors").write_text("somebody's")
    with pytest.raises(FileExistsError, match=r"model\.safetensors"):
        train(trained.recipe, tmp_path, resume=True)
    with pytest.raises(NotADirectoryError):
        train(trained.recipe, tmp_path / "model.safetensors" / "run")
    assert toy.contents(tmp_path) == {"model.safetensors": b"somebody's"}


def test_a_run_in_progress_is_not_resumed_twice(trained):
    with folders.claimed(trained.folder), pytest.raises(BlockingIOError, match="another process"):
        train(trained.recipe, trained.folder, resume=True)


def test_resuming_refuses_another_recipe_or_other_data(trained, folder, tmp_path):
    out, moved = (
        shutil.copytree(trained.folder, tmp_path / "run"),
        shutil.copytree(folder, tmp_path / "moved"),
    )
    with pytest.raises(ValueError, match=r"train.batch_size = 4: the run has 8"):
        train(trained.recipe, out, changes={"batch_size": 4}, resume=True)
    with pytest.raises(ValueError, match="the run has 5"):
        train(trained.recipe, out, changes={"epochs": 2}, resume=True)
    train(out / "recipe.toml", out, changes={"path": moved}, resume=True)
    (moved / "train" / "ant" / "0.npz").unlink()
    with pytest.raises(ValueError, match="not those that the run began with"):
        train(trained.recipe, out, resume=True)


def test_a_diverging_run_stops_and_keeps_finite_weights(folder, tmp_path):
    changes = {"cell": "gru", "optimizer": "sgd", "learning_rate": 1e6, "weight_decay": 100, "epochs": 9}
    with pytest.raises(FloatingPointError, match=r"stopped in epoch \d.* layer \d"):
        train(toy.recipe(folder, **changes), tmp_path)
    tensors, _ = storage.load(tmp_path / "resume.safetensors", "resume")
    assert all(tensor.isfinite().all() for tensor in storage.unpack(tensors, "weights").values())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b[:-1] + bytes([b[-1] ^ 1]), "checksum"),
        (lambda b: b.replace(b"ant", b"elk"), "checksum"),
        (lambda b: b[:-4], "damaged"),
        (lambda b: b"", "damaged"),
        (lambda b: b.replace(b'\\"version\\": 1', b'\\"version\\": 2', 1), "version 2"),
        (lambda b: safetensors.torch.save({"weight": torch.zeros(1)}), "not a model file"),
    ],
)
def test_a_damaged_model_is_refused(damage, message, trained, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(damage((trained.folder / "model.safetensors").read_bytes()))
    with pytest.raises(ValueError, match=rf"model\.safetensors .*{message}"):
        load_run(tmp_path)


def test_the_model_file_is_a_plain_state_dict(trained):
    tensors = safetensors.torch.load_file(trained.folder / "model.safetensors")
    torch.testing.assert_close(tensors, dict(trained.model.state_dict()), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:the run had")
def test_runs_of_version_1_still_load_resume_and_learn(folder, tmp_path):
    old = shutil.copytree(SAVED, tmp_path / "old")
    run = load_run(old / "trained", backend="reference")
    recorded = json.loads((old / "trained" / "metrics.json").read_text())
    assert run.evaluate(run.samples("test", folder)).loss == pytest.approx(recorded["test_loss"], rel=1e-4)
    recipe = Recipe.read(old / "trained" / "recipe.toml")
    resumed = train(recipe, old / "trained", changes={"path": folder, "epochs": 6}, resume=True)
    assert resumed.metrics["history"][:-1] == recorded["history"]
    toy.write_class(tmp_path / "new" / "eel", 4, 5)
    taught = load_run(old / "taught", backend="reference")
    assert teach(taught, tmp_path / "new", changes={"path": folder, "epochs": 1}).classes == toy.CLASSES
