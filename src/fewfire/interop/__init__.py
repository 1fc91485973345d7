"""Models from snnTorch and SpikingJelly, and to and from the Neuromorphic Intermediate Representation."""

from fewfire.interop._nir_export import to_nir
from fewfire.interop._nir_import import from_nir
from fewfire.interop._snntorch import from_snntorch
from fewfire.interop._spikingjelly import from_spikingjelly

__all__ = ["from_nir", "from_snntorch", "from_spikingjelly", "to_nir"]
