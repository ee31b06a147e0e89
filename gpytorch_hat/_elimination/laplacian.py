"""What a solver needs from the Laplacians of graphs, on any device."""

from typing import Protocol

from torch import Tensor

from .compiling import is_due, note_delay
from .cpu import CpuLaplacian
from .cpu_routines import eliminate_fronts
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


def takes_routines(rows: Tensor) -> bool:
    """Whether graphs of these ``(members, n)`` observations get compiled code, or plain torch."""
    return rows.is_cpu and is_due(eliminate_fronts, rows)


def eliminate_graph(graph: Graph) -> Laplacian:
    """Factorise where the weights are."""
    if takes_routines(graph.reach):
        return CpuLaplacian(graph)
    if graph.reach.is_cpu:
        note_delay(graph.reach, graph.head.size(1) / graph.reach.size(1) / 3 + graph.border / 50)
    return DeviceLaplacian(graph)
