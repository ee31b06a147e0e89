"""``C = U D^-1 U^T`` for a hat that spans few of the sorted inputs ``x``, and what follows from it.

``U`` is lower triangular, with the diagonal ``D``. Below that, column ``j`` ends before row
``reach[j]``. It is stored in whole vectors that start at multiples of ``LANES``, zero outside its
rows, so the vectors of all columns line up. Arrays along the inputs are padded to match.
"""

from typing import NamedTuple

from .dense import padded
from .jit import Floats, Ints, routine, subroutine
from .simd import LANES, between, fma, load, splat, store, total


class Band(NamedTuple):
    """Entry ``(i, j)`` of ``U`` is ``columns[base[j] + i]``, and ``inverse`` holds ``1 / D``."""

    x: Floats
    length: float
    scale: float
    reach: Ints
    base: Ints
    columns: Floats
    inverse: Floats


@routine
def find_windows(x: Floats, length: float, left: Ints, reach: Ints) -> None:
    """Count the inputs before each one's support, and those before its end."""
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


@routine
def factorize(band: Band, left: Ints, noise: Floats, multiples: Floats) -> None:
    """Fill the columns, each from the kernel's values and the columns before it."""
    x, length, scale, reach, base, columns, inverse = band
    for j in range(len(reach)):
        pivot = scale + noise[j]
        for k in range(left[j], j):
            multiples[j - k] = -columns[base[k] + j] * inverse[k]
            pivot += multiples[j - k] * columns[base[k] + j]
        inverse[j] = 1.0 / pivot
        for i in range(_first(j), reach[j], LANES):
            apart = fma(splat(1.0), load(x, i), splat(-x[j]))
            values = fma(splat(-scale / length), apart, splat(scale))
            for k in range(left[max(i, j)], j):
                values = fma(splat(multiples[j - k]), load(columns, base[k] + i), values)
            store(columns, base[j] + i, between(values, j + 1 - i, reach[j] - i))


@routine
def solve(band: Band, rows: Floats) -> None:
    """Overwrite each row ``v`` with ``C^-1 v``."""
    _, _, _, reach, base, columns, inverse = band
    for j in range(len(reach)):
        for c in range(len(rows)):
            v = rows[c]
            multiple = splat(-v[j] * inverse[j])
            for i in range(_first(j), reach[j], LANES):
                store(v, i, fma(multiple, load(columns, base[j] + i), load(v, i)))
    for j in range(len(reach) - 1, -1, -1):
        for c in range(len(rows)):
            v, known = rows[c], splat(0.0)
            for i in range(_first(j), reach[j], LANES):
                known = fma(load(columns, base[j] + i), load(v, i), known)
            v[j] = (v[j] - total(known)) * inverse[j]


@subroutine
def _invert_row(band: Band, j: int, stop: int, ring: Floats) -> float:
    """Add row and column ``j`` of ``Z = C^-1`` up to ``stop``, by Takahashi's recurrence.

    ``Z[i, k]`` is ``ring[i % size, k % size]``, for a power of two. Returns ``Z[j, j]``.
    """
    _, _, _, reach, base, columns, inverse = band
    wrap, diagonal = len(ring) - 1, splat(0.0)
    for i in range(_first(j), stop, LANES):
        values = splat(0.0)
        for k in range(reach[j] - 1, j, -1):
            values = fma(splat(columns[base[j] + k]), load(ring[k & wrap], i & wrap), values)
        values = between(fma(splat(-inverse[j]), values, splat(0.0)), j + 1 - i, stop - i)
        store(ring[j & wrap], i & wrap, values)
        if i < reach[j]:
            diagonal = fma(load(columns, base[j] + i), values, diagonal)
    for k in range(j + 1, stop):
        ring[k & wrap, j & wrap] = ring[j & wrap, k & wrap]
    ring[j & wrap, j & wrap] = (1.0 - total(diagonal)) * inverse[j]
    return ring[j & wrap, j & wrap]


@routine
def gradients(
    band: Band, weight: float, u: Floats, v: Floats, ring: Floats, by_noise: Floats, by_x: Floats
) -> tuple[float, float]:
    """Differentiate ``weight * logdet + sum_c u[c] C v[c]``; return the parts by length and scale.

    ``by_x`` is added to, unless it is empty. At a kink in the length the slope is from the left.
    """
    x, length, scale, reach = band.x, band.length, band.scale, band.reach
    trace, mass, moment = 0.0, splat(0.0), splat(0.0)
    for j in range(len(reach) - 1, -1, -1):
        by_noise[j] = weight * _invert_row(band, j, reach[j], ring)
        for c in range(len(u)):
            by_noise[j] += u[c, j] * v[c, j]
        trace += by_noise[j]
        for i in range(_first(j), reach[j], LANES):
            inverse = load(ring[j & (len(ring) - 1)], i & (len(ring) - 1))
            pairs = fma(splat(2 * weight), inverse, splat(0.0))
            for c in range(len(u)):
                pairs = fma(splat(u[c, j]), load(v[c], i), pairs)
                pairs = fma(splat(v[c, j]), load(u[c], i), pairs)
            pairs = between(pairs, j + 1 - i, reach[j] - i)
            mass = fma(splat(1.0), pairs, mass)
            moment = fma(pairs, fma(splat(1.0), load(x, i), splat(-x[j])), moment)
            if len(by_x):
                store(by_x, i, fma(splat(-scale / length), pairs, load(by_x, i)))
                by_x[j] += scale / length * total(pairs)
    apart = total(moment) / length
    return scale * apart / length, trace + total(mass) - apart


@routine
def variances(
    band: Band, twice: Ints, queries: Floats, ring: Floats, k: Floats, out: Floats
) -> None:
    """Write ``scale - k Z k`` for sorted queries. ``twice`` is the reach of two lengthscales."""
    x, length, scale = band.x, band.length, band.scale
    wrap = len(ring) - 1
    start = stop = len(twice)
    for q in range(len(queries) - 1, -1, -1):
        while start and queries[q] - x[start - 1] < length:
            start -= 1
            _invert_row(band, start, twice[start], ring)
        while stop > start and x[stop - 1] - queries[q] >= length:
            stop -= 1
        for j in range(start, stop):
            k[j & wrap] = 1.0 - abs(x[j] - queries[q]) / length
        explained = splat(0.0)
        for i in range(start & -LANES, stop, LANES):
            above, within = splat(0.0), splat(0.0)
            for j in range(start, i):
                above = fma(splat(k[j & wrap]), load(ring[j & wrap], i & wrap), above)
            for j in range(max(start, i), min(stop, i + LANES)):
                within = fma(splat(k[j & wrap]), load(ring[j & wrap], i & wrap), within)
            own = between(load(k, i & wrap), start - i, stop - i)
            explained = fma(own, fma(splat(2.0), above, within), explained)
        out[q] = scale * (1.0 - scale * total(explained))
