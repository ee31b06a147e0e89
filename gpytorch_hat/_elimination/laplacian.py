"""Batches of weighted graphs, and what a solver needs from their Laplacians on any device."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._errors import require_memory
from .cpu import CpuLaplacian
from .device import DeviceLaplacian
from .jit import Ints, in_threads
from .plan import Plan, plan_elimination

_BYTES_PER_EDGE = 200  # For the graph and the plan of its elimination.


class Edges(NamedTuple):
    """Edges of shape ``(members, ...)``, to which all but ``weight`` broadcast.

    ``event`` says when the longest hat's sliding window meets an edge: ``k`` for the moment when
    observation ``k`` enters it, and at ``n + k`` for the moment when it leaves.
    """

    head: Tensor
    tail: Tensor
    weight: Tensor
    event: Tensor


class Graph(NamedTuple):
    """A batch of weighted graphs, with the fields of ``Edges`` as ``(members, edges)``.

    Nodes before ``ground`` are the rows of the Laplacian ``M``. The ``border`` nodes after it are
    never eliminated: the weight between node ``k`` and the ``c``-th of them is an entry ``Z[k, c]``
    of a matrix whose columns sum to zero, the ground's row included. ``reach[k]`` counts the
    observations that have entered the window when the ``k``-th leaves, and ``cut_size`` is the
    number of nodes that separate the graph at one moment, beyond those of the window.
    """

    head: Tensor
    tail: Tensor
    weight: Tensor
    event: Tensor
    reach: Tensor
    ground: int
    border: int
    cut_size: float


def assemble(parts: list[Edges], reach: Tensor, cut_size: float, ground: int, border: int) -> Graph:
    """Put edges end to end in one graph."""
    count = sum(part.weight.numel() for part in parts)
    advice = "Its size grows with the number of observations, terms and features."
    require_memory(_BYTES_PER_EDGE * count, reach.device, "The sparse factorisation", advice)
    weight = torch.cat([part.weight.flatten(1) for part in parts], 1)
    head, tail, event = table = weight.new_empty(3, *weight.shape, dtype=torch.int32)
    for part, *targets in zip(parts, *(split(whole, parts) for whole in table), strict=True):
        for target, values in zip(targets, (part.head, part.tail, part.event), strict=True):
            target.copy_(values)
    return Graph(head, tail, weight, event, reach, ground, border, cut_size)


def split(values: Tensor, parts: list[Edges]) -> list[Tensor]:
    """Take a number for each edge of an assembled graph, and give it the shape of its part."""
    pieces = values.split([part.weight[0].numel() for part in parts], 1)
    return [piece.view_as(part.weight) for piece, part in zip(pieces, parts, strict=True)]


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
    """Plan the elimination on the host, from integers alone, and do it where the weights are."""
    arrays = (t.numpy(force=True) for t in (graph.head, graph.tail, graph.event, graph.reach))
    threads, members = torch.get_num_threads(), len(graph.weight)

    def member(head: Ints, tail: Ints, event: Ints, reach: Ints) -> Plan:
        shape = graph.ground, graph.border, graph.cut_size
        return plan_elimination(head, tail, event, reach, *shape, threads // members)

    plans = in_threads(member, threads, *arrays)
    kind = CpuLaplacian if graph.weight.is_cpu else DeviceLaplacian
    return kind(plans, graph.weight.detach(), graph.ground, graph.border)
