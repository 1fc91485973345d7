"""The networks of the checkpoint benchmark, and the ways to measure a training step of one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch
from torch.utils.checkpoint import checkpoint

import fewfire as ff
from benchmarks.memory import peak_growth
from fewfire.bench.timing import clock

INPUTS, CLASSES, BATCH, FIRING = 128, 20, 8, 0.02
PERIOD = 4096  # The input repeats after so many steps.


@dataclass(frozen=True)
class Case:
    """`method` is "plain", "dense", "dense+checkpoint", or the arguments of Checkpointed."""

    steps: int
    method: str | dict = "plain"
    width: int = 512
    cell: str = "LIF"


def network(case):
    """Two recurrent layers and a readout. The spiking ones are calibrated to fire at 2%."""
    torch.manual_seed(0)
    if case.cell == "LSTM":
        return torch.nn.LSTM(INPUTS, case.width, 2)
    if case.cell == "DeltaLSTM":
        hidden = [ff.nn.DeltaLSTM(INPUTS, case.width, 2)]
    else:
        kind = getattr(ff.nn, case.cell)
        hidden = [kind(inputs, case.width, recurrent=True) for inputs in (INPUTS, case.width)]
    return ff.nn.Sequential(*hidden, ff.nn.Readout(case.width, CLASSES))


def calibrated(case):
    model = network(case)
    if case.cell.endswith("LIF"):
        ff.nn.calibrate(model, spikes(300, case.cell)[:300], FIRING)
    return model


def spikes(steps, cell="LIF"):
    """Random input at 2%, made a span at a time."""
    period = torch.rand(PERIOD, BATCH, INPUTS, generator=torch.Generator().manual_seed(1)) < FIRING
    period = ff.Events.from_dense(period)

    def read(start, stop):
        firsts = range(start - start % PERIOD, stop, PERIOD)
        span = ff.Events.cat([period[max(start - first, 0) : stop - first] for first in firsts])
        return span.to_dense() if cell == "LSTM" else span

    return ff.checkpoint.Spans(read, steps)


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, d):
        ctx.save_for_backward(d.abs() < 0.5)
        return (d > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return 0.5 * gradient * ctx.saved_tensors[0]


class DenseLoop(torch.nn.Module):
    """The same LIF network in plain PyTorch, with each layer's input product done a span at once."""

    def __init__(self, model, chunk=None):
        super().__init__()
        self.model, self.chunk = model, chunk

    def forward(self, x):
        state = [torch.zeros(BATCH, layer.out_features) for layer in self.model for _ in range(2)]
        if self.chunk is None:
            return self._span(x, 0, len(x), *state)[-1] / len(x), None
        for start in range(0, len(x), self.chunk):
            # The reentrant kind, which keeps no autograd nodes for the steps, is the one that bounds memory.
            state = [tensor.requires_grad_() for tensor in state]
            state = checkpoint(self._span, x, start, start + self.chunk, *state, use_reentrant=True)
        return state[-1] / len(x), None

    def _span(self, x, start, stop, *state):
        x, after = x[start:stop].to_dense(), []
        for layer, u, s in zip(self.model[:2], state[0::2], state[1::2], strict=False):
            fired = []
            for current in (x @ layer.input_weight).unbind():
                u = torch.addmm(current, s, layer.recurrent_weight).add(u, alpha=layer.beta) - s.detach()
                fired.append(s := _Spike.apply(u - 1))
            x, after = torch.stack(fired), [*after, u, s]
        u, total = state[-2:]
        for current in (x @ self.model[2].input_weight).unbind():
            u = current.add(u, alpha=self.model[2].beta)
            total = total + u
        return *after, u, total


class Step:
    """One forward and backward pass."""

    def __init__(self, case, model):
        self.model, self.x, self.options = model, spikes(case.steps, case.cell), {}
        if case.steps <= 100_000:  # Beyond that, the input is made as it is needed.
            self.x = self.x[:]
        if isinstance(case.method, dict):
            self.network = ff.nn.Checkpointed(model, **case.method)
            if case.cell == "LSTM":
                self.options = {"loss": lambda y, span: y.square().mean()}
        elif case.method == "plain":
            self.network, self.x = model, self.x[:]
        else:
            self.network = DenseLoop(model, None if case.method == "dense" else round(case.steps**0.5))

    def plan(self):
        network = self.network
        if network is self.model:
            network = ff.nn.Checkpointed(network, memory="1TB")
        return network.plan(self.x, **self.options) if isinstance(network, ff.nn.Checkpointed) else None

    def run(self):
        """Returns the seconds taken."""
        self.model.zero_grad()
        return clock(lambda: self.network(self.x, **self.options)[0].square().mean().backward()) / 1e3


def _growth(case, weights, repeats):
    # A tiny network loads the kernels and what torch imports late, and leaves no buffers for the real one.
    tiny = Case(40, case.method, width=16, cell=case.cell)
    if isinstance(case.method, dict):
        tiny = Case(40, {"schedule": "double"}, width=16, cell=case.cell)
    Step(tiny, network(tiny)).run()
    model = network(case)
    model.load_state_dict(weights)
    step = Step(case, model)
    grown = peak_growth(lambda: [step.run() for _ in range(repeats)])
    if not all(parameter.grad.isfinite().all() for parameter in model.parameters()):
        raise FloatingPointError(f"the gradient of {case} is not finite")
    return grown, step.plan()


def growth(case, model, repeats=1):
    """How far the steps raise the peak resident memory of a fresh process, and the plan. Needs Linux."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_growth, case, model.state_dict(), repeats).result()
