"""The convolutional networks that are timed, with a set activity or a trained one."""

import copy
import dataclasses
import statistics

import torch

import fewfire as ff
from benchmarks.contest import Case
from fewfire.connections import Conv2d

CLASSES = 10
MOST_CALIBRATED = 0.35  # Normalised currents are negative half of the time, so higher rates need a bias.
CALIBRATED_PIXELS = 2**16  # Over the steps of the samples on which the rates are set. More take longer.


@dataclasses.dataclass(frozen=True)
class Network:
    """Blocks of a 3 x 3 convolution, batch norm, LIF and a 2 x 2 max pool, and then a mean readout."""

    side: int
    blocks: int
    channels: int
    steps: int
    batch: int
    input_rate: float = 0.03
    rate: float = 0.02

    def __str__(self):
        blocks = f"{self.blocks} blocks of {self.channels}"
        return f"2 x {self.side} x {self.side}, {blocks}, {self.steps} steps, batch {self.batch}"

    def case(self):
        torch.manual_seed(0)
        shape, modules = (2, self.side, self.side), []
        for _ in range(self.blocks):
            # SpikingJelly's default neuron has this decay and this reset.
            layer = ff.nn.LIF(
                Conv2d(shape, 3, padding=1), self.channels, norm="batch", beta=0.5, reset="zero"
            )
            modules += [layer, ff.nn.MaxPool2d(layer.out_shape, 2)]
            shape = modules[-1].out_shape
        model = ff.nn.Sequential(*modules, ff.nn.Readout(torch.Size(shape).numel(), CLASSES))
        x = (torch.rand(self.steps, self.batch, 2 * self.side**2) < self.input_rate).float()
        samples = max(CALIBRATED_PIXELS // (self.steps * self.side**2), 1)
        if self.rate <= MOST_CALIBRATED:
            ff.nn.calibrate(model, ff.Events.from_dense(x[:, :samples]), self.rate)
        else:
            for layer in modules[::2]:
                layer.norm.bias.data.fill_(1 + statistics.NormalDist().inv_cdf(self.rate))
        return Case(model, x, torch.randint(CLASSES, (self.batch,)))

    def miniature(self):
        """It keeps the steps, for which torch.compile compiles, and its second pool leaves a row over."""
        return dataclasses.replace(self, side=10, blocks=2, channels=8, batch=2).case()


def trained_case(run, batch):
    """A batch of a run's own training data, and its model without what the peers are spared."""
    samples = run.samples("train")
    x, lengths, labels = samples.batch(range(0, len(samples), len(samples) // batch)[:batch])
    model = copy.deepcopy(run.model).train()
    for layer in model:
        if isinstance(layer, ff.nn.Layer):
            layer.dropout, layer.track_activity = 0.0, False
    for module in model.modules():
        if isinstance(module, ff.nn.Learned):
            module.requires_grad_(False)
    return Case(model, x.to_dense()[: int(lengths.min())], labels)
