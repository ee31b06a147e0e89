"""The symbolic analysis on a GPU: the fronts of one depth at a time, padded into a few batches.

The host only cuts the boxes, from one array of integers. This is plain torch, so it runs on CPU
tensors too. A batch is one forest: boxes, nodes and edges are numbered member after member, and
padding has the *spare* node, which comes last.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .compiling import is_due
from .dissection import cut_boxes, dissect
from .graph import Graph
from .jit import Ints, each_member

_LEAF_EDGES = 400  # Larger than the CPU's, since the host's time goes into the smallest boxes.
_SMALL = 2**22  # Entries of padding that cost less than launching the work of another group.


class Group(NamedTuple):
    """Fronts of one padded shape, whose kept nodes come before their pivots."""

    shape: tuple[int, int, int]
    kept_nodes: Tensor
    pivot_nodes: Tensor
    parents: Tensor
    slots: Tensor  # Beside each kept node, its place in the parent's front.


class Level(NamedTuple):
    """The fronts of one depth, whose groups lie end to end in ``length`` numbers."""

    groups: list[Group]
    length: int
    edges: Tensor  # Those of its leaves.
    corners: Tensor  # The two places of each edge, as two rows.


class _Entries(NamedTuple):
    """Nodes in boxes, each with the number of its edges that the box holds."""

    box: Tensor
    node: Tensor
    tally: Tensor


class DevicePlan:
    """The ``levels`` of a graph's elimination, from the deepest to the roots."""

    def __init__(self, graph: Graph) -> None:
        members, self._device = len(graph.head), graph.head.device
        self.nodes = graph.ground + 1 + graph.border  # Of each member.
        self.spare = members * self.nodes
        offsets = self.nodes * torch.arange(members, device=self._device).unsqueeze(-1)
        self._ends = (torch.stack([graph.head, graph.tail]) + offsets).flatten(1)
        self._degree = self._ends.new_zeros(members, self.nodes)
        self._degree[:, graph.ground :] = 1  # An edge that no box holds keeps these to the end.
        self._degree = self._degree.flatten()
        self._degree.index_add_(0, self._ends.flatten(), torch.ones_like(self._ends).flatten())

        parent, self._leaf, depths = _forest(graph)
        self._parent = self._send(parent)
        # For each box: its front's start in its level, its side, its padded kept nodes, and the
        # start of its nodes in its level's list.
        self._layout = self._parent.new_empty(4, len(parent))
        self.levels = self._list_levels(depths)

    def in_parent(self, group: Group) -> Tensor:
        """Return the place in the level above of each pair of kept nodes."""
        origin, side = self._layout[:2, group.parents, None]
        return (origin + side * group.slots).unsqueeze(2) + group.slots.unsqueeze(1)

    def _list_levels(self, depths: Ints) -> list[Level]:
        """Pass nodes up the tree, until they reach the box that holds all their edges."""
        edge_depths, order = self._send(depths.astype(np.int16))[self._leaf].sort()
        leaf_edges = order.split(edge_depths.bincount().tolist())
        level_boxes = self._send(depths).argsort(stable=True).split(np.bincount(depths).tolist())
        below_slots, below_cells, *nothing = (order.new_empty(0) for _ in range(5))
        below, levels = _Entries(*nothing), []
        for boxes, edges in zip(level_boxes[::-1], leaf_edges[::-1], strict=True):
            ends = self._ends[:, edges].flatten()
            own = _Entries(self._leaf[edges].repeat(2), ends, torch.ones_like(ends))
            entries, which = self._merge(own, below)
            is_kept = entries.tally < self._degree[entries.node]
            shapes, place = self._place(boxes, entries.box, is_kept)
            origin, side, _, first_cell = self._layout

            own_place, below_place = place[which].split([len(ends), len(below.node)])
            below_slots[below_cells] = below_place
            rows, leaves = own_place.view(2, -1), own.box.view(2, -1)
            corners = origin[leaves] + side[leaves] * rows + rows.flip(0)
            cells = first_cell[entries.box] + place
            groups, below_slots = self._groups(shapes, cells, entries.node)
            levels.append(Level(groups, sum(math.prod(g.shape) for g in groups), edges, corners))

            kept = is_kept.nonzero()[:, 0]
            parents = self._parent[entries.box[kept]]
            below = _Entries(parents, entries.node[kept], entries.tally[kept])
            below_cells = cells[kept]
        return levels

    def _merge(self, *parts: _Entries) -> tuple[_Entries, Tensor]:
        """Return the distinct entries, sorted by box, and which of them each given one is."""
        box, node, tally = map(torch.cat, zip(*parts, strict=True))
        keys, which = (box * self.spare + node).unique(return_inverse=True)
        total = torch.zeros_like(keys).index_add_(0, which, tally)
        return _Entries(keys // self.spare, keys % self.spare, total), which

    def _place(
        self, boxes: Tensor, box: Tensor, is_kept: Tensor
    ) -> tuple[list[tuple[Tensor, int, int]], Tensor]:
        """Lay out a level; return each group's boxes, kept nodes and side, and each place."""
        first = torch.searchsorted(box, torch.arange(len(self._parent) + 1, device=self._device))
        kept_before = torch.nn.functional.pad(is_kept.cumsum(0), (1, 0))
        counts = torch.stack([first, kept_before[first]]).diff()[:, boxes]
        sizes, kept = counts.numpy(force=True)

        tables, shapes, length, cells = [], [], 0, 0
        for chosen in _similar(sizes):
            most_kept = int(kept[chosen].max())
            side, k = most_kept + int((sizes - kept)[chosen].max(initial=1)), np.arange(len(chosen))
            columns = chosen, length + side**2 * k, side, most_kept, cells + side * k
            tables.append(np.stack(np.broadcast_arrays(*columns)))
            shapes.append((most_kept, side))
            length, cells = length + side**2 * len(k), cells + side * len(k)
        table = self._send(np.hstack(tables))
        boxes = boxes[table[0]]
        self._layout[:, boxes] = table[1:]

        kept_rank = kept_before[:-1] - kept_before[first[box]]
        pivot_rank = torch.arange(len(box), device=self._device) - first[box] - kept_rank
        place = torch.where(is_kept, kept_rank, self._layout[2, box] + pivot_rank)
        members = boxes.split([each.shape[1] for each in tables])
        return [(chosen, *shape) for chosen, shape in zip(members, shapes, strict=True)], place

    def _groups(
        self, shapes: list[tuple[Tensor, int, int]], cells: Tensor, nodes: Tensor
    ) -> tuple[list[Group], Tensor]:
        """Return a level's groups, and the list of their slots for the level above to fill."""
        lengths = [len(boxes) * side for boxes, _, side in shapes]
        listed = nodes.new_full((sum(lengths),), self.spare).index_copy_(0, cells, nodes)
        slots, groups = torch.zeros_like(listed), []
        pieces = zip(shapes, listed.split(lengths), slots.split(lengths), strict=True)
        for (boxes, kept, side), own, places in pieces:
            own, places = own.view(-1, side), places.view(-1, side)
            fields = own[:, :kept], own[:, kept:], self._parent[boxes], places[:, :kept]
            groups.append(Group((len(boxes), side, side), *fields))
        return groups, slots

    def _send(self, array: Ints) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def _forest(graph: Graph) -> tuple[Ints, Tensor, Ints]:
    """Dissect each member; return each box's parent, each edge's leaf, and each box's depth."""
    order, window = line_up(graph.event, graph.reach)
    is_compiled = is_due(cut_boxes, graph.reach)
    trees = each_member(
        lambda each: dissect(each, graph.cut_size, _LEAF_EDGES, is_compiled),
        window.numpy(force=True),
    )
    parents, runs, first_box = [], [], 0
    for member, tree in enumerate(trees):
        first_edge = member * order.size(1)
        parents.append(tree.parent.clip(0).astype(np.int64) + first_box)
        runs.append(tree.runs[:, :2] + np.array([first_box, first_edge]))
        first_box += len(tree.parent)
    leaves, starts = torch.from_numpy(np.concatenate(runs)).to(order.device).T
    starts, by_start = starts.sort()
    position = torch.arange(order.numel(), device=order.device).view_as(order)
    in_line = leaves[by_start][torch.searchsorted(starts.contiguous(), position, right=True) - 1]
    leaf = torch.empty_like(order).scatter_(1, order, in_line).flatten()
    return np.concatenate(parents), leaf, np.concatenate([tree.depth for tree in trees])


def line_up(event: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    """Sort each member's edges along the helix, as ``dissection.line_up`` does on the CPU."""
    k = torch.arange(reach.size(1), dtype=reach.dtype, device=reach.device).repeat(len(reach), 1)
    gone = torch.searchsorted(reach.contiguous(), k, right=True, out_int32=True)
    left, entered = (torch.cat(pair, 1) for pair in ((gone, k + 1), (k + 1, reach)))
    order = (left + entered).gather(1, event.long()).argsort(dim=1, stable=True)
    in_order = event.gather(1, order).long()
    return order, torch.stack([left.gather(1, in_order), entered.gather(1, in_order)], -1)


def _similar(sizes: Ints) -> list[Ints]:
    """Split fronts by powers of two in size, unless padding them all costs little."""
    small = math.isqrt(_SMALL // len(sizes))
    classes = np.log2(sizes.max() / sizes.clip(min(small, int(sizes.max())))).astype(int)
    return [np.flatnonzero(classes == each) for each in np.unique(classes)]
