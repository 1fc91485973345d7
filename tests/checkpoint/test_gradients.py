"""Checkpointing changes no output, state or gradient."""

import copy
import pickle

import numpy as np
import pytest
import torch

import fewfire as ff
from fewfire.checkpoint import Double, Hierarchical, Spans, Standard
from fewfire.nn import Checkpointed
from tests.checkpoint.compare import BATCH, SCHEDULES, STEPS, WIDTH, assert_same, outcome, spikes, spiking

pytestmark = pytest.mark.usefixtures("reference")

LENGTHS = [STEPS, 0, 10]
NOISY = {"recurrent": True, "dropout": 0.3, "track_activity": True, "bias": True, "learn": True}
LAYERS = {
    "lif": lambda: ff.nn.LIF(WIDTH, 9, cap=4, **NOISY),
    "cuba": lambda: ff.nn.CubaLIF(WIDTH, 9, **NOISY),
    "alif": lambda: ff.nn.ALIF(WIDTH, 9, **NOISY),
    "adlif": lambda: ff.nn.AdLIF(WIDTH, 9, **NOISY),
    "egru": lambda: ff.nn.EGRU(WIDTH, 9, **NOISY),
    "delta_lstm": lambda: ff.nn.DeltaLSTM(WIDTH, 5, 2, dropout=0.3, track_activity=True),
    "delta_gru": lambda: ff.nn.DeltaGRU(WIDTH, 5, 2, dropout=0.3),
    "delta_rnn": lambda: ff.nn.DeltaRNN(WIDTH, 5),
    **{
        reduce: lambda reduce=reduce: ff.nn.Readout(WIDTH, 4, reduce=reduce)
        for reduce in ("mean", "max", "last", "softmax", "none")
    },
    "plain_modules": lambda: ff.nn.Sequential(
        torch.nn.Linear(WIDTH, 7),
        ff.nn.LIF(7, 9),
        torch.nn.LayerNorm(9),
        ff.nn.Readout(9, 4),
        torch.nn.Tanh(),
    ),
}


class Elman(torch.nn.Module):
    """A user's module, with a number in its state and two outputs."""

    def __init__(self):
        super().__init__()
        self.cell = torch.nn.RNNCell(WIDTH, 5)
        self.unused = torch.nn.Parameter(torch.ones(1))

    def forward(self, x, state):
        h, count = (None, 0) if state is None else (state["h"], state["count"])
        y = torch.stack([h := self.cell(step * (1 + (count + t) % 2), h) for t, step in enumerate(x)])
        return (y, ff.Events.from_dense(y.relu())), {"h": y[-1], "count": count + len(x)}


@pytest.mark.parametrize(
    "schedule", [*SCHEDULES, "standard", "remote", "hierarchical", "double", "tape"], ids=str
)
def test_each_schedule_and_store(schedule):
    model = spiking("none", dropout=0.3)
    assert_same(model, schedule, ff.Events.from_dense(spikes()), lengths=LENGTHS)


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_with_lengths_and_carried_state(name):
    model, x = LAYERS[name]().double(), spikes()
    assert_same(model, Double(3, 9), x, lengths=LENGTHS)
    assert_same(model, Standard(10), x, model(spikes(5))[1])


@pytest.mark.parametrize("steps", [0, 1, 3, 4, 6, 7])
def test_short_and_uneven_lengths(steps):
    model = spiking()
    assert_same(model, Double(3, 6), spikes(steps), model(spikes(5))[1])


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN, ff.nn.DeltaGRU])
@pytest.mark.parametrize("layout", ["time_first", "batch_first", "unbatched"])
def test_torch_layouts(kind, layout):
    model = kind(WIDTH, 5, 2, batch_first=layout != "time_first").double()
    x = {"time_first": spikes(), "batch_first": spikes().transpose(0, 1), "unbatched": spikes()[:, 0]}[layout]
    assert_same(model, Hierarchical(4, 2), x)
    assert_same(model, Standard(BATCH), x, model(x)[1])


def test_a_users_module():
    model, x = Elman().double(), spikes()
    gradients = []
    for each in (model, Checkpointed(model, Double(2, 6))):
        model.zero_grad()
        (y, events), state = each(x, None)
        (y.square().sum() + events.to_dense().sin().sum() + state["h"].sum()).backward()
        assert state["count"] == STEPS and model.unused.grad is None
        gradients.append([p.grad for p in model.cell.parameters()])
    torch.testing.assert_close(*gradients)


class InPieces(torch.nn.Module):
    def __init__(self, module, chunk):
        super().__init__()
        self.module, self.chunk = module, chunk

    def forward(self, x, state):
        outputs = []
        for span in x.split(self.chunk):
            y, state = self.module(span, state)
            outputs.append(y)
        return torch.cat(outputs), state


@pytest.mark.parametrize("schedule", [Standard(4), Double(4, 12)], ids=str)
@pytest.mark.parametrize("where", ["lstm", "sequential"])
def test_torch_dropout_is_replayed(schedule, where):
    stack = ff.nn.Sequential(torch.nn.Dropout(0.5), spiking("none"))
    model = torch.nn.LSTM(WIDTH, 5, 2, dropout=0.5).double() if where == "lstm" else stack
    assert_same(InPieces(model, 4), Checkpointed(model, schedule), spikes())


def test_frozen_batch_norm_works_and_keeps_its_statistics():
    norm = torch.nn.BatchNorm1d(9)
    flat = torch.nn.Sequential(torch.nn.Flatten(0, 1), norm, torch.nn.Unflatten(0, (-1, BATCH)))
    model = ff.nn.Sequential(ff.nn.LIF(WIDTH, 9), flat, ff.nn.Readout(9, 4)).double()
    norm.eval()
    assert_same(model, Double(3, 9), spikes())
    assert norm.num_batches_tracked == 0


class StepLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.targets = torch.nn.Linear(4, 2), torch.randn(STEPS, BATCH, 2)

    def forward(self, y, span):
        return (self.head(y) - self.targets[span]).square().sum()


def test_a_loss_on_every_step_with_parameters_of_its_own():
    model, loss, x = spiking("none"), StepLoss().double(), spikes()
    parameters = [*model.parameters(), *loss.parameters()]
    plain = loss(model(x)[0], slice(None))
    total, _ = Checkpointed(model, Double(3, 9))(x, loss=loss)
    torch.testing.assert_close(total, plain)
    torch.testing.assert_close(
        torch.autograd.grad(total / 2, parameters), torch.autograd.grad(plain / 2, parameters)
    )


@pytest.mark.parametrize("source", ["function", "events", "mapped_file"])
def test_input_a_span_at_a_time(source, tmp_path):
    model, x, asked = spiking(), spikes(), []

    def read(start, stop):
        asked.append((start, stop))
        return ff.Events.from_dense(x[start:stop]) if source == "events" else x[start:stop]

    np.save(tmp_path / "x.npy", x.numpy())
    spans = np.load(tmp_path / "x.npy", mmap_mode="r") if source == "mapped_file" else Spans(read, STEPS)
    results = []
    for y, _ in (model(x, lengths=LENGTHS), Checkpointed(model, Double(4, 12))(spans, lengths=LENGTHS)):
        results.append((y, torch.autograd.grad(y.square().sum(), list(model.parameters()))))
    torch.testing.assert_close(*results)
    if source != "mapped_file":
        starts = [start for start, stop in asked if stop > 1]  # One step is read for its shape.
        assert starts == [0, 4, 8, 12, 16, 20, 20, 16, 12, 0, 4, 8, 4, 0]


def test_two_calls_with_the_state_carried_between():
    model, x = spiking(dropout=0.2), spikes()
    long = Checkpointed(model, Double(2, 4))

    class Twice(torch.nn.ModuleList):
        def forward(self, x, state):
            return self[0](x[10:], self[0](x[:10], state)[1])

    assert_same(model, Twice([long]), x)


def test_nested_and_inside_a_sequential():
    model = spiking()
    inner = ff.nn.Sequential(Checkpointed(model[0], Standard(2)), Checkpointed(model[1], Standard(3)))
    assert_same(model, Checkpointed(inner, Standard(7)), spikes(), lengths=LENGTHS)


def test_recomputation_keeps_the_mode_backend_and_autocast_of_the_call():
    model = ff.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), spiking(dropout=0.5).float())
    seen = []
    model.register_forward_hook(
        lambda m, *_: seen.append(
            (m[1][0].training, ff.engine.requested_backend(), torch.is_autocast_enabled("cpu"))
        )
    )
    with torch.autocast("cpu"):
        y, _ = Checkpointed(model, Standard(12))(spikes(dtype=torch.float32))
    model.eval()
    with ff.backend("auto"):
        y.sum().backward()
    assert seen == [(True, "reference", True)] * 4
    assert not any(module.training for module in model.modules())


def test_recomputation_uses_the_weights_that_the_forward_pass_saw():
    model, x = spiking(), spikes()
    gradients = []
    for each in (model, Checkpointed(model, Standard(4))):
        y, _ = torch.func.functional_call(each, {n: 1.5 * p for n, p in each.named_parameters()}, x)
        gradients.append(torch.autograd.grad(y.square().sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)


def test_recomputation_uses_the_surrogate_that_the_forward_pass_saw():
    model, x, gradients = spiking(), spikes(), []
    for each in (model, Checkpointed(model, Standard(4))):
        model[0].surrogate = ff.surrogate.Boxcar()
        y, _ = each(x)
        model[0].surrogate = later = ff.surrogate.Boxcar(0.5, 1.0)
        gradients.append(torch.autograd.grad(y.sum(), list(model.parameters())))
        assert model[0].surrogate is later
    torch.testing.assert_close(*gradients)


def test_a_hook_sees_the_whole_gradient_once():
    model, seen = spiking(), []
    model[0].input_weight.register_hook(seen.append)
    model[1].input_weight.requires_grad_(False)
    Checkpointed(model, Standard(4))(spikes())[0].sum().backward()
    assert len(seen) == 1 and torch.equal(seen[0], model[0].input_weight.grad)
    assert model[1].input_weight.grad is None


def test_a_retained_graph_runs_backward_again():
    model = spiking(dropout=0.3)
    score = Checkpointed(model, Double(3, 9))(spikes())[0].square().sum()
    first = torch.autograd.grad(score, list(model.parameters()), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(score, list(model.parameters())), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="second time"):
        score.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("schedule", [Double(3, 9), "double"], ids=str)
def test_without_gradients(mode, schedule):
    model, x = spiking("none"), spikes()
    with mode():
        torch.testing.assert_close(Checkpointed(model, schedule)(x), model(x))


def test_copies_work():
    long, x = Checkpointed(spiking(), "double", memory="100MB"), spikes()
    expected = outcome(long, x)
    for other in (copy.deepcopy(long), pickle.loads(pickle.dumps(long))):
        torch.testing.assert_close(outcome(other, x), expected)
