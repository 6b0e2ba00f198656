"""The intermediate representation: dimensions, types, nodes and graphs."""

from farm.ir.alignment import Alignment
from farm.ir.dims import Dim, Expr, Symbol
from farm.ir.graph import Graph, topological_order
from farm.ir.node import Node, Op, Operand, Parameter, Pattern, parameter
from farm.ir.types import Array, DType, Shape, TensorType, broadcast_shapes

__all__ = [
    "Alignment",
    "Array",
    "DType",
    "Dim",
    "Expr",
    "Graph",
    "Node",
    "Op",
    "Operand",
    "Parameter",
    "Pattern",
    "Shape",
    "Symbol",
    "TensorType",
    "broadcast_shapes",
    "parameter",
    "topological_order",
]
