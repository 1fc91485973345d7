"""The products of each kind of connection. A new kind adds a package here, and a line to this table."""

from fewfire.connections import Connection, Delays, Matrix
from fewfire.engine.cpu.products import delays, matrix
from fewfire.engine.cpu.products.link import Products

# By exact class, as a subclass may give other currents.
PRODUCTS: dict[type[Connection], Products] = {Matrix: matrix, Delays: delays}
