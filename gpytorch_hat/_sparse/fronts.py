"""Which nodes each box of a dissection holds, and which it eliminates.

A node is eliminated in the smallest box that holds all its edges. That is valid for any
tree: a poor dissection costs time, never accuracy. The ground stays to the end, and so
do the passive nodes, which are numbered after it.
"""

from typing import NamedTuple

import numpy as np

from .dissection import Tree
from .jit import Ints, routine, subroutine


class Fronts(NamedTuple):
    """The front of box ``f`` is ``nodes[start[f] : start[f] + size[f]]``, kept nodes first.

    The kept nodes begin with the passive ones, in ascending order.
    """

    start: Ints
    size: Ints
    kept: Ints
    passive: Ints
    nodes: Ints
    slot: Ints  # Beside each kept node, its place in the parent's front.
    corners: Ints  # For each of `Tree.edges`, the places of its two ends in its leaf's front.


def find_fronts(tree: Tree, ends: Ints, ground: int, node_count: int) -> Fronts:
    """List the fronts of a graph whose edge ``e`` joins ``ends[e, 0]`` and ``ends[e, 1]``."""
    start, size, kept, passive = np.empty((4, len(tree.parent)), np.int64)
    corners = np.empty(2 * len(ends), np.int32)
    capacity = 4 * len(ends)
    while True:
        nodes, slot, seen = np.empty((3, capacity), np.int32)
        fronts = Fronts(start, size, kept, passive, nodes, slot, corners)
        scratch = np.zeros((5, node_count), np.int32)
        if _find_fronts(tree, ends, ground, fronts, seen, *scratch):
            return fronts
        capacity *= 4


@subroutine
def _meet(node: int, edges: int, members: Ints, tally: Ints, index: Ints, size: int) -> int:
    """Count ``edges`` more edges at ``node``, and return the new number of members."""
    at = index[node]
    if at < size and members[at] == node:
        tally[at] += edges
        return size
    index[node], members[size], tally[size] = size, node, edges
    return size + 1


@routine
def _find_fronts(
    tree: Tree,
    ends: Ints,
    ground: int,
    fronts: Fronts,
    seen: Ints,
    degree: Ints,
    members: Ints,
    tally: Ints,
    index: Ints,
    place: Ints,
) -> bool:
    """Fill ``fronts`` from the leaves up; return whether its arrays were long enough."""
    for e in range(len(ends)):
        degree[ends[e, 0]] += 1
        degree[ends[e, 1]] += 1
    for node in range(ground, len(degree)):
        degree[node] += 1

    top = 0
    for f in range(len(tree.parent) - 1, -1, -1):
        size = 0
        for i in range(tree.edge_start[f], tree.edge_start[f + 1]):
            for side in range(2):
                node = ends[tree.edges[i], side]
                size = _meet(node, 1, members, tally, index, size)
                fronts.corners[2 * i + side] = index[node]
        if tree.second[f]:
            for side in range(2):
                child = tree.second[f] if side else f + 1
                for i in range(fronts.start[child], fronts.start[child] + fronts.kept[child]):
                    size = _meet(fronts.nodes[i], seen[i], members, tally, index, size)
        if top + size > len(seen):
            return False

        kept, pivot = 0, size
        for node in range(ground + 1, len(degree)):
            if index[node] < size and members[index[node]] == node:
                place[index[node]] = kept
                kept += 1
        fronts.passive[f] = kept
        for at in range(size):
            if members[at] <= ground:
                stays = tally[at] < degree[members[at]]
                place[at] = kept if stays else pivot - 1
                kept, pivot = kept + stays, pivot - (not stays)
            fronts.nodes[top + place[at]], seen[top + place[at]] = members[at], tally[at]
        fronts.start[f], fronts.size[f], fronts.kept[f] = top, size, kept
        top += size

        for i in range(2 * tree.edge_start[f], 2 * tree.edge_start[f + 1]):
            fronts.corners[i] = place[fronts.corners[i]]
        if tree.second[f]:
            for side in range(2):
                child = tree.second[f] if side else f + 1
                for i in range(fronts.start[child], fronts.start[child] + fronts.kept[child]):
                    fronts.slot[i] = place[index[fronts.nodes[i]]]
    return True
