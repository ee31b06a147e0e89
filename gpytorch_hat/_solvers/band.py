"""The solver for one short hat on the CPU, where planning a dissection would cost the most."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._compiled import band
from .._compiled.jit import Floats, aligned, in_threads
from .._compiled.simd import LANES
from .._linalg import host
from .._memory import require_memory
from .structure import Features, Structure

_TYPICAL_WIDTH, _WIDEST = 36, 500  # Inputs in a lengthscale: their root mean square and maximum.
_LEAST_PIVOT = 1e-5  # As a share of the outputscale. The graph's pivots lose no digits; these do.


class BandSolver:
    """A hat plus noise, as bands. The methods are those of ``GraphSolver``."""

    can_sweep = True

    def __init__(self, bands: list[band.Band], widest: int) -> None:
        self._bands, self._widest = bands, widest
        self.logdet = torch.stack([-torch.from_numpy(b.inverse).log().sum() for b in bands])

    @staticmethod
    def attempt(structure: Structure, noise: Tensor) -> "BandSolver | None":
        """Factorise, if bands are the quicker way and an accurate one."""
        kinds = [term.kind for term in structure.terms]
        if kinds != ["hat"] or structure.features.rank or not host.holds(noise):
            return None
        _, x, lengths, scales = structure.terms[0]
        arguments = (
            x.contiguous().numpy(),
            lengths.tolist(),
            scales.tolist(),
            noise.contiguous().numpy(),
        )
        found = _each(_factorize, *arguments)
        if None in found:
            return None
        return BandSolver([member for member, _ in found], max(widest for _, widest in found))

    def solve(self, rhs: Tensor) -> Tensor:
        rows = _pad(rhs.numpy())
        _each(band.solve, self._bands, rows)
        return torch.from_numpy(rows[..., : rhs.size(-1)])

    def gradients(
        self, logdet_weight: Tensor, left: Tensor, right: Tensor, needed: Sequence[bool]
    ) -> list[Tensor | None]:
        members, _, n = left.shape
        by_noise, by_x = np.empty((members, n)), np.zeros((members, (n + LANES) * needed[3]))

        def differentiate(member: band.Band, weight: float, *arrays: Floats) -> tuple[float, float]:
            u, v, *out = arrays
            return band.gradients(member, weight, u, v, _ring(n, self._widest), *out)

        rows = _pad(left.numpy()), _pad(right.numpy())
        fields = _each(differentiate, self._bands, logdet_weight.tolist(), *rows, by_noise, by_x)
        found = [torch.from_numpy(array) for array in (by_noise, by_x[:, :n], *np.array(fields).T)]
        return [found[0], None, None, found[1] if needed[3] else None, *found[2:]]

    def variances(self, queries: Tensor, features: Features, term: int | None) -> Tensor:
        def sweep(member: band.Band, points: Floats, out: Floats) -> None:
            _, twice = band.find_windows(member.x[: len(member.reach)], 2.000001 * member.length)
            ring = _ring(len(twice), 3 * self._widest)
            band.variances(member, twice, points, ring, np.zeros(ring.wrap), out)

        out = np.empty(queries.shape)
        _each(sweep, self._bands, queries.contiguous().numpy(), out)
        return torch.from_numpy(out)


def _factorize(x: Floats, length: float, scale: float, noise: Floats) -> Any:
    """Return a band and its widest column, or None."""
    left, reach = band.find_windows(x, length)
    base = np.empty(len(x), np.int64)
    size, widest, mean_square = band.lay_out(reach, base)
    if widest > _WIDEST or mean_square > _TYPICAL_WIDTH**2:
        return None
    what = f"The banded factor of {len(x):,} observations"
    require_memory(8 * (size + 12 * len(x)), torch.device("cpu"), what, "Fit fewer at a time.")
    member = band.Band(_pad(x), length, scale, reach, base, aligned(size), np.empty(len(noise)))
    band.factorize(member, left, noise, np.empty(widest))
    is_accurate = member.inverse.min() > 0 and member.inverse.max() * scale * _LEAST_PIVOT < 1
    return (member, widest) if is_accurate else None


def _each(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    return in_threads(function, torch.get_num_threads(), *arguments)


def _pad(rows: Floats) -> Floats:
    """Copy rows to whole vectors, ending in zeros."""
    n = rows.shape[-1]
    width = (n + LANES) & -LANES
    out = aligned(rows.size // n * width).reshape(*rows.shape[:-1], width)
    out[..., :n], out[..., n:] = rows, 0
    return out


def _ring(n: int, width: int) -> band.Ring:
    size = 1 << (width + 2 * LANES).bit_length()
    return band.Ring(_pad(np.zeros(size * (size + LANES))), np.empty(n, np.int32), size - 1)
