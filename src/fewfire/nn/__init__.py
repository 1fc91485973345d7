"""Layers. Each is called as `y, state = layer(x, state=None, *, lengths=None)` on `[T, B, N]` sequences."""

from fewfire.nn.activity import calibrate, rate_penalty
from fewfire.nn.activity import tracked as tracked
from fewfire.nn.base import Lengths as Lengths
from fewfire.nn.base import SequenceModule, detach
from fewfire.nn.base import State as State
from fewfire.nn.base import check_backward_hooks as check_backward_hooks
from fewfire.nn.base import check_lengths as check_lengths
from fewfire.nn.base import check_size as check_size
from fewfire.nn.checkpointed import Checkpointed
from fewfire.nn.constants import Learned
from fewfire.nn.delays import delayed as delayed
from fewfire.nn.delays import round_delays, set_spread
from fewfire.nn.delta import DeltaBase as DeltaBase
from fewfire.nn.delta import DeltaGRU, DeltaLSTM, DeltaRNN, delta_penalty
from fewfire.nn.delta_pass import REFRESH_STEPS as REFRESH_STEPS
from fewfire.nn.delta_pass import module_and_pass as module_and_pass
from fewfire.nn.egru import EGRU
from fewfire.nn.layer import Layer
from fewfire.nn.norm import keeping_statistics as keeping_statistics
from fewfire.nn.norm import whole_batches as whole_batches
from fewfire.nn.pooling import AvgPool2d, MaxPool2d
from fewfire.nn.profiling import Profile as Profile
from fewfire.nn.profiling import profile as profile
from fewfire.nn.readout import Readout
from fewfire.nn.sequential import Sequential
from fewfire.nn.spiking import ALIF, LIF, AdLIF, CubaLIF
from fewfire.nn.spiking import DEFAULT_SURROGATE as DEFAULT_SURROGATE

__all__ = [
    "ALIF",
    "EGRU",
    "LIF",
    "AdLIF",
    "AvgPool2d",
    "Checkpointed",
    "CubaLIF",
    "DeltaGRU",
    "DeltaLSTM",
    "DeltaRNN",
    "Layer",
    "Learned",
    "MaxPool2d",
    "Readout",
    "SequenceModule",
    "Sequential",
    "calibrate",
    "delta_penalty",
    "detach",
    "rate_penalty",
    "round_delays",
    "set_spread",
]
