"""Times reading each data set and making its batches, beside a training step on the same batches.

Run with `python benchmarks/loading.py FOLDER`, where FOLDER holds nmnist, fsdd and speech_commands.
"""

import statistics
import sys
import time

import torch

import fewfire as ff

BATCH, REPEATS = 64, 20


def summary(seconds: list[float]) -> str:
    low, median, high = (1e3 * value for value in statistics.quantiles(seconds))
    return f"{median:.1f} ({low:.1f}-{high:.1f})"


def measure(source: str, folder: str) -> str:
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
    times: list[list[float]] = [[], [], []]
    for repeat in range(REPEATS + 1):
        indices = torch.randperm(len(data.train))[:BATCH]
        marks = [time.perf_counter()]
        data.train.batch(indices)
        marks.append(time.perf_counter())
        x, lengths, labels = data.train.augmented(0, repeat).batch(indices)
        marks.append(time.perf_counter())
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x, lengths=lengths)[0], labels).backward()
        optimizer.step()
        marks.append(time.perf_counter())
        for column, before, after in zip(times, marks, marks[1:], strict=False):
            column.append(after - before)
    recordings = len(data.train) + len(data.validation) + len(data.test)
    timed = " | ".join(summary(column[1:]) for column in times)  # The first round compiles.
    return f"| {source} | {recordings:,} | {reading:.1f} | {timed} |"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} threads, batch {BATCH}; median ms (quartiles) of {REPEATS} batches")
    print("| Source | Recordings | Read, s | Batch | Augmented batch | Training step |\n" + "|---" * 6 + "|")
    for name in "digits", "nmnist", "fsdd", "speech-commands":
        print(measure(name, sys.argv[1]))
