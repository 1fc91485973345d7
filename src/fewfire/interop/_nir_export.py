"""From layers to NIR's continuous neurons, such that forward Euler gives the layers back."""

import io
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fewfire._atomic import write_atomically
from fewfire.cells import spiking
from fewfire.interop import _cells
from fewfire.interop._chain import PerStep, check_unaltered, refusing
from fewfire.interop._nir_graph import check_dt, import_nir
from fewfire.interop._nir_import import Scale
from fewfire.nn import Checkpointed, Layer, Readout, Sequential

_EXPORTED_CELLS = (spiking.LIF, spiking.CUBA_LIF, *_cells.NIR.values())


def to_nir(model: torch.nn.Module, path: str | os.PathLike[str] | None = None, *, dt: float) -> Any:
    """The model in evaluation mode as a `nir.NIRGraph`, also written to `path` if given.

    `dt` is the length of a step in seconds. Whatever NIR cannot express raises a `ValueError`.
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

    def add(self, name: str, module: torch.nn.Module) -> None:
        if isinstance(module, Layer):
            self._layer(name, module)
        elif type(module) is torch.nn.Linear:
            self._linear(name, module.weight, module.bias)
        elif isinstance(module, PerStep):
            self._expect(name, module.shape)
            self._append(name, node := self._spatial(module.module))
            like = next(module.parameters(), torch.empty(0))
            self.shape = tuple(module.module(like.new_zeros(1, *module.shape)).shape[1:])
            if isinstance(node, self.nir.Conv2d) and tuple(node.output_type["output"]) != self.shape:
                raise ValueError(
                    f"NIR sizes a convolution's output as if its kernel were square, and this one is "
                    f'{list(node.weight.shape[2:])}; use a square kernel, or padding="same"'
                )
        elif type(module) not in (torch.nn.Dropout, torch.nn.Identity):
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

    def _spatial(self, module: Any) -> Any:
        if isinstance(module, Scale):
            return self.nir.Scale(np.broadcast_to(_array(module.scale), self.shape).copy())
        if isinstance(module, torch.nn.Conv2d | torch.nn.AvgPool2d) and len(self.shape) != 3:
            raise ValueError(f"NIR needs inputs of [channels, height, width] for it, got {list(self.shape)}")
        if isinstance(module, torch.nn.Conv2d) and module.padding_mode == "zeros" and module.groups == 1:
            bias = torch.zeros(module.out_channels) if module.bias is None else module.bias
            sizes = module.stride, module.padding, module.dilation, module.groups
            return self.nir.Conv2d(self.shape[1:], _array(module.weight), *sizes, _array(bias))
        if isinstance(module, torch.nn.AvgPool2d) and module.count_include_pad and not module.ceil_mode:
            kind = {None: self.nir.AvgPool2d, 1: self.nir.SumPool2d}.get(module.divisor_override)
            if kind:
                window = module.kernel_size, module.stride, module.padding
                return kind(*(np.broadcast_to(size, 2).copy() for size in window))
        raise ValueError(f"only plain 2-D convolutions and average or sum pools are exported, not {module}")

    def _layer(self, name: str, layer: Layer) -> None:
        if layer._connections:
            raise ValueError("NIR has no node for its kind of connection")
        bias = layer.bias
        if layer.input_weight is not None:
            self._linear(f"{name}_input", layer.input_weight.T, bias)
            bias = None
        elif (
            layer.recurrent_weight is not None
            or math.prod(self.shape) != layer.out_features
            or not self.nodes
        ):
            self._expect(name, (layer.out_features,))
        if bias is not None and layer.recurrent_weight is None:
            self._linear(f"{name}_input", torch.eye(layer.out_features), bias)
        self._append(name, self._neurons(layer))
        if layer.recurrent_weight is not None:
            self.nodes[f"{name}_recurrent"] = self._weights(layer.recurrent_weight.T, bias)
            self.edges += [(name, f"{name}_recurrent"), (f"{name}_recurrent", name)]

    def _neurons(self, layer: Layer) -> Any:
        constants = layer.constants()
        if layer.cell in (spiking.ALIF, spiking.AD_LIF):
            raise ValueError("NIR cannot express adaptation")
        if constants.get("reset") == "subtract":
            raise ValueError('NIR cannot express a subtractive reset; train with reset="zero"')
        if layer.cap is not None:
            raise ValueError("NIR cannot express a cap on the spikes of a step")
        if not isinstance(layer, Readout) and layer.cell not in _EXPORTED_CELLS:
            raise ValueError("NIR has no neuron that equals its cell")

        def each(name: str, default: float = 0) -> np.ndarray:
            value = constants.get(name, default)
            flat = np.array(_array(value) if isinstance(value, torch.Tensor) else value, np.float64)
            return np.broadcast_to(flat, math.prod(self.shape)).reshape(self.shape).copy()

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
