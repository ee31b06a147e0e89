"""The symbolic analysis on the CPU: the nodes that each front holds and eliminates, and its thread.

A node is eliminated in the smallest box that holds all its edges, so the pivots of a box are the
separator between its two children. That is valid for any tree: a poor dissection costs time, never
accuracy. The ground stays to the end, and so do the border nodes, which are numbered after it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .dissection import dissect, line_up
from .jit import Ints, in_threads, routine, subroutine

_EDGES_PER_THREAD = 40_000  # With fewer, starting a thread costs more than it saves.
_LEAF_EDGES = 60


class Tree(NamedTuple):
    """A dissection's boxes, with the edges of each."""

    parent: Ints
    second: Ints
    edge_start: Ints  # Leaf `f` owns `edges[edge_start[f] : edge_start[f + 1]]`.
    edges: Ints


class Schedule:
    """Waves of independent ranges of fronts, from the root down.

    ``forks`` marks the fronts whose two subtrees may run at the same time; the
    others are in ``subtrees``.
    """

    def __init__(self, tree: Tree, threads: int) -> None:
        self.threads = max(1, min(threads, len(tree.edges) // _EDGES_PER_THREAD))
        self.forks = np.zeros(len(tree.second), np.int8)
        self._waves: list[list[tuple[int, int]]] = []
        largest = 1.15 * len(tree.second) / self.threads
        subtrees, level = [], [(0, len(tree.second))]
        while level:
            subtrees += [span for span in level if span[1] - span[0] <= largest]
            level = [span for span in level if span[1] - span[0] > largest]
            self._waves += [[(first, first + 1) for first, _ in level]] if level else []
            self.forks[[first for first, _ in level]] = 1
            level = [
                child
                for first, stop in level
                for child in ((first + 1, int(tree.second[first])), (int(tree.second[first]), stop))
            ]
        self.subtrees = sorted(subtrees, key=lambda span: span[0] - span[1])
        self._waves.append(self.subtrees)

    def run(self, sweep: Callable[[int, int], Any], upward: bool) -> None:
        """Call ``sweep(first, stop)`` on every range, children before parents or after."""
        for wave in reversed(self._waves) if upward else self._waves:
            in_threads(sweep, self.threads, *zip(*wave, strict=True))


class Fronts(NamedTuple):
    """The front of box ``f`` is ``nodes[start[f] : start[f] + size[f]]``, kept nodes first.

    The kept nodes begin with the border ones, in ascending order.
    """

    start: Ints
    size: Ints
    kept: Ints
    border: Ints
    nodes: Ints
    slot: Ints  # Beside each kept node, its place in the parent's front.
    corners: Ints  # For each of `Tree.edges`, the places of its two ends in its leaf's front.


class Plan(NamedTuple):
    """The elimination of one graph, whatever its weights."""

    tree: Tree
    fronts: Fronts
    schedule: Schedule


def plan_elimination(
    head: Ints,
    tail: Ints,
    event: Ints,
    reach: Ints,
    ground: int,
    border: int,
    cut_size: float,
    threads: int,
) -> Plan:
    """Dissect a graph whose edge ``e`` joins ``head[e]`` and ``tail[e]``, and list its fronts."""
    order, window = line_up(event, reach)
    parent, second, _, runs = dissect(window, cut_size, _LEAF_EDGES)
    tree = Tree(parent, second, np.zeros(len(parent) + 1, np.int32), np.empty_like(order))
    _list_edges(runs, order, tree)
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
    start, size, kept, border = np.empty((4, len(tree.parent)), np.int64)
    nodes, slot, seen = np.empty((3, (room + room // 4) * len(head)), np.int32)
    fronts = Fronts(start, size, kept, border, nodes, slot, np.empty(2 * len(head), np.int32))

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
def _list_edges(runs: Ints, order: Ints, tree: Tree) -> None:
    placed = 0
    for r in range(len(runs)):
        for e in range(runs[r, 1], runs[r, 2]):
            tree.edges[placed] = order[e]
            placed += 1
        tree.edge_start[runs[r, 0] + 1] = placed
    for box in range(len(tree.parent)):
        tree.edge_start[box + 1] = max(tree.edge_start[box], tree.edge_start[box + 1])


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
        fronts.border[f] = kept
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
