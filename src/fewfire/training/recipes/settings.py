"""The [train] and [parallel] sections of a recipe: each key's default, meaning and range."""

from dataclasses import dataclass

from fewfire._schema import check, key
from fewfire.checkpoint import parse_size
from fewfire.training.recipes.cells import DELTA, FIRING, SPIKING

OPTIMIZERS = ("adamw", "sgd", "muon")
MODES = ("data", "pipeline", "shard")
PREDICTIONS = ("weights", "velocity", "none")
DELAYED = "delayed"  # The case of a model that has delays.
_DELAYED = (DELAYED,)


@dataclass(frozen=True)
class TrainSettings:
    epochs: int = key(20, "passes over the training data", (1, 10**6))
    """The passes over the training data."""
    batch_size: int = key(32, "samples in one update", (1, 2**20))
    """The samples in one update, however many workers share them."""
    optimizer: str = key("adamw", "adamw, sgd, or muon for the weights and adamw for the rest", OPTIMIZERS)
    """AdamW, SGD with momentum, or Muon. Muon makes each weight matrix's update orthogonal (Jordan et al.
    2024), and uses AdamW for the other parameters. It takes AdamW's learning rates, and does not combine with
    pipelines or shards."""
    learning_rate: float = key(0.002, "at its peak", (0.0, 1e6))
    """The learning rate at its peak."""
    momentum: float = key(0.9, "SGD's or Muon's momentum, or AdamW's first beta", (0.0, 0.9999))
    weight_decay: float = key(0.01, "on weight matrices only", (0.0, 100.0))
    """The decay of the weight matrices. No other parameter decays."""
    schedule: str = key("cosine", '"cosine" decay to zero, or "constant"', ("cosine", "constant"))
    """Whether the rate then falls to zero along a cosine, or stays constant."""
    warmup: float = key(0.05, "share of the updates over which the rate first rises", (0.0, 1.0))
    """The share of the updates over which the rate first rises, linearly."""
    clip: float = key(1.0, "the largest norm of a gradient; 0 for no limit", (0.0, 1e9))
    label_smoothing: float = key(0.1, "share of each target spread over all classes", (0.0, 0.9))
    """The share of each label that is spread over all classes."""
    calibrate: float = key(
        0.05, "first rescale the weights to fire at this rate; 0 not to", (0.0, 0.9), (SPIKING,)
    )
    """Before training, rescales each spiking layer's input weights until it fires at this rate. 0 does
    not."""
    anneal: bool = key(True, "the cutoff starts far away, and halves its distance each batch", only=(FIRING,))
    """Whether a `model.cutoff` starts 100 below the threshold, and halves its distance to its value with each
    batch."""
    rate_penalty: float = key(
        0.0, "weight of the mean of (firing rate - target_rate)^2", (0.0, 1e9), (FIRING,)
    )
    """Adds this to the loss, times the mean over neurons of (firing rate - `target_rate`)^2, for each
    layer."""
    target_rate: float = key(0.0, "in spikes a neuron and step", (0.0, 1.0), (FIRING,))
    """The rate that the penalty aims for, in spikes for each neuron and step."""
    delta_penalty: float = key(
        0.0, "weight of the mean size of the hidden changes sent", (0.0, 1e9), (DELTA,)
    )
    """Adds this to the loss, times the mean size of the hidden changes that a Delta layer sends."""
    keep: str = key("loss", 'keep the epoch with the best validation "loss", or figure such as "accuracy"')
    """The validation figure that chooses the epoch to keep. It is "loss", or one of the task's, such as
    "accuracy", which is noisy on a few hundred samples."""
    seed: int = key(0, "decides the first weights, the order of samples and all noise", (0, 2**63 - 1))
    """Decides the first weights, the order of the samples and all noise. What is held out depends on
    `data.seed` alone."""
    memory: str = key("", 'recompute steps to fit a budget such as "256MB"; empty for none')
    """A budget such as "256MB", which is kept by [checkpointing](checkpointing.md). Empty is no budget."""
    device: str = key("cpu", "a torch device, such as cpu or cuda")
    backend: str = key(
        "auto", "auto, cpu, triton, torch or reference", ("auto", "cpu", "triton", "torch", "reference")
    )
    """What runs the layers, among the [backends](backends.md)."""
    patience: int = key(0, "stop after this many epochs without a better one; 0 not to", (0, 10**6))
    """Stops after this many epochs without a better one. 0 never does."""
    tensorboard: bool = key(False, "also log each epoch for TensorBoard, in the run's folder")
    start_from: str = key("", "a trained run whose weights to begin with, relative to this file")
    new_head: bool = key(False, "with start_from: a fresh readout, even for the same classes or targets")
    """With `start_from`, draws a fresh readout even for the same classes or targets."""
    freeze: tuple[int, ...] = key((), "the layers, numbered from 0, that are not trained", (0, 2**16))
    """The layers that are not trained. They are numbered from 0 among the model's modules, as the report
    numbers them, so a pool counts as one."""
    delay_learning_rate: float = key(0.1, "the delays' own, at its peak; 0 keeps them", (0.0, 1e6), _DELAYED)
    """The peak learning rate of the [delays](recipes.md#delays), in steps. 0 keeps them as they were
    drawn."""
    spread: float = key(0.5, "delays start smeared over this share of the longest", (0.0, 10.0), _DELAYED)
    """Each delay starts smeared over this share of its connection's longest."""
    spread_until: float = key(0.5, "share of the epochs after which they are sharp", (0.0, 1.0), _DELAYED)
    """The share of the epochs after which that spread has fallen to 0."""
    round_delays: float = key(0.0, "this last share of the epochs has whole delays", (0.0, 1.0), _DELAYED)
    """This last share of the epochs trains the weights on delays that are whole and fixed."""

    def __post_init__(self) -> None:
        check(self, "train.")
        if not self.memory:
            return
        try:
            parse_size(self.memory)
        except ValueError as error:
            raise ValueError(f"train.memory: {error}") from None


@dataclass(frozen=True)
class ParallelSettings:
    workers: int = key(1, "processes to train on; under torchrun, as many as it starts", (1, 2**16))
    """The processes to train on. `--workers` sets it, and so does `torchrun`."""
    mode: str = key("data", "split the batch (data), layers (pipeline) or neurons (shard)", MODES)
    """Whether the workers split the batch, the layers or the neurons."""
    timeout: float = key(300.0, "seconds that one worker may keep another waiting", (1.0, 1e7))
    """The seconds that one worker may keep another waiting, which must cover the first worker's
    validation."""
    stages: tuple[int, ...] = key((), "pipeline: the layers in each stage; [] to measure", (1, 2**16))
    """The number of layers in each stage of a pipeline, with the readout. Empty measures them, so two runs
    may cut differently."""
    compensate: bool = key(True, "pipeline with sgd: Spike Compensation")
    """Whether a pipeline with SGD uses Spike Compensation, as in `DelayedSGD`. AdamW takes the delay
    uncorrected."""
    predict: str = key("weights", "pipeline with sgd: weights, velocity or none", PREDICTIONS)
    """How a pipeline with SGD predicts its weights, as in `DelayedSGD`."""
    stash: bool = key(False, "pipeline: backward passes read the forward pass's weights")
    """Whether a pipeline's backward passes read the weights of their forward pass, rather than the newest."""
    accumulate: int = key(0, "pipeline: fill and drain, this many batches an update; 0 not to", (0, 2**20))
    """Makes a pipeline fill and drain, with one update for this many batches. 0 never drains within an
    epoch."""
    simulate: bool = key(False, "pipeline: run all the stages in one process")
    """Runs all the stages of a pipeline in one process."""

    def __post_init__(self) -> None:
        check(self, "parallel.")
