"""One training step of a convolutional network in each other library, from the same weights and input."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

import fewfire as ff
from benchmarks.contest import Contender, in_torch
from fewfire.bench.dense import mean_readout


class Neuron(NamedTuple):
    beta: float | torch.Tensor  # One number, or one for each channel. So is the threshold.
    threshold: float | torch.Tensor
    subtracts: bool
    width: float
    height: float

    @classmethod
    def of(cls, layer):
        plain = type(layer) is ff.nn.LIF and layer.recurrent_weight is None
        if not plain or type(layer.surrogate) is not ff.surrogate.Boxcar:
            raise SystemExit(f"the peers are written for a feed-forward LIF with a boxcar, got {layer}")
        constants = layer.constants()
        beta, threshold = (
            value.detach().view(layer.channels, -1)[:, 0] if torch.is_tensor(value) else value
            for value in (constants["beta"], constants["threshold"])
        )
        return cls(beta, threshold, layer.reset == "subtract", layer.surrogate.width, layer.surrogate.height)


class Spike(torch.autograd.Function):
    """It keeps a byte for each neuron and step, where most libraries keep the potential."""

    @staticmethod
    def forward(ctx, d, width, height):
        ctx.save_for_backward(d.abs() < width / 2)
        ctx.height = height
        return (d > 0).float()

    @staticmethod
    def backward(ctx, grad):
        return torch.where(ctx.saved_tensors[0], ctx.height * grad, 0.0), None, None


def lif_loop(currents, neuron):
    """Over `[T, positions, channels]`."""
    u = s = torch.zeros_like(currents[0])
    spikes = []
    for current in currents.unbind(0):
        kept = neuron.beta * u
        u = current + (kept - neuron.threshold * s if neuron.subtracts else kept * (1 - s))
        spikes.append(Spike.apply(u - neuron.threshold, neuron.width, neuron.height))
        s = spikes[-1].detach()
    return torch.stack(spikes)


def _is_convolution(layer):
    return layer.input_weight.dim() == 4


def _geometry(layer):
    connection = layer.input_connection
    return {name: getattr(connection, name) for name in ("stride", "padding", "dilation", "groups")}


def _images(case):
    """`[T * B, C, H, W]`, with the channels last in memory."""
    shape = case.model[0].input_connection.shape
    return case.x.view(-1, *shape).contiguous(memory_format=torch.channels_last)


def _readout(readout, spikes):
    logits = mean_readout(readout, spikes)
    if readout.bias is None:
        return logits
    steps = len(spikes)
    return logits + readout.bias * sum(readout.beta**k * (steps - k) for k in range(steps)) / steps


def torch_loop(case, loop=lif_loop):
    """The convolution, norm and pool each take all steps at once, with the channels last."""
    *modules, readout = case.model
    images, steps = _images(case), len(case.x)
    neurons = {module: Neuron.of(module) for module in modules if isinstance(module, ff.nn.Layer)}

    def logits():
        h = images
        for module in modules:
            if module not in neurons:
                pool = functional.max_pool2d if type(module) is ff.nn.MaxPool2d else functional.avg_pool2d
                h = pool(h, module.kernel, module.stride, module.padding)
                continue
            if _is_convolution(module):
                h = functional.conv2d(h, module.input_weight, **_geometry(module))
            else:
                h = (h.flatten(1) @ module.input_weight)[..., None, None]
            if (norm := module.norm) is not None:
                h = functional.batch_norm(h, None, None, norm.weight, norm.bias, training=True, eps=norm.eps)
            h = h.permute(0, 2, 3, 1)
            h = h if module.bias is None else h + module.bias
            h = loop(h.reshape(steps, -1, h.shape[3]), neurons[module]).view(h.shape).permute(0, 3, 1, 2)
        return _readout(readout, h.reshape(*case.x.shape[:2], -1))

    return in_torch(logits, case)


@functools.cache
def _compiled_loop():
    return torch.compile(lif_loop, fullgraph=True, dynamic=False)


def torch_compile(case):
    """The whole time loop is compiled, so that a potential stays in a register from step to step.

    It is compiled for any number of neurons, and so once for all layers. Convolutions stay with oneDNN, to
    which the compiler would leave them too.
    """

    def loop(currents, neuron):
        flat = not any(map(torch.is_tensor, neuron))
        seen = currents.flatten(1) if flat else currents
        torch._dynamo.mark_dynamic(seen, 1)
        return _compiled_loop()(seen, neuron)

    return torch_loop(case, loop)


def spikingjelly(case):
    """Its multi-step layers, which share the model's parameters."""
    from spikingjelly.activation_based import functional, layer, neuron

    def converted(ours):
        if not isinstance(ours, ff.nn.Layer):
            yield getattr(layer, type(ours).__name__)(ours.kernel, ours.stride, ours.padding)
            return
        weight, cell = ours.input_weight, Neuron.of(ours)
        if _is_convolution(ours):
            sizes = ours.input_connection.shape[0], len(weight), weight.shape[2:]
            yield (convolution := layer.Conv2d(*sizes, **_geometry(ours), bias=False))
            convolution.weight = weight
        else:
            yield lambda h: (h.flatten(2) @ weight)[..., None, None]
        if ours.norm is not None:
            yield (norm := layer.BatchNorm2d(ours.channels, ours.norm.eps))
            norm.weight, norm.bias = ours.norm.weight, ours.norm.bias
        if ours.bias is not None:
            yield lambda h: h + ours.bias[:, None, None]
        yield neuron.LIFNode(
            1 / (1 - cell.beta),
            decay_input=False,
            v_threshold=cell.threshold,
            surrogate_function=lambda d: Spike.apply(d, cell.width, cell.height),
            detach_reset=True,
        )

    stages = [stage for module in case.model[:-1] for stage in converted(module)]
    net = torch.nn.ModuleList(stage for stage in stages if isinstance(stage, torch.nn.Module))
    functional.set_step_mode(net, "m")
    images = _images(case).unflatten(0, case.x.shape[:2])

    def logits():
        spikes = functools.reduce(lambda h, stage: stage(h), stages, images)
        functional.reset_net(net)
        return _readout(case.model[-1], spikes.flatten(2))

    return in_torch(logits, case)


def has_spikingjelly_neurons(model):
    """Its subtractive reset comes before the decay, and a layer of its neurons has one time constant."""
    neurons = [Neuron.of(layer) for layer in model[:-1] if isinstance(layer, ff.nn.Layer)]
    return not any(neuron.subtracts or any(map(torch.is_tensor, neuron)) for neuron in neurons)


def jax_scan(case):
    """The whole step is compiled."""
    import jax
    import jax.numpy as jnp

    *modules, (last, readout) = case.model.named_children()
    steps, batch, _ = case.x.shape

    def lif(currents, neuron):
        beta, threshold = (np.asarray(value, np.float32) for value in neuron[:2])

        @jax.custom_vjp
        def spike(d):
            return (d > 0).astype(d.dtype)

        spike.defvjp(
            lambda d: (spike(d), jnp.abs(d) < neuron.width / 2),
            lambda near, grad: (jnp.where(near, neuron.height * grad, 0.0),),
        )

        def step(u, current):
            fired = u > threshold
            u = current + (
                beta * u - threshold * fired if neuron.subtracts else jnp.where(fired, 0, beta * u)
            )
            return u, spike(u - threshold)

        currents = currents.reshape(steps, batch, *currents.shape[1:])
        spikes = jax.lax.scan(step, jnp.zeros_like(currents[0]), currents)[1]
        return spikes.reshape(-1, *spikes.shape[2:])

    def pool(h, module):
        """The gradient of `reduce_window` is a slow scatter on the CPU, and that of a choice is not."""
        if module.kernel != module.stride or any(module.padding):
            raise SystemExit(f"the JAX peer is written for pools whose windows tile the image, got {module}")
        (rows, columns), (_, height, width) = module.kernel, module.out_shape
        h = h[:, : rows * height, : columns * width].reshape(len(h), height, rows, width, columns, -1)
        if type(module) is ff.nn.AvgPool2d:
            return h.mean((2, 4))
        window = [h[:, :, row, :, column] for row in range(rows) for column in range(columns)]
        return functools.reduce(lambda best, other: jnp.where(other > best, other, best), window)

    def flat(h):
        return h.transpose(0, 3, 1, 2).reshape(len(h), -1)

    def loss(p, h, labels):
        for name, module in modules:
            if not isinstance(module, ff.nn.Layer):
                h = pool(h, module)
                continue
            weight = p[f"{name}.input_weight"]
            if _is_convolution(module):
                stride, padding, dilation, groups = _geometry(module).values()
                sides, axes = [(each, each) for each in padding], ("NHWC", "OIHW", "NHWC")
                h = jax.lax.conv_general_dilated(h, weight, stride, sides, None, dilation, axes, groups)
            else:
                h = (flat(h) @ weight)[:, None, None]
            if module.norm is not None:
                mean, square = h.mean((0, 1, 2)), jnp.square(h).mean((0, 1, 2))
                scale = p[f"{name}.norm.weight"] * jax.lax.rsqrt(square - mean**2 + module.norm.eps)
                h = (h - mean) * scale + p[f"{name}.norm.bias"]
            h = lif(h + p.get(f"{name}.bias", 0), Neuron.of(module))
        shares = (1 - readout.beta ** jnp.arange(steps, 0, -1)) / ((1 - readout.beta) * steps)
        summed = jnp.tensordot(shares, h.reshape(steps, batch, *h.shape[1:]), 1)
        logits = flat(summed) @ p[f"{last}.input_weight"] + shares.sum() * p.get(f"{last}.bias", 0)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    trained = {name: each for name, each in case.model.named_parameters() if each.requires_grad}
    tensors = trained, _images(case).permute(0, 2, 3, 1), case.labels
    arguments = jax.tree.map(lambda tensor: jnp.array(tensor.detach().numpy()), tensors)
    compiled, gradients = jax.jit(jax.value_and_grad(loss)).lower(*arguments).compile(), {}

    def step():
        value, found = jax.block_until_ready(compiled(*arguments))
        gradients.update(found)
        return value

    return Contender(step, lambda: jax.tree.map(np.array, gradients))


PEERS = {"spikingjelly": spikingjelly, "torch": torch_loop, "compile": torch_compile, "jax": jax_scan}
