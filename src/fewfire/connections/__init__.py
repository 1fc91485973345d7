"""How a layer's inputs become its currents. Give one to a layer in the place of its input's width."""

from fewfire.connections.convolution import Conv1d, Conv2d
from fewfire.connections.convolution import Convolution as Convolution
from fewfire.connections.delays import LONGEST as LONGEST
from fewfire.connections.delays import Delays
from fewfire.connections.dense import dense_product as dense_product
from fewfire.connections.matrix import Matrix as Matrix
from fewfire.connections.protocol import Connection as Connection
from fewfire.connections.protocol import Shape as Shape
from fewfire.connections.protocol import Shapes as Shapes
from fewfire.connections.protocol import Tensors as Tensors
from fewfire.connections.windows import Sizes as Sizes
from fewfire.connections.windows import map_shape as map_shape
from fewfire.connections.windows import sizes as sizes
from fewfire.connections.windows import window_counts as window_counts

__all__ = ["Conv1d", "Conv2d", "Delays"]
