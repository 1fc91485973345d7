"""Trains on spoken digits at one step for each audio sample, 8,000 a second, within a memory budget.

    python -m benchmarks checkpoint-audio DATA/fsdd [--epochs 4] [--memory 64MB]

The Free Spoken Digit Dataset is by Zohar Jackson and contributors (CC BY-SA 4.0). Recordings 0-4 of each
speaker and digit are its test set, which is scored once, after the last epoch. We validate on 5-7.
"""

import math
import time
from pathlib import Path

import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence

import fewfire as ff
from fewfire.cells import Cell, Step, fire

RATE, BANDS, HIDDEN, BATCH = 8000, 48, 128, 16


def resonate_and_fire(state, currents, p):
    """A damped oscillator, whose energy drives a leaky neuron on a logarithmic scale."""
    real = p.decay * (p.cos * state.real - p.sin * state.imag) + (1 - p.decay) * currents.total()
    imag = p.decay * (p.sin * state.real + p.cos * state.imag)
    level = torch.log1p((real * real + imag * imag) * 1e4)
    u = 0.995 * state.u + 0.005 * p.gain * level - (state.u > 1).to(level.dtype)
    return Step({"real": real, "imag": imag, "u": u}, fire(u - 1, p.surrogate))


def build():
    mel = torch.linspace(math.log(1 + 100 / 700), math.log(1 + 3800 / 700), BANDS)
    hertz = 700 * mel.expm1()
    angle, bandwidth = 2 * math.pi * hertz / RATE, (hertz + 700) * (mel[1] - mel[0])
    ear = ff.nn.Layer(
        Cell(resonate_and_fire, state=("real", "imag", "u")),
        1,
        BANDS,
        cos=angle.cos(),
        sin=angle.sin(),
        decay=ff.nn.Learned(torch.exp(-math.pi * bandwidth / RATE), 0, 1),
        gain=ff.nn.Learned(torch.ones(BANDS)),
        surrogate=ff.surrogate.Boxcar(width=0.5),
    )
    torch.nn.init.ones_(ear.input_weight)
    beta = torch.exp(-1 / torch.logspace(math.log10(40), math.log10(1200), HIDDEN))  # 5 to 150 ms.
    hidden = [ff.nn.LIF(inputs, HIDDEN, beta=beta, learn=["beta"]) for inputs in (BANDS, HIDDEN)]
    return ff.nn.Sequential(ear, *hidden, ff.nn.Readout(HIDDEN, 10, beta=0.98))


def read(folder):
    splits = {"train": [], "validation": [], "test": []}
    for file in sorted(Path(folder, "recordings").glob("*.wav")):
        digit, _, take = file.stem.split("_")
        wave = torch.from_numpy(soundfile.read(file, dtype="float32")[0])
        wave[1:] -= 0.9 * wave[:-1].clone()  # Pre-emphasis.
        split = "test" if int(take) < 5 else "validation" if int(take) < 8 else "train"
        splits[split].append((wave / wave.std(), int(digit)))
    if not all(splits.values()):
        raise SystemExit(f"expected the data set's recordings/ in {folder}")
    return splits


def batches(clips):
    """In random order. Clips of roughly one length go together, to spare padding."""
    order = (torch.tensor([len(wave) for wave, _ in clips]).log() + 0.1 * torch.randn(len(clips))).argsort()
    groups = order.split(BATCH)
    for group in torch.randperm(len(groups)):
        waves, labels = zip(*(clips[k] for k in groups[group]), strict=True)
        yield pad_sequence(list(waves))[..., None], [len(wave) for wave in waves], torch.tensor(labels)


@torch.no_grad()
def accuracy(model, clips):
    right = sum((model(x, lengths=lengths)[0].argmax(1) == y).sum() for x, lengths, y in batches(clips))
    return int(right) / len(clips)


def add_arguments(parser):
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--memory", default="64MB")


def run(arguments, output):
    torch.manual_seed(0)
    splits, model = read(arguments.folder), build()
    long = ff.nn.Checkpointed(model, memory=arguments.memory)
    x, lengths, _ = next(batches(splits["train"]))
    ff.nn.calibrate(model[1:], model[0](x, lengths=lengths)[0].detach(), 0.02, lengths=lengths)

    matrices = [layer.input_weight for layer in model[1:]]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    groups = [{"params": [p], "lr": 0.04 * p.std().item()} for p in matrices] + [
        {"params": others, "lr": 0.01}
    ]
    optimizer = torch.optim.Adam(groups)
    updates = arguments.epochs * math.ceil(len(splits["train"]) / BATCH)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    add = output.table({"Epoch": "", "Loss": ".3f", "Validation": ".1%", "CPU seconds": ".0f"})
    for epoch in range(arguments.epochs):
        began, total = time.process_time(), 0.0
        for x, lengths, labels in batches(splits["train"]):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(
                long(x, lengths=lengths)[0], labels, label_smoothing=0.05
            )
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            decay.step()
            total += loss.item() * len(labels)
        validation = accuracy(long, splits["validation"])
        add(epoch + 1, total / len(splits["train"]), validation, time.process_time() - began)
    test = splits["test"]
    output.table({"Test accuracy": ".1%", "Recordings": ""})(accuracy(long, test), len(test))
