"""The dense work in plain torch: fronts of one depth and similar size, in one batch.

This serves a GPU, and the CPU while compiled code is not worth waiting for.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import require_memory
from .device_plan import DevicePlan, Group, Level
from .graph import MEMORY_ADVICE, Graph

_COPIES = 12  # Of the largest level, in the factor and its work.
_MOST_ERROR = 1e-9  # Relative, in a front's Cholesky factor.


class _Block(NamedTuple):
    """With ``L L^T`` the pivots' block and ``W`` their weights to the kept nodes."""

    group: Group
    is_active: Tensor  # For each kept node, whether it is not a border node.
    inverse: Tensor  # `L^-1`
    spread: Tensor  # `L^-1 W`


class DeviceLaplacian:
    """A ``Laplacian``, whose levels run from the deepest to the roots."""

    def __init__(self, graph: Graph) -> None:
        self._plan, self._ground, self._shape = DevicePlan(graph), graph.ground, graph.weight.shape
        weight, members = graph.weight.detach().flatten(), len(graph.weight)
        size = 8 * _COPIES * max(level.length for level in self._plan.levels)
        require_memory(size, weight.device, "The sparse factorisation", MEMORY_ADVICE)
        logs = weight.new_zeros(self._plan.spare + 1)
        self._levels: list[list[_Block]] = []
        updates: list[tuple[Group, Tensor]] = []
        for level in self._plan.levels:
            work = weight.new_zeros(level.length)
            work.index_add_(0, level.corners.flatten(), weight[level.edges].repeat(2))
            for child, update in updates:
                work.index_add_(0, self._plan.in_parent(child).flatten(), update.flatten())
            updates, blocks = [], []
            for group, front in zip(level.groups, _fronts(level, work), strict=True):
                blocks.append(block := self._eliminate(front, group))
                logs[group.pivot_nodes] = block.inverse.diagonal(0, 1, 2).log()
                count = group.kept_nodes.size(1)
                kept = front[:, :count, :count]
                updates.append((group, torch.baddbmm(kept, block.spread.mT, block.spread)))
            self._levels.append(blocks)
        gram = weight.new_zeros(members, graph.border + 1, graph.border + 1)
        for root, update in updates:
            gram[self._in_border(root)] = update
        self.gram, self.logdet = gram[:, 1:, 1:], -2 * logs[:-1].view(members, -1).sum(1)

    def _eliminate(self, front: Tensor, group: Group) -> _Block:
        """Factorise the pivots' block by Cholesky, except in a front where that loses digits."""
        count = group.kept_nodes.size(1)
        outward, inner = front[:, count:, :count], front[:, count:, count:]
        inner.diagonal(0, 1, 2).zero_()
        is_active = group.kept_nodes % self._plan.nodes <= self._ground
        is_padding = group.pivot_nodes == self._plan.spare
        to_kept = (outward * is_active.unsqueeze(1)).sum(2) + is_padding
        lower, failed = torch.linalg.cholesky_ex(
            torch.diag_embed(inner.sum(2) + to_kept).sub_(inner)
        )
        inverse = _invert(lower)
        # A pivot's potential is a weighted mean of the kept nodes', so its weights sum to one.
        sums = inverse.mT @ (inverse @ to_kept.unsqueeze(2))
        is_accurate = ((sums - 1).abs().amax((1, 2)) < _MOST_ERROR) & (failed == 0)
        if len(poor := (~is_accurate).nonzero()[:, 0]):
            weights = torch.cat([inner[poor], to_kept[poor].unsqueeze(2)], 2)
            inverse[poor] = _invert(_gth_factor(weights))
        return _Block(group, is_active, inverse, inverse @ outward)

    def substitute(self, values: Tensor, upward: bool) -> None:
        flat = _with_spare(values.mT.flatten(0, 1))
        for blocks in self._levels if upward else reversed(self._levels):
            for group, _, inverse, spread in blocks:
                own = flat[group.pivot_nodes]
                if upward:
                    own = inverse @ own
                    flat.index_add_(0, group.kept_nodes.flatten(), (spread.mT @ own).flatten(0, 1))
                else:
                    own = inverse.mT @ own.baddbmm_(spread, flat[group.kept_nodes])
                flat[group.pivot_nodes] = own
        values.copy_(flat[:-1].unflatten(0, (len(values), -1)).mT)

    def resistances(self, a: Tensor) -> Tensor:
        out, above = a.new_empty(self._shape.numel()), None
        for level, blocks in zip(self._plan.levels[::-1], self._levels[::-1], strict=True):
            work = a.new_empty(level.length)
            for block, front in zip(blocks, _fronts(level, work), strict=True):
                if above is None:
                    bordered = torch.nn.functional.pad(a, (1, 0, 1, 0))
                    kept = 2 * bordered[self._in_border(block.group)]
                else:
                    kept = above[self._plan.in_parent(block.group)]
                _extend_resistances(front, kept, block)
            out[level.edges], above = work[level.corners[0]], work
        return out.view(self._shape)

    def _in_border(self, roots: Group) -> tuple[Tensor, Tensor, Tensor]:
        """Index the kept nodes of roots in a matrix on the ground and the border nodes."""
        nodes = self._plan.nodes
        index = (roots.kept_nodes % nodes - self._ground).clamp_min(0)
        return roots.kept_nodes[:, :1, None] // nodes, index[:, :, None], index[:, None]


def _with_spare(values: Tensor) -> Tensor:
    return torch.cat([values, torch.zeros_like(values[:1])])


def _fronts(level: Level, work: Tensor) -> list[Tensor]:
    pieces = work.split([math.prod(group.shape) for group in level.groups])
    return [piece.view(group.shape) for group, piece in zip(level.groups, pieces, strict=True)]


def _invert(lower: Tensor) -> Tensor:
    identity = torch.eye(lower.size(1), dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False)


def _gth_factor(weights: Tensor) -> Tensor:
    """Find the Cholesky factor by GTH elimination, a pivot at a time, as the CPU does."""
    for k in range(weights.size(1)):
        row = weights[:, k : k + 1, k + 1 :]
        root = row.sum(2, keepdim=True).sqrt()
        weights[:, k + 1 :, k + 1 :].addcmul_(row.div_(root)[..., :-1].mT, row)
        weights[:, k : k + 1, k : k + 1] = -root
    return -weights[..., :-1].triu().mT


def _extend_resistances(front: Tensor, kept: Tensor, block: _Block) -> None:
    """Fill a front from the resistances ``kept`` among its kept nodes.

    A pivot's potential is a weighted mean of theirs, plus an error of covariance ``(L L^T)^-1``.
    """
    count, means = kept.size(1), block.inverse.mT @ block.spread
    mean_resistances = means @ kept
    covariance = (block.inverse.mT @ block.inverse).baddbmm_(mean_resistances, means.mT, alpha=-0.5)
    variance = covariance.diagonal(0, 1, 2).unsqueeze(2)
    front[:, :count, :count] = kept
    front[:, count:, :count] = mean_resistances.addcmul_(variance, block.is_active.unsqueeze(1))
    front[:, :count, count:] = mean_resistances.mT
    front[:, count:, count:] = torch.add(variance + variance.mT, covariance, alpha=-2)
