"""Times a forward and backward pass with learned delays beside dense temporal convolutions.

    pip install ".[benchmarks]"
    python -m benchmarks delays                          # all rows
    python -m benchmarks delays sharp --peers conv1d     # one row, and one of the peers

The network is 140-256-256-20 and feed-forward, with 25 taps in each connection, on 100 steps of 64 samples
with 5% input and 2% firing. "sharp" has a delay for each synapse and no spread. "schedule" adds the spreads
of a training run. "sources" has a delay for each source of a recurrent network, beside that network without
delays. The peers are Dcls1d, and a conv1d that is handed its kernel and pays nothing to build it.
"""

import dataclasses
import itertools
import sys

import torch
from torch.nn import functional

import fewfire as ff
from benchmarks.contest import Case, Contender, Entry, contest, fewfire, firing, ratio
from benchmarks.conv.peers import Neuron, lif_loop
from fewfire.bench.timing import Spread
from fewfire.bench.workloads import training_step
from fewfire.connections import Delays

ROWS = "sharp", "schedule", "sources"
# The share of a run that has each spread. Hammouamri et al. narrow it geometrically from 12 to 0.23 in the
# first quarter, and these are the middles of four equal parts of that.
SCHEDULE = {round(12 * (0.23 / 12) ** ((part + 0.5) / 4), 2): 1 / 16 for part in range(4)} | {0.0: 3 / 4}
LEAST_SHARP, LEAST_SCHEDULE, MOST_FOR_SOURCES = 5, 3, 1.4


@dataclasses.dataclass(frozen=True)
class Network:
    widths: tuple[int, ...] = (140, 256, 256, 20)
    longest: int = 24
    steps: int = 100
    batch: int = 64
    per: str | None = "synapse"
    spread: float = 0.0
    recurrent: bool = False

    def case(self):
        torch.manual_seed(0)

        def connection(sources):
            return Delays(sources, self.longest, per=self.per, spread=self.spread) if self.per else sources

        *hidden, (inputs, classes) = itertools.pairwise(self.widths)
        layers = [
            ff.nn.LIF(connection(a), b, recurrent=self.recurrent and (connection(b) if self.per else True))
            for a, b in hidden
        ]
        model = ff.nn.Sequential(*layers, ff.nn.Readout(connection(inputs), classes))
        x = (torch.rand(self.steps, self.batch, self.widths[0]) < 0.05).float()
        ff.nn.calibrate(model, ff.Events.from_dense(x[:, :16]), 0.02)
        return Case(model, x, torch.randint(classes, (self.batch,)))

    def shrunk(self):
        return dataclasses.replace(self, widths=(40, 24, 24, 4), steps=60, batch=3)

    def entries(self, makers):
        case, miniature = self.case(), self.shrunk().case()
        return {name: Entry(make, case, miniature) for name, make in makers.items()}


def _temporal(case, convolutions, parameters):
    """The step of a network whose currents are these functions of `[B, sources, longest + T]`."""
    *layers, readout = case.model
    first, steps = case.x.permute(1, 2, 0).contiguous(), len(case.x)
    shares = (1 - readout.beta ** torch.arange(steps, 0, -1)) / ((1 - readout.beta) * steps)
    past = readout.input_connection.longest, 0

    def logits():
        h = first
        for layer, convolution in zip(layers, convolutions, strict=False):
            currents = convolution(functional.pad(h, past)).permute(2, 0, 1).contiguous()
            h = lif_loop(currents, Neuron.of(layer)).permute(1, 2, 0)
        return convolutions[-1](functional.pad(h, past)) @ shares

    return training_step(logits, parameters, case.labels)


def dcls(case):
    """Its versions "v1" and "max" are our triangle, without and with a spread. Positions run backwards."""
    from DCLS.construct.modules import Dcls1d

    modules = {}
    for name, layer in case.model.named_children():
        longest, spread = layer.input_connection.longest, float(layer.input_spread)
        options = {"dilated_kernel_size": longest + 1, "bias": False, "version": "max" if spread else "v1"}
        modules[name] = module = Dcls1d(*layer.input_weight.shape, 1, **options)
        module.weight.data[..., 0] = layer.input_weight.data.T
        module.P.data[0, ..., 0] = longest - (longest + 1) // 2 - layer.input_delay.data.T
        if spread:
            module.SIG.requires_grad_(False).fill_(spread)

    def gradients():
        weights = {f"{name}.input_weight": each.weight.grad[..., 0].T for name, each in modules.items()}
        return weights | {f"{name}.input_delay": -each.P.grad[0, ..., 0].T for name, each in modules.items()}

    parameters = [parameter for module in modules.values() for parameter in module.parameters()]
    return Contender(_temporal(case, list(modules.values()), parameters), gradients)


def conv1d(case):
    built = []
    for layer in case.model:
        parameters = {"delay": layer.input_delay, "spread": layer.input_spread}
        built.append((layer.input_connection.taps(parameters) * layer.input_weight).flip(0).permute(2, 1, 0))
    kernels = [kernel.detach().contiguous().requires_grad_() for kernel in built]

    def gradients():
        torch.autograd.backward(built, [kernel.grad for kernel in kernels])
        return {name: each.grad for name, each in case.model.named_parameters()}

    convolutions = [lambda h, kernel=kernel: functional.conv1d(h, kernel) for kernel in kernels]
    return Contender(_temporal(case, convolutions, kernels), gradients)


PEERS = {"dcls": dcls, "conv1d": conv1d}


def add_arguments(parser):
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="a small network, only to see that it works")


def run(args, output):
    rows = args.rows or ROWS
    if unknown := set(rows) - set(ROWS):
        sys.exit(f"no such row: {unknown.pop()}")
    network = Network().shrunk() if args.tiny else Network()
    target = (lambda *_: None) if args.tiny else output.target
    if "sharp" in rows or "schedule" in rows:
        _synapses(network, sorted(SCHEDULE) if "schedule" in rows else [0.0], args, output, target)
    if "sources" in rows:
        _sources(dataclasses.replace(network, recurrent=True), args, output, target)


def _synapses(network, spreads, args, output, target):
    makers = {"fewfire": fewfire} | {peer: PEERS[peer] for peer in args.peers}
    times = {f"{name}, ms": ",.0f" for name in makers}
    columns = {
        "Spread": "",
        "Firing, listed": ".1%",
        **times,
        "Against the fastest": ".1f",
        "Peak MB": ",.0f",
    }
    add, whole = output.table(columns), {name: torch.zeros(args.rounds) for name in makers}
    for spread in spreads:
        entries = dataclasses.replace(network, spread=spread).entries(makers)
        seen = firing(entries["fewfire"].case)
        results = contest(entries, args.rounds)
        fastest = min(args.peers, key=lambda peer: results[peer].ms.median, default=None)
        speedup = fastest and ratio(results[fastest], results["fewfire"])
        memory = [result.megabytes for result in results.values()]
        add(spread, seen, *(each.ms for each in results.values()), speedup, memory)
        if speedup and not spread:
            target(f"{LEAST_SHARP} times as fast without a spread", speedup.median >= LEAST_SHARP)
        for name, result in results.items():
            whole[name] += SCHEDULE[spread] * torch.tensor(result.rounds)
    if len(spreads) > 1:
        fastest = min(args.peers, key=lambda peer: whole[peer].median(), default=None)
        speedup = fastest and Spread.of((whole[fastest] / whole["fewfire"]).tolist())
        add("a run's mean", None, *(Spread.of(each.tolist()) for each in whole.values()), speedup, None)
        if speedup:
            target(f"{LEAST_SCHEDULE} times as fast over a run", speedup.median >= LEAST_SCHEDULE)


def _sources(network, args, output, target):
    entries = dataclasses.replace(network, per="source").entries({"delays": fewfire})
    entries |= dataclasses.replace(network, per=None).entries({"none": fewfire})
    results = contest(entries, 3 * args.rounds)  # The two are close, and their turns are cheap.
    columns = {
        "Recurrent network": "",
        "Firing, listed": ".1%",
        "ms": ",.1f",
        "Cost": ".2f",
        "Peak MB": ",.0f",
    }
    add, cost = output.table(columns), ratio(results["delays"], results["none"])
    for name, label in ("none", "without delays"), ("delays", "a delay for each source"):
        result = results[name]
        add(
            label, firing(entries[name].case), result.ms, cost if name == "delays" else None, result.megabytes
        )
    target(f"delays for each source cost at most {MOST_FOR_SOURCES}", cost.median <= MOST_FOR_SOURCES)
