"""The peers' convolutional networks, with their norms, pools, dropout and votes, against the packages."""

import copy
import pickle
from pathlib import Path

import pytest
import snntorch as snn
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import fewfire as ff
from fewfire.interop import from_snntorch, from_spikingjelly
from tests.interop import old_models

pytestmark = pytest.mark.filterwarnings("ignore::fewfire.FallbackWarning")


def unsettle(net):
    """Norms start as the identity, under which a mistake in one would not show."""
    with torch.no_grad():
        for module in net.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.1), module.running_var.uniform_(0.02, 0.2)
                if module.affine:
                    module.weight.uniform_(1, 3), module.bias.normal_(0.3, 0.2)
            elif isinstance(module, nn.Linear):
                module.weight.mul_(8)
    return net


def check(net, model, run, x, pairs):
    """`pairs` names the copy of each parameter. The same seed gives both the same dropout."""
    own_x, x = x.flatten(2).clone().requires_grad_(), x.requires_grad_()
    torch.manual_seed(1)
    expected = run(x).flatten(2)
    torch.manual_seed(1)
    y = model(ff.Events.from_dense(own_x))[0].to_dense()
    assert_close(y, expected)
    assert expected.std() > 0.01
    weights = torch.randn_like(y)
    (expected * weights).sum().backward(), (y * weights).sum().backward()
    assert_close(own_x.grad, x.grad.flatten(2))
    for theirs, ours in pairs.items():
        original, grad = net.get_parameter(theirs), model.get_parameter(ours).grad
        assert original.grad.abs().max() > 1e-9, theirs
        assert_close(
            grad.T if original.dim() == 2 else grad,
            original.grad.view(-1) if grad.dim() == 1 else original.grad,
        )


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("training", "decay_input"), [(True, True), (False, False)])
def test_the_dvs_gesture_network(jelly, training, decay_input):
    from spikingjelly.activation_based.model.parametric_lif_net import DVSGestureNet

    options = {"surrogate_function": jelly.surrogate.ATan(), "detach_reset": True, "decay_input": decay_input}
    net = unsettle(DVSGestureNet(2, jelly.neuron.ParametricLIFNode, v_threshold=0.6, **options)).train(
        training
    )
    jelly.functional.set_step_mode(net, "m")
    model = pickle.loads(pickle.dumps(from_spikingjelly(net, shape=(2, 128, 128))))
    assert [type(module) for module in model[:10]] == [ff.nn.Layer, ff.nn.MaxPool2d] * 5
    pairs = {}
    for block in range(5):
        own = {
            "0.weight": "input_weight",
            "1.weight": "norm.weight",
            "1.bias": "norm.bias",
            "2.w": "leak.raw",
        }
        pairs |= {f"{4 * block + int(k[0])}{k[1:]}": f"{2 * block}.{name}" for k, name in own.items()}
    for theirs, ours in (22, 11), (25, 13):
        pairs |= {f"{theirs}.weight": f"{ours}.input_weight", f"{theirs}.bias": f"{ours}.bias"}
        pairs[f"{theirs + 1}.w"] = f"{ours}.leak.raw"
    assert len(pairs) == len(list(net.parameters())) == len(list(model.parameters()))
    check(net.conv_fc, model, net, (torch.rand(4, 2, 2, 128, 128) < 0.1).double(), pairs)
    assert_close(model[8].norm.state_dict(), net.conv_fc[17].state_dict())


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("training", [True, False])
def test_norms_anywhere_in_containers_that_see_all_steps(jelly, training):
    def together(*modules):
        return jelly.layer.SeqToANNContainer(*modules)

    def neuron():
        return jelly.neuron.LIFNode(v_threshold=0.5, step_mode="m")

    net = nn.Sequential(
        together(
            nn.BatchNorm2d(2), nn.Conv2d(2, 4, (3, 2), 1, (1, 0), groups=2), nn.BatchNorm2d(4, momentum=None)
        ),
        neuron(),
        jelly.layer.Dropout2d(0.3, step_mode="m"),
        together(
            nn.AvgPool2d(2), nn.Flatten(2), nn.Conv1d(4, 3, 2), nn.Flatten(), nn.BatchNorm1d(15, affine=False)
        ),
        neuron(),
        together(nn.Linear(15, 6), nn.BatchNorm1d(6)),
    )
    model = from_spikingjelly(unsettle(net).train(training), shape=(2, 6, 5))
    pairs = {"0.0.weight": "0.norm.weight", "0.1.weight": "1.input_weight", "0.2.bias": "1.norm.bias"}
    pairs |= {"3.2.weight": "4.input_weight", "5.0.weight": "6.input_weight", "5.1.weight": "6.norm.weight"}
    x = torch.rand(5, 3, 2, 6, 5)
    check(net, model, net, x, pairs)
    jelly.functional.reset_net(net)  # The running statistics have followed, with the biases inside them.
    assert_close(model.eval()(x)[0], net.eval()(x))


@pytest.mark.usefixtures("float64", "unrounded")
def test_snntorch_with_norms_learned_channels_and_a_recurrent_convolution():
    first = snn.Leaky(torch.rand(3, 1, 1), learn_beta=True, init_hidden=True)
    second = snn.RLeaky(0.8, conv2d_channels=2, kernel_size=3, threshold=0.2, init_hidden=True)
    modules = nn.Conv2d(2, 3, 3, padding="same"), nn.BatchNorm2d(3), first, nn.MaxPool2d(3, 2, 1)
    net = unsettle(nn.Sequential(*modules, nn.Conv2d(3, 2, 2), second))
    with pytest.warns(UserWarning, match="takes its statistics from each step"):
        from_snntorch(net, shape=(2, 7, 8))
    model = from_snntorch(net.eval(), shape=(2, 7, 8))
    assert [type(module) for module in model] == [ff.nn.LIF, ff.nn.MaxPool2d, ff.nn.LIF]
    pairs = {"0.weight": "0.input_weight", "1.weight": "0.norm.weight", "2.beta": "0.beta.raw"}
    pairs |= {"4.bias": "2.bias", "5.recurrent.weight": "2.recurrent_weight", "5.recurrent.bias": "2.bias"}
    check(net, model, lambda x: torch.stack([net(step) for step in x]), torch.rand(6, 2, 2, 7, 8), pairs)


def test_a_frozen_norm_stays_frozen_in_a_model_that_trains():
    model = from_snntorch(nn.Linear(3, 4), nn.BatchNorm1d(4).eval(), snn.Leaky(0.9))
    assert model[0].training and not model[0].norm.training


def test_a_held_mask_is_state_and_keeps_events_sparse(jelly):
    model = from_spikingjelly(jelly.layer.Dropout(0.5), nn.Linear(40, 4), jelly.neuron.IFNode())
    x = ff.Events.from_dense(torch.ones(12, 3, 40))
    first, state = model[0](x[:5])
    y = ff.Events.cat([first, model[0](x[5:], state)[0]]).to_dense()
    assert (y == y[0]).all() and y.unique().tolist() == [0, 2] and not torch.equal(y[0, 0], y[0, 1])
    with pytest.raises(ValueError, match=r"mask of shape \[2, 40\], got \[3, 40\]"):
        model[0](x[:, :2], state)
    gradients = []
    for network in model, ff.nn.Checkpointed(model, ff.checkpoint.Standard(4)):
        torch.manual_seed(1)
        gradients += torch.autograd.grad(network(x)[0].sum(), model[1].input_weight)
    assert_close(*gradients)


@pytest.mark.parametrize("name", ["snntorch", "graph"])
def test_a_state_dict_of_version_0_1_loads(name):
    old = load_file(Path(__file__).parent / f"version1/{name}.safetensors")
    x, y, model = old.pop("x"), old.pop("y"), copy.deepcopy(getattr(old_models, name)())
    assert "0.module.weight" in old and not any(isinstance(each, nn.Conv2d) for each in model.modules())
    assert y.std(0).min() > 0
    model.load_state_dict(old)
    again = nn.ModuleDict({"inner": getattr(old_models, name)()})
    with ff.backend("reference"):
        assert_close(model(x)[0], y)
        for state in old, model.state_dict():
            again.load_state_dict({f"inner.{key}": value for key, value in state.items()})
            assert_close(again["inner"](x)[0], y)
