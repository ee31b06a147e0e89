"""The fronts of some plans, sorted into batches for ``padded``."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._compiled.fronts import Plan
from .._compiled.jit import Ints

_SMALL = 2**22  # Entries of padding that cost less than launching the work of another group.


@dataclass(eq=False)
class Group:
    """Fronts padded to ``kept`` kept nodes, then pivots. Padding has the spare node and edge."""

    shape: tuple[int, int, int]
    kept: int
    kept_nodes: Tensor
    pivot_nodes: Tensor
    is_active: Tensor  # Of the kept nodes.
    is_padding: Tensor  # Of the pivots.
    row: Tensor  # Where each kept node's row starts in the level above,
    column: Tensor  # and its place in a row there.
    edges: Tensor
    corners: tuple[Tensor, ...]  # The two places of each edge in the level; none above the leaves.

    def in_parent(self) -> Tensor:
        """Return the place in the level above of each pair of kept nodes."""
        return self.row.unsqueeze(2) + self.column.unsqueeze(1)


class Level(NamedTuple):
    """The fronts of one depth, whose groups lie end to end in ``length`` numbers."""

    groups: list[Group]
    length: int


class Forest:
    """The plans of a batch as one: fronts, nodes and edges are numbered member after member."""

    def __init__(self, plans: list[Plan], node_count: int, device: torch.device) -> None:
        trees, fronts, _ = zip(*plans, strict=True)
        counts = np.array([len(tree.parent) for tree in trees])
        self._roots, self._member = counts.cumsum() - counts, np.arange(len(plans)).repeat(counts)
        self._node_count, self._edge_count, self._device = node_count, len(trees[0].edges), device

        def join(arrays: Sequence[Ints]) -> Ints:
            return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

        self._parent = join([tree.parent for tree in trees]).clip(0) + self._roots[self._member]
        self._second = join([tree.second for tree in trees])
        self._first_edge = join([tree.edge_start[:-1] for tree in trees])
        self._edge_counts = join([np.diff(tree.edge_start) for tree in trees])
        start, self._size, self._kept, self._passive = map(
            join, zip(*(f[:4] for f in fronts), strict=True)
        )
        used = np.array([len(each.nodes) for each in fronts])
        self._start = start + (used.cumsum() - used)[self._member]
        self._nodes, self._slot, self._corners, self._edges = (
            self._send(join(arrays))
            for arrays in (*zip(*(f[4:] for f in fronts), strict=True), [t.edges for t in trees])
        )
        # For each front that has been placed: its start in its level, its side, and its kept nodes
        # with and without padding.
        self._places = np.zeros((4, len(start)), np.int64)

    def levels(self) -> list[Level]:
        """Return the levels, from the roots down."""
        levels, boxes = [], self._roots
        while len(boxes):
            groups, length = [], 0
            for chosen in self._similar(boxes):
                groups.append(self._group(chosen, length))
                length += math.prod(groups[-1].shape)
            levels.append(Level(groups, length))
            inner = boxes[self._second[boxes] > 0]
            boxes = np.concatenate(
                [inner + 1, self._second[inner] + self._roots[self._member[inner]]]
            )
        return levels

    def _similar(self, boxes: Ints) -> list[Ints]:
        """Split fronts by powers of two in size, unless padding them all costs little."""
        sizes = self._size[boxes]
        small = math.isqrt(_SMALL // len(boxes))
        classes = np.log2(sizes.max() / sizes.clip(min(small, sizes.max()))).astype(int)
        return [boxes[classes == each] for each in np.flatnonzero(np.bincount(classes))]

    def _group(self, boxes: Ints, offset: int) -> Group:
        counts = self._kept[boxes], self._size[boxes] - self._kept[boxes], self._edge_counts[boxes]
        most_kept, most_pivots, most_edges = (int(count.max()) for count in counts)
        side, member = most_kept + max(most_pivots, 1), self._member[boxes]
        origins = offset + side**2 * np.arange(len(boxes))
        self._places[:, boxes] = np.broadcast_arrays(origins, side, most_kept, counts[0])
        first_node, first_edge = member * self._node_count, member * self._edge_count
        # A column for each fact about a front, in one transfer.
        own = self._start[boxes], self._passive[boxes], self._first_edge[boxes], origins
        table = np.stack(
            [*counts, *own, first_node, first_edge, *self._places[:, self._parent[boxes]]]
        )
        columns = self._send(table).unsqueeze(-1)
        kept, pivots, edges, start, passive, edge_start, origin, node_offset, edge_offset = columns[
            :9
        ]
        parent_origin, parent_side, parent_most, parent_kept = columns[9:]
        members, steps = len(self._roots), torch.arange(max(side, most_edges), device=self._device)

        def read(array: Tensor, first: Tensor, count: Tensor, width: int) -> tuple[Tensor, Tensor]:
            is_real = steps[:width] < count
            return array[(first + steps[:width]) * is_real], is_real

        def nodes(first: Tensor, count: Tensor, width: int) -> tuple[Tensor, Tensor]:
            found, is_real = read(self._nodes, first, count, width)
            return torch.where(is_real, found + node_offset, members * self._node_count), is_real

        kept_nodes, is_kept = nodes(start, kept, most_kept)
        pivot_nodes, is_pivot = nodes(start + kept, pivots, side - most_kept)
        slot = read(self._slot, start, kept, most_kept)[0] * is_kept
        slot = slot + (slot >= parent_kept) * (parent_most - parent_kept)
        listed, is_edge = read(self._edges, edge_offset + edge_start, edges, most_edges)
        ends, _ = read(self._corners.view(-1, 2), edge_offset + edge_start, edges, most_edges)
        ends = ends * is_edge.unsqueeze(-1)
        a, b = (end + (end >= kept) * (most_kept - kept) for end in ends.unbind(2))
        return Group(
            shape=(len(boxes), side, side),
            kept=most_kept,
            kept_nodes=kept_nodes,
            pivot_nodes=pivot_nodes,
            is_active=steps[:most_kept] >= passive,
            is_padding=~is_pivot,
            row=parent_origin + slot * parent_side,
            column=slot,
            edges=torch.where(is_edge, listed + edge_offset, members * self._edge_count),
            corners=(origin + a * side + b, origin + b * side + a) if most_edges else (),
        )

    def _send(self, array: Ints) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)
