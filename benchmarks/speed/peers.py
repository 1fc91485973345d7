"""One training step of a workload in each other library, from the same weights and input."""

import torch

from fewfire.bench import dense
from fewfire.bench.workloads import training_step


def torch_loop(workload, model, x, labels, compiled=False):
    neuron = dense.neuron_step(workload)
    if compiled:  # The step, not the unrolled loop: that takes minutes to compile for each length.
        torch.compiler.reset()
        neuron = torch.compile(neuron, dynamic=False)
    return training_step(lambda: dense.dense_logits(model, x, neuron), list(model.parameters()), labels)


def torch_compile(workload, model, x, labels):
    return torch_loop(workload, model, x, labels, compiled=True)


def jax_scan(workload, model, x, labels):
    import jax
    import jax.numpy as jnp

    def slope(d):
        if workload.surrogate == "boxcar":
            return jnp.where(jnp.abs(d) < 0.5, 0.5, 0.0)
        uncut = 1 / (1 + 10 * jnp.abs(d)) ** 2
        return jnp.where(d > -0.1, uncut, 0.0) if workload.surrogate == "cutoff" else uncut

    @jax.custom_vjp
    def spike(d):
        return (d > 0).astype(d.dtype)

    spike.defvjp(lambda d: (spike(d), d), lambda d, grad: (grad * slope(d),))

    def run_layer(p, h):
        def step(carry, current):
            u, w, s = carry
            if workload.recurrent:
                current = current + s @ p["recurrent"]
            if workload.adaptive:
                potential = p["alpha"] * u + (1 - p["alpha"]) * (current - w)
                s = spike(potential - 1)
                u = potential * (1 - jax.lax.stop_gradient(s))
                w = p["beta"] * w + (1 - p["beta"]) * model[0].q * (p["a"] * u + p["b"] * s)
            else:
                u = model[0].beta * u + current - jax.lax.stop_gradient(s)
                s = spike(u - 1)
            return (u, w, s), s

        currents = h @ p["input"]
        return jax.lax.scan(step, (jnp.zeros_like(currents[0]),) * 3, currents)[1]

    def loss(params, h, labels, key):
        for p, layer_key in zip(params[:-1], jax.random.split(key, len(params) - 1), strict=True):
            h = run_layer(p, h)
            if keep := model[0].dropout and 1 - model[0].dropout:
                h = h * jax.random.bernoulli(layer_key, keep, h.shape) / keep
        beta = model[-1].beta
        shares = (1 - beta ** jnp.arange(len(h), 0, -1)) / ((1 - beta) * len(h))
        logits = jnp.tensordot(shares, h, 1) @ params[-1]["input"]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    params = [
        {
            name: jnp.array(value.detach().numpy())
            for name, value in {
                "input": layer.input_weight,
                "recurrent": layer.recurrent_weight,
                **layer.constants(),
            }.items()
            if torch.is_tensor(value)
        }
        for layer in model
    ]
    step = jax.jit(jax.value_and_grad(loss))
    arguments = params, jnp.array(x.numpy()), jnp.array(labels.numpy()), jax.random.key(0, impl="rbg")
    return lambda: jax.block_until_ready(step(*arguments))[0]


def _stack_step(model, x, labels, layers, run_layer):
    def logits():
        h = x
        for ours, theirs in zip(model, layers, strict=False):
            h = run_layer(theirs, h @ ours.input_weight)
        return dense.mean_readout(model[-1], h)

    own = [parameter for layer in layers for parameter in layer.parameters()]
    return training_step(logits, [*model.parameters(), *own], labels)


def to_snntorch(ours, surrogate):
    import snntorch as snn

    options = {"beta": ours.beta, "threshold": ours.threshold, "spike_grad": dense.spike_function(surrogate)}
    if ours.recurrent_weight is None:
        return snn.Leaky(**options)
    layer = snn.RLeaky(linear_features=ours.out_features, **options)
    layer.recurrent.weight.data = ours.recurrent_weight.data.T.contiguous()
    layer.recurrent.bias = None
    return layer


def run_snntorch(layer, currents):
    s = u = torch.zeros_like(currents[0])
    spikes, recurrent = [], hasattr(layer, "recurrent")
    for current in currents.unbind(0):
        s, u = layer(current, s, u) if recurrent else layer(current, u)
        spikes.append(s)
    return torch.stack(spikes)


def snntorch(workload, model, x, labels):
    if workload.adaptive:  # It has no such neuron.
        return None
    return _stack_step(
        model, x, labels, [to_snntorch(layer, workload.surrogate) for layer in model[:-1]], run_snntorch
    )


def spikingjelly(workload, model, x, labels):
    from spikingjelly.activation_based import functional, neuron

    def convert(ours):
        return neuron.LIFNode(
            tau=1 / (1 - ours.beta),
            decay_input=False,
            v_reset=None,
            detach_reset=True,
            surrogate_function=dense.spike_function(workload.surrogate),
            step_mode="s" if workload.recurrent else "m",
        )

    def run_layer(layer, currents):
        functional.reset_net(layer)
        if not workload.recurrent:
            return layer(currents)
        spikes = [torch.zeros_like(currents[0])]
        for current in currents.unbind(0):
            spikes.append(layer(torch.addmm(current, spikes[-1], weights[layer])))
        return torch.stack(spikes[1:])

    if workload.adaptive:
        return None
    weights = {convert(layer): layer.recurrent_weight for layer in model[:-1]}
    return _stack_step(model, x, labels, list(weights), run_layer)


PEERS = {
    "PyTorch loop": torch_loop,
    "torch.compile": torch_compile,
    "JAX scan": jax_scan,
    "snnTorch": snntorch,
    "SpikingJelly": spikingjelly,
}
