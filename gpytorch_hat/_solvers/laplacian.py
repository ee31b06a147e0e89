"""What the solver needs from the Laplacians of a batch of graphs, on any device."""

from typing import Protocol

import torch
from torch import Tensor

from .._compiled.fronts import Plan, plan
from .._compiled.jit import Ints, in_threads
from .._linalg import host
from .edges import Graph
from .padded import PaddedLaplacian
from .ragged import RaggedLaplacian


class Laplacian(Protocol):
    """The factor ``L L^T`` of each Laplacian ``M``, less the ground's row and column."""

    logdet: Tensor  # Not finite if the edges of positive weight leave the graph in parts.
    gram: Tensor  # `Z^T M^-1 Z`.

    def substitute(self, values: Tensor, upward: bool) -> None:
        """Apply ``L^-1``, or else ``L^-T``, to rows ``(members, c, nodes)`` in place.

        On the way up, the passive nodes gain ``Z^T M^-1 v``; on the way down, their values ``p``
        add ``M^-1 Z p``.
        """

    def resistances(self, a: Tensor) -> Tensor:
        """Return a number for each edge, under the inverse ``M^-1 - M^-1 Z a Z^T M^-1``.

        That is the effective resistance across an ordinary edge, and the entry of
        ``2 M^-1 Z a`` for an edge to a passive node. Both are derivatives by the edge's weight.
        """


def factorize(graph: Graph) -> Laplacian:
    """Plan the elimination on the host, from integers alone, and do it where the weights are."""
    arrays = (t.numpy(force=True) for t in (graph.head, graph.tail, graph.beside, graph.reach))
    threads, members = torch.get_num_threads(), len(graph.weight)

    def member(head: Ints, tail: Ints, beside: Ints, reach: Ints) -> Plan:
        shape = graph.ground, graph.border, graph.thickness
        return plan(head, tail, beside, reach, *shape, threads // members)

    plans = in_threads(member, threads, *arrays)
    kind = RaggedLaplacian if host.holds(graph.weight) else PaddedLaplacian
    return kind(plans, graph.weight.detach(), graph.ground, graph.border)
