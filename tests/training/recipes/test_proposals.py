"""Which network `fewfire recipe` proposes, and that it learns."""

import numpy as np
import pytest

from fewfire.training import Recipe, propose_recipe, train
from tests.data import writers


def tones(folder, seconds):
    for name, pitch in {"low": 300, "high": 2500}.items():
        for k in range(10):
            writers.write_tone(folder / name / f"{k}.wav", pitch + 5 * k, 8000, seconds + k / 100)
    return folder


def films(folder, side):
    for half, name in enumerate(["left", "right"]):
        (folder / name).mkdir()
        for k in range(10):
            events = writers.random_events(seed=10 * half + k, count=600, side=side)
            x = events["x"] // 2 + half * (side // 2)
            np.savez(folder / name / f"{k}.npz", t=events["t"], x=x, y=events["y"], p=events["p"])
    return folder


def learnt(recipe, folder):
    run = train(recipe, folder, changes={"epochs": 12, "batch_size": 8, "backend": "reference"})
    return run.metrics["test_accuracy"] == 1


def test_words_get_delays_unless_the_user_has_chosen_otherwise(tmp_path):
    clips = tones(tmp_path / "clips", 0.3)
    recipe = propose_recipe(clips, {"trim": 30})
    assert recipe.model == Recipe.read("fsdd-speakers").model
    assert (recipe.data.frames, recipe.data.trim, recipe.data.pause) == (12, 30, 0)
    assert learnt(recipe, tmp_path / "run")
    for chosen in ({"cell": "delta-gru"}, {"hidden": [16]}, {"steps": 40}):
        recipe = propose_recipe(clips, chosen)
        assert not (recipe.model.has_delays or recipe.data.frames or recipe.data.trim)


def test_long_clips_keep_their_steps(tmp_path):
    recipe = propose_recipe(tones(tmp_path, 2))
    assert (recipe.model.cell, recipe.data.frames) == ("delta-lstm", 0)


@pytest.mark.parametrize(("side", "like"), [(8, "nmnist"), (24, "nmnist-conv")])
def test_a_camera_gets_convolutions_if_its_picture_is_large_enough(side, like, tmp_path):
    (folder := tmp_path / "films").mkdir()
    recipe, built_in = propose_recipe(films(folder, side), {"time_unit": "us"}), Recipe.read(like)
    assert (recipe.model, recipe.data.frames) == (built_in.model, built_in.data.frames)
    if recipe.data.frames:
        assert recipe.data.dt * recipe.data.frames == pytest.approx(0.1, rel=0.1)
        assert learnt(recipe, tmp_path / "run")
