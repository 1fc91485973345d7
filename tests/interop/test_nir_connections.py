"""Convolutions, norms, pools and delays through NIR, and delays beside the dcls package."""

import nir
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fewfire as ff
from fewfire.connections import Conv1d, Conv2d, Delays
from fewfire.interop import from_nir, to_nir
from tests.interop.test_convolutions import unsettle

DT = 1e-3

pytestmark = [
    pytest.mark.filterwarnings("ignore::fewfire.FallbackWarning"),
    pytest.mark.usefixtures("float64"),
]


def lif(*sizes, **options):
    return ff.nn.LIF(*sizes, reset="zero", **options)


def by_source(units):
    return Delays(units, 4, per="source")


MODELS = {
    "2-D": lambda: [
        lif(Conv2d((2, 4, 6), 3, padding=1), 4, norm="batch", bias=True, beta=torch.rand(4), recurrent=True),
        ff.nn.AvgPool2d((4, 4, 6), 2),
        lif(Conv2d((4, 2, 3), 2, padding="same", groups=2), 6, threshold=0.3),
        ff.nn.Readout(36, 3, reduce="none"),
    ],
    "1-D": lambda: [lif(Conv1d((4, 12), 3, stride=2, dilation=2), 3, norm="batch", recurrent=True)],
    "norms": lambda: [
        lif(48, 8, norm="batch"),
        lif(None, 8, norm="batch"),
        lif(None, 8, norm="batch", recurrent=True),
    ],
    "delays": lambda: [
        lif(by_source(48), 9, norm="batch", recurrent=by_source(9)),
        ff.nn.Readout(by_source(9), 3, reduce="none", bias=True),
    ],
}


@pytest.mark.parametrize("name", MODELS)
def test_export_write_read_import_gives_the_same_outputs(tmp_path, name):
    model, x = unsettle(ff.nn.Sequential(*MODELS[name]())).eval(), (torch.rand(20, 2, 48) < 0.3).double()
    if name == "delays":
        ff.nn.round_delays(model)
    to_nir(model, tmp_path / "model.nir", dt=DT)
    nir.read(tmp_path / "model.nir")  # With its own check of every shape.
    restored, expected = from_nir(tmp_path / "model.nir"), model(x)[0].to_dense()
    assert expected.std() > 0.05
    assert_close(restored(x)[0].to_dense(), expected)
    assert name == "norms" or list(map(type, restored)) == list(map(type, model))


def test_what_nir_lacks_is_refused_with_what_to_do():
    smeared = lif(by_source(3), 2)
    ff.nn.round_delays(smeared), ff.nn.set_spread(smeared, 1.0)
    for module, message in [
        (ff.nn.MaxPool2d((1, 2, 2), 2), "train with AvgPool2d"),
        (lif(Delays(3, 4), 2), 'train with per="source"'),
        (lif(3, 2, recurrent=by_source(2)), "round_delays"),
        (smeared, "round_delays"),
    ]:
        with pytest.raises(ValueError, match=f"cannot export module 0, .*{message}"):
            to_nir(module, dt=DT)


def shifted(x, steps):
    """Unit j of x, `steps[j]` later. Between two steps it is interpolated."""
    t, padded = np.arange(len(x)), np.concatenate([0 * x[:1], x])
    return np.stack([np.interp(t - d, [-1, *t], padded[:, j]) for j, d in enumerate(steps)], 1)


@pytest.mark.parametrize("order", ["D", "DA", "LD", "AD", "DDL"])
@pytest.mark.parametrize("steps", [[0, 3, 7], [0.25, 2, 1.5]], ids=["whole", "fractional"])
def test_a_delay_node_follows_its_definition(order, steps):
    random = np.random.default_rng(0)
    weight, bias, x = random.normal(size=(3, 3)), random.normal(size=3), random.normal(size=(12, 3))
    kinds = {
        "D": (lambda: nir.Delay(np.float32(steps) * np.float32(DT)), lambda x: shifted(x, steps)),
        "L": (lambda: nir.Linear(weight), lambda x: x @ weight.T),
        "A": (lambda: nir.Affine(weight, bias), lambda x: x @ weight.T + bias),
    }
    nodes = {f"{k}": kinds[kind][0]() for k, kind in enumerate(order)}
    model, expected = from_nir(nir.NIRGraph.from_list(*nodes.values(), nir.I(np.ones(3) / DT)), DT), x
    for kind in order:
        expected = kinds[kind][1](expected)
    is_whole = isinstance(steps[0], int)
    for each in [model, from_nir(to_nir(model, dt=DT))] if is_whole else [model]:
        y = each(torch.from_numpy(x)[:, None])[0][:, 0].detach()
        np.testing.assert_allclose(y, expected.cumsum(0), atol=1e-12 if is_whole else 1e-5)


@pytest.mark.parametrize("order", [("delay", "weights"), ("weights", "delay")])
def test_a_delay_in_a_loop_adds_to_the_step_that_the_loop_takes(order):
    ends = {"input": nir.Input(np.array([2])), "output": nir.Output(np.array([2]))}
    nodes = {"if": nir.IF(np.ones(2), np.full(2, 0.5)), "delay": nir.Delay(np.array([2.0, 0.0]))}
    nodes["weights"] = nir.Linear(np.array([[0.0, 0.0], [1.0, 0.0]]))  # From neuron 0 to neuron 1.
    edges = [("input", "if"), ("if", "output"), ("if", order[0]), order, (order[1], "if")]
    x = torch.zeros(6, 1, 2)
    x[0, 0, 0] = 1
    spikes = from_nir(nir.NIRGraph(ends | nodes, edges), dt=1)(x)[0].to_dense()
    assert spikes[:, 0].nonzero().tolist() == [[0, 0], [3 if order[0] == "delay" else 1, 1]]


@pytest.mark.parametrize(("version", "spread"), [("v0", 0.0), ("v1", 0.0), ("max", 2.5)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_delays_equal_dcls(version, spread, dtype):
    """Its positions count from the kernel's middle towards the present. It adds 1e-7 to a tap's divisor."""
    torch.set_default_dtype(dtype)
    modules, longest = pytest.importorskip("DCLS.construct.modules"), 8
    ours = ff.nn.Readout(Delays(7, longest, spread=spread), 5, beta=0.0, reduce="none").to(dtype)
    theirs = modules.Dcls1d(7, 5, 1, dilated_kernel_size=longest + 1, bias=False, version=version).to(dtype)
    with torch.no_grad():
        theirs.weight[..., 0], theirs.P[0, ..., 0] = ours.input_weight.T, longest // 2 - ours.input_delay.T
        if spread:
            theirs.SIG.fill_(spread)
    x, weights = (torch.rand(20, 3, 7) < 0.3).to(dtype).requires_grad_(), torch.randn(20, 3, 5, dtype=dtype)
    y = ours(ff.Events.from_dense(x))[0]
    expected = theirs(torch.nn.functional.pad(x.permute(1, 2, 0), (longest, 0))).permute(2, 0, 1)
    found = torch.autograd.grad(y, [x, ours.input_weight, ours.input_delay], weights)
    of_x, of_weight, of_position = torch.autograd.grad(expected, [x, theirs.weight, theirs.P], weights)
    assert_close(
        [y, *found], [expected, of_x, of_weight[..., 0].T, -of_position[0, ..., 0].T], atol=1e-5, rtol=1e-5
    )
