"""`fewfire hardware replay`, on a small run."""

import json

import pytest
import torch

import fewfire as ff
from fewfire.cli import main
from fewfire.training.runs.run import save_model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Untrained, which a replay cannot tell."""
    changes = {"model.cell": "delta-gru", "model.hidden": [8, 6], "data.resize": [2, 2]}
    recipe = ff.training.Recipe.read("digits").replace(changes | {"data.classes": ["0", "1"]})
    folder = tmp_path_factory.mktemp("run")
    torch.manual_seed(0)
    save_model(folder, recipe, ff.training.build_model(recipe).state_dict())
    return str(folder)


def replay(capsys, *arguments):
    capsys.readouterr()
    status = main(["hardware", "replay", *arguments])
    return status, *capsys.readouterr()


def test_the_figures_answer_to_the_options(run, capsys):
    def figures(*options):
        return json.loads(replay(capsys, run, "--json", "--samples=5", "--batch-size=3", *options)[1])

    usual, slow, narrow = figures(), figures("--latency=200"), figures("--lanes=8")
    assert usual["samples"] == 5
    assert usual["dense"]["words_read"] == 5 * 2 * 2 * ((30 * (8 + 8) + 1) + (30 * (8 + 6) + 1))
    assert usual["sparse"]["cycles"] < usual["dense"]["cycles"]
    assert len(usual["product_error"]) == 2 and max(usual["product_error"]) < 1e-3
    assert slow["sparse"]["cycles"] > usual["sparse"]["cycles"]
    assert slow["sparse"]["words"] == usual["sparse"]["words"] < narrow["sparse"]["words"]

    status, table, _ = replay(capsys, run, "--samples=5", "--batch-size=3")
    assert status == 0
    assert f"{usual['dense']['cycles'] / usual['sparse']['cycles']:.2f}x" in table
    assert "gate arithmetic" in table and "weight update" in table


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--samples=0", "--samples must be at least 1"),
        ("--batch-size=-1", "--batch-size must be at least 1"),
        ("--stall=20", "stall must be a probability"),
        ("--simulate", "needs Verilator"),
    ],
)
def test_a_mistake_is_one_line(run, capsys, monkeypatch, option, message):
    monkeypatch.setenv("PATH", "")
    status, printed, error = replay(capsys, run, "--samples=1", option)
    assert (status, printed, error.count("\n")) == (1, "", 1)
    assert message in error
