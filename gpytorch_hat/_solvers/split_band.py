"""One long band, eliminated from both ends at once (a twisted factorisation).

The two halves overlap in a *middle* that is two lengthscales wide. They are solved as a batch,
the second one mirrored. Each then takes on the middle's true Schur complement, which makes its
part of the inverse exact. Any sum over the matrix is that of the halves, less that of the middle.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .._elimination.jit import each_member
from . import band_routines
from .band import BandLimits, HatBandFactor, hat_covariance, pad_rows
from .band_routines import Band
from .covariance import Covariance
from .factor import Factor, Gradients

_WIDEST_MIDDLE = 400  # Rows to either side of the centre.


class SplitBandFactor(Factor):
    """A hat plus noise, for one member."""

    name = "band"

    def __init__(
        self, covariance: Covariance, halves: HatBandFactor, middle: HatBandFactor
    ) -> None:
        self._covariance, self._halves, self._middle = covariance, halves, middle
        self.size, self._cut = 2 * halves.size - middle.size, halves.size - middle.size
        (first, second), (shared,) = halves.bands, middle.bands
        schur = [_last_block(band, middle.size) for band in (first, second, shared)]
        whole = schur[0] + schur[1].flip(0, 1) - schur[2]
        own = [_set_last_block(first, whole), _set_last_block(second, whole.flip(0, 1))]
        self.logdet = halves.logdet.sum(0, keepdim=True) + sum(own) - middle.logdet
        self.logdet -= _set_last_block(shared, whole)

    @staticmethod
    def attempt(covariance: Covariance, limits: BandLimits) -> Factor | None:
        """Factorise within the limits; as one band, if the centre is too dense to split."""
        (hat,), noise = covariance.terms, covariance.noise
        assert noise is not None
        x, half = hat.x[0], hat.x.size(1) // 2
        apart = x[-half:][:_WIDEST_MIDDLE] - x[:half][-_WIDEST_MIDDLE:].flip(0)
        reach = max(int((apart <= 2.000001 * hat.lengthscale).sum()), 1)
        # No pivot is less than the noise, so the middle's need no check.
        if reach >= len(apart) or not noise.min() > limits.least_pivot * hat.scale:
            return HatBandFactor.attempt(covariance, limits)
        cut, both = half - reach, _halve(hat.x, half - reach)
        both[1].neg_()
        pair = replace(
            hat, x=both, lengthscale=hat.lengthscale.expand(2), scale=hat.scale.expand(2)
        )
        halves = HatBandFactor.attempt(Covariance((pair,), None, _halve(noise, cut)), limits)
        shared = Covariance((replace(hat, x=hat.x[:, cut:-cut]),), None, noise[:, cut:-cut])
        middle = halves and HatBandFactor.attempt(shared, BandLimits())
        return SplitBandFactor(covariance, halves, middle) if halves and middle else None

    def solve(self, rhs: Tensor) -> Tensor:
        bands, cut, stop = self._halves.bands, self._cut, self._halves.size
        rows = pad_rows(_halve(rhs, cut).mT.numpy())
        each_member(lambda band, own: band_routines.forward(band, own, 0, cut), bands, rows)
        first, second = rows[..., cut:stop]
        first += second[:, ::-1] - rhs[0, cut:stop].mT.numpy()
        second[:] = first[:, ::-1]
        each_member(lambda band, own: band_routines.solve(band, own, cut), bands, rows)
        return self._join(torch.from_numpy(rows[..., :stop]).mT)

    def gradients(
        self, logdet_weight: Tensor | None, left: Tensor, right: Tensor, needed: Collection[str]
    ) -> Gradients:
        cut, weights = self._cut, None if logdet_weight is None else logdet_weight.expand(2)
        halves = self._halves.gradients(weights, _halve(left, cut), _halve(right, cut), needed)
        middle = self._middle.gradients(
            logdet_weight, left[:, cut:-cut], right[:, cut:-cut], needed
        )
        found = {}
        for name, both in halves.items():
            if not self._covariance.is_by_row(name):
                found[name] = both.sum(0, keepdim=True) - middle[name]
                continue
            if name == "terms.0.x":
                both[1].neg_()
            both[0, cut:] += both[1, cut:].flip(0) - middle[name][0]
            found[name] = self._join(both)
        return found

    @property
    def can_invert_selectively(self) -> bool:
        return True

    def selected_variances(self, points: Covariance, term: int | None) -> Tensor:
        """A query's support lies wholly within one half or the other."""
        (hat,), x = self._covariance.terms, points.terms[0].x[0]
        count = int((x < hat.x[0, self._cut - 1] + 1.0000005 * hat.lengthscale).sum())
        first, second = self._halves.variances_at([x[:count], -x[count:].flip(0)])
        return torch.cat([first, second.flip(0)]).unsqueeze(0)

    def selected_covariance(self, points: Covariance) -> Tensor:
        return hat_covariance(self._covariance, points)

    def _join(self, both: Tensor) -> Tensor:
        """Undo ``_halve``, with the middle from the first half."""
        return torch.cat([both[0], both[1, : self._cut].flip(0)]).unsqueeze(0)


def _halve(values: Tensor, cut: int) -> Tensor:
    """Turn ``(1, n, ...)`` values into two members, each without the other's ``cut`` own rows."""
    return torch.stack([values[0, :-cut], values[0, cut:].flip(0)])


def _last_entries(band: Band, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Mark the last rows' entries below the diagonal and in the envelope; give their places."""
    rows = np.arange(len(band.reach) - size, len(band.reach))
    is_stored = (rows[:, None] > rows) & (rows[:, None] < band.reach[rows])
    return is_stored, (rows[:, None] + band.base[rows])[is_stored]


def _last_block(band: Band, size: int) -> Tensor:
    """Return the Schur complement on the last rows."""
    (is_stored, places), inverse = _last_entries(band, size), band.inverse[-size:]
    lower = np.diag(1 / inverse)
    lower[is_stored] = band.columns[places]
    return torch.from_numpy(lower * inverse) @ torch.from_numpy(lower).T


def _set_last_block(band: Band, schur: Tensor) -> float:
    """Factorise another such complement in its place; return what the log determinant gains."""
    size, lower = len(schur), torch.linalg.cholesky_ex(schur)[0].numpy()
    (is_stored, places), pivots = _last_entries(band, size), lower.diagonal() ** 2
    gain = np.log(pivots * band.inverse[-size:]).sum()
    band.columns[places], band.inverse[-size:] = (lower * lower.diagonal())[is_stored], 1 / pivots
    return float(gain)
