"""Train spiking networks and Delta RNNs by paying only for the units that are active."""

from fewfire.events import Events

__version__ = "0.1.0"
__all__ = ["Events"]
