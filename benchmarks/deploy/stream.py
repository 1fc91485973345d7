"""The time of one step of a stream, beside the layers and torch's GRU, and ten million steps on end.

The model is a Delta GRU 16-128 with a readout of 12, with its initial weights. Its input wanders slowly, as
bands of sound do. Everything runs on one thread, and each time includes the Python loop that makes the call.
"""

import functools
import itertools
import time

import numpy as np
import torch

import fewfire as ff
from fewfire.bench.timing import Spread, in_turn

FRAMES = 2000


def add_arguments(parser):
    parser.add_argument("--rounds", type=int, default=5, help="turns of each contender (default: 5)")
    parser.add_argument("--steps", type=int, default=10_000_000, help="of the long run; 0 leaves it out")


def wandering():
    """It ends where it begins, so it can be repeated."""
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=(FRAMES, 16)), axis=0)
    x = np.fft.irfft(spectrum / (1 + (np.arange(len(spectrum)) / 50) ** 2)[:, None], axis=0)
    return (x / x.std()).astype(np.float32, order="C")


def network(threshold):
    torch.manual_seed(0)
    return ff.nn.Sequential(
        ff.nn.DeltaGRU(16, 128, threshold=threshold), ff.nn.Readout(128, 12, reduce="last")
    )


def streaming(stream, frames):
    step, start = stream.step, time.perf_counter()
    for frame in frames:
        step(frame)
    return 1e6 * (time.perf_counter() - start) / len(frames)


@torch.inference_mode()
def calling(model, frames, head=None):
    state, start = None, time.perf_counter()
    for frame in frames:
        y, state = model(frame, state)
        if head is not None:
            head(y)
    return 1e6 * (time.perf_counter() - start) / len(frames)


def run(args, output):
    torch.set_num_threads(1)
    x = wandering()
    frames, tensors = list(x), list(torch.from_numpy(x)[:, None, None])
    gru = functools.partial(calling, torch.nn.GRU(16, 128), tensors, torch.nn.Linear(128, 12))
    names = (
        "Stream, us",
        "The layers, us",
        "torch.nn.GRU and Linear, us",
        "Gain on the layers",
        "Gain on torch",
    )
    add = output.table({"Threshold": "", "Products done": ".0%"} | dict.fromkeys(names, ".1f"))
    for threshold in 0.1, 0.0:
        model = network(threshold).eval()
        contenders = {
            "stream": functools.partial(streaming, ff.deploy.Stream(model), frames * 10),
            "layers": functools.partial(calling, model, tensors),
            "gru": gru,
        }
        ours, *others = (times[1:] for times in in_turn(contenders, args.rounds + 1).values())
        gains = [Spread.of_ratios(times, ours) for times in others]
        (counting := ff.deploy.Stepped(model, 32))(torch.from_numpy(x)[:, None])
        add(threshold, counting.operations / (144 * 384 + 128 * 12), *map(Spread.of, (ours, *others)), *gains)
        output.target(f"10 times the layers at threshold {threshold}", gains[0].median >= 10)
        output.target(f"5 times torch.nn.GRU at threshold {threshold}", gains[1].median >= 5)
    if args.steps:
        endure(args.steps, frames, output)


def endure(steps, frames, output):
    """A threshold makes the outputs depend on rounding for good, so drift is measured at threshold 0."""
    model, silence = network(0.0).double(), [np.zeros(16, np.float32)] * FRAMES
    with (
        torch.no_grad(),
        ff.backend("reference"),
    ):  # After one round of its input, the model has forgotten its start.
        expected = model(torch.from_numpy(np.array(frames * 2)).double()[:, None])[0][0].numpy()
    stream, spiking = ff.deploy.Stream(model.float()), ff.deploy.Stream(ff.nn.LIF(16, 128))
    add = output.table(
        {"Steps": ",", "Step, us": ".2f", "Largest error": ".1e", "A LIF layer in silence, us": ".2f"}
    )
    streaming(spiking, frames)
    rounds = max(steps // FRAMES, 10)
    for start, stop in itertools.pairwise([0, rounds // 10, rounds // 2, rounds]):
        times = [streaming(stream, frames) for _ in range(stop - start - 1)]
        error = np.abs([stream.step(frame) for frame in frames][-1] - expected).max()
        quiet = [streaming(spiking, silence) for _ in range(20)]
        add(stop * FRAMES, float(np.median(times or [np.nan])), float(error), float(np.median(quiet)))
        output.target(f"no drift after {stop * FRAMES:,} steps", error < 1e-4)
