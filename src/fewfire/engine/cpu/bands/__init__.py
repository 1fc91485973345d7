"""The passes of a feed-forward convolutional layer, with its batch norm and its max pool.

A row of such a layer can be megabytes, and the passes for matrices would stream it through memory at every
step. But without a recurrence its neurons do not interact. So these passes take one band of a sample's map, a
line or two, through all of time while its state stays in cache, and then the next. No currents or potentials
are stored.
"""

from fewfire.engine.cpu.bands.function import KINDS, footprint, fuses, run

__all__ = ["KINDS", "footprint", "fuses", "run"]
