"""The entries of a band, and their gradients, for a hat times a Matern kernel in one column.

torch makes some forty passes over each entry to do this, which is most of a training step.
"""

import math
from typing import Any, NamedTuple

from .._elimination.jit import Floats, Ints, routine, subroutine
from .._elimination.simd import LANES, between, decay, fma, load, splat, store, total
from .covariance import CompactTerm

# For each order, the polynomial `1 + linear r + quadratic r^2` that multiplies `exp(-r)`.
_POLYNOMIALS = {0.5: (0.0, 0.0), 1.5: (1.0, 0.0), 2.5: (1.0, 1 / 3), math.inf: (0.0, 0.0)}


class Shape(NamedTuple):
    """One member's kernel. ``r`` is ``rate`` times the distance, or its square if ``is_rbf``."""

    length: float
    scale: float
    rate: float
    linear: float
    quadratic: float
    is_rbf: bool


def shapes(term: CompactTerm) -> list[Shape]:
    """Read each member's kernel from a term that has a ``formula``."""
    assert term.formula is not None
    nu, hat, matern = term.formula
    found = []
    for lengths, scale in zip(
        term.parameter[:, 0].tolist(), term.scale.flatten().tolist(), strict=True
    ):
        rate = 0.5 / lengths[matern] ** 2 if nu == math.inf else math.sqrt(2 * nu) / lengths[matern]
        found.append(Shape(lengths[hat], scale, rate, *_POLYNOMIALS[nu], nu == math.inf))
    return found


@subroutine
def _times(a: Any, b: Any) -> Any:
    return fma(a, b, splat(0.0))


@subroutine
def _parts(shape: Shape, x: Floats, j: int, i: int, stop: int) -> Any:
    """Return, for rows from ``i`` in column ``j``: the hat, ``r``, ``exp(-r)`` and the polynomial.

    ``exp(-r)`` is zero in the rows that are not below ``j`` and inside its support.
    """
    apart = between(fma(splat(1.0), load(x, i), splat(-x[j])), j + 1 - i, stop - i)
    hat = fma(splat(-1.0 / shape.length), apart, splat(1.0))
    r = _times(splat(shape.rate), _times(apart, apart) if shape.is_rbf else apart)
    polynomial = fma(fma(splat(shape.quadratic), r, splat(shape.linear)), r, splat(1.0))
    return hat, r, between(decay(r), j + 1 - i, stop - i), polynomial


@routine
def fill_entries(shape: Shape, x: Floats, own: Ints, reach: Ints, base: Ints, out: Floats) -> None:
    """Write the entries within ``reach``. The support of row ``j`` ends at ``own[j]``."""
    for j in range(len(reach)):
        for i in range((j + 1) & -LANES, reach[j], LANES):
            hat, _, falling, polynomial = _parts(shape, x, j, i, own[j])
            store(
                out,
                base[j] + i,
                _times(_times(splat(shape.scale), hat), _times(falling, polynomial)),
            )
        out[base[j] + j] = shape.scale


@routine
def sum_slopes(
    shape: Shape, x: Floats, own: Ints, base: Ints, slopes: Floats
) -> tuple[float, float, float]:
    """Return the gradients by the logarithms of both lengthscales and of the scale."""
    trace, by_scale, by_matern, unweighted = 0.0, splat(0.0), splat(0.0), splat(0.0)
    for j in range(len(own)):
        trace += slopes[base[j] + j]
        for i in range((j + 1) & -LANES, own[j], LANES):
            hat, r, falling, polynomial = _parts(shape, x, j, i, own[j])
            weight = _times(load(slopes, base[j] + i), falling)
            derivative = fma(splat(2 * shape.quadratic), r, splat(shape.linear))
            steepness = _times(r, fma(splat(-1.0), derivative, polynomial))
            unweighted = fma(weight, polynomial, unweighted)
            by_scale = fma(_times(weight, hat), polynomial, by_scale)
            by_matern = fma(_times(weight, hat), steepness, by_matern)
    return (
        shape.scale * (total(unweighted) - total(by_scale)),
        shape.scale * total(by_matern) * (2 if shape.is_rbf else 1),
        shape.scale * (trace + total(by_scale)),
    )
