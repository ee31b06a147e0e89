"""Dense work on one front of a graph Laplacian.

A front has ``size`` nodes. The first ``kept`` outlive it; the others, its pivots, are
eliminated from the last one down. Blocks are stored by rows, each ``padded(size)`` long.
Pivot ``k``, whose edges to the nodes before it have weights ``w`` and sum ``d``, leaves
``w / sqrt(d)`` in row ``k - kept`` of ``factor`` and ``1 / sqrt(d)`` in ``scale``.

The first ``passive`` nodes stand for columns that border the Laplacian. Their weights may
have either sign and do not count towards ``d``.
"""

import math

from .jit import Floats, subroutine
from .simd import LANES, between, fma, load, splat, store, total

_PANEL = 32  # Pivots handled between two matrix products.
_TILE = 4  # Rows of a product held in registers.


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
    front: Floats, size: int, kept: int, passive: int, factor: Floats, scale: Floats
) -> None:
    """Eliminate the pivots from the edge weights in the lower triangle of ``front``.

    Each diagonal entry is taken as the sum of its row's weights, so nothing is ever
    subtracted and the result is accurate however widely the weights differ.
    """
    ld = padded(size)
    for stop in range(size, kept, -_PANEL):
        start = max(kept, stop - _PANEL)
        for k in range(stop - 1, start - 1, -1):
            row, later = front[k * ld :], factor[(k + 1 - kept) * ld :]
            _add_row(row, later[k:], ld, later, ld, stop - 1 - k, k)
            degree = splat(0.0)
            for j in range(0, k, LANES):
                degree = fma(splat(1.0), between(load(row, j), passive - j, k - j), degree)
            scale[k - kept] = root = 1.0 / math.sqrt(total(degree))
            for j in range(0, ld, LANES):
                scaled = fma(splat(root), load(row, j), splat(0.0))
                store(factor, (k - kept) * ld + j, between(scaled, 0, k - j))
        panel = factor[(start - kept) * ld :]
        for i in range(0, start, _TILE):
            _add_tile(front[i * ld :], panel[i:], 1, ld, panel, ld, stop - start, i + _TILE)


@subroutine
def extend_resistances(
    front: Floats, size: int, kept: int, passive: int, factor: Floats, scale: Floats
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
                shifts = between(splat(shift), passive - j, LANES)
                store(row, j, between(fma(splat(root), load(row, j), shifts), 0, k - j))
            for j in range(k):
                front[j * ld + k] = row[j]
