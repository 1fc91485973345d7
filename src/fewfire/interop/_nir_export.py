"""From layers to NIR's continuous neurons, such that forward Euler gives the layers back."""

import io
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fewfire._atomic import write_atomically
from fewfire.cells import spiking
from fewfire.connections import Convolution, Delays, Matrix
from fewfire.engine import CURRENT
from fewfire.interop import _cells
from fewfire.interop._chain import PerStep, check_unaltered, refusing
from fewfire.interop._modules import HeldDropout, SumPool2d, Vote
from fewfire.interop._nir_graph import check_dt, import_nir
from fewfire.interop._nir_import import Scale
from fewfire.nn import AvgPool2d, Checkpointed, Layer, MaxPool2d, Readout, Sequential

_EXPORTED_CELLS = (spiking.LIF, spiking.CUBA_LIF, *_cells.NIR.values())


def to_nir(model: torch.nn.Module, path: str | os.PathLike[str] | None = None, *, dt: float) -> Any:
    """Gives a model, as it is in evaluation mode, as a NIR graph. It needs the extra `nir`.

    Args:
        model: A layer, or a `fewfire.nn.Sequential`. Its spiking layers need `reset="zero"`.
        path: A file to write the graph to as well.
        dt: The length of a step in seconds, which is recorded in the graph.

    Returns:
        The `nir.NIRGraph`.

    Raises:
        ValueError: NIR cannot express a module. The message names it and the cause.

    Example:
        >>> model = ff.nn.Sequential(ff.nn.LIF(8, 16, reset="zero"), ff.nn.Readout(16, 3))
        >>> graph = ff.interop.to_nir(model, "model.nir", dt=0.001)
    """
    builder = _Builder(check_dt(dt))
    for name, part in model.named_modules():
        what = f"module {name}" if name else "the model"
        with refusing(f"export {what}, {type(part).__name__}"):
            check_unaltered(part, backward=False)
    for index, module in enumerate(_unnested(model)):
        with refusing(f"export module {index}, {type(module).__name__}"):
            builder.add(str(index), module)
    graph = builder.finish()
    if path is not None:
        builder.nir.write(contents := io.BytesIO(), graph)
        write_atomically(Path(path), contents.getvalue())
    return graph


def _unnested(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if isinstance(module, Checkpointed):
        yield from _unnested(module.module)
    elif type(module) is Sequential:
        for part in module:
            yield from _unnested(part)
    else:
        yield module


def _array(values: torch.Tensor) -> np.ndarray:
    return values.to(torch.promote_types(values.dtype, torch.float32)).numpy(force=True).copy()


class _Builder:
    def __init__(self, dt: float) -> None:
        self.nir, self.dt = import_nir(), dt
        self.nodes: dict[str, Any] = {}
        self.edges: list[tuple[str, str]] = []
        self.last = "input"
        self.shape: tuple[int, ...] = ()

    def add(self, name: str, module: Any) -> None:
        if isinstance(module, Layer):
            self._layer(name, module)
        elif type(module) is torch.nn.Linear:
            self._linear(name, module.weight, module.bias)
        elif type(module) is Vote:
            groups = (
                torch.arange(module.in_features) // module.kernel[1]
                == torch.arange(module.out_features)[:, None]
            )
            self._linear(name, groups.double() / module.kernel[1], None)
        elif type(module) in (AvgPool2d, SumPool2d):
            self._expect(name, module.in_shape)
            window = map(np.array, (module.kernel, module.stride, module.padding))
            self._append(name, getattr(self.nir, type(module).__name__)(*window))
            self.shape = module.out_shape
        elif type(module) is MaxPool2d:
            raise ValueError("NIR has no max pool; train with AvgPool2d, or with a stride")
        elif isinstance(module, PerStep):
            if not isinstance(module.module, Scale):
                raise ValueError(f"NIR has no node for {module.module}")
            self._expect(name, module.shape)
            self._scale(name, module.module.scale)
        elif type(module) not in (torch.nn.Dropout, torch.nn.Identity, HeldDropout):
            raise ValueError("NIR has no such node")

    def finish(self) -> Any:
        if not self.nodes:
            raise ValueError("expected a model with at least one layer")
        self._append("output", self.nir.Output(np.array(self.shape)))
        return self.nir.NIRGraph(self.nodes, self.edges, metadata={"dt": self.dt})

    def _append(self, name: str, node: Any) -> None:
        self.nodes[name] = node
        self.edges.append((self.last, name))
        self.last = name

    def _expect(self, name: str, shape: tuple[int, ...]) -> None:
        if not self.nodes:
            self.nodes["input"] = self.nir.Input(np.array(shape))
        elif shape != self.shape:
            if shape != (math.prod(self.shape),):
                raise ValueError(f"it takes inputs of shape {shape}, and gets {self.shape}")
            self._append(f"{name}_flatten", self.nir.Flatten({"input": np.array(self.shape)}, 0, -1))
        self.shape = shape

    def _linear(self, name: str, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._expect(name, (weight.shape[1],))
        self._append(name, self._weights(weight, bias))
        self.shape = (len(weight),)

    def _weights(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        return (
            self.nir.Linear(_array(weight)) if bias is None else self.nir.Affine(_array(weight), _array(bias))
        )

    def _scale(self, name: str, scale: torch.Tensor) -> None:
        self._append(name, self.nir.Scale(np.broadcast_to(_array(scale), self.shape).copy()))

    def _layer(self, name: str, layer: Layer) -> None:
        neurons = None if layer.cell == CURRENT else self._check(layer)
        scale = None
        bias: torch.Tensor | None = layer.bias
        if isinstance(layer.norm, torch.nn.Module):  # A user's cell may have a constant of this name.
            scale, shift = layer.norm.folded()
            bias = shift if bias is None else shift + bias
        if layer.input_weight is not None:
            self._expect(name, layer.in_shape)
            for suffix, node in self._connection(layer, "input", scale, bias).items():
                self._append(f"{name}_{suffix}", node)
            self.shape, bias = layer.out_shape, None
        else:
            is_plain = layer.recurrent_weight is None and bias is None
            if not (is_plain and self.nodes and math.prod(self.shape) == layer.out_features):
                self._expect(name, layer.out_shape)
            if bias is not None and layer.recurrent_weight is None:
                gain = torch.ones_like(bias) if scale is None else scale
                self._linear(f"{name}_input", gain.diag(), bias)
            elif scale is not None:
                self._scale(f"{name}_input", scale.view(-1, *[1] * len(self.shape[1:])))
        if neurons is not None:
            self._append(name, self._neurons(layer, neurons))
        if layer.recurrent_weight is not None:
            loop = {
                f"{name}_{k}": node for k, node in self._connection(layer, "recurrent", None, bias).items()
            }
            self.nodes |= loop
            self.edges += itertools.pairwise([name, *loop, name])

    def _connection(self, layer: Layer, role: str, scale: Any, bias: Any) -> dict[str, Any]:
        """The nodes of one of a layer's connections, in their order, with a norm's `scale` folded in."""
        connection, weight = getattr(layer, f"{role}_connection"), getattr(layer, f"{role}_weight")
        weight = weight if scale is None else connection.scaled(weight, scale)
        if isinstance(connection, Convolution):
            return {role: self._convolution(connection, weight, bias)}
        if type(connection) not in (Matrix, Delays) or len(layer.out_shape) > 1:
            raise ValueError("NIR has no node for its kind of connection")
        weights = {role: self._weights(weight.T, bias)}
        if type(connection) is Matrix:
            return weights
        steps = getattr(layer, f"{role}_delay").detach().clamp(0, connection.longest).double()
        if steps.dim() == 2 and not (bias is None and (steps == steps[0]).all()):
            raise ValueError('NIR cannot express a delay for each synapse; train with per="source"')
        if getattr(layer, f"{role}_spread") != 0 or (steps != steps.round()).any():
            raise ValueError(
                "a chip needs whole delays without a spread; call ff.nn.round_delays(model) first"
            )
        delay = {f"{role}_delay": self.nir.Delay(_array(steps if steps.dim() == 1 else steps[0]) * self.dt)}
        return delay | weights if steps.dim() == 1 else weights | delay

    def _convolution(self, connection: Convolution, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        if connection.groups > 1:  # NIR's check of shapes knows no groups, so zeros keep them apart.
            rows = torch.block_diag(*weight.flatten(1).chunk(connection.groups))
            weight = rows.view(len(weight), connection.shape[0], *connection.kernel)
        keeps_size = connection.out_size == connection.shape[1:] and max(connection.stride) == 1
        is_same = any(connection.overhang) or (keeps_size and len(set(connection.kernel)) > 1)
        tuples = connection.shape[1:], connection.stride, connection.padding, connection.dilation
        size, stride, padding, dilation = (each[0] if len(each) == 1 else each for each in tuples)
        arrays = _array(weight), _array(weight.new_zeros(len(weight)) if bias is None else bias)
        kind = self.nir.Conv2d if connection.axes == 2 else self.nir.Conv1d
        node = kind(size, arrays[0], stride, "same" if is_same else padding, dilation, 1, arrays[1])
        if tuple(node.output_type["output"]) != connection.out_shape(len(weight)):
            raise ValueError(
                f"NIR sizes a convolution's output as if its kernel were square, and this one is "
                f'{list(connection.kernel)}; use a square kernel, or padding="same"'
            )
        return node

    def _check(self, layer: Layer) -> dict[str, Any]:
        """Returns the constants of a layer whose neurons NIR has."""
        constants = layer.constants()
        if layer.cell in (spiking.ALIF, spiking.AD_LIF):
            raise ValueError("NIR cannot express adaptation")
        if constants.get("reset") == "subtract":
            raise ValueError('NIR cannot express a subtractive reset; train with reset="zero"')
        if layer.bidirectional:
            raise ValueError("NIR cannot express a layer that also runs backwards in time")
        if layer.cap is not None:
            raise ValueError("NIR cannot express a cap on the spikes of a step")
        if not isinstance(layer, Readout) and layer.cell not in _EXPORTED_CELLS:
            raise ValueError("NIR has no neuron that equals its cell")
        return constants

    def _neurons(self, layer: Layer, constants: dict[str, Any]) -> Any:
        def each(name: str, default: float = 0) -> np.ndarray:
            value = constants.get(name, default)
            flat = np.array(_array(value) if isinstance(value, torch.Tensor) else value, np.float64)
            return np.repeat(flat, layer.out_features // flat.size).reshape(self.shape)

        nir, beta, gain = self.nir, each("beta"), each("gain", 1)
        fires, synaptic = constants.get("threshold") is not None, "alpha" in constants
        fields: dict[str, Any] = {"metadata": {"reduce": layer.reduce}} if isinstance(layer, Readout) else {}
        if fires:
            fields |= {"v_threshold": each("threshold"), "v_reset": each("v_reset")}
        if (beta == 1).all() and not synaptic:
            return (nir.IF if fires else nir.I)(r=gain / self.dt, **fields)
        if (beta >= 1).any() or (each("alpha") >= 1).any():
            raise ValueError(
                "a decay of 1 is an infinite time constant, which NIR has only for whole IF layers"
            )
        fields |= {"r": gain / (1 - beta), "v_leak": each("v_leak")}
        if not synaptic:
            return (nir.LIF if fires else nir.LI)(tau=self.dt / (1 - beta), **fields)
        fields |= {"tau_syn": self.dt / (1 - each("alpha")), "w_in": 1 / (1 - each("alpha"))}
        return (nir.CubaLIF if fires else nir.CubaLI)(tau_mem=self.dt / (1 - beta), **fields)
