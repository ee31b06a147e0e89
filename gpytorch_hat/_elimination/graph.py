"""Batches of weighted graphs, whose edges lie along a sliding window."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import require_memory

MEMORY_ADVICE = "Its size grows with a sum's second-longest lengthscale, and with any features."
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
