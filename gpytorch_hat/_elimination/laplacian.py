"""What a solver needs from the Laplacians of graphs, on any device."""

from typing import Protocol

from torch import Tensor

from .cpu import CpuLaplacian
from .device import DeviceLaplacian
from .graph import Graph


class Laplacian(Protocol):
    """The factor ``L L^T`` of each Laplacian ``M``, less the ground's row and column."""

    logdet: Tensor  # Not finite if the edges of positive weight leave the graph in parts.
    gram: Tensor  # `Z^T M^-1 Z`.

    def substitute(self, values: Tensor, upward: bool) -> None:
        """Apply ``L^-1``, or else ``L^-T``, to rows ``(members, c, nodes)`` in place.

        On the way up, the border nodes gain ``Z^T M^-1 v``; on the way down, their values ``p``
        add ``M^-1 Z p``.
        """

    def resistances(self, a: Tensor) -> Tensor:
        """Return a number for each edge, under the inverse ``M^-1 - M^-1 Z a Z^T M^-1``.

        That is the effective resistance across an ordinary edge, and the entry of
        ``2 M^-1 Z a`` for an edge to a border node. Both are derivatives by the edge's weight.
        """


def eliminate_graph(graph: Graph) -> Laplacian:
    """Factorise where the weights are."""
    return CpuLaplacian(graph) if graph.weight.is_cpu else DeviceLaplacian(graph)
