"""Cells: one step of a neuron, written once for every backend. The protocol is provisional."""

from fewfire.cells import delta as delta
from fewfire.cells import egru as egru
from fewfire.cells import options as options
from fewfire.cells import readout as readout
from fewfire.cells import spiking as spiking
from fewfire.cells.delta import RECURRENCES as RECURRENCES
from fewfire.cells.options import ACTIVITY as ACTIVITY
from fewfire.cells.protocol import Cell, Currents, Emission, Step, fire, send_on_delta
from fewfire.cells.protocol import hold as hold

__all__ = ["Cell", "Currents", "Emission", "Step", "fire", "send_on_delta"]
