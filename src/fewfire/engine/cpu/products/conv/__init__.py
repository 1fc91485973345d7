"""The products of a convolution. They work on a band of output lines, for the passes in `bands`."""

from fewfire.engine.cpu.products.conv.geometry import Geometry, geometry_of
from fewfire.engine.cpu.products.conv.lines import Lines, Regrouped, in_order_of_events, lines_of, symbolic
from fewfire.engine.cpu.products.conv.taps import add_currents, add_event_gradient, add_weight_gradient

__all__ = [
    "Geometry",
    "Lines",
    "Regrouped",
    "add_currents",
    "add_event_gradient",
    "add_weight_gradient",
    "geometry_of",
    "in_order_of_events",
    "lines_of",
    "symbolic",
]
