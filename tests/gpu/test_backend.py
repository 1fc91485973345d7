"""What the triton backend promises beyond the equations."""

import sys

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

import fewfire as ff
from fewfire import nn
from fewfire.cells import Cell, Step
from fewfire.events import from_lists, lists
from tests.nn.cases import BY_NAME
from tests.nn.trial import Trial, assert_close, with_gradients


@pytest.fixture(autouse=True)
def _on_triton():
    with ff.backend("triton"):
        yield


class Operators(TorchDispatchMode):
    """Records torch's operators, and the size of the largest result."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.names.append(str(func))
        if torch.is_tensor(result) and result.is_floating_point():
            self.largest = max(self.largest, result.numel())
        return result


def test_launches_and_waits_do_not_depend_on_the_number_of_steps(device, launches):
    model = nn.Sequential(nn.LIF(5, 6, recurrent=True, dropout=0.1), nn.Readout(6, 2)).to(device)
    runs = []
    for steps in (2, 2, 9):  # The first run traces the cells.
        x = ff.Events.from_dense(torch.ones(steps, 1, 5, device=device))
        model[0].input_weight.data.fill_(0.3)
        launches.clear()
        with Operators() as operators:
            torch.autograd.grad(model(x, lengths=[steps])[0].sum(), list(model.parameters()))
        runs.append((operators.names, list(launches)))
    assert runs[1] == runs[2]
    loops = [name for name in launches if name.startswith(("forward", "backward"))]
    assert loops == ["forward_loop", "forward_apart", "backward_apart", "backward_loop"]


def test_rare_events_are_never_made_dense_and_common_ones_are(device, launches):
    layer = nn.Readout(100, 1, reduce="last").to(device)
    for listed, sparse in [(1, True), (50, False)]:
        x = ff.Events.from_dense((torch.arange(100, device=device) < listed).expand(3, 2, 100))
        lists(x).values.requires_grad_()
        launches.clear()
        with Operators() as operators:
            layer(x)[0].sum().backward()
        assert (operators.largest < 3 * 2 * 100) == ("dot_rows" in launches) == sparse


def test_a_lif_saves_its_lists_and_one_byte_for_each_neuron_and_step(device):
    layer, saved = nn.LIF(40, 64, recurrent=True).to(device), {}
    x = ff.Events.from_dense(torch.rand(6, 2, 40, device=device) < 0.1)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
        y, _ = layer(x)
    for known in (*layer.parameters(), *lists(x), *lists(y)):
        saved.pop(known.data_ptr(), None)
    assert 0 < sum(tensor.nbytes for tensor in saved.values()) <= 6 * 2 * 64 + 2 * 8  # And the lengths.


def test_autocast_changes_nothing_in_either_direction(device):
    trial = Trial(BY_NAME["lif-recurrent"], steps=3, batch=2, device=device)
    with torch.autocast(device, torch.bfloat16):
        trial.check("triton", autocast=True)
        assert trial.model(trial.x.to(device, torch.bfloat16))[0].dtype == torch.float32


def test_checkpointing_into_host_memory(device):
    trial = Trial(BY_NAME["spiking-stack"], steps=6, batch=2, density=0.5, device=device)
    model = nn.Checkpointed(trial.model, ff.checkpoint.Double(chunk=2, segment=4), store=ff.checkpoint.Host())
    trial.check("triton", model=model)


@pytest.mark.parametrize("name", ["lif-cap", "lif-dropout", "egru", "delta-gru", "readout-max"])
@pytest.mark.usefixtures("sparse_products")
def test_nan_is_never_silence_and_padding_hides_it(name, device):
    layer, x = BY_NAME[name].build(5, 6).to(device), torch.ones(3, 2, 5, device=device)
    x[1, :, 2] = torch.nan
    y, _ = layer(ff.Events.from_dense(x), lengths=[3, 1])
    y = y.to_dense() if isinstance(y, ff.Events) else y
    assert y[..., 0, :].isnan().any() and not y[..., 1, :].isnan().any()

    y, _ = layer(ff.Events.from_dense(x[:, 1:]), lengths=[1])
    assert all(g.isfinite().all() for g in torch.autograd.grad(y.sum(), list(layer.parameters())))


def _every_operator(state, currents, p):
    x = currents.total()
    size = x.abs() + 0.1
    steps = sum(torch.where(x > k / 3 - 2, x, -0.5 * x) for k in range(11))  # More flags than a byte holds.
    mask = ((x <= p.edge) & ~(x == 0.5)) | (p.edge > 7)
    rest = size.sqrt(), size.log(), (-size).exp(), x.floor(), x / size, x.clamp(max=torch.inf)
    return Step({}, outputs=(x.tanh(), x.sigmoid(), *rest, steps, x.where(mask, 2.0), 2 * p.edge))


def test_every_operator_and_a_cell_without_state(device):
    sizes = torch.logspace(-6, 2, 63)
    x = torch.cat([-sizes, sizes, torch.tensor([0, 0.5])]).to(device).requires_grad_()
    call = ff.engine.Call(Cell(_every_operator, ()), {"edge": 0.7}, len(x), x[None, None], {})
    outputs = ff.engine.run(call).outputs
    with ff.backend("reference"):
        exact = ff.engine.run(call._replace(inputs=call.inputs.double())).outputs
    for actual, expected in zip(outputs[:2], exact, strict=False):  # These two are ours, not Triton's.
        torch.testing.assert_close(actual.double(), expected, rtol=1e-6 if x.is_cpu else 1e-5, atol=1e-30)
    results = [with_gradients({str(k): y for k, y in enumerate(each)}, {"x": x}) for each in (outputs, exact)]
    assert_close(*results, tolerance=2e-6)


@pytest.mark.parametrize(
    ("offsets", "indices", "error", "message"),
    [
        ([0, 1, 2], [0, 5], IndexError, "from 0 to 4, got 5"),
        ([0, 1, 2], [-1, 0], IndexError, "got -1"),
        ([0, 1, 3], [0, 1], ValueError, "one list for each step"),
        ([0, 3, 2], [0, 1], ValueError, "one list for each step"),
        ([0, 2], [0, 1], ValueError, "one list for each step"),
    ],
)
def test_damaged_lists_reach_no_kernel(offsets, indices, error, message, device, launches):
    x = from_lists(torch.tensor(offsets), torch.tensor(indices).int(), torch.ones(2), (2, 1, 5)).to(device)
    with pytest.raises(error, match=message):
        nn.LIF(5, 3).to(device)(x)
    assert not launches


def test_a_layer_s_own_events_are_trusted_only_as_it_made_them(device):
    y, _ = nn.LIF(None, 4).to(device)(torch.full((2, 1, 4), 1.2, device=device))
    with Operators() as operators:
        nn.Readout(4, 2).to(device)(y)
    assert not any("aminmax" in name for name in operators.names)
    with pytest.raises(IndexError, match="from 0 to 2, got 3"):
        nn.Readout(3, 2).to(device)(from_lists(*lists(y), (2, 1, 3)))
    with pytest.raises(ValueError, match="one list for each step"):
        nn.Readout(4, 2).to(device)(from_lists(lists(y).offsets + 1, *lists(y)[1:], y.shape))


def test_what_it_cannot_run_is_refused(device):
    layer, x = nn.LIF(None, 3), torch.ones(1, 1, 3, device=device, requires_grad=True)
    with pytest.raises(TypeError, match=r"expected torch\.float32"):
        layer(x.double())
    with pytest.raises(TypeError, match="on a CUDA device"):
        layer(x.to("meta"))
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)


def test_switching_the_interpreter_too_late_is_explained(interpreted, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(RuntimeError, match="set it before Python starts"):
        nn.LIF(None, 3)(torch.ones(1, 1, 3))


def test_a_layer_without_a_recurrence_meets_no_barrier(interpreted, monkeypatch, launches):
    monkeypatch.delattr(triton.language, "debug_barrier")
    monkeypatch.setattr("fewfire.engine.gpu.tuning.WARP_TILE", 2)  # Its lists then come in two parts.
    Trial(BY_NAME["alif"], steps=3, batch=1, units=17).check("triton")
    assert {"forward_apart", "compact", "backward_apart"} <= set(launches)


@pytest.mark.parametrize("barrier", range(5))
def test_each_barrier_is_needed_and_its_loss_is_noticed(barrier, interpreted, monkeypatch):
    """Takes away one of the five calls of `debug_barrier`, counted in the order in which they first run."""
    sites = []

    def all_but_one():
        frame = sys._getframe(1)
        if (site := (frame.f_code.co_name, frame.f_lineno)) not in sites:
            sites.append(site)
        if sites.index(site) != barrier:
            triton.runtime.interpreter.interpreter_builder.create_barrier()

    monkeypatch.setattr(triton.language, "debug_barrier", all_but_one)
    trial = Trial(BY_NAME["lif-cap"], steps=3, batch=1, density=0.8)
    trial.start["emitted"].fill_(1)
    with pytest.raises(triton.TritonError, match="race"):
        trial.run("triton")
