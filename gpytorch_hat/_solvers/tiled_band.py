"""The band solver for any compact terms, whose entries are evaluated beforehand."""

from collections.abc import Collection, Iterable

import numpy as np
import torch
from torch import Tensor

from .._elimination.jit import Floats, Ints, aligned, each_member
from .._elimination.simd import LANES
from .._errors import require_memory
from . import band_routines
from .band import member_weights, new_ring, pad_rows, solve_bands
from .band_routines import Band, find_windows
from .covariance import Covariance
from .envelope import Terms, Windows
from .factor import Gradients, log_determinant
from .matern_routines import Shape, fill_entries, shapes, sum_slopes
from .tiled_factor import MEMORY_ADVICE, TiledFactor
from .tiles import Strips, TiledMatrix, Tiles, view_tiles


class TiledBandFactor(TiledFactor):
    """Any compact terms plus noise. torch evaluates the entries, in strips of eight columns."""

    name = "band"

    def __init__(self, covariance: Covariance, reach: Tensor, widest: int) -> None:
        super().__init__(covariance)
        n, self._widest, self._reach = self.size, widest, reach.int().numpy()
        first = np.arange(0, n, LANES)
        stop = np.minimum(first + LANES, n)
        self._strips = Strips((first, stop, LANES), (first, self._reach[stop - 1], n), reach.device)
        self._on_diagonal = torch.from_numpy(self._strips.base + np.arange(n))
        entries = self._entries()
        self.diagonal = entries[:, self._on_diagonal]

        left = np.bincount(self._reach, minlength=n)[:n].cumsum(dtype=np.int32)
        inverse = np.empty(self._noise.shape)
        self._bands = [
            Band(np.empty(0), 1.0, 1.0, self._reach, self._strips.base, *arrays)
            for arrays in zip(entries.numpy(), inverse, strict=True)
        ]

        def factorize(band: Band, noise: Floats) -> None:
            band_routines.factorize(band, left, noise, np.empty(widest))

        each_member(factorize, self._bands, self._noise.contiguous().numpy())
        self.pivots = 1 / torch.from_numpy(inverse)
        self.logdet = log_determinant(self.pivots, self.diagonal + self._noise)

    def _entries(self) -> Tensor:
        return _evaluate(TiledMatrix(self._terms, self._terms), self._strips, len(self._noise))

    def solve(self, rhs: Tensor) -> Tensor:
        return solve_bands(self._bands, rhs)

    def draw(self, count: int) -> Tensor:
        rows = pad_rows(self._noise.new_empty(len(self._bands), count, self.size).normal_().numpy())
        each_member(band_routines.correlate, self._bands, rows)
        return torch.from_numpy(rows[..., : self.size]).mT

    def _slopes(
        self, weight: Tensor | None, left: Tensor, right: Tensor
    ) -> tuple[Tensor, Iterable[tuple[Tiles, Tensor]]]:
        slopes = _new_entries(self._strips, len(self._bands)).zero_()
        self._write_slopes(weight, left, right, slopes)
        tiled = ((tiles, view_tiles(slopes[:, place], tiles)) for tiles, place in self._strips)
        return slopes[:, self._on_diagonal], tiled

    def _write_slopes(
        self, weight: Tensor | None, left: Tensor, right: Tensor, slopes: Tensor
    ) -> None:
        """Write the slopes by the entries in the envelope, and leave the rest of each strip."""

        def differentiate(band: Band, weight: float, u: Floats, v: Floats, out: Floats) -> None:
            band_routines.entry_gradients(
                band, weight, u, v, new_ring(self.size, self._widest), out
            )

        rows = pad_rows(left.mT.numpy()), pad_rows(right.mT.numpy())
        weights = member_weights(weight, len(left))
        each_member(differentiate, self._bands, weights, *rows, slopes.numpy())

    def _explained(self, points: Terms, rows: Terms, found: Windows) -> Tensor:
        strips = Strips.covering(found, self.size)
        values = _evaluate(TiledMatrix(points, rows), strips, len(self._bands))

        def invert(band: Band, windows: Ints, k: Floats, out: Floats) -> None:
            start, stop = windows
            wider = self._reach.copy()
            np.maximum.at(wider, start.clip(max=self.size - 1), stop)
            wider = np.maximum.accumulate(wider)
            ring = new_ring(self.size, int((wider - np.arange(self.size)).max()))
            band_routines.quadratic_forms(band, wider, windows, k, strips.base, ring, out)

        out = np.empty(found.start.shape)
        each_member(invert, self._bands, torch.stack(found, 1).int().numpy(), values.numpy(), out)
        return torch.from_numpy(out)


class MaternBandFactor(TiledBandFactor):
    """One term that has a ``formula``, whose entries compiled code evaluates."""

    def _entries(self) -> Tensor:
        (term,), base = self._terms, self._strips.base
        self._shapes, self._x = shapes(term), pad_rows(term.inputs[..., 0].numpy())
        self._own = [
            find_windows(x[: self.size], shape.length)[1]
            for x, shape in zip(self._x, self._shapes, strict=True)
        ]

        def fill(shape: Shape, x: Floats, own: Ints, out: Floats) -> None:
            fill_entries(shape, x, own, self._reach, base, out)

        entries = _new_entries(self._strips, len(self._noise))
        each_member(fill, self._shapes, self._x, self._own, entries.numpy())
        return entries

    def gradients(
        self, logdet_weight: Tensor | None, left: Tensor, right: Tensor, needed: Collection[str]
    ) -> Gradients:
        if "terms.0.inputs" in needed:
            return super().gradients(logdet_weight, left, right, needed)
        (term,), slopes = self._terms, _new_entries(self._strips, len(self._bands))
        self._write_slopes(logdet_weight, left, right, slopes)
        assert term.formula is not None
        bases = [self._strips.base] * len(slopes)
        sums = each_member(sum_slopes, self._shapes, self._x, self._own, bases, slopes.numpy())
        by_logs = slopes.new_tensor(sums).unsqueeze(1)
        by_lengths = by_logs[..., :2] if term.formula.hat == 0 else by_logs[..., :2].flip(-1)
        return {
            "noise": slopes[:, self._on_diagonal],
            "terms.0.parameter": by_lengths / term.parameter,
            "terms.0.scale": by_logs[..., 2:] / term.scale,
        }


def _new_entries(strips: Strips, members: int) -> Tensor:
    what = f"A band of {members * strips.size:,} entries"
    require_memory(8 * members * strips.size, torch.device("cpu"), what, MEMORY_ADVICE)
    return torch.from_numpy(aligned(members * strips.size).reshape(members, -1))


def _evaluate(matrix: TiledMatrix, strips: Strips, members: int) -> Tensor:
    entries = _new_entries(strips, members)
    for tiles, place in strips:
        matrix.values(tiles, view_tiles(entries[:, place], tiles))
    return entries
