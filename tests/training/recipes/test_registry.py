"""Cells, connections and tasks of a user's own, in recipes, runs and other processes."""

import functools
import linecache
import pickle
import sys
import warnings
from pathlib import Path

import pytest
import torch

import fewfire as ff
from fewfire.cli import _parser
from fewfire.training import Recipe, build_model, import_code, load_run, parallel, register_cell, sweep, train
from fewfire.training.recipes import imports, registry
from fewfire.training.runs import code
from fewfire.training.sweeps import workers
from tests.distributed import cases  # noqa: F401  Workers are then forked from a server that has torch.
from tests.training import toy

OWN = '''
import dataclasses, math, torch
import fewfire as ff
from fewfire.cells import Cell, Step, fire

LEAK = 0.25

def leaky(u, beta):
    return beta * u - LEAK * u.relu()

def step(state, currents, p):
    u = leaky(state.u, p.beta) + currents.total() + p.sigma * torch.randn_like(state.u)
    spike = fire(u - 1, p.surrogate)
    return Step({"u": u - spike.value.detach()}, spike)

def mine(inputs, units, *, beta=1.125, sigma=0.125, shape=None, **options):
    """A noisy neuron."""
    return ff.nn.Layer(
        Cell(step, ("u",)), inputs, units, beta=beta, sigma=sigma, surrogate=ff.surrogate.Boxcar(), **options
    )

@dataclasses.dataclass(frozen=True)
class LowRank(ff.connections.Connection):
    rank: int = 1

    def parameters(self, width):
        return {"weight": (self.rank, width), "basis": (self.sources, self.rank)}

    def initialise(self, parameters, width):
        parameters["basis"].normal_()

    def currents(self, x, parameters, state, lengths):
        return x.to_dense() @ parameters["basis"] @ parameters["weight"], state

    def fan_out(self, width):
        return self.rank

@dataclasses.dataclass(frozen=True)
class Scaled(ff.tasks.Classify):
    gain: float = 1.0

    def loss(self, outputs, targets):
        return super().loss(self.gain * outputs, targets)

ff.training.register_cell("mine", mine)
ff.training.register_connection("low-rank", lambda shape, rank=4: LowRank(math.prod(shape), rank))
ff.training.register_task("scaled", Scaled)
'''
ALL = {"cell": "mine", "connection": "low-rank", "rank": 6, "kind": "scaled", "task.gain": 2}


def forget():
    for table in registry.REGISTRIES.values():
        for name in table.keys() - table.built_in:
            del table[name]
    for name in [name for name in sys.modules if name.startswith(("fewfire_import_", "my_cells"))]:
        del sys.modules[name]
    imports._imported.clear()
    linecache.clearcache()
    code._text.cache_clear()


@pytest.fixture(autouse=True)
def _clean(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Edits within a second would not be noticed.
    yield
    forget()


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "my_cells.py").write_text(OWN)
    return file


@pytest.fixture
def own(file):
    import_code(str(file))


def model_of(recipe):
    assert Recipe.from_dict(recipe.to_dict()) == recipe
    return build_model(recipe.replace({"classes": ["a", "b"]}))


def test_a_factorys_keywords_are_keys_with_its_own_defaults(own, tmp_path):
    recipe = toy.recipe(cell="mine", recurrent=True, dropout=0.1, surrogate="atan", shape=[1, "a"])
    layer = model_of(recipe)[0]
    assert (layer.beta, layer.sigma, layer.dropout) == (1.125, 0.125, 0.1)
    assert layer.recurrent_weight is not None and layer.surrogate == ff.surrogate.ATan()
    recipe.write(tmp_path / "recipe.toml")
    assert Recipe.read(tmp_path / "recipe.toml") == recipe and "beta = 1.125" in recipe.to_toml()
    assert model_of(recipe.replace({"beta": 2}))[0].beta == 2  # The range of lif's beta does not bind it.
    assert model_of(recipe.replace({"cell": "lif"}))[0].beta == 0.9
    assert model_of(toy.recipe(beta=0.9).replace({"epochs": 1}).replace({"cell": "mine"}))[0].beta == 0.9
    with pytest.raises(ValueError, match=r"unknown recipe key 'sigmo'; did you mean 'sigma'\?"):
        recipe.replace({"sigmo": 1})
    for wrong in ("high", True, float("nan"), [1], {"a": 1}):
        with pytest.raises(ValueError, match=r"expected model\.sigma to be a finite number"):
            recipe.replace({"sigma": wrong})
    with pytest.warns(UserWarning, match=r"the cell 'mine' has no use for model\.threshold"):
        recipe.replace({"threshold": 2})
    with pytest.warns(UserWarning, match=r"the cell 'lif' has no use for model\.sigma"):
        toy.recipe(sigma=1)


def test_among_other_layers(own):
    layers = [
        {"conv": {"channels": 2}, "cell": "mine", "sigma": 0.5, "norm": "batch"},
        {"units": 5, "cell": "mine", "recurrent_connection": "low-rank", "rank": 2},
        {"units": 4, "connection": "delays", "longest": 3},
    ]
    recipe = toy.recipe(layers=layers)
    first, second, third, _ = model_of(recipe)
    assert (first.sigma, second.sigma, second.beta, third.beta) == (0.5, 0.125, 1.125, 0.9)
    assert second.recurrent_basis.shape == (5, 2) and third.input_connection.longest == 3
    assert recipe.model.has_delays
    changed = model_of(recipe.replace({"beta": 0.5, "layers.1.sigma": 0}))
    assert [layer.beta for layer in changed[:3]] == [0.5] * 3 and changed[1].sigma == 0
    with pytest.raises(ValueError, match=r"model\.layers\.2: the cell 'lif' has no use for sigma"):
        recipe.replace({"layers.2.sigma": 1})
    with pytest.raises(ValueError, match="expected delays or the connection 'low-rank', not both"):
        model_of(toy.recipe(connection="low-rank", delays=2))


def test_time_constants_and_both_directions_in_a_recipe(folder, tmp_path, reports):
    layers = [{"conv": 2, "pool": 2}, {"units": 8, "parametric": True}]
    recipe = toy.recipe(folder, layers=layers, bidirectional=True, tau=4, rate_penalty=0.1, epochs=1)
    model = train(recipe, tmp_path / "run").model
    assert (model[0].tau, model[2].in_features, model[3].in_features) == (4, 36, 16)
    assert model[2].reverse.tau().shape == () and model[2].reverse.tau() != 4
    with pytest.raises(ValueError, match=r"bidirectional layer .* does not combine with train\.memory"):
        train(recipe, tmp_path / "other", changes={"memory": "1GB"})


def test_mistakes_in_a_factory_are_named():
    register_cell("bare", lambda inputs, units, recurrent=True: ff.nn.LIF(inputs, units, recurrent=recurrent))
    layer = model_of(toy.recipe(cell="bare", dropout=0.25, rate_penalty=1))[0]
    assert layer.recurrent_weight is not None and layer.dropout == 0.25 and layer.track_activity
    register_cell("both", lambda inputs, units: ff.nn.LIF(inputs, units, bidirectional=True))
    register_cell("plain", lambda inputs, units, size: torch.nn.Linear(inputs, size))
    for changes, message in [
        ({"cell": "bare", "bias": True}, "asks for bias, which the factory of 'bare' does not give"),
        ({"cell": "both"}, "with 16 outputs, got one with 32"),
        ({"cell": "plain"}, r"'plain' needs model\.size"),
        ({"cell": "plain", "size": 3}, r"to give a fewfire\.nn\.Layer, got Linear"),
    ]:
        with pytest.raises(ValueError, match=message):
            model_of(toy.recipe(**changes))
    for name, factory, error, message in [
        ("lif", ff.nn.LIF, ValueError, "is built in"),
        ("a b", ff.nn.LIF, ValueError, "letters, digits and hyphens"),
        ("x", ff.cells.spiking.LIF.state, TypeError, "a function or a class"),
        ("x", lambda units: None, TypeError, r"a factory of \(inputs, units, \.\.\.\)"),
        ("x", lambda inputs, units, pool=2: None, ValueError, "'pool' has another meaning"),
    ]:
        with pytest.raises(error, match=message):
            register_cell(name, factory)


def test_a_built_in_layer_registers_as_any_other():
    register_cell("again", functools.partial(ff.nn.CubaLIF, alpha=0.5))
    models = []
    for changes in ({"cell": "again"}, {"cell": "cuba-lif", "alpha": 0.5}):
        torch.manual_seed(0)
        models.append(model_of(toy.recipe(**changes, reset="zero", tau=5, learn=True)))
    torch.testing.assert_close(*(model.state_dict() for model in models))


def interrupt(entry):
    raise KeyboardInterrupt


def test_a_run_resumes_and_serves_every_command_and_imports_nothing_itself(fewfire, folder, file, own):
    recipe = toy.recipe(folder, **ALL)
    whole = train(recipe, "whole")
    assert whole.task.gain == 2 and whole.model[0].input_basis.shape == (20, 6)
    with pytest.raises(KeyboardInterrupt):
        train(recipe, "cut", callback=interrupt)
    recipe.write("own.toml")
    forget()

    for command in (["eval", "whole"], ["train", "own.toml", "--out", "cut", "--resume"]):
        said = fewfire(*command, fails=True)
        assert "unknown model.cell 'mine'" in said and "--import" in said and "register_cell('mine'" in said
    with warnings.catch_warnings(action="error", category=UserWarning):
        fewfire("train", "own.toml", "--out", "cut", "--resume", "--import", "my_cells")
        assert Path("cut/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
        assert load_run("cut", backend="reference").evaluate().loss == whole.metrics["test_loss"]
    forget()
    predict = ["predict", "whole", folder / "test/bee/0.npz", "--backend", "reference", "--import", file]
    assert fewfire(*predict) == fewfire(*predict)


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("LEAK = 0.25", "LEAK = 0.5", "cell 'mine'"),
        ("u.relu()", "u.abs()", "cell 'mine'"),
        ("return self.rank", "return 2 * self.rank", "connection 'low-rank'"),
        ("self.gain * outputs", "outputs / self.gain", "task 'scaled'"),
        ('    """A noisy neuron."""', '    # A comment.\n    """Other words."""', None),
        ("def leaky(u, beta):", "def unused(): pass\n\n\ndef leaky(\n    u,\n    beta,\n):", None),
    ],
)
def test_only_a_change_to_the_code_that_runs_counts(file, own, old, new, changed):
    before = code.hashes(toy.recipe(**ALL))
    forget()
    assert old in OWN and file.write_text(OWN.replace(old, new))
    import_code(str(file))
    after = code.hashes(toy.recipe(**ALL))
    assert [what for what in after if after[what] != before[what]] == [changed] * bool(changed)


def test_workers_know_the_names_and_a_change_is_told(folder, file, own, tmp_path, monkeypatch):
    for module in (workers, parallel):
        monkeypatch.setattr(module, "_START_METHOD", "forkserver")
    register_cell("again", functools.partial(ff.nn.LIF, beta=0.5))  # No import brings this one.
    recipe = toy.recipe(folder, epochs=1, kind="scaled")
    with pytest.warns(UserWarning, match=r"'again' has no use for model\.sigma"):
        swept = sweep(recipe, {"cell": ["mine", "again"]}, tmp_path / "grid", changes={"sigma": 0.5}, jobs=1)
    run = tmp_path / "grid/cell=mine/seed-0"
    assert not swept.failed and load_run(run).model[0].sigma == 0.5
    assert train(recipe, tmp_path / "ranks", changes=ALL | {"workers": 2}).metrics["test_loss"] > 0

    forget()
    file.write_text(OWN.replace("LEAK = 0.25", "LEAK = 0.5"))
    import_code(str(file))
    changes = {"cell": "mine", "sigma": 0.5}
    for use in (
        lambda: load_run(run),
        lambda: sweep(recipe, {"cell": ["mine"]}, tmp_path / "grid", changes={"sigma": 0.5}),
        lambda: train(recipe, run, changes=changes, resume=True),
    ):
        with pytest.warns(UserWarning) as told:
            use()
        assert any("the code of the cell 'mine' has changed since" in str(each.message) for each in told)


def test_a_task_keeps_its_keys(own):
    recipe = toy.recipe(kind="scaled", **{"task.gain": 3}).replace({"epochs": 2})
    assert recipe.task.gain == 3 and "gain = 3.0" in recipe.to_toml()
    assert pickle.loads(pickle.dumps(recipe)) == Recipe.from_dict(recipe.to_dict()) == recipe
    with pytest.raises(ValueError, match=r"has no key 'gane'; did you mean 'gain'\?"):
        recipe.replace({"task.gane": 1})
    with pytest.raises(ValueError, match=r"two meanings; write task\.gain or data\.gain"):
        recipe.replace({"gain": 1})
    with pytest.raises(ValueError, match="is the task 'classify' already"):
        ff.training.register_task("other", ff.tasks.Classify)


def test_an_installed_package_registers_through_its_entry_point(file, monkeypatch):
    (info := file.parent / "my_cells-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-cells\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fewfire.extensions]\nbroken = no_such_module\nmine = my_cells\n")
    monkeypatch.syspath_prepend(file.parent)
    monkeypatch.setattr(registry._Installed, "is_loaded", False)
    with pytest.warns(UserWarning, match="extension broken = no_such_module failed"):
        assert model_of(toy.recipe(cell="mine", sigma=1))[0].sigma == 1


def test_every_command_takes_import_and_names_its_faults(fewfire, tmp_path):
    for command in (
        ["recipe"],
        ["bench"],
        ["hardware", "replay", "run"],
        ["export", "run", "--format=c", "--out=x"],
    ):
        assert _parser().parse_args([*command, "--import", "a", "--import", "b"]).imports == ["a", "b"]
    (tmp_path / "bad file.py").write_text("x = 1\nx / 0\n")
    assert "bad file.py, line 2: ZeroDivisionError" in fewfire(
        "recipe", "--import", "bad file.py", fails=True
    )
    assert "found no file absent.py" in fewfire("recipe", "--import", "absent.py", fails=True)
    assert "No module named 'absent'" in fewfire("recipe", "--import", "absent", fails=True)


def test_the_example_trains_reports_and_exports(fewfire, folder, reports):
    toy.recipe(folder, epochs=4).write("toy.toml")
    example = "--import", Path(__file__).parents[3] / "examples/two_compartments.py"
    fewfire(
        "train",
        "toy.toml",
        "--set",
        "cell=two-compartment",
        "--set",
        "refractory=0",
        "--out",
        "run",
        *example,
    )
    assert load_run("run").metrics["test_accuracy"] > 0.9
    assert "two-compartment" in Path("run/report.html").read_text("utf-8")
    fewfire("export", "run", "--format", "c", "--out", "c", *example)
    assert "dendrite" in Path("c/model.h").read_text("utf-8")
