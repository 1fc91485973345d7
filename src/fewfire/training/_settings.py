"""The [model], [train] and [parallel] sections of a recipe: each key's default, meaning and range."""

import dataclasses
import numbers
from dataclasses import dataclass
from typing import Any

from fewfire.checkpoint._sizes import parse_size
from fewfire.data import suggest

LEAKY = ("lif", "cuba-lif", "alif")
SPIKING = (*LEAKY, "adlif")
FIRING = (*SPIKING, "egru")
DELTA = ("delta-lstm", "delta-gru", "delta-rnn")
CELLS = (*FIRING, *DELTA, "lstm", "gru")
SURROGATES = ("default", "boxcar", "triangle", "superspike", "atan", "sigmoid")
MODES = ("data", "pipeline", "shard")
PREDICTIONS = ("weights", "velocity", "none")
MAX_LIST = 64


def _key(default: Any, meaning: str, valid: tuple[Any, ...] = (), cells: tuple[str, ...] = CELLS) -> Any:
    """`valid` holds the choices of a text, or the bounds of a number or of a list's items."""
    return dataclasses.field(default=default, metadata={"meaning": meaning, "valid": valid, "cells": cells})


@dataclass(frozen=True)
class ModelSettings:
    cell: str = _key("lif", ", ".join(CELLS), CELLS)
    hidden: tuple[int, ...] = _key((128,), "the width of each hidden layer", (1, 2**20))
    recurrent: bool = _key(False, "feed each layer's spikes back into it", cells=SPIKING)
    bias: bool = _key(False, "add a learned current to each neuron", cells=SPIKING)
    threshold: float = _key(
        1.0, "the potential that fires, or the change that a Delta cell sends", (0.0, 1e6), SPIKING + DELTA
    )
    reset: str = _key("subtract", '"subtract" the threshold, or go to "zero"', ("subtract", "zero"), LEAKY)
    beta: float = _key(0.9, "share of the potential kept each step", (0.0, 1.0), LEAKY)
    alpha: float = _key(0.8, "share of the synaptic current kept each step", (0.0, 1.0), ("cuba-lif",))
    rho: float = _key(0.97, "share of the adaptation kept each step", (0.0, 1.0), ("alif",))
    kappa: float = _key(0.2, "how much a spike raises the threshold", (0.0, 1e6), ("alif",))
    learn: bool = _key(False, "train each neuron's decays and threshold", cells=LEAKY)
    tau_u: tuple[float, ...] = _key(
        (5.0, 25.0), "range of the potential's time constant, in steps", (1e-3, 1e9), ("adlif",)
    )
    tau_w: tuple[float, ...] = _key((60.0, 300.0), "the same for the adaptation", (1e-3, 1e9), ("adlif",))
    q: float = _key(120.0, "the strength of the adaptation", (0.0, 1e6), ("adlif",))
    surrogate: str = _key("default", ", ".join(SURROGATES), SURROGATES, FIRING)
    surrogate_shape: tuple[float, ...] = _key(
        (), "its arguments, such as [width, height]", (1e-6, 1e6), FIRING
    )
    cutoff: float = _key(0.0, "no gradient from this far below threshold; 0 for no cut", (0.0, 1e6), FIRING)
    cap: int = _key(0, "the most entries in a step's list; 0 for no cap", (0, 2**31 - 1), FIRING)
    dropout: float = _key(0.0, "share of each layer's output dropped in training", (0.0, 0.99))
    readout: str = _key("mean", "mean, max, last or softmax, over time", ("mean", "max", "last", "softmax"))
    readout_beta: float = _key(0.9, "share of the readout's potential kept each step", (0.0, 1.0))

    def __post_init__(self) -> None:
        _check(self, "model")
        if not self.hidden:
            raise ValueError("expected model.hidden to list at least one width, such as [128]")


@dataclass(frozen=True)
class TrainSettings:
    epochs: int = _key(20, "passes over the training data", (1, 10**6))
    batch_size: int = _key(32, "samples in one update", (1, 2**20))
    optimizer: str = _key("adamw", "adamw or sgd", ("adamw", "sgd"))
    learning_rate: float = _key(0.002, "at its peak", (0.0, 1e6))
    momentum: float = _key(0.9, "SGD's momentum, or AdamW's first beta", (0.0, 0.9999))
    weight_decay: float = _key(0.01, "on weight matrices only", (0.0, 100.0))
    schedule: str = _key("cosine", '"cosine" decay to zero, or "constant"', ("cosine", "constant"))
    warmup: float = _key(0.05, "share of the updates over which the rate first rises", (0.0, 1.0))
    clip: float = _key(1.0, "the largest norm of a gradient; 0 for no limit", (0.0, 1e9))
    label_smoothing: float = _key(0.1, "share of each target spread over all classes", (0.0, 0.9))
    calibrate: float = _key(
        0.05, "first rescale the weights to fire at this rate; 0 not to", (0.0, 0.9), SPIKING
    )
    anneal: bool = _key(True, "the cutoff starts far away, and halves its distance each batch", cells=FIRING)
    rate_penalty: float = _key(0.0, "weight of the mean of (firing rate - target_rate)^2", (0.0, 1e9), FIRING)
    target_rate: float = _key(0.0, "in spikes a neuron and step", (0.0, 1.0), FIRING)
    delta_penalty: float = _key(0.0, "weight of the mean size of the hidden changes sent", (0.0, 1e9), DELTA)
    keep: str = _key(
        "loss", 'keep the epoch with the best validation "loss" or "accuracy"', ("loss", "accuracy")
    )
    seed: int = _key(0, "decides the first weights, the order of samples and all noise", (0, 2**63 - 1))
    memory: str = _key("", 'recompute steps to fit a budget such as "256MB"; empty for none')
    device: str = _key("cpu", "a torch device, such as cpu or cuda")
    backend: str = _key("auto", "auto, cpu, triton or reference", ("auto", "cpu", "triton", "reference"))

    def __post_init__(self) -> None:
        _check(self, "train")
        if not self.memory:
            return
        try:
            parse_size(self.memory)
        except ValueError as error:
            raise ValueError(f"train.memory: {error}") from None


@dataclass(frozen=True)
class ParallelSettings:
    workers: int = _key(1, "processes to train on; under torchrun, as many as it starts", (1, 2**16))
    mode: str = _key("data", "split the batch (data), layers (pipeline) or neurons (shard)", MODES)
    timeout: float = _key(300.0, "seconds that one worker may keep another waiting", (1.0, 1e7))
    stages: tuple[int, ...] = _key((), "pipeline: the layers in each stage; [] to measure", (1, 2**16))
    compensate: bool = _key(True, "pipeline with sgd: Spike Compensation")
    predict: str = _key("weights", "pipeline with sgd: weights, velocity or none", PREDICTIONS)
    stash: bool = _key(False, "pipeline: backward passes read the forward pass's weights")
    accumulate: int = _key(0, "pipeline: fill and drain, this many batches an update; 0 not to", (0, 2**20))
    simulate: bool = _key(False, "pipeline: run all the stages in one process")

    def __post_init__(self) -> None:
        _check(self, "parallel")


def applies(section: Any, key: str, cell: str) -> bool:
    return cell in section.__dataclass_fields__[key].metadata["cells"]


def describe(section: Any, cell: str) -> dict[str, str]:
    """The meaning of each key that applies to this cell."""
    fields = dataclasses.fields(section)
    return {field.name: field.metadata["meaning"] for field in fields if cell in field.metadata["cells"]}


def _check(settings: Any, section: str) -> None:
    for field in dataclasses.fields(settings):
        name, value, valid = f"{section}.{field.name}", getattr(settings, field.name), field.metadata["valid"]
        if isinstance(field.default, tuple):
            items = value if isinstance(value, list | tuple) else [value]
            if len(items) > MAX_LIST:
                raise ValueError(f"expected {name} to have at most {MAX_LIST} items, got {len(items)}")
            value = tuple(_number(f"each of {name}", item, *valid) for item in items)
        elif isinstance(field.default, bool):
            if not isinstance(value, bool):
                raise ValueError(f"expected {name} to be true or false, got {value!r}")
        elif not isinstance(field.default, str):
            value = _number(name, value, *valid)
        elif valid and value not in valid:
            raise ValueError(f"unknown {name} {value!r}; {suggest(value, valid)}")
        elif not isinstance(value, str):
            raise ValueError(
                f"expected {name} to be text in quotes ({field.metadata['meaning']}), got {value!r}"
            )
        object.__setattr__(settings, field.name, value)


def _number(name: str, value: Any, low: float, high: float) -> float:
    whole = isinstance(low, int)
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        kind = "a whole number" if whole else "a number"
        hint = "; write a list as [1, 2]" if name.startswith("each") and isinstance(value, str) else ""
        raise ValueError(f"expected {name} to be {kind} from {low:,} to {high:,}, got {value!r}{hint}")
    return type(low)(value)
