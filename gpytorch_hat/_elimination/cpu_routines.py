"""Compiled passes over a range of fronts, and the dense work on one front.

Front ``f`` works in ``work[at[f]:]``; ``stack_layout`` keeps it clear of what is still needed.

A front has ``size`` nodes. The first ``kept`` outlive it; the others, its pivots, are
eliminated from the last one down. Blocks are stored by rows, each ``padded(size)`` long.
Pivot ``k``, whose edges to the nodes before it have weights ``w`` and sum ``d``, leaves
``w / sqrt(d)`` in row ``k - kept`` of ``factor`` and ``1 / sqrt(d)`` in ``scale``.

The first ``border`` nodes stand for columns that border the Laplacian. Their weights may
have either sign and do not count towards ``d``.
"""

import math
from typing import NamedTuple

from .jit import Floats, Ints, routine, subroutine
from .plan import Fronts, Tree
from .simd import LANES, between, fma, load, splat, store, total

_PANEL = 32  # Pivots handled between two matrix products.
_TILE = 4  # Rows of a product held in registers.


class Pivots(NamedTuple):
    """The Cholesky factor, front by front, in the form that is described above."""

    factor: Floats
    scale: Floats
    factor_start: Ints
    scale_start: Ints


@routine
def stack_layout(second: Ints, forks: Ints, length: Ints, need: Ints, at: Ints) -> int:
    """Give each front ``length[f]`` of a stack, and return the stack's height.

    The two subtrees below a fork run at the same time, so they share nothing.
    """
    for f in range(len(second) - 1, -1, -1):
        need[f] = length[f]
        if second[f]:
            held = need[second[f]] if forks[f] else length[second[f]]
            need[f] += max(need[second[f]], held + need[f + 1])
            at[f + 1] = held
    at[0] = 0
    for f in range(len(second)):
        if second[f]:
            at[second[f]] = at[f] + length[f]
            at[f + 1] += at[second[f]]
    return need[0]


@routine
def eliminate_fronts(
    first: int,
    stop: int,
    tree: Tree,
    fronts: Fronts,
    pivots: Pivots,
    work: Floats,
    at: Ints,
    weight: Floats,
) -> None:
    """Assemble each front from its edges or its children, and eliminate its pivots."""
    for f in range(stop - 1, first - 1, -1):
        front, size = work[at[f] :], fronts.size[f]
        ld = padded(size)
        for i in range(ld):
            clear(front[i * ld :], i + 1)
        for i in range(tree.edge_start[f], tree.edge_start[f + 1]):
            a, b = fronts.corners[2 * i], fronts.corners[2 * i + 1]
            front[max(a, b) * ld + min(a, b)] += weight[tree.edges[i]]
        for side in range(2 if tree.second[f] else 0):
            child = tree.second[f] if side else f + 1
            slot, child_ld = fronts.slot[fronts.start[child] :], padded(fronts.size[child])
            for i in range(fronts.kept[child]):
                a, row = slot[i], work[at[child] + i * child_ld :]
                for j in range(i + 1):
                    front[max(a, slot[j]) * ld + min(a, slot[j])] += row[j]
        factor = pivots.factor[pivots.factor_start[f] :]
        scale = pivots.scale[pivots.scale_start[f] :]
        eliminate(front, size, fronts.kept[f], fronts.border[f], factor, scale)


@routine
def selected_inversion(
    first: int,
    stop: int,
    tree: Tree,
    fronts: Fronts,
    pivots: Pivots,
    work: Floats,
    at: Ints,
    out: Floats,
) -> None:
    """Write the effective resistance across each edge to ``out`` (selected inversion)."""
    for f in range(first, stop):
        front, size, kept = work[at[f] :], fronts.size[f], fronts.kept[f]
        ld = padded(size)
        if f:  # The caller has prepared the root.
            clear(front, size * ld)
            parent, slot = tree.parent[f], fronts.slot[fronts.start[f] :]
            parent_ld = padded(fronts.size[parent])
            for i in range(kept):
                row, source = front[i * ld :], work[at[parent] + slot[i] * parent_ld :]
                for j in range(kept):
                    row[j] = source[slot[j]]
        factor = pivots.factor[pivots.factor_start[f] :]
        scale = pivots.scale[pivots.scale_start[f] :]
        extend_resistances(front, size, kept, fronts.border[f], factor, scale)
        for i in range(tree.edge_start[f], tree.edge_start[f + 1]):
            out[tree.edges[i]] = front[fronts.corners[2 * i] * ld + fronts.corners[2 * i + 1]]


@routine
def substitute_forward(
    first: int,
    stop: int,
    tree: Tree,
    fronts: Fronts,
    pivots: Pivots,
    work: Floats,
    at: Ints,
    values: Floats,
) -> None:
    """Apply the inverse of the factor to each row of ``values``, in place."""
    for f in range(stop - 1, first - 1, -1):
        size, kept, nodes = fronts.size[f], fronts.kept[f], fronts.nodes[fronts.start[f] :]
        ld = padded(size)
        factor = pivots.factor[pivots.factor_start[f] :]
        scale = pivots.scale[pivots.scale_start[f] :]
        for c in range(len(values)):
            local = work[at[f] + c * ld :]
            clear(local, ld)
            for side in range(2 if tree.second[f] else 0):
                child = tree.second[f] if side else f + 1
                source = work[at[child] + c * padded(fronts.size[child]) :]
                for i in range(fronts.kept[child]):
                    local[fronts.slot[fronts.start[child] + i]] += source[i]
            for k in range(size - 1, kept - 1, -1):
                values[c, nodes[k]] = value = (values[c, nodes[k]] + local[k]) * scale[k - kept]
                axpy(value, factor[(k - kept) * ld :], local, k)
            for k in range(0 if f else kept):
                values[c, nodes[k]] += local[k]


@routine
def substitute_backward(
    first: int,
    stop: int,
    tree: Tree,
    fronts: Fronts,
    pivots: Pivots,
    work: Floats,
    at: Ints,
    values: Floats,
) -> None:
    """Apply the inverse of the transposed factor to each row of ``values``, in place."""
    for f in range(first, stop):
        size, kept, nodes = fronts.size[f], fronts.kept[f], fronts.nodes[fronts.start[f] :]
        ld = padded(size)
        factor = pivots.factor[pivots.factor_start[f] :]
        scale = pivots.scale[pivots.scale_start[f] :]
        local = work[at[f] :]
        for c in range(len(values)):
            for k in range(size):
                local[k] = values[c, nodes[k]]
            for k in range(kept, size):
                inflow = dot(factor[(k - kept) * ld :], local, k)
                values[c, nodes[k]] = local[k] = (local[k] + inflow) * scale[k - kept]


@subroutine
def padded(size: int) -> int:
    """Round up to whole vectors."""
    return (size + LANES - 1) & -LANES


@subroutine
def clear(block: Floats, length: int) -> None:
    """Zero the start of a block."""
    for j in range(0, length, LANES):
        store(block, j, splat(0.0))


@subroutine
def dot(a: Floats, b: Floats, length: int) -> float:
    """Return the inner product of the first ``length`` entries."""
    partial = splat(0.0)
    for j in range(0, length, LANES):
        partial = fma(load(a, j), between(load(b, j), 0, length - j), partial)
    return total(partial)


@subroutine
def axpy(weight: float, row: Floats, out: Floats, length: int) -> None:
    """Add ``weight * row`` to ``out``."""
    for j in range(0, length, LANES):
        store(out, j, fma(splat(weight), load(row, j), load(out, j)))


@subroutine
def _add_row(out: Floats, a: Floats, step: int, b: Floats, ld: int, depth: int, width: int) -> None:
    """``out[j] += sum_k a[k * step] * b[k, j]`` for ``j < width``."""
    for j in range(0, width, LANES):
        even, odd = load(out, j), splat(0.0)
        for k in range(0, depth - 1, 2):
            even = fma(splat(a[k * step]), load(b, k * ld + j), even)
            odd = fma(splat(a[(k + 1) * step]), load(b, (k + 1) * ld + j), odd)
        if depth & 1:
            even = fma(splat(a[(depth - 1) * step]), load(b, (depth - 1) * ld + j), even)
        store(out, j, fma(splat(1.0), even, odd))


@subroutine
def _add_tile(
    out: Floats, a: Floats, down: int, step: int, b: Floats, ld: int, depth: int, width: int
) -> None:
    """``out[i, j] += sum_k a[i * down + k * step] * b[k, j]`` for ``i < _TILE, j < width``."""
    for j in range(0, width, LANES):
        c0, c1 = load(out, j), load(out, ld + j)
        c2, c3 = load(out, 2 * ld + j), load(out, 3 * ld + j)
        for k in range(depth):
            row = load(b, k * ld + j)
            c0 = fma(splat(a[k * step]), row, c0)
            c1 = fma(splat(a[k * step + down]), row, c1)
            c2 = fma(splat(a[k * step + 2 * down]), row, c2)
            c3 = fma(splat(a[k * step + 3 * down]), row, c3)
        store(out, j, c0)
        store(out, ld + j, c1)
        store(out, 2 * ld + j, c2)
        store(out, 3 * ld + j, c3)


@subroutine
def eliminate(
    front: Floats, size: int, kept: int, border: int, factor: Floats, scale: Floats
) -> None:
    """Eliminate the pivots from the edge weights in the lower triangle of ``front``.

    This is GTH elimination (Grassmann, Taksar and Heyman): each diagonal entry is taken as the sum
    of its row's weights, so nothing is subtracted, however widely the weights differ.
    """
    ld = padded(size)
    for stop in range(size, kept, -_PANEL):
        start = max(kept, stop - _PANEL)
        for k in range(stop - 1, start - 1, -1):
            row, later = front[k * ld :], factor[(k + 1 - kept) * ld :]
            _add_row(row, later[k:], ld, later, ld, stop - 1 - k, k)
            degree = splat(0.0)
            for j in range(0, k, LANES):
                degree = fma(splat(1.0), between(load(row, j), border - j, k - j), degree)
            scale[k - kept] = root = 1.0 / math.sqrt(total(degree))
            for j in range(0, ld, LANES):
                scaled = fma(splat(root), load(row, j), splat(0.0))
                store(factor, (k - kept) * ld + j, between(scaled, 0, k - j))
        panel = factor[(start - kept) * ld :]
        for i in range(0, start, _TILE):
            _add_tile(front[i * ld :], panel[i:], 1, ld, panel, ld, stop - start, i + _TILE)


@subroutine
def extend_resistances(
    front: Floats, size: int, kept: int, border: int, factor: Floats, scale: Floats
) -> None:
    """Extend the effective resistances ``R`` among the kept nodes to the whole front.

    With ``p = w / d`` for pivot ``k``: ``R[k, i] = 1 / d + (p R)[i] - p R p / 2``. Unlike
    entries of the inverse, resistances do not grow with the distance to the ground.
    """
    ld = padded(size)
    for start in range(kept, size, _PANEL):
        stop = min(size, start + _PANEL)
        tiled = start + ((stop - start) & -_TILE)
        known = start & -LANES
        for j in range(0, start, _PANEL):
            depth = min(_PANEL, start - j)
            for k in range(start, tiled, _TILE):
                weights = factor[(k - kept) * ld + j :]
                _add_tile(front[k * ld :], weights, ld, 1, front[j * ld :], ld, depth, known)
        for k in range(start, stop):
            row, weights, root = front[k * ld :], factor[(k - kept) * ld :], scale[k - kept]
            done = start if k < tiled else 0
            _add_row(row, weights[done:], 1, front[done * ld :], ld, k - done, known)
            _add_row(row[known:], weights, 1, front[known:], ld, k, k - known)
            shift = root * root * (1.0 - 0.5 * dot(weights, row, k))
            for j in range(0, k, LANES):
                shifts = between(splat(shift), border - j, LANES)
                store(row, j, between(fma(splat(root), load(row, j), shifts), 0, k - j))
            for j in range(k):
                front[j * ld + k] = row[j]
