"""Operations from lists to lists: pools that follow no convolution's spikes directly, and sums of events.

Kernels only work out what is listed and which entries feed it. Torch then gathers or adds the values, and so
gives their gradients.
"""

from fewfire.engine.cpu.listwise.pools import pool_events
from fewfire.engine.cpu.listwise.sums import union

__all__ = ["pool_events", "union"]
