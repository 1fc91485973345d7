"""Delta layers beside torch's LSTM and GRU, with the same weights and input."""

import itertools

import torch

import fewfire as ff
from benchmarks.speed.epochs import trained
from fewfire.bench.timing import measure

KINDS = {"LSTM": (ff.nn.DeltaLSTM, torch.nn.LSTM), "GRU": (ff.nn.DeltaGRU, torch.nn.GRU)}


@torch.no_grad()
def counts(layer, x):
    with ff.profile(layer) as profile:
        layer(x)
    return profile.layers[""]


def set_sparsity(layer, x, sparsity):
    """Bisects for the thresholds at which this share of the input changes, then of the hidden, is skipped."""

    def input_share(seen):  # Input and hidden are equally wide, so the sparsity is the mean of theirs.
        return 2 * (1 - seen.sparsity) - seen.firing_rate

    for name, share in [
        ("input_threshold", input_share),
        ("hidden_threshold", lambda seen: seen.firing_rate),
    ]:
        low, high = 0.0, 1.0
        for _ in range(14):
            setattr(layer, name, middle := (low + high) / 2)
            low, high = (middle, high) if share(counts(layer, x)) > 1 - sparsity else (low, middle)


def training_row(name, ours, theirs, x):
    gradient = torch.randn(*x.shape[:2], ours.hidden_size)
    theirs.load_state_dict(ours.state_dict())

    def step(layer):
        return lambda: (layer.zero_grad(), layer(x)[0].backward(gradient))

    timings = measure({"fewfire": step(ours), "torch": step(theirs)})
    return {
        "name": name,
        "steps": len(x),
        "batch": x.shape[1],
        "sparsity": counts(ours, x).sparsity,
        "ms": timings,
    }


def delta_rows():
    torch.manual_seed(0)
    walk = 0.05 * torch.randn(256, 32, 256).cumsum(0)
    for kind, (delta, dense) in KINDS.items():
        for sparsity in (0.9, 0.8, 0.5):
            layer = delta(256, 256)
            set_sparsity(layer, walk[:, :2], sparsity)
            for batch in (1, 32):
                yield training_row(f"{kind} 256-256", layer, dense(256, 256), walk[:, :batch].contiguous())
    run = trained("speech-commands")
    speech = run.samples("validation").batch(range(0, 224, 7)).x
    for batch in (1, 32):
        x = speech[:, :batch].contiguous()
        yield training_row("LSTM 16-128, trained on speech", run.model[0], torch.nn.LSTM(16, 128), x)
        yield training_row(
            "GRU 16-128, untrained, on speech", ff.nn.DeltaGRU(16, 128), torch.nn.GRU(16, 128), x
        )


def streaming_rows():
    def stream(layer):
        state = None

        @torch.inference_mode()
        def step():
            nonlocal state
            _, state = layer(next(frames), state)

        frames = itertools.cycle(torch.randn(1000, 1, layer.input_size).mul(0.05).cumsum(0).split(1))
        return step

    for kind, (delta, dense) in KINDS.items():
        for sizes in [(16, 128), (256, 256)]:
            timings = measure({"fewfire": stream(delta(*sizes)), "torch": stream(dense(*sizes))})
            yield {"name": f"{kind} {sizes[0]}-{sizes[1]}", "ms": timings}
