"""The band solver, for one short hat on the CPU, where planning a dissection would cost most."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._elimination.jit import Floats, aligned, each_member
from .._elimination.simd import LANES
from .._errors import require_memory
from . import band_routines
from .band_routines import Band, Ring, find_windows, lay_out
from .covariance import Covariance
from .factor import Factor, Gradients


class BandLimits(NamedTuple):
    """The widths beyond which a band is refused, and the least pivot as a share of the scale."""

    typical_width: float = math.inf
    widest: float = math.inf
    least_pivot: float = 0.0


class BandFactor(Factor):
    """A hat plus noise, for each member as a band of varying width."""

    name = "band"

    def __init__(self, bands: list[Band], widest: int) -> None:
        self._bands, self._widest, self.size = bands, widest, len(bands[0].reach)
        self.logdet = torch.stack([-torch.from_numpy(each.inverse).log().sum() for each in bands])

    @staticmethod
    def attempt(covariance: Covariance, limits: BandLimits) -> "BandFactor | None":
        """Factorise, unless a member is beyond the limits."""
        (hat,), noise = covariance.terms, covariance.noise
        assert noise is not None
        found = each_member(
            partial(_factorize, limits=limits),
            hat.x.contiguous().numpy(),
            hat.lengthscale.tolist(),
            hat.scale.tolist(),
            noise.contiguous().numpy(),
        )
        if None in found:
            return None
        return BandFactor([band for band, _ in found], max(widest for _, widest in found))

    def solve(self, rhs: Tensor) -> Tensor:
        rows = _pad(rhs.mT.numpy())
        each_member(band_routines.solve, self._bands, rows)
        return torch.from_numpy(rows[..., : self.size]).mT

    def gradients(
        self, logdet_weight: Tensor, left: Tensor, right: Tensor, needed: Collection[str]
    ) -> Gradients:
        members, n = len(self._bands), self.size
        by_noise = np.empty((members, n))
        by_x = np.zeros((members, n + LANES if "terms.0.x" in needed else 0))

        def differentiate(band: Band, weight: float, *arrays: Floats) -> tuple[float, float]:
            u, v, *out = arrays
            return band_routines.gradients(band, weight, u, v, _ring(n, self._widest), *out)

        rows = _pad(left.mT.numpy()), _pad(right.mT.numpy())
        sums = each_member(
            differentiate, self._bands, logdet_weight.tolist(), *rows, by_noise, by_x
        )
        by_lengthscale, by_scale = np.array(sums).T
        found = {
            "noise": by_noise,
            "terms.0.x": by_x[:, :n],
            "terms.0.lengthscale": by_lengthscale,
            "terms.0.scale": by_scale,
        }
        return {name: torch.from_numpy(found[name]) for name in needed}

    @property
    def can_invert_selectively(self) -> bool:
        return True

    def selected_variances(self, points: Covariance, term: int | None) -> Tensor:
        def invert(band: Band, queries: Floats, out: Floats) -> None:
            _, twice = find_windows(band.x[: self.size], 2.000001 * band.length)
            ring = _ring(self.size, 3 * self._widest)
            band_routines.variances(band, twice, queries, ring, np.zeros(ring.wrap), out)

        queries = points.terms[0].x.contiguous().numpy()
        out = np.empty(queries.shape)
        each_member(invert, self._bands, queries, out)
        return torch.from_numpy(out)


def _factorize(x: Floats, length: float, scale: float, noise: Floats, limits: BandLimits) -> Any:
    """Return a band and its widest column, or None."""
    left, reach = find_windows(x, length)
    base = np.empty(len(x), np.int64)
    size, widest, mean_square = lay_out(reach, base)
    if widest > limits.widest or mean_square > limits.typical_width**2:
        return None
    what = f"The banded factor of {len(x):,} observations"
    require_memory(8 * (size + 12 * len(x)), torch.device("cpu"), what, "Fit fewer at a time.")
    band = Band(_pad(x), length, scale, reach, base, aligned(size), np.empty(len(noise)))
    band_routines.factorize(band, left, noise, np.empty(widest))
    is_accurate = band.inverse.min() > 0 and band.inverse.max() * scale * limits.least_pivot < 1
    return (band, widest) if is_accurate else None


def _pad(rows: Floats) -> Floats:
    """Copy rows to whole vectors, ending in zeros."""
    n = rows.shape[-1]
    width = (n + LANES) & -LANES
    out = aligned(rows.size // n * width).reshape(*rows.shape[:-1], width)
    out[..., :n], out[..., n:] = rows, 0
    return out


def _ring(n: int, width: int) -> Ring:
    size = 1 << (width + 2 * LANES).bit_length()
    return Ring(_pad(np.zeros(size * (size + LANES))), np.empty(n, np.int32), size - 1)
