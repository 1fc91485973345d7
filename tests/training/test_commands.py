import json
import shutil

import numpy as np
import pytest
import soundfile
import torch

from fewfire.training import RECIPES, Recipe, load_run
from tests.training import toy

SLOW = ("--backend", "reference")


def test_train_never_reuses_a_folder_and_resume_remembers_the_changes(fewfire, folder, tmp_path):
    toy.recipe().write(tmp_path / "toy.toml")
    command = ("train", "toy.toml", "--data", folder, "--epochs", 2, "--set", "model.hidden=[12]")
    assert "20-12-3 lif" in fewfire(*command)
    assert "test accuracy" in fewfire(*command).splitlines()[-2]
    files = {"model.safetensors", "resume.safetensors", "recipe.toml", "metrics.json", "report.html"}
    assert toy.contents(tmp_path / "runs" / "toy").keys() == files
    assert "resuming after epoch 2 in runs/toy-2" in fewfire("train", "toy.toml", "--resume", "--epochs", 3)


def test_the_recipe_in_a_run_repeats_it(fewfire, trained, tmp_path):
    fewfire("train", trained.folder / "recipe.toml", "--out", "again")
    assert (
        toy.contents(tmp_path / "again")["model.safetensors"]
        == toy.contents(trained.folder)["model.safetensors"]
    )


def test_eval_prints_the_test_accuracy_first(fewfire, trained, folder, tmp_path):
    accuracy = trained.metrics["test_accuracy"]
    assert fewfire("eval", trained.folder, *SLOW).startswith(f"test accuracy {accuracy:.2%} on 12 samples")
    moved = shutil.copytree(folder, tmp_path / "moved")
    (moved / "test" / "ant" / "0.npz").unlink()
    result = json.loads(fewfire("eval", trained.folder, "--data", moved, "--json", *SLOW))
    assert next(iter(result)) == "test_accuracy"
    assert (result["samples"], result["classes"]) == (11, list(toy.FIRST))


def test_eval_on_new_recordings_of_some_classes(fewfire, trained, tmp_path):
    toy.write_class(tmp_path / "new" / "cat", 2, 3, seed=9)
    command = ("eval", trained.folder, "--data", "new", "--split", "all", "--json", *SLOW)
    assert json.loads(fewfire(*command))["confusion"] == [[0, 0, 0], [0, 0, 0], [0, 0, 3]]
    toy.write_class(tmp_path / "new" / "dog", 3, 1)
    assert "'dog', which the run does not know" in fewfire(*command, fails=True)


def test_predict_agrees_with_evaluation(fewfire, trained, folder):
    samples = trained.samples()
    files = [folder / name for name in samples.names]
    results = json.loads(fewfire("predict", trained.folder, *files, "--json", *SLOW))
    own = torch.tensor([r["probabilities"][file.parent.name] for r, file in zip(results, files, strict=True)])
    assert -own.log().mean() == pytest.approx(trained.metrics["test_loss"], rel=1e-4)
    assert fewfire("predict", trained.folder, files[0], *SLOW).split("\t")[:2] == [str(files[0]), "ant"]


def test_from_a_folder_of_audio_to_a_new_class(fewfire, tmp_path):
    for top, name, pitch in [("my clips", "low", 300), ("my clips", "high", 2500), ("more", "middle", 1000)]:
        (tmp_path / top / name).mkdir(parents=True)
        for index in range(10):
            wave = np.sin(np.arange(800 + 40 * index) * 2 * np.pi * (pitch + 5 * index) / 8000)
            soundfile.write(tmp_path / top / name / f"{index}.wav", wave / 2, 8000)
    assert "fewfire train 'my clips.toml'" in fewfire("recipe", "my clips", "--set", "hidden=16")
    text = (tmp_path / "my clips.toml").read_text()
    assert 'path = "my clips"' in text
    assert all("#" in line for line in text.splitlines()[1:] if "=" in line)
    assert "already exists" in fewfire("recipe", "my clips", fails=True)
    fewfire("train", "my clips.toml", "--out", "run", "--epochs", 12, "--set", "backend=reference")
    fewfire("teach", "run", "more", "--epochs", 2, "--batch-size", 4, *SLOW)
    assert load_run("run-taught").classes == ("high", "low", "middle")
    assert "\tmiddle\t" in fewfire("predict", "run-taught", "more/middle/0.wav", *SLOW)


def test_a_recipe_for_events_needs_their_time_unit(fewfire, folder):
    assert "unit" in fewfire("recipe", folder, "--out", "mine.toml", fails=True)
    fewfire("recipe", folder, "--out", "mine.toml", "--time-unit", "ms")
    recipe = Recipe.read("mine.toml")
    assert (recipe.path, recipe.data.sensor, recipe.data.time_unit) == (str(folder), (toy.CHANNELS,), "ms")


def test_built_in_recipes_are_listed_and_copied(fewfire):
    assert [line.split()[0] for line in fewfire("recipe").splitlines()] == list(RECIPES)
    fewfire("recipe", "fsdd")
    assert Recipe.read("fsdd.toml") == Recipe.read("fsdd")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train digit", "did you mean 'digits'"),
        ("train .", "is a folder"),
        ("train digits --set epoch=3", "did you mean 'epochs'"),
        ("train digits --set epochs", "KEY=VALUE"),
        ("train digits --set data.bands=3", "does not apply"),
        ("train digits --set train.hidden=3", "did you mean 'model.hidden'"),
        ("train digits --epochs 0", "train.epochs"),
        ("train digits --device cuda:99", "cannot use the device"),
        ("train digits --device gpu", "cannot use the device"),
        ("train fsdd --data nowhere", "nowhere"),
        ("train digits --set backend=triton", "needs a cuda device"),
        ("train digits --set hidden=16,16", "write a list"),
        ("train digits --out=", "an empty one"),
        ("train list.csv", "fewfire recipe"),
        ("eval nowhere", "no trained run in nowhere"),
        ("recipe some/where", "some/where"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(arguments, message, fewfire, tmp_path):
    assert message in fewfire(*arguments.split(), fails=True)
    assert not list(tmp_path.iterdir())
