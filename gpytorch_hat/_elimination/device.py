"""The elimination on a GPU: fronts of one depth and similar size, padded into one batch.

This is plain torch, so it runs on CPU tensors too. The plan is all known on the host, so the only
wait for the device is one check of the pivots.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .jit import Ints
from .plan import Plan

_SMALL = 2**22  # Entries of padding that cost less than launching the work of another group.
# A pivot this small beside its row has lost too many digits to subtraction.
_LEAST_PIVOT = 1e-6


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


class _Facts(NamedTuple):
    """An entry for each front of a group, as arrays on the host or as columns on the device."""

    kept: Any  # These three are counts.
    pivots: Any
    edges: Any
    start: Any  # Of its nodes, in the forest's list.
    border: Any  # How many of its kept nodes are border nodes.
    first_edge: Any
    origin: Any  # Where it starts in its level.
    node_offset: Any  # These two are where its member's numbers start.
    edge_offset: Any
    parent_origin: Any
    parent_side: Any
    parent_padded_kept: Any
    parent_kept: Any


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
        start, self._size, self._kept, self._border = map(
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
        parent = self._places[:, self._parent[boxes]]
        on_host = _Facts(
            *counts,
            start=self._start[boxes],
            border=self._border[boxes],
            first_edge=first_edge + self._first_edge[boxes],
            origin=origins,
            node_offset=first_node,
            edge_offset=first_edge,
            parent_origin=parent[0],
            parent_side=parent[1],
            parent_padded_kept=parent[2],
            parent_kept=parent[3],
        )
        facts = _Facts(*self._send(np.stack(on_host)).unsqueeze(-1))  # In one transfer.
        kept, pivots, edges, start, origin = (
            facts.kept,
            facts.pivots,
            facts.edges,
            facts.start,
            facts.origin,
        )
        members, steps = len(self._roots), torch.arange(max(side, most_edges), device=self._device)

        def read(array: Tensor, first: Tensor, count: Tensor, width: int) -> tuple[Tensor, Tensor]:
            is_real = steps[:width] < count
            return array[(first + steps[:width]) * is_real], is_real

        def nodes(first: Tensor, count: Tensor, width: int) -> tuple[Tensor, Tensor]:
            found, is_real = read(self._nodes, first, count, width)
            return torch.where(
                is_real, found + facts.node_offset, members * self._node_count
            ), is_real

        kept_nodes, is_kept = nodes(start, kept, most_kept)
        pivot_nodes, is_pivot = nodes(start + kept, pivots, side - most_kept)
        slot = read(self._slot, start, kept, most_kept)[0] * is_kept
        slot = slot + (slot >= facts.parent_kept) * (facts.parent_padded_kept - facts.parent_kept)
        listed, is_edge = read(self._edges, facts.first_edge, edges, most_edges)
        ends, _ = read(self._corners.view(-1, 2), facts.first_edge, edges, most_edges)
        ends = ends * is_edge.unsqueeze(-1)
        a, b = (end + (end >= kept) * (most_kept - kept) for end in ends.unbind(2))
        return Group(
            shape=(len(boxes), side, side),
            kept=most_kept,
            kept_nodes=kept_nodes,
            pivot_nodes=pivot_nodes,
            is_active=steps[:most_kept] >= facts.border,
            is_padding=~is_pivot,
            row=facts.parent_origin + slot * facts.parent_side,
            column=slot,
            edges=torch.where(is_edge, listed + facts.edge_offset, members * self._edge_count),
            corners=(origin + a * side + b, origin + b * side + a) if most_edges else (),
        )

    def _send(self, array: Ints) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)


class _Block(NamedTuple):
    """With ``L L^T`` the pivots' block and ``W`` their weights to the kept nodes."""

    inverse: Tensor  # `L^-1`
    spread: Tensor  # `L^-1 W`


class DeviceLaplacian:
    """A ``Laplacian``. All members' nodes and edges are numbered in turn, and then one spare."""

    def __init__(self, plans: list[Plan], weight: Tensor, ground: int, border: int) -> None:
        self._shape, self._ground, self._border = weight.shape, ground, border
        self._levels = Forest(plans, ground + 1 + border, weight.device).levels()
        if not self._factorize(weight, by_gth=False):
            self._factorize(weight, by_gth=True)

    def _factorize(self, weight: Tensor, by_gth: bool) -> bool:
        """Eliminate from the deepest level up; return whether the pivots kept their digits."""
        members, nodes = len(weight), self._ground + 1 + self._border
        weight, logs = _with_spare(weight.flatten()), weight.new_zeros(members * nodes + 1)
        self._blocks: dict[Group, _Block] = {}
        self.gram = weight.new_zeros(members, self._border + 1, self._border + 1)
        updates: list[tuple[Group, Tensor]] = []
        margins = []
        for level in reversed(self._levels):
            work = weight.new_zeros(level.length)
            for child, update in updates:
                work.index_add_(0, child.in_parent().flatten(), update.flatten())
            updates = []
            for group, front in _fronts(level, work):
                for places in group.corners:
                    work.index_add_(0, places.flatten(), weight[group.edges].flatten())
                block, margin = _eliminate(front, group, by_gth)
                self._blocks[group] = block
                margins.append(margin)
                logs[group.pivot_nodes] = block.inverse.diagonal(0, 1, 2).log()
                kept = front[:, : group.kept, : group.kept]
                updates.append((group, torch.baddbmm(kept, block.spread.mT, block.spread)))
        for root, update in updates:
            self.gram[self._in_border(root)] = update
        self.gram = self.gram[:, 1:, 1:]
        self.logdet = -2 * logs[:-1].view(members, nodes).sum(1)
        return by_gth or bool(torch.stack(margins).min() > _LEAST_PIVOT)

    def substitute(self, values: Tensor, upward: bool) -> None:
        flat = _with_spare(values.mT.flatten(0, 1))
        for level in reversed(self._levels) if upward else self._levels:
            for group in level.groups:
                (inverse, spread), own = self._blocks[group], flat[group.pivot_nodes]
                if upward:
                    own = inverse @ own
                    flat.index_add_(0, group.kept_nodes.flatten(), (spread.mT @ own).flatten(0, 1))
                else:
                    own = inverse.mT @ own.baddbmm_(spread, flat[group.kept_nodes])
                flat[group.pivot_nodes] = own
        values.copy_(flat[:-1].unflatten(0, (len(values), -1)).mT)

    def resistances(self, a: Tensor) -> Tensor:
        out, above = a.new_empty(self._shape.numel() + 1), None
        for level in self._levels:
            work = a.new_empty(level.length)
            for group, front in _fronts(level, work):
                if above is None:
                    kept = 2 * torch.nn.functional.pad(a, (1, 0, 1, 0))[self._in_border(group)]
                else:
                    kept = above[group.in_parent()]
                _extend_resistances(front, kept, self._blocks[group], group.is_active)
                for places in group.corners[:1]:
                    out[group.edges] = work[places]
            above = work
        return out[:-1].view(self._shape)

    def _in_border(self, roots: Group) -> tuple[Tensor, Tensor, Tensor]:
        """Index the kept nodes of roots in a matrix on the ground and the border nodes."""
        nodes = self._ground + 1 + self._border
        index = (roots.kept_nodes % nodes - self._ground).clamp_min(0)
        return roots.kept_nodes[:, :1, None] // nodes, index[:, :, None], index[:, None]


def _with_spare(values: Tensor) -> Tensor:
    return torch.cat([values, torch.zeros_like(values[:1])])


def _fronts(level: Level, work: Tensor) -> list[tuple[Group, Tensor]]:
    pieces = work.split([math.prod(group.shape) for group in level.groups])
    return [(g, piece.view(g.shape)) for g, piece in zip(level.groups, pieces, strict=True)]


def _eliminate(front: Tensor, group: Group, by_gth: bool) -> tuple[_Block, Tensor]:
    """Factorise the pivots' block; also return the least share of its row that a pivot keeps."""
    outward, inner = front[:, group.kept :].split([group.kept, group.shape[1] - group.kept], 2)
    inner.diagonal(0, 1, 2).zero_()
    to_kept = (outward * group.is_active.unsqueeze(1)).sum(2) + group.is_padding
    degree = inner.sum(2) + to_kept
    if by_gth:
        lower, failed = _gth_factor(torch.cat([inner, to_kept.unsqueeze(2)], 2)), 0
    else:
        lower, failed = torch.linalg.cholesky_ex(torch.diag_embed(degree) - inner)
    margin = (lower.diagonal(0, 1, 2).square() / degree.abs()).amin(1) * (failed == 0)
    identity = torch.eye(lower.size(1), dtype=lower.dtype, device=lower.device)
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
    return _Block(inverse, inverse @ outward), margin.min()


def _gth_factor(weights: Tensor) -> Tensor:
    """Find the Cholesky factor by GTH elimination, a pivot at a time, as the CPU does."""
    for k in range(weights.size(1)):
        row = weights[:, k : k + 1, k + 1 :]
        root = row.sum(2, keepdim=True).sqrt()
        weights[:, k + 1 :, k + 1 :].addcmul_(row.div_(root)[..., :-1].mT, row)
        weights[:, k : k + 1, k : k + 1] = -root
    return -weights[..., :-1].triu().mT


def _extend_resistances(front: Tensor, kept: Tensor, block: _Block, is_active: Tensor) -> None:
    """Fill a front from the resistances ``kept`` among its kept nodes.

    A pivot's potential is a weighted mean of theirs, plus an error of covariance ``(L L^T)^-1``.
    """
    count, means = kept.size(1), block.inverse.mT @ block.spread
    mean_resistances = means @ kept
    covariance = (block.inverse.mT @ block.inverse).baddbmm_(mean_resistances, means.mT, alpha=-0.5)
    variance = covariance.diagonal(0, 1, 2).unsqueeze(2)
    front[:, :count, :count] = kept
    front[:, count:, :count] = mean_resistances.addcmul_(variance, is_active.unsqueeze(1))
    front[:, :count, count:] = mean_resistances.mT
    front[:, count:, count:] = torch.add(variance + variance.mT, covariance, alpha=-2)
