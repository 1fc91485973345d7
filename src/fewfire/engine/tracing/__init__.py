"""Turns a cell into two straight-line programs, forward and backward, for the fast backends to lower."""

from fewfire.engine.tracing.constants import Constants, split_constants
from fewfire.engine.tracing.graph import Kernel, Node, Slot
from fewfire.engine.tracing.program import Program, program
from fewfire.engine.tracing.recorder import UnsupportedOperator

__all__ = [
    "Constants",
    "Kernel",
    "Node",
    "Program",
    "Slot",
    "UnsupportedOperator",
    "program",
    "split_constants",
]
