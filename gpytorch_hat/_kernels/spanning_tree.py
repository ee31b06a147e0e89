"""The minimum spanning tree of points in the maximum norm, by Boruvka's algorithm on k-d trees."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial import KDTree

_NEIGHBOURS = 8


def spanning_tree(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lengths of the edges, and each point's distance to its nearest neighbour.

    The ``(n, d)`` points must be distinct. Each round joins every component to its nearest other,
    except the largest, whose search would cost the most.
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
