"""Estimates for the parts of a training step that the core does not do.

Both assume a vector unit as wide as the array that does one operation a cycle, while the core waits.
"""

from collections.abc import Sequence

from fewfire.hardware._config import Config
from fewfire.hardware._workload import Workload

# Operations for each hidden unit and step, forward + backward, by the cell's number of gates. A multiply-add
# is one; a sigmoid or tanh is two (look up, interpolate). They include finding the deltas and summing G.
_GATE_OPERATIONS = {4: 16 + 23, 3: 12 + 19, 1: 5 + 6}
# AdamW, for each word of weights: two moments (5), a root and a quotient (5), decay and step (2).
# Its four reads and three writes fit in that time.
_UPDATE_OPERATIONS = 12


def gate_cycles(workloads: Sequence[Workload], gates: int, config: Config) -> int:
    steps = sum(workload.steps for workload in workloads)
    hidden = workloads[0].columns - workloads[0].inputs
    return steps * config.blocks(hidden) * _GATE_OPERATIONS[gates]


def update_cycles(workloads: Sequence[Workload], config: Config) -> int:
    """Adding up a batch's gradients, which reads each word that the core wrote, and one dense update."""
    written = sum(int(workload.listed.any(0).sum()) for workload in workloads)
    return config.blocks(workloads[0].rows) * (written + _UPDATE_OPERATIONS * workloads[0].columns)
