import runpy
from pathlib import Path

import pytest
import torch

from fewfire.training import load_run, train
from fewfire.training.report import page
from tests.training import toy


def test_a_callback_sees_each_saved_epoch_and_can_stop_the_run(folder, tmp_path):
    seen = []

    def callback(entry):
        seen.append(entry)
        load_run(tmp_path / "stopped")
        return entry["epoch"] == 2

    stopped = train(toy.recipe(folder), tmp_path / "stopped", callback=callback)
    assert stopped.metrics["history"] == seen and len(seen) == 2 and stopped.metrics["test_accuracy"] > 0
    resumed, straight = (
        train(toy.recipe(folder), tmp_path / name, resume=True) for name in ("stopped", "straight")
    )
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="a callback cannot reach"):
        train(toy.recipe(folder, workers=2), tmp_path / "ranks", callback=callback)


def test_patience_stops_a_run_and_it_stays_stopped(folder, tmp_path):
    recipe = toy.recipe(folder, epochs=9, learning_rate=0, patience=2)
    assert [train(recipe, tmp_path, resume=True).metrics["epochs"] for _ in range(2)] == [3, 3]
    assert train(recipe, tmp_path, resume=True, changes={"patience": 3}).metrics["epochs"] == 4


def test_tensorboard_shows_each_epoch_once_after_a_resume(folder, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(toy.recipe(folder, epochs=1, tensorboard=True), tmp_path)
    run = train(toy.recipe(folder, epochs=2, tensorboard=True), tmp_path, resume=True)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    expected = [(entry["epoch"], pytest.approx(entry["validation_loss"])) for entry in run.metrics["history"]]
    assert [(each.step, each.value) for each in logged.Scalars("loss/validation")] == expected
    assert "firing_rates/0" in logged.Tags()["scalars"]


def test_the_optuna_example_prunes_trials_and_keeps_the_best(folder, tmp_path, monkeypatch):
    pytest.importorskip("optuna")
    monkeypatch.setattr(page, "render", lambda *_: "")
    search = runpy.run_path(str(Path(__file__).parents[3] / "examples/optuna_search.py"))["search"]
    study = search(toy.recipe(folder, epochs=2), tmp_path, trials=6)
    pruned = [tmp_path / f"trial-{trial.number}" for trial in study.trials if trial.state.name == "PRUNED"]
    assert pruned and not any((each / "metrics.json").exists() for each in pruned)
    assert (
        load_run(tmp_path / f"trial-{study.best_trial.number}").metrics["validation_loss"] == study.best_value
    )
