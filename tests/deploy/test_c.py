import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from fewfire import nn
from fewfire.deploy import Stepped, Stream, to_c
from fewfire.deploy.c.network import _EXPRESSIONS
from fewfire.engine.tracing import graph
from tests.deploy import compiling, models

EXPORTS = [(name, 32) for name in models.BUILDERS] + [(name, 8) for name in ("maps", "delays", "plain")]
RUNNER = """
    if (argv[1][0] == 'a' + {k}) {{
        static {name}_state s;
        float x[{NAME}_INPUTS], y[{NAME}_OUTPUTS], size = sizeof s;
        memset(&s, 255, sizeof s);
        {name}_init(&s);
        while (fread(x, sizeof x, 1, stdin)) {{ {name}_step(&s, x, y); fwrite(y, sizeof y, 1, stdout); }}
        fwrite(&size, sizeof size, 1, stdout);
    }}
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """All the models in one program, which also shows that their names do not collide."""
    folder, names = tmp_path_factory.mktemp("c"), [f"{name}{bits}" for name, bits in EXPORTS]
    sizes = [to_c(models.case(name)[0], folder, f"{name}{bits}", bits) for name, bits in EXPORTS]
    head = "".join(f'#include "{name}.h"\n' for name in ["stdio", "string", *names])
    body = "".join(RUNNER.format(k=k, name=name, NAME=name.upper()) for k, name in enumerate(names))
    (folder / "run.c").write_text(f"{head}int main(int argc, char **argv) {{{body}return argc != 2; }}\n")
    program = compiling.build(folder, "run.c", *(f"{name}.c" for name in names))

    def run(name, bits, x):
        k = EXPORTS.index((name, bits))
        found = np.frombuffer(program(chr(ord("a") + k), given=x.tobytes()), np.float32)
        assert found[-1] == sizes[k].ram
        return found[:-1].reshape(len(x), -1)

    return run


@pytest.mark.parametrize("name", models.BUILDERS)
def test_the_c_gives_the_models_outputs(exported, name):
    _, x, expected = models.case(name)
    models.assert_equal(exported(name, 32, x), expected)


@pytest.mark.parametrize("name", ["maps", "delays", "plain"])
def test_the_weights_that_are_evaluated_are_those_that_are_exported(exported, name):
    model, x, _ = models.case(name)
    stepped, state, expected = Stepped(model, 8), None, []
    for frame in torch.from_numpy(x):
        y, state = stepped(frame[None, None], state)
        expected.append(y.flatten().numpy())
    models.assert_equal(exported(name, 8, x), np.array(expected))


def test_eight_bits_round_each_sources_weights_to_its_own_scale(exported):
    model, x, unrounded = copy.deepcopy(models.case("plain"))
    for rows in model[0].weight_ih_l0.data.T, model[0].weight_hh_l0.data.T, model[1].input_weight.data:
        scales = rows.abs().amax(1, keepdim=True) / 127
        rows.copy_((rows / scales).round() * scales)
    models.assert_equal(found := exported("plain", 8, x), models.outputs(model, x))
    assert 1e-4 < np.abs(found - unrounded).max() < 0.05


def test_the_sums_of_a_delta_layer_are_refreshed(exported):
    model, x, _ = models.case("plain")
    long = np.tile(x, (60, 1))
    long[0] = 1e9
    models.assert_equal(exported("plain", 32, long)[-24:], models.outputs(model, long[-240:])[-24:])


def test_nan_is_not_taken_for_silence(exported):
    model, x, _ = models.case("maps")
    expected = Stream(model).step(x[0] * np.nan)
    assert np.isnan(expected).any()
    np.testing.assert_array_equal(exported("maps", 32, x[:1] * np.nan)[0], expected)


def test_every_operation_of_a_traced_cell_can_be_written():
    operations = " ".join(re.findall(r"^(?:Floats|Masks): +(.*)", graph.__doc__, re.MULTILINE)).split()
    assert {*operations} == {*_EXPRESSIONS, "const", "load"}


def test_the_source_is_small_in_8_bits_and_needs_only_math(tmp_path):
    model = nn.Sequential(nn.DeltaGRU(16, 64), nn.Readout(64, 12, reduce="last"))
    whole, small = (to_c(model, tmp_path / str(bits), bits=bits) for bits in (32, 8))
    weights = (16 + 64) * 192 + 64 * 12
    assert whole.flash == 4 * (weights + 4 * 64) > 3 * small.flash and whole.operations == weights
    assert sorted(file.name for file in (tmp_path / "8").iterdir()) == ["model.c", "model.h"]
    text = "".join(file.read_text() for file in (tmp_path / "8").iterdir())
    assert set(re.findall("#include (.*)", text)) == {'"model.h"', "<math.h>"}
    assert not re.search(r"alloc|^static (?!const)[^(\n]*[=;]", text, re.MULTILINE)


@pytest.mark.parametrize("name", ["", "2x", "a b", "a\n", "../a", 'a"', "é", "main", "Math", "a" * 41, None])
def test_a_name_that_is_no_identifier_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="name"):
        to_c(models.case("plain")[0], tmp_path, name)
    assert not any(tmp_path.iterdir())


def test_nothing_is_overwritten_unasked_or_left_half_written(tmp_path, monkeypatch):
    model, write = models.case("plain")[0], Path.write_bytes
    (tmp_path / "model.c").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        to_c(model, tmp_path)
    with pytest.raises(NotADirectoryError, match="not a folder"):
        to_c(model, tmp_path / "model.c" / "below")
    with pytest.raises(ValueError, match="32 or 8"):
        to_c(model, tmp_path / "new", bits=16)

    def fill_the_disk(path, content):
        write(path, content[:9])
        if b"math.h" in content:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_the_disk)
        for folder in tmp_path, tmp_path / "new":
            with pytest.raises(OSError, match="No space left"):
                to_c(model, folder, overwrite=True)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"model.c": "mine"}
    to_c(model, tmp_path, overwrite=True)
    assert "model_step" in (tmp_path / "model.c").read_text()
