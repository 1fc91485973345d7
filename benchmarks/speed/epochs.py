"""Whole epochs of trained recipes, loading and optimiser included, beside the same model in snnTorch."""

import os
from pathlib import Path

import torch

import fewfire as ff
from benchmarks.speed.peers import run_snntorch, to_snntorch
from fewfire.bench.comparison import activity
from fewfire.bench.timing import measure
from fewfire.training.loop.optimizer import Optimizer
from fewfire.training.loop.trainer import Trainer, run_epoch


def trained(name):
    """The built-in recipe's run, trained once and kept."""
    if "FEWFIRE_DATA" not in os.environ:
        raise SystemExit("set FEWFIRE_DATA to the folder that holds nmnist, fsdd and speech_commands")
    folder = Path("runs") / f"speed-{name}"
    if (folder / "report.html").exists():
        return ff.training.load_run(folder)
    return ff.training.train(name, folder, changes={"path": os.environ["FEWFIRE_DATA"]}, resume=True)


class Still(Trainer):
    """Does all the work of training with a step size of zero, so the activity stays the trained one."""

    def update(self, batch, learning_rate):
        super().update(batch, 0.0)


class InSnnTorch(Still):
    def __init__(self, recipe, model):
        super().__init__(recipe, model)
        self.layers = [to_snntorch(layer, "boxcar") for layer in model[:-1]]
        self.network = self.forward
        own = [parameter for layer in self.layers for parameter in layer.parameters()]
        self.optimizer = Optimizer([*model.parameters(), *own], recipe.train)

    def forward(self, x, lengths):
        h, readout = x.to_dense(), self.model[-1]
        left = (lengths - torch.arange(len(h))[:, None]).clamp(min=0)
        rates = []
        for ours, theirs in zip(self.model, self.layers, strict=False):
            currents = h @ ours.input_weight
            h = run_snntorch(theirs, currents if ours.bias is None else currents + ours.bias)
            rates.append(torch.einsum("tb,tbn->n", (left > 0) / lengths.sum(), h))
            h = torch.nn.functional.dropout(h, ours.dropout)
        shares = (1 - readout.beta**left) / ((1 - readout.beta) * lengths)  # The mean of a leaky integrator.
        return torch.einsum("tb,tbc->bc", shares, h @ readout.input_weight + readout.bias), rates

    def penalty(self, rates):
        settings = self.recipe.train
        return settings.rate_penalty * sum((rate - settings.target_rate).square().mean() for rate in rates)


def epoch_row(name):
    run = trained(name)
    samples, losses = run.samples("train"), {}

    def epoch(label, trainer):
        return lambda: losses.update({label: run_epoch(trainer, samples, 0)})

    trainers = {"fewfire": Still(run.recipe, run.model), "snnTorch": InSnnTorch(run.recipe, run.model)}
    timings = measure({label: epoch(label, trainer) for label, trainer in trainers.items()}, rounds=2)
    batch = samples.batch(range(0, len(samples), len(samples) // 64))
    seen = activity(run.model.eval(), lambda: run.model(batch.x, lengths=batch.lengths))
    widths = "-".join(map(str, (run.recipe.data.inputs, *run.recipe.model.hidden)))
    return {
        "name": f"{name}, {widths}",
        "firing": seen.firing,
        "listed": seen.listed,
        "ms": timings,
        "epoch": losses,
    }


def epoch_rows():
    return map(epoch_row, ("nmnist", "fsdd"))
