import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fewfire as ff
from fewfire.training import RECIPES, Recipe, build_model
from fewfire.training.recipes.model_settings import CELLS, ModelSettings
from fewfire.training.recipes.toml import assignment
from tests.training import toy

TEXT = '[data]\nsource = "digits"  # größer\n\n[train]\nlearning_rate = 0.5\n'


def read(tmp_path, content):
    file = tmp_path / "recipe.toml"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return Recipe.read(file)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", RECIPES)
def test_built_in_recipes_survive_writing_and_build_a_model_that_gets_gradient(name, tmp_path):
    recipe = Recipe.read(name)
    assert read(tmp_path, recipe.to_toml()) == recipe
    classes = {} if recipe.task.reads == "numbers" else {"classes": ["a", "b"]}
    model = build_model(recipe.replace({**classes, "hidden": [8] * len(recipe.model.hidden)}))
    x, is_large = torch.rand(5, 2, recipe.data.inputs), recipe.data.inputs > 10_000
    with ff.backend("cpu" if is_large else "reference"):  # A small model is not worth compiling for.
        logits, _ = model(x < 0.01 if is_large else x)
    logits[:, 0].sum().backward()
    outputs = 4 if recipe.data.is_spotting else 2  # A spotter adds other words and silence.
    assert logits.shape == ((5, 2, outputs) if recipe.data.per_step else (2, outputs))
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cell", CELLS)
def test_one_setting_changes_the_cell(cell, tmp_path):
    for name in ("speech-commands", "fsdd"):
        recipe = Recipe.read(name).replace({"model.cell": cell})
        assert read(tmp_path, recipe.to_toml()) == recipe
        assert recipe.model.threshold == (0.1 if cell.startswith("delta") else 1.0)


def test_settings_reach_the_layers():
    changes = {"cell": "alif", "kappa": 0.5, "recurrent": True, "cap": 3, "dropout": 0.25, "readout": "max"}
    changes |= {"surrogate": "triangle", "surrogate_shape": [0.8], "cutoff": 0.1, "hidden": [7, 5]}
    first, second, readout = build_model(toy.recipe(classes=list(toy.FIRST), **changes))
    assert isinstance(second, ff.nn.ALIF)
    assert (first.kappa, first.cap, first.dropout, readout.reduce) == (0.5, 3, 0.25, "max")
    assert second.surrogate == ff.surrogate.Cutoff(ff.surrogate.Triangle(0.8), below=0.1)
    assert (second.input_weight.shape, second.recurrent_weight.shape) == ((7, 5), (5, 5))


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.rstrip(),
    ],
)
def test_files_as_editors_save_them(content, tmp_path):
    assert read(tmp_path, content) == read(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.replace("learning_rate", "lerning_rate"), "did you mean 'learning_rate'"),
        (TEXT.replace("learning_rate", "lr"), "did you mean 'learning_rate'"),
        (TEXT.replace("[train]", "[model]"), "did you mean 'train.learning_rate'"),
        (TEXT.replace("[train]", "[training]"), "did you mean 'train'"),
        (TEXT.replace("source", "sorce"), "did you mean 'source'"),
        (TEXT.replace("digits", "digit"), "did you mean 'digits'"),
        (TEXT + '[model]\ncell = "delta_lstm"', "did you mean 'delta-lstm'"),
        ("epochs = 3\n" + TEXT, r"belongs under \[train\]"),
        (TEXT.replace("0.5", "0,5"), "line 5.*with a point"),
        (TEXT.replace("0.5", "nan"), "learning_rate to be a number"),
        (TEXT.replace("0.5", '"0.5"'), "learning_rate to be a number"),
        (TEXT + "epochs = 2.5", "epochs to be a whole number"),
        (TEXT + "epochs = true", "epochs to be a whole number"),
        (TEXT + "anneal = True", "in lower case"),
        (TEXT + 'memory = "lots"', "train.memory"),
        (TEXT.replace('"digits"', "\u201cdigits\u201d"), "straight quotes"),
        (TEXT.replace('"digits"', "digits"), "text in quotes"),
        (TEXT.replace("[data]", '[data]\npath = "C:\\Users\\me"'), "single quotes"),
        (TEXT.replace("[data]", '[data]\npath = "data\\new"'), "single quotes"),
        (b"\0\1\2\0\0\0\xff" * 9, "is not text"),
        ("version = 2\n" + TEXT, "version 2"),
        ("", "with a source"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * 2**21, "larger than the limit"),
    ],
    ids=lambda value: "" if len(value) > 40 else value,
)
def test_mistakes_name_the_file_and_the_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=rf"recipe\.toml: .*{message}"):
        read(tmp_path, content)


def test_a_recipe_in_the_windows_code_page_is_read_with_a_warning(tmp_path):
    text = TEXT.replace("[data]", '[data]\nclasses = ["café", "thé"]')
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        assert read(tmp_path, text.encode("cp1252")).data.classes == ("café", "thé")


def test_settings_take_their_declared_types():
    model = ModelSettings("lif", np.int64(8), beta=np.float32(0.5), threshold=2, tau_u=[1, 2])
    assert repr((model.hidden, model.beta, model.threshold, model.tau_u)) == "((8,), 0.5, 2.0, (1.0, 2.0))"
    assert ff.data.Settings.of("digits", classes=[7, "one"]).classes == ("7", "one")
    with pytest.raises(ValueError, match=r"^expected each of model.hidden to be a whole number .*, got 0$"):
        ModelSettings(hidden=[8, 0])
    with pytest.raises(ValueError, match="at most 64 items, got 65"):
        ModelSettings(hidden=[8] * 65)


def test_a_key_that_the_cell_ignores_is_reported():
    with pytest.warns(UserWarning, match="'lstm' has no use for model.beta, train.rate_penalty"):
        recipe = toy.recipe(cell="lstm", beta=0.5, rate_penalty=1)
    assert recipe == toy.recipe(cell="lstm")


def test_a_path_is_relative_to_the_file(tmp_path):
    assert read(tmp_path, TEXT.replace("[data]", '[data]\npath = "clips"')).path == str(tmp_path / "clips")


def test_an_absurd_model_is_refused_before_it_is_allocated():
    with pytest.raises(ValueError, match="over the limit"):
        build_model(toy.recipe(classes=["a", "b"], hidden=[10**6, 10**6]))


@given(st.lists(st.text(min_size=1), unique=True, max_size=3))
def test_any_class_name_stays_text(names):
    recipe = toy.recipe(classes=names)
    assert Recipe.from_dict(tomllib.loads(recipe.to_toml())) == recipe


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        (".5", 0.5),
        ("True", True),
        ("delta-gru", "delta-gru"),
        ("256MB", "256MB"),
        ("[64, 32]", [64, 32]),
        ("[yes,no]", ["yes", "no"]),
        ("[true, left]", ["true", "left"]),
        ("a=b", "a=b"),
    ],
)
def test_values_on_a_command_line(text, value):
    assert assignment(f"key={text}") == ("key", value)


def test_the_docs_list_every_recipe():
    page = (Path(__file__).parents[3] / "docs/reference/built-in-recipes.md").read_text("utf-8")
    assert sorted(re.findall(r"^\| `([\w-]+)` \|", page, re.MULTILINE)) == list(RECIPES)
