"""Runs a row of the table on a backend and on the oracle, and compares everything."""

from itertools import pairwise

import torch
from torch.utils import _pytree

import fewfire as ff
from fewfire.events import from_mask, lists, with_values
from tests.nn.oracle import Oracle

MARGIN = 3e-5  # Well above float32's rounding in these runs, so no spike can flip.
TOLERANCE = 1e-4  # Of each tensor's largest entry.
UNCOMPARED = ("seed", "rounding", "held")  # Bookkeeping that the equations do not have.


def dense(y):
    return y.to_dense() if isinstance(y, ff.Events) else y


def listed(events):
    return with_values(events, torch.ones_like(lists(events).values)).to_dense().bool()


def as_dict(state):
    """Any state as nested dicts."""
    if hasattr(state, "memory"):
        hidden = state if isinstance(state, tuple) else [state.as_subclass(torch.Tensor)]
        return dict(zip("hc", hidden, strict=False)) | state.memory
    return state if isinstance(state, dict) else {str(k): as_dict(part) for k, part in enumerate(state)}


def flatten(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix.rstrip("."): tree}
    parts = [flatten(part, f"{prefix}{key}.") for key, part in tree.items() if not key.startswith(UNCOMPARED)]
    return {name: leaf for part in parts for name, leaf in part.items()}


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert actual.keys() == expected.keys(), f"{sorted(actual)} are not {sorted(expected)}"
    for name, value in expected.items():
        got, value = actual[name].detach().cpu().double(), value.detach().cpu().double()
        assert got.shape == value.shape, f"{name} has shape {got.shape}, not {value.shape}"
        scale = value.abs().where(value.abs() < 1e30, 0).max() if value.numel() else 0
        wrong = ~((got - value).abs() <= tolerance * (scale + 0.01))
        assert not wrong.any(), f"{name} is off by {(got - value).abs().max():.3g} at a scale of {scale:.3g}"


def with_gradients(results, leaves, plain_sum=False):
    """Adds each leaf's gradient of a fixed random sum of all results. A plain sum has stride-0 gradients."""
    generator, loss = torch.Generator().manual_seed(1), 0
    for _, value in sorted(results.items()):
        weights = torch.randn(value.shape, generator=generator).to(value.device)
        if value.requires_grad:
            loss = loss + (value if plain_sum else value * weights).sum()
    found = [None] * len(leaves)
    if torch.is_tensor(loss):
        found = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
    return results | {
        f"gradient of {name}": torch.zeros_like(leaf) if gradient is None else gradient
        for (name, leaf), gradient in zip(leaves.items(), found, strict=True)
    }


class Trial:
    """A model with inputs on which no sample comes within `MARGIN` of a jump."""

    def __init__(self, case, steps=9, batch=3, inputs=11, units=7, density=0.3, device="cpu", seed=0):
        torch.manual_seed(seed)
        self.case, self.device, self.model = case, device, case.build(inputs, units)
        with torch.no_grad():
            for name, parameter in self.model.named_parameters():
                if "bias" in name or "raw" in name:  # These start alike for all neurons, which hides mix-ups.
                    parameter += 0.1 * torch.randn_like(parameter)
        self.shape = steps, batch, self.model.cell.gates * units if case.feed == "currents" else inputs
        self.lengths = torch.full((batch,), steps)
        if case.lengths:
            self.lengths[1:] = torch.randint(steps + 1, (batch,))[1:]
            self.lengths[2:3] = 0
        torch.manual_seed(seed)  # As in `run`, so that the layers draw the same seeds here.
        with ff.backend("reference"), torch.no_grad():
            self.fresh = as_dict(self.model(torch.zeros(0, *self.shape[1:]))[1])
        self.seed = seed

        self.x, self.mask, self.start = self._draw(density)
        for _ in range(100):
            with torch.no_grad():
                risky = self._oracle(self.x.double(), self._start(torch.float64))[0].margin < MARGIN
            if not risky.any():
                break
            x, mask, start = self._draw(density)
            self.x[:, risky], self.mask[:, risky] = x[:, risky], mask[:, risky]
            for name, value in self.start.items():
                if value.is_floating_point():
                    value[..., risky, :] = start[name][..., risky, :]
        else:
            raise AssertionError("found no input that keeps clear of the thresholds")
        self.model.to(device)

    def _draw(self, density):
        mask = torch.rand(self.shape) < density
        x = mask.float()
        if self.case.feed == "graded":
            x = x * torch.randn(self.shape) * (torch.rand(self.shape) < 0.7)
        elif self.case.feed != "spikes":
            x = torch.randn(self.shape) * (mask if self.case.feed == "sparse" else mask.roll(1, 2) | mask)
        start = {}
        for name, value in self.fresh.items() if self.case.carried else ():
            if name in ("step", "dropped"):
                start[name] = torch.randint(1, 50, value.shape)
            elif name in ("s", "emitted"):
                start[name] = (torch.rand(value.shape) < 0.3) * (
                    1.0 if name == "s" else torch.rand(value.shape)
                )
            elif not name.startswith(UNCOMPARED):
                start[name] = 0.7 * torch.randn(value.shape)
        return x, mask, start

    def _start(self, dtype, device="cpu"):
        return {
            name: v.to(device, dtype, copy=True).requires_grad_() if v.is_floating_point() else v.to(device)
            for name, v in self.start.items()
        }

    def _oracle(self, x, start):
        def seeds(state):
            return {k: v if k == "seed" else seeds(v) for k, v in state.items() if k == "seed" or k.isdigit()}

        oracle = Oracle(self.model, self.lengths)
        return oracle, *oracle(self.model, x, seeds(self.fresh) | start)

    def _leaves(self, x, start, parameters):
        leaves = {"x": x, **{f"initial {name}": value for name, value in start.items()}, **parameters}
        return {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}

    @property
    def _takes_gradient(self):
        return self.case.feed in ("graded", "dense", "currents")

    def expected(self, plain_sum=False):
        x = self.x.to(torch.float64, copy=True).requires_grad_(self._takes_gradient)
        start = self._start(torch.float64)
        oracle, y, state = self._oracle(x * self.mask if self.case.feed == "graded" else x, start)
        results = {"y": y, "state": state, "trace": oracle.traces if self.case.traces else {}}
        if hasattr(self.model, "surrogate"):
            results["listed"] = oracle.listed
        parameters = {name: oracle.copies[p] for name, p in self.model.named_parameters()}
        return with_gradients(flatten(results), self._leaves(x, start, parameters), plain_sum)

    def feed(self, x):
        return from_mask(x, self.mask.to(x.device)) if self.case.feed in ("spikes", "graded") else x

    def inputs(self):
        """(x, lengths) as the model takes them."""
        return self.feed(self.x.to(self.device)), self.lengths if self.case.lengths else None

    def run(self, backend, cuts=(), plain_sum=False, strided=False, autocast=False, model=None):
        """Everything that the model returns and every gradient, from a run in pieces that end at `cuts`."""
        x, dtype = self.x.to(self.device, copy=True).requires_grad_(self._takes_gradient), self.x.dtype
        start, model = self._start(dtype, self.device), self.model if model is None else model
        leaves = self._leaves(x, start, dict(self.model.named_parameters()))
        state = _pytree.tree_map(
            lambda v: v.to(self.device, dtype if v.is_floating_point() else None), self.fresh
        )
        state = state | start
        if strided:
            x, state = _pytree.tree_map(lambda v: torch.stack([v, v], -1)[..., 0], (x, state))
        if not self.case.carried:
            state = None
        elif "h" in state:
            state = (state["h"], state["c"]) if "c" in state else state["h"]

        x, ends, outputs, traces = self.feed(x), [0, *cuts, len(x)], [], []
        torch.manual_seed(self.seed)
        with ff.backend(backend), torch.autocast(self.device, torch.bfloat16, enabled=autocast):
            for t0, t1 in pairwise(ends):
                lengths = (self.lengths - t0).clamp(0, t1 - t0) if self.case.lengths else None
                call = model.trace if self.case.traces else model
                y, *trace, state = call(x[t0:t1] if cuts else x, state, lengths=lengths)
                outputs.append(y)
                traces += trace
        results = {"y": y if self.model.reduces_time else torch.cat([dense(part) for part in outputs])}
        results["state"] = as_dict(state)
        if "h" in results["state"]:
            results["state"].pop("step", None)
        if traces:
            results["trace"] = {name: torch.cat([part[name] for part in traces]) for name in traces[0]}
        if hasattr(self.model, "surrogate"):
            results["listed"] = listed(ff.Events.cat(outputs))
        return with_gradients(flatten(results), leaves, plain_sum)

    def check(self, backend, plain_sum=False, **how):
        expected = self.expected(plain_sum)
        assert_close(self.run(backend, plain_sum=plain_sum, **how), expected)
        return expected
