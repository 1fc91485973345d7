import json
import re

import pytest

from fewfire import interop
from fewfire.cli import main
from fewfire.training import assignment, build_model, load_run, train
from fewfire.training.report import page
from fewfire.training.runs.run import save_model
from tests.training import toy


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "render", lambda *_: "")
        return train(toy.recipe(toy.write(folder / "data"), epochs=2), folder / "run")


@pytest.fixture
def export(capsys, tmp_path):
    def run(folder, *arguments, fails=False):
        status = main(["export", str(folder), "--out", str(tmp_path / "out"), *map(str, arguments)])
        out, error = capsys.readouterr()
        assert status == int(fails), error
        return error if fails else out

    return run


def saved(folder, recipe):
    folder.mkdir(exist_ok=True)
    save_model(folder, recipe, build_model(recipe).state_dict())
    return folder


def test_c_is_sized_and_its_weights_are_tested(export, trained, tmp_path):
    out = export(trained.folder, "--bits", 8, "--name", "bugs")
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["bugs.c", "bugs.h", "main.c"]
    weights, samples = 20 * 16 + 16 * 3, trained.samples()
    assert f"flash: {weights + 4 * (20 + 16 + 3)} bytes" in out and f"{weights} multiply-adds" in out
    assert f"trained: test accuracy {trained.evaluate().accuracy:.2%}" in out
    assert f"exported, 8 bits: test accuracy {trained.evaluate().accuracy:.2%} on 12 samples" in out
    inputs = sum(int(x.to_dense().count_nonzero()) for x, _ in samples) * 16 / int(samples.lengths.sum())
    assert inputs <= int(re.search(r"(\d+) in a mean step", out)[1]) <= inputs + 16 * 3
    assert "--overwrite" in export(trained.folder, "--name", "bugs", fails=True)
    assert "test accuracy" not in export(trained.folder, "--name", "bugs", "--overwrite", "--no-eval")


def test_an_export_needs_no_data(export, trained, tmp_path):
    folder = saved(tmp_path / "run", trained.recipe.replace({"data.path": tmp_path / "gone"}))
    assert "no test data is at hand" in export(folder)
    assert "test accuracy" in export(folder, "--overwrite", "--data", trained.recipe.path)
    assert "the export is complete" in export(folder, "--overwrite", "--data", tmp_path / "gone", fails=True)


def test_onnx_carries_the_encoding(export, trained, tmp_path):
    onnx = pytest.importorskip("onnx")
    assert "are for --format c" in export(trained.folder, "--format", "onnx", "--bits", 8, fails=True)
    assert "name" in export(trained.folder, "--format", "onnx", "--name", "../up", fails=True)
    export(trained.folder, "--format", "onnx")
    [entry] = onnx.load(tmp_path / "out" / "model.onnx").metadata_props
    assert json.loads(entry.value)["classes"] == list(toy.FIRST)


LAYERS = [
    {"conv": 2, "pool": 2, "cell": "adlif"},
    {"units": 5, "delays": 3, "cap": 2, "reset": "subtract"},
]


CAMERA = {"data.sensor": [6, 6, 2]}


@pytest.mark.parametrize(
    "changes", [{}, {"model.cell": "delta-gru"}, {"model.layers": LAYERS}, {"model.layers": LAYERS} | CAMERA]
)
def test_nir_is_refused_with_the_very_keys_that_make_it_work(export, trained, tmp_path, changes):
    pytest.importorskip("nir")
    recipe = trained.recipe.replace(changes)
    error = export(saved(tmp_path / "run", recipe), "--format", "nir", fails=True)
    assert not (tmp_path / "out").exists()
    recipe = recipe.replace(dict(map(assignment, re.findall(r"--set (\S+)", error))))
    weights = build_model(recipe).state_dict()
    assert bool(recipe.train.round_delays) == ("model.layers" in changes)
    save_model(tmp_path / "run", recipe, {k: v.round() if "delay" in k else v for k, v in weights.items()})
    export(tmp_path / "run", "--format", "nir")
    back = interop.from_nir(tmp_path / "out" / "model.nir")
    assert back[-1].out_features == load_run(tmp_path / "run").model[-1].out_features
