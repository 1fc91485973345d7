"""The layers' equations as dense float64 loops. It reads a layer's settings and shares no code with it."""

import math
from types import SimpleNamespace

import torch

# Enough of each layer's state to start from and to compare.
VARIABLES = {
    "LIF": ["u"],
    "CubaLIF": ["u", "i"],
    "ALIF": ["u", "a", "s"],
    "AdLIF": ["u", "w"],
    "EGRU": ["c"],
    "Layer": ["x", "y"],
    "Readout": ["u"],
}
CONSTANTS = ["alpha", "beta", "rho", "kappa", "threshold", "tau_u", "tau_w", "a", "b", "q", "omega"]


def slope(surrogate, d):
    """A surrogate's derivative, and the open interval of d outside which it is zero."""
    kind = type(surrogate).__name__
    if kind == "Cutoff":
        inner, low, high = slope(surrogate.surrogate, d)
        return inner, max(low, -surrogate.below), min(high, surrogate.above)
    if kind == "Boxcar":
        return torch.full_like(d, surrogate.height), -surrogate.width / 2, surrogate.width / 2
    if kind == "Triangle":
        half = surrogate.width / 2
        return surrogate.height * (half - d.abs()) / half, -half, half
    if kind == "SuperSpike":
        return (1 + surrogate.k * d.abs()) ** -2, -math.inf, math.inf
    a = surrogate.alpha
    if kind == "ATan":
        return (a / 2) / (1 + (math.pi * a * d / 2) ** 2), -math.inf, math.inf
    assert kind == "Sigmoid"
    return a * torch.sigmoid(a * d) * (1 - torch.sigmoid(a * d)), -math.inf, math.inf


def draws(seed, step, units):
    """`[B, units]` integers below 2**32, keyed by each sample's seed and step."""

    def scramble(x):
        x = x % 2**32
        for shift, factor in [(16, 0x21F0AAAD), (15, 0x735A2D97)]:
            x = (x ^ (x >> shift)) * factor % 2**32
        return x ^ (x >> 15)

    row = scramble(scramble(seed + step) + seed // 2**32)
    return scramble(row[:, None] + 0x61C88647 * torch.arange(units))


def dropout(x, p, seed, step):
    return x * (draws(-seed - 1, step, x.shape[1]) >= round(p * 2**32)) / (1 - p)


def stack(steps, batch, units):
    return torch.stack(steps) if steps else torch.zeros(0, batch, units, dtype=torch.float64)


class Oracle:
    """Runs a model on float64 copies of its parameters.

    `margin` is how near each sample came to a jump (a threshold, the edge of a support), where rounding
    could send float32 the other way.
    """

    def __init__(self, model, lengths):
        self.copies = {p: p.detach().cpu().double().requires_grad_() for p in model.parameters()}
        self.lengths = lengths
        self.margin = torch.full((len(lengths),), math.inf, dtype=torch.float64)
        self.traces = {}
        self.listed = None

    def __call__(self, layer, x, state):
        """`state` has the layout of what this returns. Variables that it lacks start at zero."""
        kind = type(layer).__name__
        if kind == "Sequential":
            states = {}
            for name, module in layer.named_children():
                x, states[name] = self(module, x, state.get(name, {}))
            return x, states
        if kind == "Linear":
            return x @ self.read(layer.weight).T + self.read(layer.bias), {}
        return self.delta(layer, x, state) if kind.startswith("Delta") else self.layer(layer, x, state)

    def read(self, value):
        if type(value).__name__ == "Learned":
            raw = self.copies[value.raw]
            if value.high == math.inf:
                return value.low + torch.log1p(raw.exp())
            return value.low + (value.high - value.low) / (1 + (-raw).exp())
        if isinstance(value, torch.nn.Parameter):
            return self.copies[value]
        return None if value is None else torch.as_tensor(value, dtype=torch.float64).cpu()

    def jump(self, d):
        """Notes that the result jumps at d = 0. An exact zero is not a matter of rounding."""
        distance = d.detach().abs()
        self.margin = self.margin.minimum(distance.where(distance > 0, math.inf).amin(1))

    def spike(self, d, surrogate):
        derivative, low, high = slope(surrogate, d.detach())
        for edge in (0, low, high):
            self.jump(d - edge)
        inside = (low < d) & (d < high)
        self.listed = inside | (d > 0)
        return (d > 0).double() + derivative * inside * (d - d.detach())

    def neuron(self, layer, p, old, inputs, recurrent):
        """One step. Returns the new variables and the value that is sent on."""
        kind, v, current = type(layer).__name__, SimpleNamespace(**old), inputs + recurrent

        def leak(current, fired, threshold):
            if layer.reset == "zero":
                return p.beta * v.u * (1 - fired.detach()) + current
            return p.beta * v.u + current - threshold * fired.detach()

        if kind in ("LIF", "CubaLIF"):
            self.jump(v.u - p.threshold)
            new = {"i": p.alpha * v.i + current} if kind == "CubaLIF" else {}
            u = leak(new.get("i", current), (v.u > p.threshold).double(), p.threshold)
            return {"u": u, **new}, self.spike(u - p.threshold, layer.surrogate)
        if kind == "ALIF":
            a = p.rho * v.a + v.s
            u = leak(current, v.s, p.threshold + p.kappa * a)
            s = self.spike(u - p.threshold - p.kappa * a, layer.surrogate)
            return {"u": u, "a": a, "s": s}, s
        if kind == "AdLIF":
            alpha, beta = torch.exp(-1 / p.tau_u), torch.exp(-1 / p.tau_w)
            h = alpha * v.u + (1 - alpha) * (current - v.w)
            s = self.spike(h - p.threshold, layer.surrogate)
            u = h * (1 - s.detach())
            return {"u": u, "w": beta * v.w + (1 - beta) * p.q * (p.a * u + p.b * s)}, s
        if kind == "EGRU":
            (xr, xz, xg), (yr, yz, yg) = inputs.chunk(3, 1), recurrent.chunk(3, 1)
            z = torch.sigmoid(xz + yz)
            c = z * v.c + (1 - z) * torch.tanh(xg + torch.sigmoid(xr + yr) * yg)
            e = self.spike(c - p.threshold, layer.surrogate)
            return {"c": c - p.threshold * e}, e * c
        if kind == "Layer":  # The resonator of cases.py.
            x = 0.8 * v.x - p.omega * v.y + current
            y = torch.exp(-p.omega) * v.y + p.omega * torch.tanh(x)
            return {"x": x, "y": y}, self.spike(x + y - p.threshold, layer.surrogate)
        new = {"u": p.beta * v.u + current}
        if layer.reduce == "max":
            self.jump(new["u"] - v.peak)
            new["peak"] = torch.where(new["u"] > v.peak, new["u"], v.peak)
        elif layer.reduce in ("mean", "softmax"):
            new["total"] = v.total + (new["u"] if layer.reduce == "mean" else new["u"].softmax(1))
        return new, new["u"]

    def layer(self, layer, x, start):
        batch, units, reduce = x.shape[1], layer.out_features, getattr(layer, "reduce", None)
        p = SimpleNamespace(**{n: self.read(getattr(layer, n)) for n in CONSTANTS if hasattr(layer, n)})
        w, v, bias = map(self.read, (layer.input_weight, layer.recurrent_weight, layer.bias))
        zero, count = torch.zeros(batch, units, dtype=torch.float64), torch.zeros(batch, dtype=torch.int64)
        state = dict.fromkeys(VARIABLES[type(layer).__name__], zero)
        state |= {"emitted": zero} if v is not None else {}
        state |= {"activity": zero} if layer.track_activity else {}
        state |= {"total": zero} if reduce in ("mean", "softmax") else {}
        state |= {"peak": zero + torch.finfo(torch.float32).min} if reduce == "max" else {}
        state = {name: start.get(name, value) for name, value in state.items()}
        step, dropped = start.get("step", count), start.get("dropped", count[:, None].repeat(1, 2))
        outputs, traces, listed = [], {name: [] for name in VARIABLES[type(layer).__name__]}, []

        for t, frame in enumerate(x):
            live = (t < self.lengths)[:, None]
            inputs = (frame if w is None else frame @ w) + (0 if bias is None else bias)
            recurrent = torch.zeros_like(inputs) if v is None else state["emitted"] @ v
            new, value = self.neuron(layer, p, state, inputs, recurrent)
            if layer.track_activity:  # Spikes and an EGRU's values are never negative.
                new["activity"] = state["activity"] + value
            if layer.cap is not None:
                lost = self.over_cap(value, layer.cap, draws(start["seed"], step + t, units)) & live
                dropped = dropped + torch.stack([lost & (value != 0), lost & (value == 0)], 1).sum(2)
                value, self.listed = value * ~lost, self.listed & ~lost
            new["emitted"] = value
            state = {name: new[name].where(live, old) for name, old in state.items()}
            if layer.dropout and layer.training:
                value = dropout(value, layer.dropout, start["seed"], step + t)
            outputs.append(value * live)
            listed.append(live.expand_as(value) if reduce else self.listed & live)
            for name, trace in traces.items():
                trace.append(new[name] * live)

        self.traces = {name: stack(trace, batch, units) for name, trace in traces.items()}
        self.listed = stack(listed, batch, units).bool()
        step = step + self.lengths
        if layer.track_activity or layer.dropout or layer.cap is not None or reduce in ("mean", "max"):
            state["step"] = step
        if layer.cap is not None:
            state["dropped"] = dropped
        if reduce == "mean":
            return state["total"] / step.clamp(min=1)[:, None], state
        if reduce == "max":
            return state["peak"].where(step[:, None] > 0, 0), state
        if reduce in ("last", "softmax"):
            return state["u" if reduce == "last" else "total"], state
        return stack(outputs, batch, units), state

    def over_cap(self, value, cap, keys):
        lost = torch.zeros_like(self.listed)
        for b, (listed, silent, key) in enumerate(
            zip(self.listed.tolist(), (value == 0).tolist(), keys.tolist(), strict=True)
        ):
            queue = sorted((silent[n], key[n], n) for n in range(len(key)) if listed[n])
            lost[b, [n for *_, n in queue[cap:]]] = True
        return lost

    def hold(self, value, held, threshold):
        if threshold:
            self.jump((value - held).abs() - threshold)
        return torch.where((value - held).abs() >= threshold, value, held)

    def delta(self, layer, x, start):
        """Ordinary recurrent cells, fed held values."""
        names = ["h", "c"] if type(layer).__name__ == "DeltaLSTM" else ["h"]
        directions = ["", "_reverse"] if layer.bidirectional else [""]
        zero = torch.zeros(x.shape[1], layer.hidden_size, dtype=torch.float64)
        finals, state = [], {}
        for depth in range(layer.num_layers):
            if depth and layer.dropout and layer.training:
                seed = start["seed"] + (len(finals) - 1) * 2**32
                x = stack([dropout(f, layer.dropout, seed, t) for t, f in enumerate(x)], *x.shape[1:])
            outputs = []
            for direction in directions:
                suffix = f"_l{depth}{direction}"
                hidden = [start[name][len(finals)] if name in start else zero for name in names]
                y, hidden, activity = self.delta_pass(layer, suffix, x, hidden)
                outputs.append(y)
                finals.append(hidden)
                state |= {f"activity{suffix}": activity[None]} if layer.track_activity else {}
            x = torch.cat(outputs, 2)
        return x, state | {name: torch.stack([f[k] for f in finals]) for k, name in enumerate(names)}

    def delta_pass(self, layer, suffix, x, hidden):
        w, v = (self.read(getattr(layer, f"weight_{part}{suffix}")) for part in ("ih", "hh"))
        bw, bv = (self.read(getattr(layer, f"bias_{part}{suffix}", 0)) for part in ("ih", "hh"))
        activity, held_x = torch.zeros_like(hidden[0]), x.new_zeros(x.shape[1:])
        held_h = self.hold(hidden[0], torch.zeros_like(hidden[0]), layer.hidden_threshold)
        outputs = [None] * len(x)
        for t in reversed(range(len(x))) if "reverse" in suffix else range(len(x)):
            live = (t < self.lengths)[:, None]
            held_x = self.hold(x[t], held_x, layer.input_threshold).where(live, held_x)
            a, b = held_x @ w.T + bw, held_h @ v.T + bv
            if type(layer).__name__ == "DeltaLSTM":
                i, f, g, o = (a + b).chunk(4, 1)
                c = f.sigmoid() * hidden[1] + i.sigmoid() * g.tanh()
                new = [o.sigmoid() * c.tanh(), c]
            elif type(layer).__name__ == "DeltaGRU":
                (ar, az, an), (br, bz, bn) = a.chunk(3, 1), b.chunk(3, 1)
                z = (az + bz).sigmoid()
                new = [z * hidden[0] + (1 - z) * torch.tanh(an + (ar + br).sigmoid() * bn)]
            elif layer.nonlinearity == "relu":
                self.jump(a + b)
                new = [(a + b).relu()]
            else:
                new = [(a + b).tanh()]
            hidden = [n.where(live, old) for n, old in zip(new, hidden, strict=True)]
            sent = self.hold(hidden[0], held_h, layer.hidden_threshold).where(live, held_h)
            activity, held_h = activity + (sent - held_h).abs(), sent
            outputs[t] = hidden[0] * live
        return stack(outputs, *activity.shape), hidden, activity
