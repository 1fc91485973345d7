"""A training accelerator for Delta RNNs: the core, its integer model and its cycle model.

Only `to_verilog` and `simulate` need the extra `hardware`.
"""

from fewfire.hardware._config import Config, Memory
from fewfire.hardware._cycles import estimate
from fewfire.hardware._integer import compute
from fewfire.hardware._replay import Replay, replay
from fewfire.hardware._simulation import simulate
from fewfire.hardware._verilog import to_verilog
from fewfire.hardware._workload import Cost, Results, Workload

__all__ = [
    "Config",
    "Cost",
    "Memory",
    "Replay",
    "Results",
    "Workload",
    "compute",
    "estimate",
    "replay",
    "simulate",
    "to_verilog",
]
