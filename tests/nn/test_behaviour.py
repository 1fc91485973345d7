"""What users rely on in every kind of layer: no hidden state, padding, saving, NaN, memory, compiling."""

import copy
import gc
import io
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import ProfilerActivity

import fewfire as ff
from fewfire import nn
from fewfire.events import lists
from tests.nn.cases import BY_NAME, resonator
from tests.nn.trial import as_dict, assert_close, dense, flatten, with_gradients

pytestmark = pytest.mark.usefixtures("on_backend")

# Built as in the table of cases, so that the fast backends have nothing new to compile.
FIRING = {
    "LIF": BY_NAME["lif-recurrent"].build,
    "CubaLIF": BY_NAME["cuba"].build,
    "ALIF": BY_NAME["alif-recurrent"].build,
    "AdLIF": BY_NAME["adlif-recurrent"].build,
    "EGRU": nn.EGRU,
    "custom": resonator,
}
READOUTS = {name: BY_NAME[name].build for name in ("readout-mean", "readout-max", "readout-softmax")}
DELTA = {"DeltaLSTM": nn.DeltaLSTM, "DeltaGRU": nn.DeltaGRU, "DeltaRNN": BY_NAME["delta-relu"].build}
KINDS = FIRING | READOUTS | DELTA


def each(kinds):
    return pytest.mark.parametrize("build", kinds.values(), ids=kinds)


def spikes(steps=8, batch=3, units=11, rate=0.3):
    return ff.Events.from_dense(torch.rand(steps, batch, units) < rate)


def everything(model, x, **kwargs):
    y, state = model(x, **kwargs)
    return with_gradients(flatten({"y": dense(y), "state": as_dict(state)}), dict(model.named_parameters()))


@each(KINDS)
def test_nothing_is_remembered_between_calls(build):
    layer, x = build(11, 7), spikes()
    first = everything(layer, x)
    for batch in (32, 7, 1):
        dense(layer(spikes(batch=batch))[0]).sum().backward()
    assert_close(everything(layer, x), first, tolerance=0)


@each(KINDS)
def test_truncated_backpropagation_trains_on(build):
    layer, state = build(11, 7), None
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    before = torch.nn.utils.parameters_to_vector(layer.parameters())
    for _ in range(3):
        y, state = layer(spikes(), state)
        dense(y).square().sum().backward()
        optimizer.step()
        state = nn.detach(state)
    assert not torch.equal(torch.nn.utils.parameters_to_vector(layer.parameters()), before)


@each(KINDS)
def test_a_call_changes_neither_its_input_nor_its_state(build):
    layer, x = build(11, 7), torch.randn(5, 3, 11)
    state = nn.detach(layer(x)[1])
    kept = copy.deepcopy(flatten({"x": x, "state": as_dict(state)}))
    dense(layer(x, state)[0]).sum().backward()
    assert_close(flatten({"x": x, "state": as_dict(state)}), kept, tolerance=0)


@each(KINDS | {"bidirectional": BY_NAME["delta-bidirectional"].build})
@pytest.mark.parametrize("as_events", [False, True])
def test_a_padded_batch_equals_its_samples_alone(build, as_events):
    layer, lengths = build(11, 7), [9, 4, 0, 1]
    x = torch.randn(9, 4, 11) * (torch.rand(9, 4, 11) < 0.5)
    for b, length in enumerate(lengths):
        x[length:, b] = torch.nan
    x.requires_grad_()
    leaves = {"x": x, **dict(layer.named_parameters())}

    def run(x, **kwargs):
        y, state = layer(ff.Events.from_dense(x) if as_events else x, **kwargs)
        y = dense(y)
        y = y if layer.reduces_time else torch.nn.functional.pad(y, (0, 0, 0, 0, 0, 9 - len(y)))
        return {name: v for name, v in flatten({"y": y, "state": as_dict(state)}).items() if v.dim() > 1}

    alone = [run(x[:length, b : b + 1]) for b, length in enumerate(lengths)]
    joined = {name: torch.cat([sample[name] for sample in alone], -2) for name in alone[0]}
    assert_close(with_gradients(run(x, lengths=lengths), leaves), with_gradients(joined, leaves))


def through_state_dict(layer, build):
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    other = build(11, 7)
    other.load_state_dict(torch.load(file, weights_only=True))
    return other


@each(KINDS)
def test_copies_behave_alike_before_and_after_a_call(build):
    layer, x = build(11, 7), spikes()
    for _ in range(2):
        copies = [
            through_state_dict(layer, build),
            pickle.loads(pickle.dumps(layer)),
            copy.deepcopy(layer),
            copy.deepcopy(layer).to(torch.float64).to("cpu", torch.float32),
        ]
        expected = everything(layer, x)
        for other in copies:
            assert_close(everything(other, x), expected, tolerance=0)


@each(KINDS)
def test_a_copied_state_continues_the_sequence(build):
    layer, x = build(11, 7), spikes()
    state = nn.detach(layer(x)[1])
    expected = everything(layer, x, state=state)
    for other in (copy.deepcopy(state), pickle.loads(pickle.dumps(state))):
        assert_close(everything(layer, x, state=other), expected, tolerance=0)


@each(KINDS)
def test_a_deleted_layer_is_freed_without_the_cycle_collector(build):
    layer = build(11, 7)
    dense(layer(spikes())[0]).sum().backward()  # Compiling may leave cycles of its own.
    gc.disable()
    try:
        layer = build(11, 7)
        y, state = layer(spikes())
        dense(y).sum().backward()
        unused = layer(spikes(), state)
        watched = [weakref.ref(each) for each in (layer, *layer.parameters())]
        del layer, y, state, unused
        assert [each() for each in watched] == [None] * len(watched)
    finally:
        gc.enable()


@each(KINDS)
def test_weights_changed_through_data_take_effect(build):
    layer, other, x = build(11, 7), build(11, 7), spikes()
    everything(layer, x)
    for mine, theirs in zip(layer.parameters(), other.parameters(), strict=True):
        mine.data.copy_(theirs.data)
    assert_close(everything(layer, x), everything(other, x), tolerance=0)


@each(KINDS)
def test_inference_and_autocast_give_the_training_output(build):
    layer, x = build(11, 7), torch.randn(6, 3, 11)
    expected = {"y": dense(layer(x)[0])}
    for mode in (torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu", torch.bfloat16)):
        with mode():
            y = dense(layer(x)[0])
        assert_close({"y": y}, expected, tolerance=1e-5)


@each(KINDS)
@pytest.mark.parametrize("where", ["events", "tensor", "first parameter", "last parameter"])
def test_nan_is_never_turned_into_silence(build, where):
    layer, x = build(11, 7), (torch.rand(20, 2, 11) < 0.5).float()
    if where.endswith("parameter"):
        list(layer.parameters())[0 if where.startswith("first") else -1].data.fill_(torch.nan)
    else:
        x[2, 0, 3] = torch.nan
    y = dense(layer(x if where == "tensor" else ff.Events.from_dense(x))[0])
    samples = y if layer.reduces_time else y[-1]
    assert samples[0].isnan().any()
    assert where.endswith("parameter") or not samples[1].isnan().any()


def test_a_cap_and_dropout_hide_no_nan():
    currents = torch.full((1, 50, 9), 2.0)
    currents[0, :, 4] = torch.nan
    y, _ = nn.LIF(None, 9, cap=1, dropout=0.5)(currents)
    assert y.to_dense()[0, :, 4].isnan().all()


@each(KINDS)
def test_event_input_is_never_made_dense(build):
    steps, batch, inputs = 10, 8, 20_000
    layer, x = build(inputs, 2), spikes(steps, batch, inputs, rate=0.001)
    lists(x).values.requires_grad_()
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        dense(layer(x, lengths=[steps - 1] * batch)[0]).sum().backward()
    largest = max(event.nbytes() for event in record.profiler.kineto_results.events())
    assert 0 < largest < steps * batch * inputs  # In bytes, so not even a mask.


@pytest.mark.parametrize("kind", [nn.LIF, nn.CubaLIF, nn.ALIF, nn.AdLIF, nn.EGRU])
@pytest.mark.parametrize("recurrent", [False, True])
def test_every_layer_of_a_deep_default_network_fires_and_learns(kind, recurrent):
    layers = [kind(width, 64, recurrent=recurrent) for width in (100, 64, 64, 64)]
    model = nn.Sequential(*layers, nn.Readout(64, 5))
    with ff.backend("reference"), ff.profile(model) as counts:  # A matter of the weights, not the backend.
        logits, _ = model(spikes(40, 4, 100, rate=0.04))
    torch.nn.functional.cross_entropy(logits, torch.arange(4)).backward()
    assert all(0.003 < counts.layers[str(k)].firing_rate < 0.4 for k in range(4)), str(counts)
    for name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all() and parameter.grad.any(), name


# Torch's compiler stops at the base classes, so one layer of each kind of output stands for the rest.
@each({name: KINDS[name] for name in ("custom", "readout-mean", "DeltaRNN")})
def test_compiling_changes_nothing_and_activity_causes_no_recompilation(build):
    torch.compiler.reset()
    layer = build(11, 7)
    rest = [] if layer.reduces_time else [torch.nn.Linear(7, 7), nn.Readout(7, 3)]
    model = nn.Sequential(layer, *rest)
    counter = CompileCounterWithBackend("eager")

    def loss(x):
        return model(x)[0].square().sum()

    compiled, frames = torch.compile(loss, backend=counter), []
    for rate in (0.3, 0.1, 0.6, 0.0):
        x, leaves = spikes(rate=rate), dict(model.named_parameters())
        results = [with_gradients({"loss": run(x)}, leaves) for run in (compiled, loss)]
        assert_close(*results, tolerance=1e-6)
        frames.append(counter.frame_count)
    assert frames[0] > 0 and frames == frames[:1] * 4
