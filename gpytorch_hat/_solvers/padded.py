"""The dense work on a GPU: fronts of one depth and similar size, padded into one batch.

This is plain torch, so it runs on CPU tensors too. The plan is all known on the host, so the only
wait for the device is one check of the pivots.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._compiled.fronts import Plan
from .groups import Forest, Group, Level

# A pivot this small beside its row has lost too many digits to subtraction.
_LEAST_PIVOT = 1e-6


class _Block(NamedTuple):
    """With ``L L^T`` the pivots' block and ``W`` their weights to the kept nodes."""

    inverse: Tensor  # `L^-1`
    spread: Tensor  # `L^-1 W`


class PaddedLaplacian:
    """A ``Laplacian``. All members' nodes and edges are numbered in turn, and then one spare."""

    def __init__(self, plans: list[Plan], weight: Tensor, ground: int, border: int) -> None:
        self._shape, self._ground, self._border = weight.shape, ground, border
        self._levels = Forest(plans, ground + 1 + border, weight.device).levels()
        if not self._factorize(weight, carefully=False):
            self._factorize(weight, carefully=True)

    def _factorize(self, weight: Tensor, carefully: bool) -> bool:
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
                block, margin = _eliminate(front, group, carefully)
                self._blocks[group] = block
                margins.append(margin)
                logs[group.pivot_nodes] = block.inverse.diagonal(0, 1, 2).log()
                kept = front[:, : group.kept, : group.kept]
                updates.append((group, torch.baddbmm(kept, block.spread.mT, block.spread)))
        for root, update in updates:
            self.gram[self._in_border(root)] = update
        self.gram = self.gram[:, 1:, 1:]
        self.logdet = -2 * logs[:-1].view(members, nodes).sum(1)
        return carefully or bool(torch.stack(margins).min() > _LEAST_PIVOT)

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
        """Index the kept nodes of roots in a matrix on the ground and the passive nodes."""
        nodes = self._ground + 1 + self._border
        index = (roots.kept_nodes % nodes - self._ground).clamp_min(0)
        return roots.kept_nodes[:, :1, None] // nodes, index[:, :, None], index[:, None]


def _with_spare(values: Tensor) -> Tensor:
    return torch.cat([values, torch.zeros_like(values[:1])])


def _fronts(level: Level, work: Tensor) -> list[tuple[Group, Tensor]]:
    pieces = work.split([math.prod(group.shape) for group in level.groups])
    return [(g, piece.view(g.shape)) for g, piece in zip(level.groups, pieces, strict=True)]


def _eliminate(front: Tensor, group: Group, carefully: bool) -> tuple[_Block, Tensor]:
    """Factorise the pivots' block; also return the least share of its row that a pivot keeps."""
    outward, inner = front[:, group.kept :].split([group.kept, group.shape[1] - group.kept], 2)
    inner.diagonal(0, 1, 2).zero_()
    leak = (outward * group.is_active.unsqueeze(1)).sum(2) + group.is_padding
    degree = inner.sum(2) + leak
    if carefully:
        lower, failed = _factor_by_sums(torch.cat([inner, leak.unsqueeze(2)], 2)), 0
    else:
        lower, failed = torch.linalg.cholesky_ex(torch.diag_embed(degree) - inner)
    margin = (lower.diagonal(0, 1, 2).square() / degree.abs()).amin(1) * (failed == 0)
    identity = torch.eye(lower.size(1), dtype=lower.dtype, device=lower.device)
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
    return _Block(inverse, inverse @ outward), margin.min()


def _factor_by_sums(weights: Tensor) -> Tensor:
    """Find the Cholesky factor a pivot at a time, each as a sum of weights, as the CPU does."""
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
    pull = means @ kept
    covariance = (block.inverse.mT @ block.inverse).baddbmm_(pull, means.mT, alpha=-0.5)
    variance = covariance.diagonal(0, 1, 2).unsqueeze(2)
    front[:, :count, :count] = kept
    front[:, count:, :count] = pull.addcmul_(variance, is_active.unsqueeze(1))
    front[:, :count, count:] = pull.mT
    front[:, count:, count:] = torch.add(variance + variance.mT, covariance, alpha=-2)
