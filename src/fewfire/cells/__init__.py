"""Cells: one step of a neuron, written once for every backend. The protocol is provisional."""

from fewfire.cells import spiking as spiking
from fewfire.cells.delta import RECURRENCES as RECURRENCES
from fewfire.cells.options import ACTIVITY as ACTIVITY
from fewfire.cells.protocol import Cell, Currents, Emission, Step, fire, send_on_delta

__all__ = ["Cell", "Currents", "Emission", "Step", "fire", "send_on_delta"]
