"""What a pipeline's delay costs in accuracy, and how much compensation and prediction win back.

python benchmarks/pipeline_accuracy.py mnist --data DIR     # DIR holds the four gzipped IDX files
"""

import argparse
import gzip
import statistics
from pathlib import Path

import numpy as np
import torch

import fewfire as ff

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

    batch, updates, lr = 4, 4000, 0.03

    def __init__(self, folder):
        def read(name, header):
            raw = gzip.decompress((Path(folder) / f"{name}-ubyte.gz").read_bytes())
            return torch.from_numpy(np.frombuffer(raw, np.uint8, offset=header).copy())

        def part(name):
            images = read(f"{name}-images-idx3", 16).view(-1, 1, 28, 28) / 255
            images = torch.nn.functional.avg_pool2d(images, 2).flatten(1)
            return (images - 0.1307) / 0.3081, read(f"{name}-labels-idx1", 8).long()

        self.train, self.test = part("train"), part("t10k")
        self.samples = 55_000  # The rest were held out to choose the batch size and the rate.

    def model(self):
        head = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(48, 10))
        return torch.nn.Sequential(torch.nn.Linear(196, 48), *(Residual(48, 48) for _ in range(14)), head)

    def take(self, indices):
        return self.train[0][indices], None, self.train[1][indices]

    def accuracy(self, model):
        return (model(self.test[0]).argmax(1) == self.test[1]).float().mean().item()


def run(task, method, seed):
    torch.manual_seed(seed)
    model = task.model()
    epochs = -(-task.updates * task.batch // task.samples)
    order = torch.cat([torch.randperm(task.samples) for _ in range(epochs)])
    lr, momentum = ff.optim.scale_to_batch(task.lr, 0.9, reference=128, batch=task.batch)

    def optimizer(parameters, delay):
        made = ff.optim.DelayedSGD(parameters, lr, momentum, delay, **METHODS[method])
        progress = (update / task.updates for update in range(1, task.updates + 1))

        def schedule(*_):  # Rises over the first tenth, and falls to zero over the second half.
            done = next(progress)
            made.param_groups[0]["lr"] = lr * min(10 * done, 1, 2 * (1 - done))

        made.register_step_pre_hook(schedule)
        return made

    stages = [len(model)] if method == "sgd" else [1] * len(model)
    pipeline = ff.distributed.Pipeline(
        model, stages, torch.nn.functional.cross_entropy, optimizer, simulate=True
    )
    for indices in order.split(task.batch)[: task.updates]:
        x, lengths, labels = task.take(indices)
        pipeline.step(x, labels, lengths=lengths)
    pipeline.drain()
    with torch.no_grad():
        return 100 * task.accuracy(model.eval())


def main():
    tasks = {"mnist": Mnist}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=3)
    for name, kind in [("batch", int), ("updates", int), ("lr", float)]:
        parser.add_argument(f"--{name}", type=kind)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    task = tasks[args.task](args.data)
    vars(task).update({name: value for name in ("batch", "updates", "lr") if (value := getattr(args, name))})
    print(f"{task.updates} updates at batch {task.batch}; lr {task.lr} and momentum 0.9 at batch 128")
    for method in args.methods:
        scores = [run(task, method, seed) for seed in range(args.seeds)]
        each = ", ".join(f"{score:.2f}" for score in scores)
        print(f"{method:14} {statistics.mean(scores):6.2f}%  ({each})", flush=True)


if __name__ == "__main__":
    main()
