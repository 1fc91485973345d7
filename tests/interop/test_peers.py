"""Converted models against the installed packages, in float64 and, on a dyadic grid, on the fast path."""

import copy
import itertools
import pickle
import runpy
from pathlib import Path

import pytest
import snntorch as snn
import torch
from torch import nn
from torch.nn.utils import prune

import fewfire as ff
from fewfire.interop import from_snntorch, from_spikingjelly

STEPS, BATCH = 20, 3

pytestmark = pytest.mark.filterwarnings("ignore::fewfire.FallbackWarning")


def lively(*modules, dtype=torch.float64):
    net = nn.Sequential(*modules).to(dtype)
    with torch.no_grad():
        for name, weight in net.named_parameters():
            if name.endswith(("weight", "bias")):
                weight.copy_((torch.randn_like(weight) * 4 + 1).round() / 8)
    return net


def run_stepwise(net, x):
    outputs = []
    for step in x:
        for module in net:
            step = module(step)
        outputs.append(step.flatten(1))
    return torch.stack(outputs)


def counterparts(net, model):
    """Each parameter of the peer with the gradient that ours has for it."""
    ours = [module for module in model if list(module.parameters()) or isinstance(module, ff.nn.Layer)]
    for module in net:
        if isinstance(module, nn.Conv2d):
            yield from zip(module.parameters(), (p.grad for p in ours.pop(0).parameters()), strict=True)
        elif isinstance(module, nn.Linear):
            fused = isinstance(ours[0], ff.nn.Layer)
            yield module.weight, ours[0].input_weight.grad.T if fused else ours[0].weight.grad
            yield module.bias, ours[0].bias.grad
        elif hasattr(module, "threshold") or hasattr(module, "v_threshold"):
            layer = ours.pop(0)
            for name, theirs in module.named_parameters():
                name = {"recurrent.weight": "recurrent_weight", "recurrent.bias": "bias"}.get(name, name)
                own = getattr(layer, name.replace("graded_spikes_", ""))
                grad = getattr(own, "raw", own).grad
                yield theirs, grad.T if name == "recurrent_weight" else grad.view_as(theirs)


def check(net, convert, shape=(6,), steps=STEPS, tolerance=1e-10):
    dtype = next(net.parameters()).dtype
    x = (torch.rand(steps, BATCH, *shape) < 0.4).to(dtype).requires_grad_()
    model = pickle.loads(pickle.dumps(convert(net)))
    expected, own_x = run_stepwise(net, x), x.detach().flatten(2).requires_grad_()
    y, _ = model(ff.Events.from_dense(own_x))
    y = y.to_dense() if isinstance(y, ff.Events) else y
    torch.testing.assert_close(y, expected, atol=1e-12, rtol=0)
    assert (expected != 0).double().mean() > 0.02 and len(expected.unique()) > 1
    weights = torch.randn_like(y)
    (expected * weights).sum().backward(), (y * weights).sum().backward()
    pairs = [(x, own_x.grad.view_as(x)), *counterparts(net, model)]
    assert len(pairs) == len(list(net.parameters())) + 1
    for theirs, grad in pairs:
        assert theirs.grad.any() or theirs.dim() == 0  # A zero reset discards a neuron's own feedback.
        torch.testing.assert_close(grad, theirs.grad, atol=tolerance * float(theirs.grad.abs().max()), rtol=0)
    return model


def snn_neuron(kind, size, **options):
    options = {"beta": torch.linspace(0.5, 1.1, size), "threshold": 0.77, "init_hidden": True} | options
    if kind == "Synaptic":
        return snn.Synaptic(alpha=0.6, learn_alpha=options.get("learn_beta", False), **options)
    if kind == "one to one":
        return snn.RLeaky(all_to_all=False, V=-0.3, **options)
    return snn.RLeaky(linear_features=size, **options) if kind == "RLeaky" else snn.Leaky(**options)


@pytest.mark.parametrize("kind", ["Leaky", "Synaptic", "RLeaky", "one to one"])
@pytest.mark.parametrize("reset", ["subtract", "zero", "none"])
@pytest.mark.parametrize(("delay", "learn"), [(True, False), (True, True), (False, True)])
def test_snntorch_neurons(unrounded, kind, reset, delay, learn):
    options = {"reset_mechanism": reset, "reset_delay": delay, "learn_beta": learn, "learn_threshold": learn}
    net = lively(
        nn.Linear(6, 9), snn_neuron(kind, 9, **options), nn.Linear(9, 5), snn_neuron(kind, 5, **options)
    )
    check(net, from_snntorch)


@pytest.mark.parametrize("name", ["atan", "fast_sigmoid", "sigmoid", "straight_through_estimator"])
def test_snntorch_surrogates_and_graded_spikes(unrounded, name):
    surrogate = getattr(snn.surrogate, name)(*([] if name.startswith("straight") else [3]))
    graded = {"graded_spikes_factor": torch.arange(1.0, 8), "learn_graded_spikes_factor": True}
    check(lively(nn.Linear(6, 7), snn_neuron("Leaky", 7, spike_grad=surrogate, **graded)), from_snntorch)


def test_snntorch_convolutions(unrounded):
    neuron = snn.Leaky(beta=torch.tensor([0.5, 0.9, 0.7]).view(3, 1, 1), threshold=0.77, init_hidden=True)
    net = lively(nn.Conv2d(2, 3, 3), nn.MaxPool2d(2), neuron, nn.Flatten(), nn.Linear(12, 4))
    check(net, lambda net: from_snntorch(net, shape=(2, 6, 6)), (2, 6, 6))
    with pytest.raises(ValueError, match="module 0, Conv2d: its size is unknown; pass shape"):
        from_snntorch(net)


def test_ordinary_neurons_become_built_in_layers_and_copies():
    net = lively(nn.Linear(6, 9), snn.Leaky(0.9), nn.Linear(9, 4), snn.Synaptic(0.5, 0.9, learn_beta=True))
    net[0].weight.requires_grad_(False)
    before, generator = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    model = from_snntorch(net[0], net[1], net[2:], surrogate=ff.surrogate.Boxcar())
    assert torch.equal(torch.get_rng_state(), generator)
    assert [type(layer) for layer in model] == [ff.nn.LIF, ff.nn.CubaLIF]
    assert model[0].surrogate == ff.surrogate.Boxcar() and not model[0].input_weight.requires_grad
    for parameter in model.parameters():
        assert parameter.is_contiguous()
        parameter.detach().zero_()
    torch.testing.assert_close(net.state_dict(), before)


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.lif = nn.Linear(4, 4), snn.Leaky(0.9)


class Leaky(snn.Leaky):
    pass


def changed_reset():
    neuron = snn.Leaky(0.9)
    neuron.reset_mechanism = "zero"
    return neuron


@pytest.mark.filterwarnings("ignore:Inhibition")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: snn.Leaky(0.9, inhibition=True), "inhibition"),
        (lambda: snn.Leaky(0.9, state_quant=torch.round), "state_quant"),
        (lambda: snn.Leaky(0.9, spike_grad=snn.surrogate.triangular()), "pass surrogate="),
        (lambda: snn.Leaky(0.9, surrogate_disable=True), "pass surrogate="),
        (lambda: snn.Leaky(torch.ones(3)), "does not fit"),
        (lambda: snn.RLeaky(0.9, conv2d_channels=4, kernel_size=3), "recurrence through Conv2d"),
        (lambda: snn.Alpha(0.9, 0.8), "only snntorch's Leaky, Synaptic, RLeaky"),
        (lambda: Leaky(0.9), "only snntorch's"),
        (lambda: nn.BatchNorm1d(4, track_running_stats=False), "no running statistics"),
        (lambda: nn.BatchNorm1d(5), "5 channels do not fit"),
        (lambda: prune.identity(nn.Linear(4, 4), "weight"), "hooks"),
        (lambda: [nn.Linear(4, 4)] * 2, "shares parameters"),
        (lambda: nn.Linear(5, 4), "does not fit"),
        (changed_reset, "changed after construction"),
        (Custom, "in the order they run: net.fc, net.lif"),
    ],
)
def test_what_cannot_be_matched_raises(make, message):
    with pytest.raises(ValueError, match=f"cannot convert module [12], .*{message}"):
        from_snntorch(nn.Linear(4, 4), make())


@pytest.mark.parametrize(
    ("tau", "decay_input", "v_reset", "detach"),
    [
        *itertools.product([3.0], [True, False], [0.0, -0.31, None], [True, False]),
        (None, False, -0.31, False),
        (None, False, None, True),
    ],
)
def test_spikingjelly_neurons(jelly, tau, decay_input, v_reset, detach):
    def neuron(surrogate):
        options = {
            "v_threshold": 0.27,
            "v_reset": v_reset,
            "surrogate_function": surrogate,
            "detach_reset": detach,
        }
        return jelly.neuron.LIFNode(tau, decay_input, **options) if tau else jelly.neuron.IFNode(**options)

    first, second = neuron(jelly.surrogate.Sigmoid()), neuron(jelly.surrogate.ATan(3.0))
    check(lively(jelly.layer.Linear(6, 9), first, nn.Linear(9, 5), second), from_spikingjelly)


def test_spikingjelly_convolutions_in_multi_step_mode(jelly):
    layer = jelly.layer
    net = lively(
        layer.Conv2d(2, 3, 3),
        jelly.neuron.LIFNode(),
        layer.AvgPool2d(2),
        layer.Flatten(),
        layer.Linear(12, 4),
    )
    for module in net:
        module.step_mode = "m"
    x = torch.rand(STEPS, BATCH, 2, 6, 6, dtype=torch.float64)
    torch.testing.assert_close(from_spikingjelly(net, shape=(2, 6, 6))(x)[0], net(x))


def test_spikingjelly_refusals(jelly):
    refused = {
        "only spikingjelly's LIFNode": jelly.neuron.QIFNode(),
        "DropConnectLinear: only": jelly.layer.DropConnectLinear(4, 4),
        "pass surrogate=": jelly.neuron.LIFNode(surrogate_function=jelly.surrogate.Erf()),
        "smooth values": jelly.neuron.LIFNode(surrogate_function=jelly.surrogate.ATan(spiking=False)),
    }
    for message, module in refused.items():
        with pytest.raises(ValueError, match=message):
            from_spikingjelly(nn.Linear(4, 4), module)


HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("place", ["", "0", "0.1", None])
def test_hooks_anywhere_are_refused(kind, place):
    net = nn.Sequential(nn.Sequential(nn.Linear(4, 4), snn.Leaky(0.9)))
    if place is None:
        register = getattr(nn.modules.module, f"register_module_{kind}")
    else:
        register = getattr(net.get_submodule(place), f"register_{kind}")
    with register(lambda *_: None), pytest.raises(ValueError, match=r"cannot convert .*hooks"):
        from_snntorch([net])
    assert len(from_snntorch([net])) == 1


def test_hooks_on_parameters_and_replaced_methods_are_refused():
    net = nn.Sequential(nn.Linear(4, 4), snn.Leaky(0.9))
    with net[0].weight.register_hook(torch.sign), pytest.raises(ValueError, match="its weight has hooks"):
        from_snntorch(net)
    net[1].fire = torch.relu
    with pytest.raises(ValueError, match="module 1, Leaky: its method fire has been replaced"):
        from_snntorch(net)
    net.forward = torch.relu
    with pytest.raises(ValueError, match="enclosing Sequential: its method forward"):
        from_snntorch(net)


def test_spikingjelly_containers(jelly):
    layer, x = jelly.layer, torch.rand(STEPS, BATCH, 6, dtype=torch.float64)
    neurons = layer.MultiStepContainer(jelly.neuron.LIFNode())
    net = lively(layer.SeqToANNContainer(nn.Linear(6, 9)), neurons)
    assert torch.equal(from_spikingjelly(net)(x)[0].to_dense(), spikes := net(x)) and spikes.any()
    neurons.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="enclosing MultiStepContainer: it has hooks"):
        from_spikingjelly(net)
    neuron = jelly.neuron.IFNode()
    for stateless in layer.SeqToANNContainer(neuron), layer.StepModeContainer(False, "m", neuron):
        with pytest.raises(ValueError, match="all steps as one batch"):
            from_spikingjelly(nn.Linear(6, 9), stateless)


@pytest.mark.parametrize(
    "change",
    [
        lambda neuron: neuron.set_reset_value("v", 0.5),
        lambda neuron: neuron.set_reset_value("v", torch.rand(BATCH, 9)),
        lambda neuron: setattr(neuron, "v_reset", -0.3),
        lambda neuron: setattr(neuron, "v_reset", None),
        lambda neuron: setattr(neuron, "v", 0.5),
    ],
)
def test_another_starting_potential_is_refused_until_the_advice_is_followed(jelly, change):
    net = lively(nn.Linear(6, 9), neuron := jelly.neuron.LIFNode(v_threshold=0.27, v_reset=-0.1))
    change(neuron)
    with pytest.raises(ValueError, match=r"(?s)module 1, LIFNode: its potential starts at .*set_reset_value"):
        from_spikingjelly(net)
    neuron.set_reset_value("v", neuron.v_reset or 0.0)
    neuron.reset()
    check(net, from_spikingjelly)


def test_spikingjelly_on_the_fast_path_fires_on_the_threshold(jelly):
    net = lively(nn.Linear(6, 40), jelly.neuron.LIFNode(v_threshold=0.25), dtype=torch.float32)
    with ff.backend("cpu"):
        model = check(net, from_spikingjelly, steps=12, tolerance=1e-5)
        spikes, _ = model(torch.eye(6)[None])
    on_threshold = net[0](torch.eye(6)) == 0.5
    assert on_threshold.any() and spikes.to_dense()[0][on_threshold].all()


def test_snntorch_on_the_fast_path():
    neuron = snn_neuron("RLeaky", 40, beta=0.5, learn_beta=True, reset_mechanism="zero")
    with ff.backend("cpu"):
        check(lively(nn.Linear(6, 40), neuron, dtype=torch.float32), from_snntorch, steps=12, tolerance=1e-5)


def test_the_example():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "from_snntorch.py"))
    agreement, accuracy = example["main"](epochs=1)
    assert agreement > 0.99 and accuracy > 0.8
