"""Traces of whole models, and the gradients that reach them, against loops that call `retain_grad`."""

import gc
import weakref

import pytest
import torch
from matplotlib.figure import Figure

import fewfire as ff
from fewfire import nn
from fewfire.cells import Cell, Step, fire
from fewfire.connections import Conv2d, Delays
from fewfire.training import plots
from tests.nn.maps import Spike, events, on_a_grid


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, check_dtype=False)


def kept(trace, value):
    value.retain_grad()
    trace.append(value)
    return value


def gradients(trace):
    return torch.stack([torch.zeros_like(each) if each.grad is None else each.grad for each in trace])


def check_a_stack(device="cpu"):
    model = on_a_grid(nn.Sequential(nn.CubaLIF(5, 7, recurrent=True), nn.Readout(7, 2, reduce="none")))
    (x, dense, _), lengths, weights = (
        events(6, 3, 5, share=0.4),
        torch.tensor([6, 0, 4]),
        torch.randn(6, 3, 2),
    )
    live = (torch.arange(6)[:, None] < lengths)[..., None]

    own = first, recurrent, last = [each.detach().double().requires_grad_() for each in model.parameters()]
    i = u = s = torch.zeros(3, 7, dtype=torch.float64)
    v, loop = 0, {"i": [], "u": [], "v": [], "s": []}
    for t in range(6):
        i = kept(loop["i"], 0.8 * i + dense[t].detach().double() @ first + s @ recurrent)
        u = kept(loop["u"], 0.9 * u + i - s.detach())
        s = kept(loop["s"], Spike.apply(u - 1, model[0].surrogate))
        v = kept(loop["v"], 0.9 * v + s @ last)
    expected = {name: torch.stack(trace) * live for name, trace in loop.items()}
    ((expected["v"] * weights).sum() + 0.01 * expected["u"].square().sum()).backward()

    y, traces, _ = model.to(device).trace(x.detach().to(device), lengths=lengths, gradients=True)
    ((y.cpu() * weights).sum() + 0.01 * traces["0"]["u"].square().sum().cpu()).backward()
    assert expected["s"].any() and torch.equal(traces["0"].output.to_dense().cpu(), expected["s"].float())
    for name, trace in {**traces["0"], "v": traces["1"]["u"]}.items():
        assert_close((trace.cpu(), trace.grad.cpu()), (expected[name], gradients(loop[name])))
    assert_close([each.grad.cpu() for each in model.parameters()], [each.grad for each in own])


def test_a_stack(on_backend):
    check_a_stack()


def test_a_delta_lstm_across_a_refresh_of_its_sums(on_backend, monkeypatch):
    monkeypatch.setattr("fewfire.nn.delta_pass.REFRESH_STEPS", 4)
    layer, x, weights = nn.DeltaLSTM(3, 4, threshold=0.0), torch.randn(7, 2, 3), torch.randn(7, 2, 4)
    first, second, *biases = (each.detach().double() for each in layer.parameters())
    h = c = torch.zeros(2, 4, dtype=torch.float64, requires_grad=True)
    loop = {"h": [], "c": []}
    for frame in x.double():
        i, f, g, o = (frame @ first.T + h @ second.T + sum(biases)).chunk(4, 1)
        c = kept(loop["c"], f.sigmoid() * c + i.sigmoid() * g.tanh())
        h = kept(loop["h"], o.sigmoid() * c.tanh())
    (torch.stack(loop["h"]) * weights).sum().backward()

    y, traces, _ = layer.trace(x, gradients=True)
    (y * weights).sum().backward()
    assert_close(traces, {name: torch.stack(trace) for name, trace in loop.items()})
    assert_close({name: traces[name].grad for name in loop}, {name: gradients(loop[name]) for name in loop})


def test_each_layer_and_direction_of_a_delta_rnn():
    layer = nn.DeltaGRU(3, 4, num_layers=2, bidirectional=True, batch_first=True)
    x, weights = torch.randn(2, 5, 3), torch.randn(2, 5, 8)
    with ff.backend("reference"):
        y, traces, _ = layer.trace(x, lengths=[5, 3], gradients=True)
        assert_close(y, layer(x, lengths=[5, 3])[0])
    (y * weights).sum().backward()
    assert list(traces) == ["h_l0", "h_l1"] and torch.equal(traces["h_l1"].transpose(0, 1), y)
    # At the step that each direction takes last, only the loss reads h.
    reached = traces["h_l1"].grad
    assert_close((reached[2, 1, :4], reached[0, 1, 4:]), (weights[1, 2, :4], weights[1, 0, 4:]))
    assert traces["h_l0"].grad[:3].all() and not reached[3:, 1].any()


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LIF(Conv2d((2, 3, 4), kernel=3, padding=1), 2, norm="batch"),
        lambda: nn.LIF(24, 5, recurrent=Delays(5, longest=2, per="source")),
        lambda: nn.LIF(24, 5, bidirectional=True),
    ],
    ids=["convolution", "delays", "bidirectional"],
)
def test_a_lifs_gradient_leaks_back_to_its_starting_state(build):
    layer, x = on_a_grid(build()), events(6, 2, 24)[0]
    state = layer.initial_state(2)
    starts = [each["u"].requires_grad_() for each in (state, state.get("reverse")) if each]
    y, traces, _ = layer.trace(x, state, lengths=[6, 4], gradients=True)
    assert torch.equal(y.to_dense(), layer(x, lengths=[6, 4])[0].to_dense())
    (y * torch.randn(y.shape)).sum().backward()
    forwards, *backwards = traces["u"].grad.chunk(len(starts), 2)
    first_steps = [forwards[0], *(each[[5, 3], [0, 1]] for each in backwards)]
    assert starts[0].grad.any()
    assert_close([start.grad for start in starts], [0.9 * each for each in first_steps])


def _detaching(state, currents, p):
    u = currents.total() + 2 * state.last + 3 * state.same
    return Step({"u": u, "last": u.detach(), "same": state.same}, fire(u, ff.surrogate.Boxcar()))


def test_variables_that_are_detached_or_passed_on(on_backend):
    layer = nn.Layer(Cell(_detaching, state=("u", "last", "same")), None, 1)
    _, traces, _ = layer.trace(torch.ones(3, 1, 1), gradients=True)
    for passes in (1, 2):
        traces["u"].sum().backward(retain_graph=True)
        found = {name: (trace.grad.flatten() / passes).tolist() for name, trace in traces.items()}
        assert found == {"u": [1, 1, 1], "last": [2, 2, 0], "same": [9, 6, 3]}


def test_layers_are_chosen_by_name_and_traces_are_freed():
    inner = nn.Checkpointed(nn.Sequential(nn.LIF(4, 4), nn.DeltaGRU(4, 4)), "standard")
    model, x = nn.Sequential(inner, torch.nn.Linear(4, 4), nn.Readout(4, 2)), torch.rand(5, 2, 4)
    with ff.backend("reference"):
        y, traces, state = model.trace(x, layers="0", gradients=True)
        assert_close((y, state), model(x))
        assert list(model.trace(x)[1]) == ["0", "2"]
    assert list(traces) == ["0"] and [list(each) for each in traces["0"].values()] == [["u"], ["h"]]
    assert not nn.detach(traces)["0"]["1"].output.requires_grad
    gc.disable()
    try:
        alive = weakref.ref(traces["0"]["0"]["u"])
        del traces
        assert alive() is None
    finally:
        gc.enable()
    y.sum().backward()
    with pytest.raises(ValueError, match=r"some of \['0', '2'\], got \['1'\]"):
        model.trace(x, layers=["1"])
    with torch.no_grad(), pytest.raises(RuntimeError, match="needs a backward pass"):
        model.trace(x, gradients=True)


def test_the_plot():
    model = nn.Sequential(nn.LIF(24, 5), nn.Readout(5, 2))
    with ff.backend("reference"):
        y, traces, _ = model.trace(events(9, 2, 24)[0], gradients=True)
    own, u = traces["0"], traces["0"]["u"]
    assert len(plots.dynamics(own.output, own, axes=Figure().subplots(2))) == 2
    y.sum().backward()
    raster, potentials, sizes = plots.dynamics(own.output, own, [1, 4], 1, axes=Figure().subplots(3))
    assert set(raster.get_shared_x_axes().get_siblings(raster)) == {raster, potentials, sizes}
    assert_close(torch.tensor(potentials.lines[1].get_ydata()), u[:, 1, 4])
    assert_close(torch.tensor(sizes.lines[0].get_ydata()).nan_to_num(), u.grad[:, 1].norm(dim=1))
    with pytest.raises(TypeError, match="one layer's traces"):
        plots.dynamics(own.output, traces)
    with pytest.raises(ValueError, match="units from 0 to 4"):
        plots.dynamics(own.output, own, [5])
