"""How a layer's inputs become its currents. Not yet public: docs/developing.md says how to add one."""

from fewfire.connections.dense import dense_product
from fewfire.connections.matrix import Matrix
from fewfire.connections.protocol import Connection, Shapes, Tensors

__all__ = ["Connection", "Matrix", "Shapes", "Tensors", "dense_product"]
