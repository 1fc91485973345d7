"""Backpropagation through long sequences in bounded memory. `fewfire.nn.Checkpointed` is the way in."""

from fewfire.checkpoint._planner import Plan
from fewfire.checkpoint._schedules import Double, Hierarchical, Remote, Standard
from fewfire.checkpoint._spans import Spans
from fewfire.checkpoint._stores import Disk, Host

__all__ = ["Disk", "Double", "Hierarchical", "Host", "Plan", "Remote", "Spans", "Standard"]
