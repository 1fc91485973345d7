"""Backpropagation through long sequences in bounded memory. `fewfire.nn.Checkpointed` is the way in."""

from fewfire.checkpoint import _forecast
from fewfire.checkpoint._budget import Budget as Budget
from fewfire.checkpoint._guards import check_acts_in_order as check_acts_in_order
from fewfire.checkpoint._planner import Plan
from fewfire.checkpoint._planner import Planner as Planner
from fewfire.checkpoint._planner import RemoteMemory as RemoteMemory
from fewfire.checkpoint._problem import Loss as Loss
from fewfire.checkpoint._problem import Problem as Problem
from fewfire.checkpoint._schedules import SCHEDULES as SCHEDULES
from fewfire.checkpoint._schedules import Double, Hierarchical, Remote, Standard, Tape
from fewfire.checkpoint._schedules import Schedule as Schedule
from fewfire.checkpoint._sizes import format_size as format_size
from fewfire.checkpoint._sizes import parse_size as parse_size
from fewfire.checkpoint._snapshots import random_state as random_state
from fewfire.checkpoint._snapshots import set_random_state as set_random_state
from fewfire.checkpoint._spans import Spans
from fewfire.checkpoint._stores import Disk, Host
from fewfire.checkpoint._stores import Store as Store
from fewfire.checkpoint._stores import default_store as default_store

forecasting = _forecast

__all__ = ["Disk", "Double", "Hierarchical", "Host", "Plan", "Remote", "Spans", "Standard", "Tape"]
