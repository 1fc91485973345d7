"""Times reading each data set and making its batches, beside a training step on the same batches.

python -m benchmarks loading FOLDER      # FOLDER holds nmnist, fsdd and speech_commands
"""

import time

import torch

import fewfire as ff
from fewfire.bench.timing import Spread, clock, in_turn

BATCH, REPEATS = 64, 20
SOURCES = ("digits", "nmnist", "fsdd", "speech-commands")


def measure(source, folder):
    start = time.perf_counter()
    data = ff.data.load(source, folder)
    reading = time.perf_counter() - start
    if source == "speech-commands":
        hidden, width = [ff.nn.DeltaLSTM(data.inputs, 128, threshold=0.1)], 128
    else:
        hidden, width = (
            [ff.nn.LIF(data.inputs, 256, recurrent=True), ff.nn.LIF(256, 256, recurrent=True)],
            256,
        )
    model = ff.nn.Sequential(*hidden, ff.nn.Readout(width, len(data.classes)))
    optimizer = torch.optim.AdamW(model.parameters())
    augmented = data.train.augmented(0, 0)

    def draw():
        return torch.randperm(len(data.train))[:BATCH]

    def batching(samples):
        indices = draw()
        return clock(lambda: samples.batch(indices))

    def train(x, lengths, labels):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x, lengths=lengths)[0], labels).backward()
        optimizer.step()

    def training():
        batch = augmented.batch(draw())
        return clock(lambda: train(*batch))

    stages = {
        "plain": lambda: batching(data.train),
        "augmented": lambda: batching(augmented),
        "step": training,
    }
    in_turn(stages, 1)  # The first round compiles.
    recordings = len(data.train) + len(data.validation) + len(data.test)
    return recordings, reading, *map(Spread.of_quartiles, in_turn(stages, REPEATS).values())


def add_arguments(parser):
    parser.add_argument("folder")
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)


def run(args, output):
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} threads, batch {BATCH}; median ms (quartiles) of {REPEATS} batches")
    times = dict.fromkeys(["Read, s", "Batch", "Augmented batch", "Training step"], ".1f")
    add = output.table({"Source": "", "Recordings": ",", **times})
    for source in args.sources:
        add(source, *measure(source, args.folder))
