"""What a pipeline's delay costs in accuracy, and how much compensation and prediction win back.

python -m benchmarks pipeline-accuracy mnist --data DIR     # DIR holds the four gzipped IDX files
python -m benchmarks pipeline-accuracy digits               # the spiking recipe
"""

import dataclasses
import functools
import gzip
import statistics
import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy

import fewfire as ff
from fewfire.training import parallel
from fewfire.training.loop.fit import initial_model
from fewfire.training.loop.trainer import run_epoch
from fewfire.training.runs.evaluation import evaluate

METHODS = {
    "sgd": {},
    "plain": {"compensate": False},
    "compensation": {"compensate": True},
    "prediction": {"compensate": False, "predict": "weights"},
    "both": {"compensate": True, "predict": "weights"},
    "both-velocity": {"compensate": True, "predict": "velocity"},
}


class Residual(torch.nn.Linear):
    def forward(self, x):
        return x + super().forward(x.relu())


class Mnist:
    """Sixteen stages of one linear layer each, on images pooled to 14 x 14."""

    batch, length, lr, unit = 8, 5000, 0.02, "updates"

    def __init__(self, folder):
        def read(name, header):
            raw = gzip.decompress((Path(folder) / f"{name}-ubyte.gz").read_bytes())
            return torch.from_numpy(np.frombuffer(raw, np.uint8, offset=header).copy())

        def part(name):
            images = read(f"{name}-images-idx3", 16).view(-1, 1, 28, 28) / 255
            images = torch.nn.functional.avg_pool2d(images, 2).flatten(1)
            return (images - 0.1307) / 0.3081, read(f"{name}-labels-idx1", 8).long()

        train, validation = zip(*(tensor.split(55_000) for tensor in part("train")), strict=True)
        self.splits = {"train": train, "validation": validation, "test": part("t10k")}

    def accuracy(self, method, seed, split):
        torch.manual_seed(seed)
        head = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(48, 10))
        model = torch.nn.Sequential(torch.nn.Linear(196, 48), *(Residual(48, 48) for _ in range(14)), head)
        images, labels = self.splits["train"]
        epochs = -(-self.length * self.batch // len(labels))
        order = torch.cat([torch.randperm(len(labels)) for _ in range(epochs)])
        stages = [len(model)] if method == "sgd" else [1] * len(model)
        optimizer = functools.partial(self.optimizer, **METHODS[method])
        pipeline = ff.distributed.Pipeline(model, stages, cross_entropy, optimizer, simulate=True)
        for indices in order.split(self.batch)[: self.length]:
            pipeline.step(images[indices], labels[indices])
        pipeline.drain()
        images, labels = self.splits[split]
        with torch.no_grad():
            return (model(images).argmax(1) == labels).float().mean().item()

    def optimizer(self, parameters, delay, **method):
        lr, momentum = ff.optim.scale_to_batch(self.lr, 0.9, reference=128, batch=self.batch)
        made = ff.optim.DelayedSGD(parameters, lr, momentum, delay, **method)
        progress = (update / self.length for update in range(1, self.length + 1))

        def schedule(*_):  # Rises over the first tenth, and falls to zero over the second half.
            done = next(progress)
            made.param_groups[0]["lr"] = lr * min(10 * done, 1, 2 * (1 - done))

        made.register_step_pre_hook(schedule)
        return made


class Digits:
    """The built-in recipe, with three LIF layers and a readout, with a stage for each."""

    batch, length, lr, unit = 8, 5, 0.1, "epochs"

    def __init__(self, _):
        recipe = ff.training.Recipe.read("digits")
        self.splits = ff.data.load(recipe.data)
        self.recipe = dataclasses.replace(recipe, data=self.splits.settings)

    def accuracy(self, method, seed, split):
        lr, momentum = ff.optim.scale_to_batch(self.lr, 0.9, reference=128, batch=self.batch)
        stages = [4] if method == "sgd" else [1] * 4
        changes = {"hidden": [128] * 3, "epochs": self.length, "batch_size": self.batch, "train.seed": seed}
        changes |= {
            "optimizer": "sgd",
            "learning_rate": lr,
            "momentum": momentum,
            "weight_decay": 0,
            "clip": 0,
        }
        changes |= {"mode": "pipeline", "workers": len(stages), "stages": stages, "predict": "none"}
        recipe = self.recipe.replace(changes | METHODS[method])
        trainer = parallel._Simulated(recipe, initial_model(recipe, self.splits))
        for epoch in range(self.length):
            run_epoch(trainer, self.splits.train, epoch)
        return evaluate(trainer.model, recipe, getattr(self.splits, split)).accuracy


TASKS = {"mnist": Mnist, "digits": Digits}


def add_arguments(parser):
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--data")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS)[:5])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--length", type=int, help="updates for mnist, epochs for digits")
    parser.add_argument("--lr", type=float, help="for a batch of 128")


def run(args, output):
    if args.task == "mnist" and not args.data:
        sys.exit("mnist needs --data")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    task = TASKS[args.task](args.data)
    vars(task).update({name: value for name in ("batch", "length", "lr") if (value := getattr(args, name))})
    print(
        f"{task.length} {task.unit} at batch {task.batch}, scaled from lr {task.lr} and momentum 0.9 at 128"
    )
    add = output.table({"Method": "", "Accuracy": ".2%", "Seeds": ".2%"})
    for method in args.methods:
        scores = [task.accuracy(method, seed, args.split) for seed in range(args.seeds)]
        add(method, statistics.mean(scores), scores)
