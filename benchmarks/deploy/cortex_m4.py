"""Builds a spotter for a Cortex-M4, runs it in QEMU, and compares its reports with those of `fewfire listen`.

The sound is made of clips drawn from folders of words, with pauses, over faint noise. The counts are of
instructions, not of cycles, and cover everything from the samples to the reports.
"""

import contextlib
import copy
import dataclasses
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

import fewfire as ff
from benchmarks.deploy import board
from fewfire import cli


def add_arguments(parser):
    parser.add_argument("folder", metavar="RUN", help="a run of the task spot, such as that of keywords")
    parser.add_argument("clips", type=Path, nargs="+", metavar="DIR", help="of WAV files at the run's rate")
    parser.add_argument("--words", type=int, default=40, help="clips to draw (default: 40)")


def sound_of(folders, words, rate):
    random, files = np.random.default_rng(0), sorted(file for each in folders for file in each.rglob("*.wav"))
    files = [file for file in files if not file.parent.name.startswith("_")]  # Those are minutes of noise.
    parts = [np.zeros(rate)]
    for file in random.choice(files, words):
        clip, own_rate = soundfile.read(file, always_2d=True)
        if own_rate != rate:
            sys.exit(f"{file} has {own_rate} Hz, and the run {rate} Hz")
        parts += clip.mean(1), np.zeros(random.integers(rate // 2, rate))
    sound = np.concatenate([*parts, np.zeros(rate)])
    return ((sound + random.normal(0, 0.002, len(sound))).clip(-1, 1) * 32767).astype(np.int16)


def listened(folder, samples, rate):
    """(time, class, score) as the command prints them."""
    with tempfile.TemporaryDirectory() as home, contextlib.redirect_stdout(io.StringIO()) as out:
        soundfile.write(file := f"{home}/sound.wav", samples, rate)
        if cli.main(["listen", str(folder), file, "--json"]):
            sys.exit(1)
    return [
        (each["time"], each["class"], each["score"]) for each in map(json.loads, out.getvalue().splitlines())
    ]


def matching(found, expected, seconds):
    """The expected reports that one of the same word lies so close to."""
    return sum(
        any(own[1] == word and abs(own[0] - time) <= seconds for own in found) for time, word, _ in expected
    )


def at_threshold_zero(run):
    model = copy.deepcopy(run.model)
    for layer in model.modules():
        if isinstance(layer, ff.nn.DeltaBase):
            layer.threshold = 0.0
    return dataclasses.replace(run, model=model)


def run(args, output):
    if advice := board.missing():
        sys.exit(advice)
    trained = ff.training.load_run(args.folder)
    rate, dt = trained.recipe.data.sample_rate, trained.task.detector.dt
    samples = sound_of(args.clips, args.words, rate)
    expected = listened(args.folder, samples, rate)
    print(f"{len(samples) / rate:.0f} s of sound, in which listen reports {len(expected)} words")
    columns = {"Model": "", "Bits": "", "Flash, KB": ".1f", "RAM, KB": ".1f"}
    columns |= {"Million instructions a second": ".2f", "Thousands in the longest step": ".0f"}
    add = output.table(columns | {"Reports": "", "As listen's, at the same step": "", "Within two steps": ""})
    for name, each in ("As trained", trained), ("Threshold 0", at_threshold_zero(trained)):
        for bits in 32, 8:
            flash, ram, instructions, reports = board.listen(each, samples, bits)
            counts = len(reports), matching(reports, expected, dt / 2), matching(reports, expected, 2.5 * dt)
            add(
                name,
                bits,
                flash / 1024,
                ram / 1024,
                instructions.mean() / dt / 1e6,
                instructions.max() / 1e3,
                *counts,
            )
            if each is trained and bits == 32:
                output.target("the reports of listen", counts[0] == counts[2] == len(expected))
