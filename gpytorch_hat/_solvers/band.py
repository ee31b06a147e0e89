"""The band solver, for one short hat on the CPU, where planning a dissection would cost most."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._elimination.jit import Floats, Ints, aligned, each_member
from .._elimination.simd import LANES
from .._errors import require_memory
from . import band_routines
from .band_routines import Band, Ring, find_windows, lay_out
from .covariance import Covariance, Features
from .factor import Factor, Gradients
from .graph_variance import posterior_covariance


class BandLimits(NamedTuple):
    """The widths beyond which a band is refused, and the least pivot as a share of the scale."""

    typical_width: float = math.inf
    widest: float = math.inf
    least_pivot: float = 0.0


class HatBandFactor(Factor):
    """A hat plus noise, for each member as a band of varying width."""

    name = "band"

    def __init__(self, covariance: Covariance, bands: list[Band], widest: int) -> None:
        self._covariance = covariance
        self.bands, self._widest, self.size = bands, widest, len(bands[0].reach)
        self.logdet = torch.stack([-torch.from_numpy(each.inverse).log().sum() for each in bands])

    @staticmethod
    def attempt(covariance: Covariance, limits: BandLimits) -> "HatBandFactor | None":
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
        bands, widths = zip(*found, strict=True)
        return HatBandFactor(covariance, list(bands), max(widths))

    def solve(self, rhs: Tensor) -> Tensor:
        return solve_bands(self.bands, rhs)

    def gradients(
        self, logdet_weight: Tensor | None, left: Tensor, right: Tensor, needed: Collection[str]
    ) -> Gradients:
        members, n = len(self.bands), self.size
        by_noise = np.empty((members, n))
        by_x = np.zeros((members, n + LANES if "terms.0.x" in needed else 0))

        def differentiate(band: Band, weight: float, *arrays: Floats) -> tuple[float, float]:
            u, v, *out = arrays
            return band_routines.hat_gradients(band, weight, u, v, new_ring(n, self._widest), *out)

        rows = pad_rows(left.mT.numpy()), pad_rows(right.mT.numpy())
        sums = each_member(
            differentiate,
            self.bands,
            member_weights(logdet_weight, members),
            *rows,
            by_noise,
            by_x,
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
        return torch.stack(self.variances_at(points.terms[0].x.unbind()))

    def variances_at(self, queries: Sequence[Tensor]) -> list[Tensor]:
        """Return the variances at each member's sorted queries, however many those are."""

        def invert(band: Band, x: Tensor, wider: Ints) -> Tensor:
            asked, out = x.contiguous().numpy(), np.empty(len(x))
            band_routines.widen(band, asked, wider)
            ring = new_ring(self.size, int((wider - np.arange(self.size)).max()))
            band_routines.hat_variances(band, wider, asked, ring, np.zeros(ring.wrap), out)
            return torch.from_numpy(out)

        return each_member(invert, self.bands, queries, np.stack([b.reach for b in self.bands]))

    def selected_covariance(self, points: Covariance) -> Tensor:
        return hat_covariance(self._covariance, points)


def hat_covariance(observed: Covariance, points: Covariance) -> Tensor:
    """Return the points' posterior covariance under a lone hat, which the graph gives quickest."""
    observed, x = replace(observed, features=Features.none(observed.terms[0].x)), points.terms[0].x
    return posterior_covariance(observed, x, Features.none(x))


def member_weights(logdet_weight: Tensor | None, members: int) -> list[float]:
    """Return the weights as the compiled routines take them, which is zero for none."""
    return [0.0] * members if logdet_weight is None else logdet_weight.tolist()


def solve_bands(bands: list[Band], rhs: Tensor) -> Tensor:
    """Solve for ``(members, n, c)`` vectors."""
    rows = pad_rows(rhs.mT.numpy())
    each_member(band_routines.solve, bands, rows, [0] * len(bands))
    return torch.from_numpy(rows[..., : rhs.size(1)]).mT


def _factorize(x: Floats, length: float, scale: float, noise: Floats, limits: BandLimits) -> Any:
    """Return a band and its widest column, or None."""
    left, reach = find_windows(x, length)
    base = np.empty(len(x), np.int64)
    size, widest, mean_square = lay_out(reach, base)
    if widest > limits.widest or mean_square > limits.typical_width**2:
        return None
    what = f"The banded factor of {len(x):,} observations"
    require_memory(8 * (size + 12 * len(x)), torch.device("cpu"), what, "Fit fewer at a time.")
    band = Band(pad_rows(x), length, scale, reach, base, aligned(size), np.empty(len(noise)))
    band_routines.factorize(band, left, noise, np.empty(widest))
    is_accurate = band.inverse.min() > 0 and band.inverse.max() * scale * limits.least_pivot < 1
    return (band, widest) if is_accurate else None


def pad_rows(rows: Floats) -> Floats:
    """Copy rows to whole vectors, ending in zeros."""
    n = rows.shape[-1]
    width = (n + LANES) & -LANES
    out = aligned(rows.size // n * width).reshape(*rows.shape[:-1], width)
    out[..., :n], out[..., n:] = rows, 0
    return out


def new_ring(n: int, width: int) -> Ring:
    """Return room for the rows of the inverse, up to ``width`` from its diagonal."""
    size = 1 << (width + 2 * LANES).bit_length()
    return Ring(pad_rows(np.zeros(size * (size + LANES))), np.empty(n, np.int32), size - 1)
