"""The gaps between neighbouring inputs, and which of them are outages."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial import KDTree
from torch import Tensor

from .._tensors import ascending

_REPEAT = 1e-9  # Inputs closer than this share of the mean gap count as one.
_NEIGHBOURS = 8


class Gaps(NamedTuple):
    """The edges of the inputs' minimum spanning tree; repeats count as one point."""

    widths: Tensor
    nearest: Tensor  # Each point's distance to its nearest neighbour.
    longest_regular: float  # Anything wider is an outage.


class Line(NamedTuple):
    """One column, whose gap ``k`` runs from ``points[k]`` to ``points[k + 1]``."""

    points: Tensor
    gaps: Gaps

    @property
    def is_outage(self) -> Tensor:
        """For each gap, whether it is longer than random sampling at this rate would leave."""
        return self.gaps.widths > self.gaps.longest_regular

    @property
    def length(self) -> Tensor:
        """The span, less each outage that is longer than all the regular gaps together.

        A stray input, such as a stamp of 1970, makes one of those.
        """
        widths = self.gaps.widths
        return (widths * (widths <= (widths * ~self.is_outage).sum())).sum()

    @property
    def outages(self) -> Tensor:
        """The start and stop of each outage, as ``(k, 2)``."""
        return torch.stack([self.points[:-1], self.points[1:]], -1)[self.is_outage]


def line_gaps(column: Tensor, skip_outages: bool) -> Line:
    """Find the gaps of one vector of finite inputs, in any order."""
    points = ascending(column).double()
    steps = points.diff()
    trim = len(points) // 10  # Stray inputs at either end must not count towards the mean gap.
    usual = steps[trim : len(steps) - trim].mean()
    distinct = steps > _REPEAT * usual.where(usual > 0, steps.mean())
    widths, rounding = steps, _rounding(column)
    if not distinct.all():
        points, widths = torch.cat([points[:1], points[1:][distinct]]), steps[distinct]
        if column.element_size() < 8 and len(widths) and widths.median() <= rounding:
            raise ValueError(
                f"{column.dtype} has lost the gaps between the inputs: near "
                f"{points.abs().max():g} it resolves steps of about {rounding:.2g}, and "
                f"{len(column):,} inputs have merged into {len(points):,}. Create the inputs in "
                "float64, or subtract their origin first."
            )
    nearest = torch.cat([widths[:1], torch.minimum(widths[1:], widths[:-1]), widths[-1:]])
    return Line(points, Gaps(widths, nearest, _fence(widths, rounding, skip_outages)))


def tree_gaps(x: Tensor, units: Tensor, skip_outages: bool) -> Gaps:
    """Find the gaps of ``(n, d)`` inputs in the maximum norm, with each column in its unit."""
    points = x.double().numpy(force=True)
    points = (points - np.median(points, 0)) / units.numpy(force=True)
    same = _REPEAT / len(x)
    _, distinct = np.unique((points / same).round(), axis=0, return_index=True)
    edges, nearest = (
        torch.tensor(each, device=x.device) for each in spanning_tree(points[distinct])
    )
    edges = edges[edges > same]
    rounding = max(
        _rounding(column) / unit for column, unit in zip(x.T, units.tolist(), strict=True)
    )
    return Gaps(edges, nearest, _fence(edges, rounding, skip_outages))


def _rounding(column: Tensor) -> float:
    if not column.is_floating_point():
        return 0.0
    return torch.finfo(column.dtype).eps * column.abs().max().item()


def _fence(widths: Tensor, rounding: float, skip_outages: bool) -> float:
    """Return the longest gap that is no outage."""
    if not skip_outages or not len(widths):
        return math.inf
    ranked, places = ascending(widths), [share * (len(widths) - 1) for share in (0.25, 0.75)]
    lower, upper = (ranked[int(k)].lerp(ranked[math.ceil(k)], k % 1).item() for k in places)
    fence = upper + (math.log(len(widths)) + 3) * (upper - lower)
    return fence * 1.001 + min(rounding, upper / 2)


def spanning_tree(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lengths of the edges, and each point's distance to its nearest neighbour.

    This is Boruvka's algorithm on k-d trees, in the maximum norm, for distinct ``(n, d)`` points.
    Each round joins every component to its nearest other, except the largest, which costs most.
    """
    n = len(points)
    distances, neighbours = KDTree(points).query(points, min(n, 1 + _NEIGHBOURS), p=np.inf)
    tree, count, labels = coo_array((n, n)), n, np.arange(n)
    while count > 1:
        largest = np.bincount(labels).argmax()
        lengths, partners = _nearest_outside(points, labels, largest, distances, neighbours)
        by_length = lengths.argsort()
        chosen = by_length[np.unique(labels[by_length], return_index=True)[1]]
        chosen = np.delete(chosen, largest)
        ends = chosen.astype(np.int32), partners[chosen].astype(np.int32)
        # Edges of equal length can close a cycle, which this removes.
        tree = minimum_spanning_tree(coo_array((lengths[chosen], ends), (n, n)).maximum(tree))
        count, labels = connected_components(tree, directed=False)
    return tree.data, distances[:, 1]


def _nearest_outside(
    points: np.ndarray,
    labels: np.ndarray,
    skipped: np.intp,
    distances: np.ndarray,
    neighbours: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Find the nearest point of another component, for each point that may be its own's best."""
    rows = np.arange(len(points))
    outside = np.where(labels[neighbours] != labels[:, None], distances, np.inf)
    first = outside.argmin(1)
    lengths, partners = outside[rows, first], neighbours[rows, first]
    best = np.full(labels.max() + 1, np.inf)
    np.minimum.at(best, labels, lengths)
    best[skipped] = 0
    # Two components differ in some bit of their labels, so a search for each bit finds them all.
    for bit in range(int(labels.max()).bit_length()):
        for side in (0, 1):
            is_own = (labels >> bit) & 1 == side
            asking = rows[is_own & (distances[:, -1] < best[labels])]
            if len(asking):
                others, limit = rows[~is_own], best[labels[asking]].max()
                found, index = KDTree(points[others], balanced_tree=False).query(
                    points[asking], p=np.inf, distance_upper_bound=limit
                )
                is_nearer = found < lengths[asking]
                nearer = asking[is_nearer]
                lengths[nearer], partners[nearer] = found[is_nearer], others[index[is_nearer]]
                np.minimum.at(best, labels[nearer], lengths[nearer])
    return lengths, partners
