"""What a worker runs. It uses only the public API, so that it works on any revision."""

import itertools
import time

import torch

import fewfire as ff
from fewfire.bench.comparison import activity
from fewfire.bench.timing import take_turn
from fewfire.bench.workloads import training_step

# With these, an untrained layer on a random walk skips about as much as one trained on speech, 85%.
_WALK_STEP, _THRESHOLDS = 0.1, {"input_threshold": 0.1, "hidden_threshold": 0.02}
_prepared = None


def prepare(build, *arguments):
    """Builds the step that `turn` times, and describes its activity."""
    global _prepared
    torch.manual_seed(0)
    _prepared, described = build(*arguments)
    return described


def turn(seconds):
    _prepared()  # The other worker has had the caches, and this one's threads are asleep.
    return take_turn(_prepared, seconds)


def spiking(workload):
    model, x, labels = workload.build()
    events = ff.Events.from_dense(x)
    step = training_step(lambda: model(events)[0], list(model.parameters()), labels)
    seen = activity(model, step)
    return step, f"{seen.firing:.1%} firing, {seen.listed:.0%} listed"


def delta_lstm(batch):
    layer, x = ff.nn.DeltaLSTM(16, 128, **_THRESHOLDS), _walk(61, batch)
    gradient = torch.randn(61, batch, 128)

    def step():
        layer.zero_grad()
        layer(x)[0].backward(gradient)

    return step, _sparsity(layer, x)


def streaming_gru():
    layer, x, state = ff.nn.DeltaGRU(16, 128, **_THRESHOLDS), _walk(100, 1), None
    frames = itertools.cycle(torch.cat([x, x.flip(0)]).split(1))  # There and back, so that it never jumps.

    @torch.inference_mode()
    def step():
        nonlocal state
        _, state = layer(next(frames), state)

    return step, _sparsity(layer, x)


def first_pass():
    """Milliseconds for the first forward and backward pass of this process."""
    torch.manual_seed(0)
    layers = (ff.nn.LIF(inputs, 256, recurrent=True) for inputs in (700, 256))
    model = ff.nn.Sequential(*layers, ff.nn.Readout(256, 20))
    x = ff.Events.from_dense(torch.rand(250, 64, 700) < 0.045)
    start = time.perf_counter()
    model(x)[0].sum().backward()
    return 1e3 * (time.perf_counter() - start)


def _walk(steps, batch):
    return _WALK_STEP * torch.randn(steps, batch, 16).cumsum(0)


@torch.no_grad()
def _sparsity(layer, x):
    with ff.profile(layer) as profile:
        layer(x)
    return f"{profile.layers[''].sparsity:.0%} sparse"
