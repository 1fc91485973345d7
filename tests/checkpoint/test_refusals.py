"""What recomputation cannot get right is refused."""

import random
from types import SimpleNamespace

import pytest
import torch

import fewfire as ff
from fewfire.checkpoint import Disk, Host, Remote, Spans, Standard
from fewfire.nn import Checkpointed
from tests.checkpoint.compare import STEPS, WIDTH, spikes, spiking

pytestmark = pytest.mark.usefixtures("reference")


class Around(torch.nn.Module):
    """A GRU called through `call(self, x, state)`."""

    def __init__(self, call):
        super().__init__()
        self.rnn, self.call = torch.nn.GRU(WIDTH, 5).double(), call
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, state):
        return self.call(self, x, state)


@pytest.mark.parametrize("options", [{"schedule": Standard(4)}, {"memory": "1GB"}])
@pytest.mark.parametrize("tracks", [True, False])
def test_batch_norm_that_learns_its_statistics(options, tracks):
    norm = torch.nn.BatchNorm1d(3, track_running_stats=tracks).train(tracks)
    with pytest.raises(ValueError, match=r"BatchNorm1d '0'.*statistics"):
        Checkpointed(ff.nn.Sequential(norm, spiking()).double(), **options)(spikes())
    assert not norm.num_batches_tracked


@pytest.mark.parametrize("kind", [torch.nn.LSTM, ff.nn.DeltaLSTM])
def test_bidirectional_layers(kind):
    with pytest.raises(ValueError, match="bidirectional"):
        Checkpointed(kind(WIDTH, 5, bidirectional=True))(spikes())


def _counts_in_place(self, x, state):
    self.calls += 1
    return self.rnn(x, state)


def _counts_by_assignment(self, x, state):
    self.calls = self.calls + 1
    return self.rnn(x, state)


OUTSIDE = torch.ones(WIDTH, requires_grad=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (_counts_in_place, "changes its buffer 'calls'"),
        (_counts_by_assignment, "changes its buffer 'calls'"),
        (lambda self, x, state: self.rnn(x * random.random(), state), "different state"),
        (lambda self, x, state: self.rnn(x * OUTSIDE, state), r"shape \[6\] that requires grad"),
        (lambda self, x, state: self.rnn(x, state)[0], r"return \(output, state\)"),
        (lambda self, x, state: (self.rnn(x, state)[0].mean(0), None), "reduces_time = True"),
        (lambda self, x, state: (x, SimpleNamespace(h=self.rnn(x)[1])), "got a SimpleNamespace"),
    ],
)
def test_modules_that_break_the_contract(call, message):
    random.seed(0)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        Checkpointed(Around(call), Standard(4))(spikes())[0].sum().backward()


class Cumulative(torch.nn.Module):
    def forward(self, x):
        return x.cumsum(0)


@pytest.mark.parametrize(
    "mixer", [Cumulative(), torch.nn.Softmax(0), torch.nn.TransformerEncoderLayer(9, 3, 8, 0)]
)
@pytest.mark.parametrize("chunk", [1, 4])
def test_a_plain_module_that_mixes_steps(mixer, chunk):
    model = spiking()
    model.insert(1, mixer.double())
    with pytest.raises(ValueError, match=f"{type(mixer).__name__} '1', whose output at one step depends"):
        Checkpointed(model, Standard(chunk))(spikes())
    assert not mixer._forward_hooks


def test_a_loss_that_closes_over_a_parameter():
    head = torch.nn.Linear(4, 1).double()
    with pytest.raises(ValueError, match="loss that is a module"):
        Checkpointed(spiking("none"), Standard(4))(spikes(), loss=lambda y, span: head(y).sum())


@pytest.mark.parametrize("what", ["weight", "input"])
def test_a_change_between_the_passes(what):
    model, x = spiking(), spikes()
    y, _ = Checkpointed(model, Standard(4))(x)
    with torch.no_grad():
        (x if what == "input" else model[0].input_weight).mul_(2)
    with pytest.raises(RuntimeError, match=f"needs the {what}.*inplace"):
        y.sum().backward()


def test_second_derivatives():
    model = spiking()
    y, _ = Checkpointed(model, Standard(4))(spikes())
    (gradient,) = torch.autograd.grad(y.square().sum(), model[1].input_weight, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda model: Checkpointed(model, "dubble"), "one of .*'double'"),
        (lambda model: Checkpointed(model, "128MB"), "memory="),
        (lambda model: Checkpointed(model, memory="128"), "with a unit"),
        (lambda model: Checkpointed(model, store="/scratch"), "Disk"),
        (lambda model: Checkpointed(model, Remote(4, Disk()), store=Host()), "one store"),
        (lambda model: Checkpointed(model.forward), "torch.nn.Module"),
        (lambda model: Checkpointed(model)(iter(spikes())), "len"),
        (lambda model: Checkpointed(model)(spikes(), lengths=[1, 2]), r"shape \[3\]"),
        (lambda model: Checkpointed(model)(spikes(), lengths=[1, 2, 24]), "the 23 steps"),
        (lambda model: Checkpointed(model)(spikes(), loss=lambda y, span: y.sum()), "reduces over time"),
        (lambda model: Checkpointed(model[0])(spikes(), loss=lambda y, span: 1.0), "return a tensor"),
        (
            lambda model: Checkpointed(torch.nn.GRU(WIDTH, 2))(spikes(), lengths=[1, 2, 3]),
            "GRU does not take",
        ),
        (lambda model: Checkpointed(model, Standard(4))(Spans(lambda *_: spikes(3), STEPS)), "span 0:4"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt(spiking())
