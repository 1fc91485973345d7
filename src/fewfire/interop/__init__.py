"""Models from snnTorch and SpikingJelly, and to and from the Neuromorphic Intermediate Representation."""

from fewfire.interop._chain import PerStep as PerStep
from fewfire.interop._chain import check_unaltered as check_unaltered
from fewfire.interop._chain import refusing as refusing
from fewfire.interop._modules import HeldDropout as HeldDropout
from fewfire.interop._modules import SumPool2d as SumPool2d
from fewfire.interop._modules import Vote as Vote
from fewfire.interop._nir_export import to_nir
from fewfire.interop._nir_import import Scale as Scale
from fewfire.interop._nir_import import from_nir
from fewfire.interop._snntorch import from_snntorch
from fewfire.interop._spikingjelly import from_spikingjelly

__all__ = ["from_nir", "from_snntorch", "from_spikingjelly", "to_nir"]
