"""The ordering: nested dissection of edges that lie along a helix, into a separator tree.

A window slides over the observations, and the ``e``-th edge is met when ``window[e, 0]`` of them
have left it and ``window[e, 1]`` have entered. Wind that axis round a cylinder, so that
each observation leaves one ring above the place where it entered. Edges that share a node
are then close together, and a box is a run of consecutive edges on each of some rings.

A cut between two rings severs a node for each observation that enters below it and leaves
above; a cut along the cylinder severs one node a ring. Only counts are used, so repeats,
bursts and outages need no special care.
"""

import math
from typing import NamedTuple

import numpy as np

from .compiling import interpreted
from .jit import Ints, routine, subroutine

_LEFT, _ENTERED = 0, 1


class Boxes(NamedTuple):
    """A binary tree of boxes in preorder: the first child of ``f`` is ``f + 1``."""

    parent: Ints
    second: Ints  # The second child, or 0 for a leaf.
    depth: Ints
    runs: Ints  # A row for each run of edges: its leaf, its start and its stop. The leaves ascend.


def line_up(event: Ints, reach: Ints) -> tuple[Ints, Ints]:
    """Return the order of the edges along the helix, and the window at each.

    An edge is met as observation ``event`` enters, or as ``event - n`` leaves, which is when
    ``reach`` of them have entered.
    """
    order, window = np.empty(len(event), np.int32), np.empty((len(event), 2), np.int32)
    _line_up(event, reach, np.zeros(2 * len(reach), np.int32), order, window)
    return order, window


def dissect(window: Ints, cut_size: float, leaf_edges: int, is_compiled: bool = True) -> Boxes:
    """Split lined-up edges into boxes; a cut along the cylinder severs ``cut_size`` a ring."""
    count = len(window)
    # These sizes bound the worst case. Pages that stay untouched cost nothing.
    parent, second, depth = np.empty((3, 2 * count + 1), np.int32)
    tree = Boxes(parent, second, depth, np.empty((count, 3), np.int32))
    runs, spare = np.empty((2, count, 2), np.int32)
    pending = np.empty((count, 4), np.int32)
    cut = cut_boxes if is_compiled else interpreted(cut_boxes)
    boxes, placed = cut(window, cut_size, leaf_edges, tree, runs, spare, pending)
    return Boxes(parent[:boxes].copy(), second[:boxes].copy(), depth[:boxes], tree.runs[:placed])


@routine
def _line_up(event: Ints, reach: Ints, cursor: Ints, order: Ints, window: Ints) -> None:
    """Sort the edges by counting, and note the window at each."""
    for e in range(len(event)):
        cursor[event[e]] += 1
    i = j = placed = 0
    for _ in range(len(cursor)):
        enters = j < reach[i]
        now = j if enters else len(reach) + i
        i, j = i + 1 - enters, j + enters
        cursor[now], placed = placed, placed + cursor[now]
        for e in range(cursor[now], placed):
            window[e, _LEFT], window[e, _ENTERED] = i, j
    for e in range(len(event)):
        order[cursor[event[e]]] = e
        cursor[event[e]] += 1


@routine
def cut_boxes(
    window: Ints,
    cut_size: float,
    leaf_edges: int,
    tree: Boxes,
    runs: Ints,
    spare: Ints,
    pending: Ints,
) -> tuple[int, int]:
    """Fill the tree; return how many boxes and runs it has."""
    # `runs` is a stack of (start, stop) pairs, and the current box is `runs[bottom:top]`.
    # `pending` holds the boxes below it as (bottom, parent, edge count, is a whole cylinder).
    parent, second, depth, leaf_runs = tree
    box = waiting = placed = bottom = top = entered = 0
    for e in range(len(window)):
        if e == 0 or window[e, _LEFT] >= entered:
            runs[top, 0], entered = e, window[e, _ENTERED]
            top += 1
        runs[top - 1, 1] = e + 1

    above, count, whole = -1, len(window), 1
    while True:
        parent[box], second[box], depth[box] = above, 0, depth[above] + 1 if box else 0
        if count > leaf_edges:
            middle, lower, severed = _best_ring_cut(window, runs, bottom, top, count)
            # A whole cylinder falls apart only when it is cut along two lines.
            if 4.0 * cut_size * (top - bottom) * (1 + whole) < severed:
                middle, top, lower = _cut_along(window, runs, bottom, top, spare)
                whole = 0
            pending[waiting, 0], pending[waiting, 1] = bottom, box
            pending[waiting, 2], pending[waiting, 3] = lower, whole
            waiting += 1
            bottom, above, count = middle, box, count - lower
        else:
            for r in range(bottom, top):
                leaf_runs[placed, 0] = box
                leaf_runs[placed, 1], leaf_runs[placed, 2] = runs[r, 0], runs[r, 1]
                placed += 1
            if waiting == 0:
                return box + 1, placed
            waiting -= 1
            top, bottom, above = bottom, pending[waiting, 0], pending[waiting, 1]
            count, whole = pending[waiting, 2], pending[waiting, 3]
            second[above] = box + 1
        box += 1


@subroutine
def _best_ring_cut(
    window: Ints, runs: Ints, bottom: int, top: int, count: int
) -> tuple[int, int, float]:
    """Find the cut between rings with the fewest severed nodes for its balance.

    Returns the first run above it, the edges below it, and the severed nodes divided by
    the product of the two parts' shares, which is a quarter for an even cut.
    """
    middle, lower, best, below = bottom, 0, math.inf, 0
    for r in range(bottom + 1, top):
        start, stop = runs[r - 1, 0], runs[r - 1, 1]
        below += stop - start
        shares = float(below) * (count - below)
        if best * shares > 1.0:
            severed = 1.0 + window[stop - 1, _ENTERED] - window[start, _ENTERED]
            if severed < best * shares:
                middle, lower, best = r, below, severed / shares
    return middle, lower, best * count * count


@subroutine
def _cut_along(
    window: Ints, runs: Ints, bottom: int, top: int, spare: Ints
) -> tuple[int, int, int]:
    """Replace a box by its two parts on either side of the middle of a long, central run.

    Returns the first run of the later part, the new top, and the edges of the earlier part.
    """
    pivot, best = bottom, 0.0
    for r in range(bottom, top):
        score = (runs[r, 1] - runs[r, 0]) * (1.0 + min(r - bottom, top - 1 - r) / (top - bottom))
        if score > best:
            pivot, best = r, score
    cuts = spare[:, 0]
    cuts[pivot - bottom] = (runs[pivot, 0] + runs[pivot, 1]) // 2
    for step, side in ((1, _LEFT), (-1, _ENTERED)):
        for r in range(pivot + step, top if step > 0 else bottom - 1, step):
            # The counts just before the neighbouring cut say which observations it parts.
            target = window[max(cuts[r - step - bottom] - 1, 0), 1 - side]
            cut, limit = runs[r, 0], runs[r, 1]
            half = (cut + limit) // 2
            while cut < limit:  # Of the edges that match, take the nearest to the run's middle.
                probe = (cut + limit) // 2
                if window[probe, side] + (probe >= half) <= target:
                    cut = probe + 1
                else:
                    limit = probe
            cuts[r - bottom] = cut

    middle, later, lower = bottom, 0, 0
    for r in range(bottom, top):
        start, cut, stop = runs[r, 0], cuts[r - bottom], runs[r, 1]
        if cut > start:
            runs[middle, 0], runs[middle, 1] = start, cut
            middle += 1
            lower += cut - start
        if cut < stop:
            spare[later, 0], spare[later, 1] = cut, stop
            later += 1
    for r in range(later):
        runs[middle + r, 0], runs[middle + r, 1] = spare[r, 0], spare[r, 1]
    return middle, middle + later, lower
