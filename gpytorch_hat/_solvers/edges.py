"""Batches of weighted graphs, and the lists of edges that they are put together from."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._memory import require_memory
from .structure import Features

# Stands for an infinite conductance; the elimination never subtracts, so it does no harm.
SHORT_CIRCUIT = 1e100
_BYTES_PER_EDGE = 200  # For the graph and the plan of its elimination.

Pair = tuple[Tensor, Tensor]


class Edges(NamedTuple):
    """Edges of shape ``(members, ...)``, to which all but ``weight`` broadcast.

    ``beside`` places an edge along the longest hat's sweep: at ``k`` for the moment when
    observation ``k`` enters its window, and at ``n + k`` for the moment when it leaves.
    """

    head: Tensor
    tail: Tensor
    weight: Tensor
    beside: Tensor


class Graph(NamedTuple):
    """A batch of weighted graphs, with the fields of ``Edges`` as ``(members, edges)``.

    Nodes before ``ground`` are the rows of the Laplacian ``M``. The ``border`` nodes after it are
    passive: the weight between node ``k`` and the ``c``-th of them is an entry ``Z[k, c]`` of a
    matrix whose columns sum to zero, the ground's row included. ``reach`` is that of the longest
    hat, and ``thickness`` the number of nodes that a cut across its sweep severs.
    """

    head: Tensor
    tail: Tensor
    weight: Tensor
    beside: Tensor
    reach: Tensor
    ground: int
    border: int
    thickness: float


def border_edges(features: Features, chord: Pair, ground: int) -> Edges:
    """Return edges that hold row ``k`` of ``U`` at one end of a chord, negated at the other."""
    weight = torch.stack([features.values, -features.values], 1)
    head = torch.stack(chord, -2).unsqueeze(-1)
    return Edges(
        head, ground + 1 + features.columns[:, None], weight, indices(weight[:, 0])[:, None]
    )


def assemble(
    parts: list[Edges], reach: Tensor, thickness: float, ground: int, border: int
) -> Graph:
    """Put edges end to end in one graph."""
    count = sum(part.weight.numel() for part in parts)
    advice = "Its size grows with the number of observations, terms and features."
    require_memory(_BYTES_PER_EDGE * count, reach.device, "The sparse factorisation", advice)
    weight = torch.cat([part.weight.flatten(1) for part in parts], 1)
    head, tail, beside = table = weight.new_empty(3, *weight.shape, dtype=torch.int32)
    for part, *targets in zip(parts, *(split(whole, parts) for whole in table), strict=True):
        for target, values in zip(targets, (part.head, part.tail, part.beside), strict=True):
            target.copy_(values)
    return Graph(head, tail, weight, beside, reach, ground, border, thickness)


def split(values: Tensor, parts: list[Edges]) -> list[Tensor]:
    """Take a number for each edge of an assembled graph, and give it the shape of its part."""
    pieces = values.split([part.weight[0].numel() for part in parts], 1)
    return [piece.view_as(part.weight) for piece, part in zip(pieces, parts, strict=True)]


def indices(rows: Tensor) -> Tensor:
    """Number the observations, which run along the second dimension."""
    return torch.arange(rows.size(1), dtype=torch.int32, device=rows.device)


def conductance(variance: Tensor, unit: Tensor) -> Tensor:
    """Return one over a variance that is measured in ``unit``."""
    return (unit / variance).clamp_max(SHORT_CIRCUIT)
