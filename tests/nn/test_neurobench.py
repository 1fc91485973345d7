"""The profile's figures against those of the neurobench package, for converted snnTorch models."""

import pytest
import snntorch as snn
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fewfire as ff
from fewfire.connections import Delays


def leaky(**options):
    return snn.Leaky(beta=0.5, init_hidden=True, **options)


NETWORKS = {
    "linear": (lambda: [nn.Linear(12, 9), leaky(), nn.Linear(9, 4), leaky(output=True)], (12,)),
    "convolution": (
        lambda: [
            nn.Conv2d(2, 3, 3, padding=1),
            leaky(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(12, 4),
            leaky(output=True),
        ],
        (2, 4, 4),
    ),
}


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("name", NETWORKS)
def test_the_figures_are_neurobenchs(name, sparse):
    pytest.importorskip("neurobench")
    from neurobench.benchmarks import Benchmark
    from neurobench.metrics import static, workload
    from neurobench.models import SNNTorchModel, TorchModel

    modules, shape = NETWORKS[name]
    net = nn.Sequential(*modules())
    with torch.no_grad():  # On a grid, so that rounding flips no spike and some weights are zero.
        for parameter in net.parameters():
            parameter.copy_((3 * torch.randn_like(parameter)).round() / 8)
    model = ff.interop.from_snntorch(net, shape=shape).eval()
    x = (torch.rand(6, 8, *shape) < 0.3).float()
    x[0, 3] *= 2  # A step of one batch holds counts, and so multiplies.
    batches = DataLoader(TensorDataset(x, torch.zeros(len(x))), batch_size=4)
    with ff.backend("reference"), ff.profile(model) as counted:
        for part, _ in batches:
            steps = part.transpose(0, 1).flatten(2)
            model(ff.Events.from_dense(steps) if sparse else steps)
    metrics = [
        [static.ConnectionSparsity, static.ParameterCount],
        [workload.ActivationSparsity, workload.SynapticOperations],
    ]
    expected = Benchmark(SNNTorchModel(net), batches, [], [], metrics).run(quiet=True)
    expected["Footprint"] = static.Footprint()(
        TorchModel(model)
    )  # snnTorch's also holds its last potentials.
    found = counted.neurobench()
    assert min(expected["SynapticOperations"].values()) > 0 and expected["ConnectionSparsity"] > 0
    assert found.pop("SynapticOperations") == pytest.approx(expected.pop("SynapticOperations"))
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    "layer", [lambda: ff.nn.DeltaGRU(5, 4), lambda: ff.nn.LIF(Delays(5, longest=3), 4, recurrent=True)]
)
def test_without_zero_weights_they_are_the_profiles_own(layer):
    model = ff.nn.Sequential(layer(), ff.nn.Readout(4, 2))
    with ff.backend("reference"), ff.profile(model) as counted:
        model(ff.Events.from_dense(torch.rand(9, 3, 5) < 0.5), lengths=[9, 4, 7])
    found = counted.neurobench(executions=1)["SynapticOperations"]
    assert (found["Dense"], found["Effective_MACs"] + found["Effective_ACs"]) == (
        counted.forward.dense,
        counted.forward.effective,
    )
