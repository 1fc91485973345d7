"""The [model] section of a recipe: each key's default, meaning and range."""

from dataclasses import dataclass

from fewfire._schema import check, key

LEAKY = ("lif", "cuba-lif", "alif")
SPIKING = (*LEAKY, "adlif")
FIRING = (*SPIKING, "egru")
DELTA = ("delta-lstm", "delta-gru", "delta-rnn")
CELLS = (*FIRING, *DELTA, "lstm", "gru")
SURROGATES = ("default", "boxcar", "triangle", "superspike", "atan", "sigmoid")


@dataclass(frozen=True)
class ModelSettings:
    cell: str = key("lif", ", ".join(CELLS), CELLS)
    hidden: tuple[int, ...] = key((128,), "the width of each hidden layer", (1, 2**20))
    recurrent: bool = key(False, "feed each layer's spikes back into it", only=SPIKING)
    bias: bool = key(False, "add a learned current to each neuron", only=SPIKING)
    threshold: float = key(
        1.0, "the potential that fires, or the change that a Delta cell sends", (0.0, 1e6), SPIKING + DELTA
    )
    reset: str = key("subtract", '"subtract" the threshold, or go to "zero"', ("subtract", "zero"), LEAKY)
    beta: float = key(0.9, "share of the potential kept each step", (0.0, 1.0), LEAKY)
    alpha: float = key(0.8, "share of the synaptic current kept each step", (0.0, 1.0), ("cuba-lif",))
    rho: float = key(0.97, "share of the adaptation kept each step", (0.0, 1.0), ("alif",))
    kappa: float = key(0.2, "how much a spike raises the threshold", (0.0, 1e6), ("alif",))
    learn: bool = key(False, "train each neuron's decays and threshold", only=LEAKY)
    tau_u: tuple[float, ...] = key(
        (5.0, 25.0), "range of the potential's time constant, in steps", (1e-3, 1e9), ("adlif",)
    )
    tau_w: tuple[float, ...] = key((60.0, 300.0), "the same for the adaptation", (1e-3, 1e9), ("adlif",))
    q: float = key(120.0, "the strength of the adaptation", (0.0, 1e6), ("adlif",))
    surrogate: str = key("default", ", ".join(SURROGATES), SURROGATES, FIRING)
    surrogate_shape: tuple[float, ...] = key(
        (), "its arguments, such as [width, height]", (1e-6, 1e6), FIRING
    )
    cutoff: float = key(0.0, "no gradient from this far below threshold; 0 for no cut", (0.0, 1e6), FIRING)
    cap: int = key(0, "the most entries in a step's list; 0 for no cap", (0, 2**31 - 1), FIRING)
    dropout: float = key(0.0, "share of each layer's output dropped in training", (0.0, 0.99))
    readout: str = key("mean", "mean, max, last or softmax, over time", ("mean", "max", "last", "softmax"))
    readout_beta: float = key(0.9, "share of the readout's potential kept each step", (0.0, 1.0))

    def __post_init__(self) -> None:
        check(self, "model.")
        if not self.hidden:
            raise ValueError("expected model.hidden to list at least one width, such as [128]")
