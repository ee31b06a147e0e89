"""``C = U D^-1 U^T`` for a matrix with a narrow envelope, and what follows from it.

``U`` is lower triangular, with the diagonal ``D``. Below that, column ``j`` ends before row
``reach[j]``. It is stored in whole vectors that start at multiples of ``LANES``, zero outside its
rows, so the vectors of all columns line up. Arrays along the inputs are padded to match.

The entries of ``C`` are those of a hat at the sorted inputs ``x``. If ``x`` is empty, they are
given instead, in the places of ``U`` and of its diagonal.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .._elimination.cpu_routines import padded
from .._elimination.jit import Floats, Ints, routine, subroutine
from .._elimination.simd import LANES, between, fma, load, pick, splat, store, total


class Band(NamedTuple):
    """Entry ``(i, j)`` of ``U`` is ``columns[base[j] + i]``, and ``inverse`` holds ``1 / D``."""

    x: Floats
    length: float
    scale: float
    reach: Ints
    base: Ints
    columns: Floats
    inverse: Floats


class Ring(NamedTuple):
    """The rows of ``Z = C^-1`` last found: ``Z[i, k]`` is ``values[start[i] + (k & wrap)]``."""

    values: Floats
    start: Ints
    wrap: int


def find_windows(x: Floats, length: float) -> Ints:
    """Count the inputs before each one's support, and those before its end, as two rows."""
    counts = np.empty((2, len(x)), np.int32)
    merge_events(x, length, *counts)
    return counts


@routine
def merge_events(x: Floats, length: float, left: Ints, reach: Ints) -> None:
    """Fill the two rows of ``find_windows``."""
    i = j = 0
    while j < len(x):
        left[j], reach[i] = i, j
        enters = x[j] - x[i] < length
        i, j = i + 1 - enters, j + enters
    for k in range(i, len(x)):
        reach[k] = len(x)


@routine
def lay_out(reach: Ints, base: Ints) -> tuple[int, int, float]:
    """Fill ``base``; return the entries in all, the widest column and the mean squared width."""
    size = widest = squares = 0
    for j in range(len(reach)):
        base[j] = size - _first(j)
        size += padded(reach[j]) - _first(j)
        widest, squares = max(widest, reach[j] - j), squares + min(reach[j] - j, 2**15) ** 2
    return size, widest, squares / len(reach)


@subroutine
def _first(j: int) -> int:
    return (j + 1) & -LANES


@subroutine
def _combine(
    weights: Floats, first: int, rows: Floats, base: Ints, i: int, start: int, stop: int
) -> Any:
    """Return ``sum_k weights[first + k] * rows[base[k] + i :][:LANES]`` over a range of ``k``."""
    even, odd = splat(0.0), splat(0.0)
    for k in range(start, stop - 1, 2):
        even = fma(splat(pick(weights, first + k)), load(rows, pick(base, k) + i), even)
        odd = fma(splat(pick(weights, first + k + 1)), load(rows, pick(base, k + 1) + i), odd)
    if stop > start and (stop - start) & 1:
        k = stop - 1
        even = fma(splat(pick(weights, first + k)), load(rows, pick(base, k) + i), even)
    return fma(splat(1.0), even, odd)


@routine
def factorize(band: Band, left: Ints, noise: Floats, multiples: Floats) -> None:
    """Fill the columns, each from the kernel's values and the columns before it."""
    x, length, scale, reach, base, columns, inverse = band
    for j in range(len(reach)):
        pivot, first = (scale if len(x) else columns[base[j] + j]) + noise[j], left[j]
        for k in range(j - first):
            entry = pick(columns, pick(base, first + k) + j)
            multiples[k] = -entry * pick(inverse, first + k)
            pivot += multiples[k] * entry
        inverse[j] = 1.0 / pivot
        for i in range(_first(j), reach[j], LANES):
            if len(x):
                apart = fma(splat(1.0), load(x, i), splat(-x[j]))
                entries = fma(splat(-scale / length), apart, splat(scale))
            else:
                entries = load(columns, base[j] + i)
            values = _combine(multiples, -first, columns, base, i, left[max(i, j)], j)
            values = fma(splat(1.0), entries, values)
            store(columns, base[j] + i, between(values, j + 1 - i, reach[j] - i))


@routine
def forward(band: Band, rows: Floats, start: int, stop: int) -> None:
    """Eliminate some columns from each row ``v``."""
    _, _, _, reach, base, columns, inverse = band
    for j in range(start, stop):
        for c in range(len(rows)):
            v = rows[c]
            multiple = splat(-v[j] * inverse[j])
            for i in range(_first(j), reach[j], LANES):
                store(v, i, fma(multiple, load(columns, base[j] + i), load(v, i)))


def solve(band: Band, rows: Floats, start: int) -> None:
    """Overwrite each row ``v`` with ``C^-1 v``; the columns before ``start`` are eliminated."""
    forward(band, rows, start, len(band.reach))
    _backward(band, rows)


@routine
def _backward(band: Band, rows: Floats) -> None:
    _, _, _, reach, base, columns, inverse = band
    for j in range(len(reach) - 1, -1, -1):
        for c in range(len(rows)):
            v, known = rows[c], splat(0.0)
            for i in range(_first(j), reach[j], LANES):
                known = fma(load(columns, base[j] + i), load(v, i), known)
            v[j] = (v[j] - total(known)) * inverse[j]


@routine
def correlate(band: Band, rows: Floats) -> None:
    """Overwrite each row ``z`` with ``U D^-1/2 z``, whose covariance is ``C`` if ``z`` is white."""
    _, _, _, reach, base, columns, inverse = band
    for c in range(len(rows)):
        v = rows[c]
        for j in range(len(reach) - 1, -1, -1):
            multiple = v[j] * math.sqrt(inverse[j])
            for i in range(_first(j), reach[j], LANES):
                store(v, i, fma(splat(multiple), load(columns, base[j] + i), load(v, i)))
            v[j] = multiple / inverse[j]


@subroutine
def _invert_row(band: Band, j: int, stop: int, ring: Ring) -> float:
    """Add row and column ``j`` up to ``stop`` by Takahashi's recurrence; return ``Z[j, j]``."""
    _, _, _, reach, base, columns, inverse = band
    z, start, wrap = ring
    start[j] = row = (j & wrap) * (wrap + 1 + LANES)  # The gap keeps a column out of one cache set.
    diagonal = splat(0.0)
    for i in range((stop - 1) & -LANES, _first(j) - 1, -LANES):  # The newest entries come last.
        values = _combine(columns, base[j], z, start, i & wrap, j + 1, reach[j])
        values = between(fma(splat(-inverse[j]), values, splat(0.0)), j + 1 - i, stop - i)
        store(z, row + (i & wrap), values)
        if i < reach[j]:
            diagonal = fma(load(columns, base[j] + i), values, diagonal)
    for k in range(j + 1, stop):
        z[np.uint64(pick(start, k) + (j & wrap))] = pick(z, row + (k & wrap))
    z[row + (j & wrap)] = value = (1.0 - total(diagonal)) * inverse[j]
    return value


@subroutine
def _diagonal_slope(band: Band, weight: float, u: Floats, v: Floats, ring: Ring, j: int) -> float:
    """Return the slope of ``weight * logdet + sum_c u[c] C v[c]`` by ``C[j, j]``; ``j`` falls."""
    slope = weight * _invert_row(band, j, band.reach[j], ring) if weight else 0.0
    for c in range(len(u)):
        slope += u[c, j] * v[c, j]
    return slope


@subroutine
def _pair_slopes(
    band: Band, weight: float, u: Floats, v: Floats, ring: Ring, j: int, i: int
) -> Any:
    """Then return the slopes by a vector of column ``j``, together with its mirror image."""
    inverse = load(ring.values, (ring.start[j] if weight else 0) + (i & ring.wrap))
    pairs = fma(splat(2 * weight), inverse, splat(0.0))
    for c in range(len(u)):
        pairs = fma(splat(u[c, j]), load(v[c], i), pairs)
        pairs = fma(splat(v[c, j]), load(u[c], i), pairs)
    return between(pairs, j + 1 - i, band.reach[j] - i)


@routine
def hat_gradients(
    band: Band, weight: float, u: Floats, v: Floats, ring: Ring, by_noise: Floats, by_x: Floats
) -> tuple[float, float]:
    """Differentiate ``weight * logdet + sum_c u[c] C v[c]``; return the parts by length and scale.

    ``by_x`` is added to, unless it is empty. At a kink in the length the slope is from the left.
    """
    x, length, scale, reach = band.x, band.length, band.scale, band.reach
    trace, mass, moment = 0.0, splat(0.0), splat(0.0)
    for j in range(len(reach) - 1, -1, -1):
        by_noise[j] = _diagonal_slope(band, weight, u, v, ring, j)
        trace += by_noise[j]
        for i in range(_first(j), reach[j], LANES):
            pairs = _pair_slopes(band, weight, u, v, ring, j, i)
            mass = fma(splat(1.0), pairs, mass)
            moment = fma(pairs, fma(splat(1.0), load(x, i), splat(-x[j])), moment)
            if len(by_x):
                store(by_x, i, fma(splat(-scale / length), pairs, load(by_x, i)))
                by_x[j] += scale / length * total(pairs)
    apart = total(moment) / length
    return scale * apart / length, trace + total(mass) - apart


@routine
def entry_gradients(
    band: Band, weight: float, u: Floats, v: Floats, ring: Ring, out: Floats
) -> None:
    """Write the slopes by the given entries into zeros that are laid out as they were."""
    for j in range(len(band.reach) - 1, -1, -1):
        diagonal = _diagonal_slope(band, weight, u, v, ring, j)
        for i in range(_first(j), band.reach[j], LANES):
            store(out, band.base[j] + i, _pair_slopes(band, weight, u, v, ring, j, i))
        out[band.base[j] + j] = diagonal


@subroutine
def _quadratic_form(k: Floats, base: int, ring: Ring, start: int, stop: int) -> float:
    """Return ``k Z k`` for a vector whose entries ``start <= i < stop`` are ``k[base + i]``."""
    z, rows, wrap = ring
    form = splat(0.0)
    for i in range(start & -LANES, stop, LANES):
        above = _combine(k, base, z, rows, i & wrap, start, i)
        within = _combine(k, base, z, rows, i & wrap, max(start, i), min(stop, i + LANES))
        own = between(load(k, base + i), start - i, stop - i)
        form = fma(own, fma(splat(2.0), above, within), form)
    return total(form)


@routine
def widen(band: Band, queries: Floats, wider: Ints) -> None:
    """Extend a reach, so that it holds the window of each sorted query and never falls."""
    x, length, n = band.x, band.length, len(wider)
    start = stop = 0
    for query in queries:
        while start < n and query - x[start] >= length:
            start += 1
        while stop < n and x[stop] - query < length:
            stop += 1
        if start < n:
            wider[start] = max(wider[start], stop)
    for j in range(1, n):
        wider[j] = max(wider[j], wider[j - 1])


@routine
def hat_variances(
    band: Band, wider: Ints, queries: Floats, ring: Ring, k: Floats, out: Floats
) -> None:
    """Write ``scale - k Z k`` for sorted queries. The inverse is found up to ``wider``."""
    x, length, scale = band.x, band.length, band.scale
    start = stop = len(wider)
    for q in range(len(queries) - 1, -1, -1):
        while start and queries[q] - x[start - 1] < length:
            start -= 1
            _invert_row(band, start, wider[start], ring)
        while stop > start and x[stop - 1] - queries[q] >= length:
            stop -= 1
        first = start & -LANES
        for j in range(stop - first):
            k[j] = 1.0 - abs(pick(x, first + j) - queries[q]) / length
        out[q] = scale * (1.0 - scale * _quadratic_form(k, -first, ring, start, stop))


@routine
def quadratic_forms(
    band: Band, wider: Ints, windows: Ints, k: Floats, base: Ints, ring: Ring, out: Floats
) -> None:
    """Write ``k Z k`` for given vectors, whose ``windows`` are sorted and within ``wider``."""
    row = len(wider)
    for q in range(len(out) - 1, -1, -1):
        start, stop = windows[0, q], windows[1, q]
        while row > start:
            row -= 1
            _invert_row(band, row, wider[row], ring)
        out[q] = _quadratic_form(k, base[q], ring, start, stop) if stop > start else 0.0
