"""Moves a snnTorch model to fewfire, checks that it spikes alike, and trains it there.

Needs `pip install snntorch`. Run with `python examples/from_snntorch.py`.
"""

from collections.abc import Callable

import snntorch as snn
import torch

import fewfire as ff


class Net(torch.nn.Module):
    """A model as snnTorch's tutorials write it."""

    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.fc1, self.lif1 = torch.nn.Linear(inputs, 128), snn.Leaky(beta=0.9)
        self.fc2, self.lif2 = torch.nn.Linear(128, classes), snn.Leaky(beta=0.9)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mem1, mem2, spikes = self.lif1.reset_mem(), self.lif2.reset_mem(), []
        for step in x:
            hidden, mem1 = self.lif1(self.fc1(step), mem1)
            output, mem2 = self.lif2(self.fc2(hidden), mem2)
            spikes.append(output)
        return torch.stack(spikes)


def train(model: torch.nn.Module, count_spikes: Callable, samples: ff.data.Samples, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        for indices in torch.randperm(len(samples)).split(32):
            x, _, labels = samples.batch(indices)
            loss = torch.nn.functional.cross_entropy(count_spikes(x), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def main(epochs: int = 5) -> tuple[float, float]:
    torch.manual_seed(0)
    data = ff.data.load("digits")
    x, _, labels = data.test.batch(range(len(data.test)))
    net = Net(data.inputs, len(data.classes))
    train(net, lambda x: net(x.to_dense()).sum(0), data.train, epochs=1)

    # Name the modules in the order they run. The time loop and the membranes go away.
    model = ff.interop.from_snntorch(net.fc1, net.lif1, net.fc2, net.lif2)
    with torch.no_grad():
        theirs, ours = net(x.to_dense()), model(x)[0].to_dense()
    agreement = float((theirs * ours).sum() / torch.maximum(theirs, ours).sum())
    print(f"{agreement:.2%} of {int(theirs.sum()):,} output spikes are the same")

    train(model, lambda x: model(x)[0].sum(0), data.train, epochs)
    with torch.no_grad():
        accuracy = float((model(x)[0].sum(0).argmax(1) == labels).float().mean())
    print(f"test accuracy after {epochs} more epochs in fewfire: {accuracy:.1%}")
    return agreement, accuracy


if __name__ == "__main__":
    main()
