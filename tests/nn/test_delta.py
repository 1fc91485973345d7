"""Delta layers stand in for torch's."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import fewfire as ff
from fewfire import nn
from fewfire.events import lists
from fewfire.nn import delta_pass
from tests.nn.oracle import Oracle
from tests.nn.trial import as_dict, assert_close, flatten, with_gradients

pytestmark = pytest.mark.usefixtures("on_backend")
each_kind = pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])


def pair(kind, **options):
    theirs = getattr(torch.nn, kind)(5, 7, **options)
    ours = getattr(nn, f"Delta{kind}")(5, 7, **options, threshold=0)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    return ours, theirs


def assert_alike(ours, theirs, x, batch, pack=lambda x: x):
    """Without an initial state, and with a plain one."""
    shape = (theirs.num_layers * (1 + theirs.bidirectional), *batch, 7)
    h, c = (torch.randn(shape, requires_grad=True) for _ in range(2))
    for start in (None, (h, c) if theirs.mode == "LSTM" else h):
        results = []
        for layer in (ours, theirs):
            y, state = layer(pack(x), start)
            parts = dict(zip("hc", state if isinstance(state, tuple) else [state], strict=False))
            parts |= {"y": y} if torch.is_tensor(y) else {"y": y.data, "sizes": y.batch_sizes}
            results.append(
                with_gradients(parts, {"x": x, "h0": h, "c0": c, **dict(layer.named_parameters())})
            )
        assert_close(*results, tolerance=2e-5)


@each_kind
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False},
        {"batch_first": True},
        {"num_layers": 3, "dropout": 0.5},
        {"num_layers": 2, "bidirectional": True, "batch_first": True},
    ],
    ids=str,
)
def test_threshold_0_is_torch(kind, options):
    ours, theirs = (layer.eval() for layer in pair(kind, **options))
    x = torch.randn(6, 4, 5, requires_grad=True)
    batch_first = theirs.batch_first
    assert_alike(ours, theirs, x, [6 if batch_first else 4])
    assert_alike(ours, theirs, x[:, 0], [])
    for lengths in ([4, 4, 3, 1], [2, 4, 1, 3]):
        ordered = lengths[0] == 4

        def pack(x, lengths=lengths, ordered=ordered):
            return pack_padded_sequence(x[:4], lengths, batch_first, enforce_sorted=ordered)

        assert_alike(ours, theirs, x, [4], pack)


def test_relu_and_positional_arguments_are_torch():
    arguments = 5, 7, 2, "relu", False, True, 0.0, True
    theirs, ours = torch.nn.RNN(*arguments), nn.DeltaRNN(*arguments, threshold=0)
    ours.load_state_dict(theirs.state_dict())
    assert_alike(ours, theirs, torch.randn(3, 6, 5, requires_grad=True), [3])


@each_kind
def test_an_input_that_stands_still_keeps_its_gradient_at_threshold_0(kind):
    assert_alike(*pair(kind), torch.zeros(4, 2, 5, requires_grad=True), [2])


@each_kind
def test_the_returned_state_works_in_torch_and_as_hx(kind):
    (ours, theirs), x = pair(kind), torch.randn(6, 2, 5)
    _, state = ours(x[:3])
    expected = {"y": theirs(x)[0][3:]}
    assert_close({"y": theirs(x[3:], state)[0]}, expected)
    assert_close({"y": ours(x[3:], hx=state)[0]}, expected)


@each_kind
def test_thresholds_can_change_after_training(kind):
    layer, x = getattr(nn, f"Delta{kind}")(5, 7), torch.randn(8, 2, 5)
    layer(x)
    layer.threshold = 0.4
    layer.hidden_threshold = 0.05
    assert layer.threshold == (0.4, 0.05)
    assert_close({"y": layer(x)[0]}, {"y": Oracle(layer, torch.tensor([8, 8]))(layer, x.double(), {})[0]})


def test_a_change_of_exactly_the_threshold_is_sent():
    layer = nn.DeltaRNN(1, 1, nonlinearity="relu", bias=False, input_threshold=0.5)
    layer.load_state_dict({"weight_ih_l0": torch.ones(1, 1), "weight_hh_l0": torch.zeros(1, 1)})
    x = torch.tensor([0.25, 0.5, 0.75, 1.0, 0.75, 0.25])[:, None]
    assert layer(x)[0].flatten().tolist() == [0, 0.5, 0.5, 1, 1, 0.25]


def test_the_penalty_is_the_mean_size_of_the_changes_sent():
    layer, x, lengths = nn.DeltaRNN(5, 7, 2, track_activity=True), torch.randn(8, 2, 5), torch.tensor([8, 3])
    oracle = Oracle(layer, lengths)
    _, state = oracle(layer, x.double(), {})
    expected = (state["activity_l0"] + state["activity_l1"]).sum() / (11 * 7)
    actual = nn.delta_penalty(nn.Sequential(layer)(x, lengths=lengths)[1])
    copies = {name: oracle.copies[p] for name, p in layer.named_parameters()}
    assert_close(
        with_gradients({"penalty": actual}, dict(layer.named_parameters())),
        with_gradients({"penalty": expected}, copies),
    )


@each_kind
def test_a_long_call_equals_short_ones(kind, backend):
    if backend == "reference" and kind != "RNN":
        pytest.skip("slow in a Python loop, and the code is the same for all three")
    layer = getattr(nn, f"Delta{kind}")(5, 7, threshold=0)
    x, lengths, results = torch.randn(1100, 2, 5), torch.tensor([1100, 1000]), []
    for spans in (x.split(400), [x]):
        state, outputs, done = None, [], 0
        for span in spans:
            with torch.no_grad():
                y, state = layer(span, state, lengths=(lengths - done).clamp(0, len(span)))
            outputs.append(y)
            done += len(span)
        results.append(flatten({"y": torch.cat(outputs), "state": as_dict(state)}))
    assert_close(*results)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_running_sums_do_not_drift_over_100000_steps(kind, backend):
    if backend == "reference":
        pytest.skip("too slow in a Python loop")
    ours, theirs = pair(kind)
    x = torch.randn(100_000, 1, 5)
    with torch.no_grad(), ff.backend(backend):
        y = ours(x)[0]
        # The cell forgets within tens of steps, so a short exact run gives the truth at the end.
        exact = theirs.double()(x[-3000:].double())[0]
    assert (y[-2500:] - exact[-2500:]).abs().max() < 2e-5


@each_kind
@pytest.mark.parametrize("lengths", [None, [11, 4, 0]])
def test_events_in_short_spans_equal_the_dense_input(kind, lengths, monkeypatch):
    monkeypatch.setattr(delta_pass, "_DENSE_ELEMENTS", 2 * 3 * 5)
    monkeypatch.setattr(delta_pass, "REFRESH_STEPS", 7)
    layer = getattr(nn, f"Delta{kind}")(5, 7, bidirectional=True)
    events = ff.Events.from_dense(torch.randn(11, 3, 5) * (torch.rand(11, 3, 5) < 0.4))
    values, weights = lists(events).values.requires_grad_(), torch.randn(11, 3, 14)
    found = []
    for x in (events, events.to_dense()):
        y, state = layer(x, lengths=lengths)
        gradients = torch.autograd.grad((y * weights).sum(), [values, *layer.parameters()])
        found.append([y, state.memory, gradients])
    torch.testing.assert_close(*found)


def test_a_streaming_step_checks_the_cell_state_too():
    layer, frame = ff.nn.DeltaLSTM(3, 4), torch.randn(1, 2, 3)
    _, state = layer(frame)
    wrong = torch.utils._pytree.tree_map(lambda part: part[:, :1] if part is state[1] else part, state)
    with pytest.raises(ValueError, match=r"'c' of shape \[1, 2, 4\], got \[1, 1, 4\]"):
        layer(frame, wrong)
