import copy
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn.utils import prune

from fewfire import nn
from fewfire.cells import Cell, Step
from fewfire.connections import Connection
from fewfire.deploy import Stream
from fewfire.engine.cpu.compiler import library
from tests.deploy import models


def run(stream, x):
    return np.array([stream.step(frame) for frame in x])


@pytest.mark.parametrize("name", models.BUILDERS)
def test_a_stream_gives_the_models_outputs_and_gives_them_again_after_a_reset(name):
    model, x, expected = models.case(name)
    stream = Stream(model)
    models.assert_equal(found := run(stream, x), expected)
    stream.reset()
    assert found.dtype == np.float32 and (run(stream, x) == found).all() and model.training


def test_a_stream_is_right_with_narrow_vectors_too(monkeypatch):
    host = library.target()
    if host.lanes == 8:
        pytest.skip("the other tests already run on narrow vectors")
    monkeypatch.setattr(library, "target", lambda: host._replace(cpu="haswell", features="+avx2,+fma"))
    for name in "maps", "delays":
        model, x, expected = models.case(name)
        models.assert_equal(run(Stream(model), x), expected)


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM])
def test_torchs_own_layers_are_stepped(kind):
    layer, x = kind(4, 6), torch.randn(12, 4)
    models.assert_equal(run(Stream(layer), x.numpy()), layer(x)[0].detach().numpy())


def test_a_stream_is_frozen_and_its_copies_go_their_own_ways():
    model, x, expected = copy.deepcopy(models.case("delays"))
    stream = Stream(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    run(stream, x[:7])
    for each in copy.deepcopy(stream), pickle.loads(pickle.dumps(stream)), stream:
        models.assert_equal(run(each, x[7:]), expected[7:])


def test_a_step_calls_nothing_of_torch_and_allocates_only_its_result():
    model, x, _ = models.case("maps")
    stream, frame, called = Stream(model), x[0], set()
    sys.setprofile(
        lambda at, event, callee: called.add(callee.__name__ if event == "c_call" else at.f_code.co_name)
    )
    stream.step(frame)
    sys.setprofile(None)
    assert {name for name in called if not name.startswith("test_")} == {
        "step",
        "getattr",
        "copy",
        "setprofile",
    }
    tracemalloc.start()
    result = stream.step(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= sys.getsizeof(result) + 128 < frame.nbytes


def test_a_delta_layers_sums_do_not_drift():
    """After an outlier that takes all the digits of a running sum, the outputs become right again."""
    model, x, _ = models.case("plain")
    stream, long = Stream(model), np.tile(x, (60, 1))
    stream.step(np.full(5, 1e9, np.float32))
    models.assert_equal(run(stream, long)[-24:], models.outputs(model, long[-240:])[-24:])


def test_the_count_of_steps_does_not_stall_where_a_float_would():
    readout = nn.Readout(None, 1, beta=0.0)
    stream = Stream(readout)
    state = {buffer.name: array for buffer, array in stream._machine._arrays.items()}
    state["layer0_steps_high"][:], state["layer0_steps_low"][:] = 2**30 - 2**23, 2**23 - 4096
    state["layer0_total"][:] = 2**30 - 4096
    assert (run(stream, np.ones((8192, 1), np.float32))[-1] == 1).all()
    assert state["layer0_steps_high"] == 2**30 and state["layer0_total"] == 2**30 + 4096


def test_a_decaying_potential_reaches_zero_and_never_a_denormal():
    x = np.zeros((1200, 1), np.float32)
    x[0] = 1
    found = run(Stream(nn.Readout(None, 1, reduce="last")), x)
    assert found[-1] == 0 and found[found > 0].min() >= np.finfo(np.float32).tiny
    assert np.float32(1e-38) / np.float32(8) > 0  # The thread has its denormals back.


def test_nan_is_not_taken_for_silence():
    model, x, _ = models.case("spiking")
    assert np.isnan(Stream(model).step(x[0] * np.nan)).all()


def test_a_step_may_be_a_map_a_list_or_integers_but_is_never_broadcast():
    stream = Stream(models.case("maps")[0])
    frame = np.arange(144) % 3
    expected = copy.deepcopy(stream).step(frame.astype(np.float32))
    for form in frame, frame.reshape(2, 9, 8), frame.tolist(), torch.tensor(frame):
        assert (copy.deepcopy(stream).step(form) == expected).all()
    for wrong in 1.0, np.ones(1), np.ones((9, 8, 2)), np.ones((2, 144)):
        with pytest.raises(ValueError, match=r"one step of shape \[144\] or \[2, 9, 8\]"):
            stream.step(wrong)
    with pytest.raises(TypeError, match="real numbers"):
        stream.step(None)


class Own(Connection):
    def parameters(self, width):
        return {"weight": (width,)}

    def currents(self, x, parameters, state, lengths):
        return x.to_dense() * parameters["weight"], state

    def fan_out(self, width):
        return 1


class Doubled(nn.LIF):
    def forward(self, x, state=None, *, lengths=None):
        return super().forward(2 * x, state, lengths=lengths)


def changed(name, value):
    layer = nn.LIF(4, 4, bias=True)
    setattr(layer, name, torch.nn.Parameter(value))
    return layer


def across(state, currents, p):
    return Step({}, outputs=(currents.total().cumsum(1),))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nn.DeltaGRU(4, 4, bidirectional=True), "yet to come"),
        (lambda: nn.LIF(4, 4, bidirectional=True), "yet to come"),
        (lambda: nn.LIF(4, 4, cap=2), "cap"),
        (lambda: nn.LIF(5, 4), "takes 5 inputs, and gets 4"),
        (lambda: nn.LIF(4, 4).double(), r"model.float\(\)"),
        (lambda: nn.LIF(Own(4), 4), "only a matrix"),
        (lambda: nn.Layer(Cell(across, ()), 4, 4), "elementwise"),
        (lambda: Doubled(4, 4), "only fewfire's layers"),
        (lambda: torch.nn.LayerNorm(4), "only fewfire's layers"),
        (lambda: torch.nn.Softmax(0), "dim=-1"),
        (lambda: prune.identity(nn.LIF(4, 4), "input_weight"), "hooks"),
        (lambda: changed("input_weight", torch.ones(3, 4)), r"shape \[4, 4\], got \[3, 4\]"),
        (lambda: changed("input_weight", torch.full((4, 4), torch.nan)), "not finite"),
        (lambda: changed("bias", torch.ones(3)), "does not fit"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(build, cause):
    layer = build()
    with pytest.raises(ValueError, match=f"cannot deploy layer 1.0, {type(layer).__name__}: .*{cause}"):
        Stream(nn.Sequential(torch.nn.Linear(4, 4), nn.Sequential(layer)))
