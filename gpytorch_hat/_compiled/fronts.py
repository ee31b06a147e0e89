"""Which nodes each box of a dissection holds, and which it eliminates.

A node is eliminated in the smallest box that holds all its edges. That is valid for any
tree: a poor dissection costs time, never accuracy. The ground stays to the end, and so
do the passive nodes, which are numbered after it.
"""

from typing import NamedTuple

import numpy as np

from .dissection import Tree, dissect
from .jit import Ints, in_threads, routine, subroutine
from .schedule import Schedule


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


class Plan(NamedTuple):
    """The elimination of one graph, whatever its weights and whichever device does the work."""

    tree: Tree
    fronts: Fronts
    schedule: Schedule


def plan(
    head: Ints,
    tail: Ints,
    beside: Ints,
    reach: Ints,
    ground: int,
    border: int,
    thickness: float,
    threads: int,
) -> Plan:
    """Dissect a graph whose edge ``e`` joins ``head[e]`` and ``tail[e]``, and list its fronts."""
    tree = dissect(beside, reach, thickness)
    schedule, degree = Schedule(tree, threads), np.zeros(ground + 1 + border, np.int32)
    degree[ground:] = 1  # An edge that no box holds keeps these nodes to the end.
    _count_edges(head, tail, degree)
    room = 4
    while not (fronts := _list_fronts(tree, schedule, head, tail, ground, degree, room)):
        room *= 4
    return Plan(tree, fronts, schedule)


def _list_fronts(
    tree: Tree, schedule: Schedule, head: Ints, tail: Ints, ground: int, degree: Ints, room: int
) -> Fronts | None:
    """Give each subtree ``room`` entries for each of its edges; return None if that is too few."""
    start, size, kept, passive = np.empty((4, len(tree.parent)), np.int64)
    nodes, slot, seen = np.empty((3, (room + room // 4) * len(head)), np.int32)
    fronts = Fronts(start, size, kept, passive, nodes, slot, np.empty(2 * len(head), np.int32))

    def fill(first: int, stop: int, top: int, limit: int) -> int:
        scratch = np.zeros((4, len(degree)), np.int32)
        graph = head, tail, ground, degree
        return _fill(first, stop, top, limit, tree, *graph, fronts, seen, *scratch)

    spans = np.array(schedule.subtrees).T
    limits = room * tree.edge_start[spans].astype(np.int64)
    tops = in_threads(fill, schedule.threads, *spans, *limits)
    top = max(tops)
    for fork in np.flatnonzero(schedule.forks)[::-1]:
        if min(*tops, top) >= 0:
            top = fill(fork, fork + 1, top, len(nodes))
    return fronts._replace(nodes=nodes[:top], slot=slot[:top]) if min(*tops, top) >= 0 else None


@routine
def _count_edges(head: Ints, tail: Ints, degree: Ints) -> None:
    for e in range(len(head)):
        degree[head[e]] += 1
        degree[tail[e]] += 1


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
def _fill(
    first: int,
    stop: int,
    top: int,
    limit: int,
    tree: Tree,
    head: Ints,
    tail: Ints,
    ground: int,
    degree: Ints,
    fronts: Fronts,
    seen: Ints,
    members: Ints,
    tally: Ints,
    index: Ints,
    place: Ints,
) -> int:
    """List some fronts, leaves first, from ``top``; return the new top, or -1 at ``limit``."""
    for f in range(stop - 1, first - 1, -1):
        size = 0
        for i in range(tree.edge_start[f], tree.edge_start[f + 1]):
            for side in range(2):
                node = tail[tree.edges[i]] if side else head[tree.edges[i]]
                size = _meet(node, 1, members, tally, index, size)
                fronts.corners[2 * i + side] = index[node]
        if tree.second[f]:
            for side in range(2):
                child = tree.second[f] if side else f + 1
                for i in range(fronts.start[child], fronts.start[child] + fronts.kept[child]):
                    size = _meet(fronts.nodes[i], seen[i], members, tally, index, size)
        if top + size > limit:
            return -1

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
    return top
