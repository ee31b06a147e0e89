"""The semiseparable solver: Cholesky factorisation of a sum of fading features, in plain torch.

Below the diagonal an entry is ``u_i^T exp(-rates (x_i - x_j)) v_j``, with ``v = P u``. So all that
the earlier rows explain is one matrix of the features' rank, as in a Kalman filter, and so is all
that the later rows add, as in its smoother. A pass costs the rank's square for each row.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._errors import FEWER_KNOTS, require_memory
from .._tensors import block_size, solve_lower, solve_upper
from .covariance import Covariance, FadingTerm
from .factor import Factor, Gradients, log_determinant
from .stretches import Stretch, cut_stretches, fade, share_out

_BLOCK_ROWS = 96, 192  # The least and the most; between them, a third of the rank.


class _Block(NamedTuple):
    """A stretch's rows, given all the earlier ones."""

    stretch: Stretch
    kept: Tensor  # The share of each feature that outlasts the stretch.
    loads: Tensor  # `u`, faded since the stretch's start.
    lower: Tensor  # The Cholesky factor of the rows' covariance.
    gains: Tensor  # `lower^-1` times their covariance with the features at the stretch's stop.


class _Points(NamedTuple):
    """Queries in one block, given all the earlier rows and that block's."""

    loads: Tensor
    known: Tensor  # `loads` times what the earlier rows explain.
    ahead: Tensor  # Their covariance with the features at the block's stop.
    whitened: Tensor  # `lower^-1` times their covariance with those rows.
    variances: Tensor


class _Series:
    """The factor of one series, whose rows are sorted."""

    def __init__(self, terms: Sequence[FadingTerm], noise: Tensor) -> None:
        self.terms, self.x = terms, terms[0].x
        self.rates = torch.cat([term.rates for term in terms])
        self.ranks, rank = [term.rank for term in terms], len(self.rates)
        self.blocks: list[_Block] = []
        self._inverse_diagonal: Tensor | None = None  # Any whole pass backwards leaves it.
        height = int(np.clip(rank // 3, *_BLOCK_ROWS))
        # Blocks that were kept between large temporaries would fragment the heap.
        storage = [noise.new_empty(len(noise), width) for width in (rank, height, rank)]
        self._explained, pivots, diagonal = noise.new_zeros(rank, rank), *noise.repeat(2, 1)
        for stretch in cut_stretches(self.x, self.rates, height):
            if self.blocks:
                _explain(self._explained, self.blocks[-1])
            rows, kept = stretch.rows, torch.exp((stretch.start - stretch.stop) * self.rates)
            u, v = _generators([term.take(rows) for term in terms])
            diagonal[rows] += (u * v).sum(-1)
            loads, _, ahead = self._condition(self.x[rows], u, v, stretch, self._explained)
            matrix = (loads / kept) @ ahead.mT
            matrix.diagonal().add_(noise[rows])
            lower, failed = torch.linalg.cholesky_ex(matrix)  # It reads the lower half alone.
            pivots[rows] = lower.diagonal().square().masked_fill(failed.bool(), torch.nan)
            parts = zip(storage, (loads, lower, solve_lower(lower, ahead)), strict=True)
            stored = (store[rows, : part.size(1)].copy_(part) for store, part in parts)
            self.blocks.append(_Block(stretch, kept, *stored))
        self.logdet = log_determinant(pivots, diagonal)

    def _condition(
        self, x: Tensor, u: Tensor, v: Tensor, stretch: Stretch, explained: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return points' loads, what the past explains of them, and their covariance ahead."""
        loads = fade(x - stretch.start, self.rates).mul_(u)
        known, kept = loads @ explained, torch.exp((stretch.start - stretch.stop) * self.rates)
        ahead = fade(stretch.stop - x, self.rates).mul_(v).addcmul_(known, kept, value=-1)
        return loads, known, ahead

    def solve(self, rhs: Tensor) -> Tensor:
        out, carried = torch.empty_like(rhs), rhs.new_zeros(len(self.rates), rhs.size(-1))
        for (rows, *_), kept, loads, lower, gains in self.blocks:
            out[rows] = solve_lower(lower, rhs[rows] - loads @ carried)
            carried = torch.addmm(kept[:, None] * carried, gains.mT, out[rows])
        carried = torch.zeros_like(carried)
        for (rows, *_), kept, loads, lower, gains in reversed(self.blocks):
            out[rows] = solve_upper(lower, out[rows] - gains @ carried)
            carried = torch.addmm(kept[:, None] * carried, loads.mT, out[rows])
        return out

    def draw(self, count: int) -> Tensor:
        out = self.x.new_empty(len(self.x), count).normal_()
        carried = out.new_zeros(len(self.rates), count)
        for (rows, *_), kept, loads, lower, gains in self.blocks:
            values = lower @ out[rows] + loads @ carried
            carried = torch.addmm(kept[:, None] * carried, gains.mT, out[rows])
            out[rows] = values
        return out

    def _smooth(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield, from the last block, what the later rows add, and two gradients of ``logdet``.

        Those are by the block's diagonal entries, and by its covariance ahead.
        """
        later, diagonal = torch.zeros_like(self._explained), torch.empty_like(self.x)
        for (rows, *_), kept, loads, lower, gains in reversed(self.blocks):
            root = solve_lower(lower, torch.eye(len(lower), dtype=lower.dtype, device=kept.device))
            weights = root.mT @ gains
            spread = weights @ later
            inverse = torch.addmm(root.mT @ root, spread, weights.mT)
            slope = torch.addmm(spread, _folded(inverse), loads / kept, beta=-2)
            diagonal[rows] = inverse.diagonal()
            if not rows.start:
                self._inverse_diagonal = diagonal
            yield later, diagonal[rows], slope
            later.mul_(kept).mul_(kept[:, None]).addmm_(loads.mT, slope * kept)
            later = (later + later.mT).div_(2)

    def inverse_diagonal(self) -> Tensor:
        smoother = self._smooth()
        while self._inverse_diagonal is None:
            next(smoother)
        return self._inverse_diagonal

    def gradients(self, weight: Tensor | None, left: Tensor, right: Tensor) -> list[Tensor]:
        """Return the gradients by the noise, and by each term's covariance."""
        by_noise = (left * right).sum(-1)
        by_terms = [torch.zeros_like(term.covariance) for term in self.terms]
        ones, others = torch.cat([left, right], -1), torch.cat([right, left], -1)
        carried, smoother = left.new_zeros(len(self.rates), ones.size(-1)), self._smooth()
        for (rows, _, stop), kept, loads, _, _ in reversed(self.blocks):
            pairs = _folded(ones[rows] @ others[rows].mT) / 2
            slope = torch.addmm(others[rows] @ carried.mT, pairs, loads / kept)
            carried = torch.addmm(kept[:, None] * carried, loads.mT, ones[rows])
            if weight is not None:
                _, diagonal, of_logdet = next(smoother)
                by_noise[rows] += weight * diagonal
                slope.addcmul_(of_logdet, weight)
            slopes = slope.mul_(fade(stop - self.x[rows], self.rates)).split(self.ranks, -1)
            for term, total, by_v in zip(self.terms, by_terms, slopes, strict=True):
                total.addmm_(term.take(rows).dense().mT, by_v)
        return [by_noise, *by_terms]

    def _meet(self, x: Tensor, u: Tensor, v: Tensor) -> Iterator[tuple[slice, _Points | None]]:
        """Yield each block's share of some sorted points."""
        shares = share_out(x, [block.stretch for block in self.blocks])
        is_forecast = shares[-1].start == 0
        explained = self._explained if is_forecast else torch.zeros_like(self._explained)
        for block, share in zip(self.blocks, shares, strict=True):
            points = None
            if share.start < share.stop:
                points = self._points(x[share], u[share], v[share], block, explained)
            yield share, points
            if not is_forecast and share.stop < len(x):
                _explain(explained, block)

    def _points(self, x: Tensor, u: Tensor, v: Tensor, block: _Block, explained: Tensor) -> _Points:
        loads, known, before = self._condition(x, u, v, block.stretch, explained)
        cross = torch.where(
            self.x[block.stretch.rows, None] >= x,
            (block.loads / block.kept) @ before.mT,
            block.lower @ (block.gains @ (loads / block.kept).mT),
        )
        whitened = solve_lower(block.lower, cross)
        variances = (u * v - loads * known).sum(-1) - whitened.square().sum(0)
        return _Points(loads, known, before - whitened.mT @ block.gains, whitened, variances)

    def variances(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        out, ahead = torch.empty_like(x), {}
        for k, (share, points) in enumerate(self._meet(x, u, v)):
            if points:
                out[share], ahead[k] = points.variances, (share, points.ahead)
        blocks = range(len(self.blocks) - 1, min(ahead) - 1, -1)
        for k, (later, _, _) in zip(blocks, self._smooth(), strict=False):
            if k in ahead:
                share, after = ahead[k]
                out[share] -= ((after @ later) * after).sum(-1)
        return out

    def covariance(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """Return the points' posterior covariance, by carrying them through the later blocks."""
        out, ahead = x.new_zeros(len(x), len(x)), u[:0]
        for block, (share, points) in zip(self.blocks, self._meet(x, u, v), strict=True):
            whitened = solve_lower(block.lower, block.loads @ ahead.mT)
            if points:
                out[share, : share.start] = points.loads @ ahead.mT
                out[share, share] = self._prior(x[share], u[share], v[share])
                out[share, share] -= points.known @ points.loads.mT
            ahead = ahead * block.kept - whitened.mT @ block.gains
            if points:
                whitened = torch.cat([whitened, points.whitened], -1)
                ahead = torch.cat([ahead, points.ahead])
            out[: share.stop, : share.stop].addmm_(whitened.mT, whitened, alpha=-1)
        return out.tril() + out.tril(-1).mT

    def _prior(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        total, lags = x.new_zeros(len(x), len(x)), (x.unsqueeze(-1) - x).abs()
        for rate in self.rates.unique():
            chosen = self.rates == rate
            total.addcmul_(u[:, chosen] @ v[:, chosen].mT, torch.exp(-rate * lags))
        return total


class SemiseparableFactor(Factor):
    """Takes fading terms of one column, and features, which are those that do not fade."""

    name = "semiseparable"

    def __init__(self, covariance: Covariance) -> None:
        assert covariance.noise is not None
        members, self.size = covariance.noise.shape
        self._names = [f"terms.{k}.covariance" for k in range(len(covariance.terms))]
        self._names += ["features.covariance"] * bool(covariance.features)
        terms = _all_terms(covariance)
        rank = sum(term.rank for term in terms)
        size = 8 * members * (self.size * (2 * rank + _BLOCK_ROWS[1]) + 8 * rank**2)
        what = f"Solving for {rank:,} features at {self.size:,} observations"
        require_memory(size, covariance.noise.device, what, FEWER_KNOTS)
        self._series = [
            _Series([term.member(k) for term in terms], noise)
            for k, noise in enumerate(covariance.noise)
        ]
        self.logdet = torch.stack([series.logdet for series in self._series])

    def solve(self, rhs: Tensor) -> Tensor:
        return torch.stack(list(map(_Series.solve, self._series, rhs)))

    def draw(self, count: int) -> Tensor:
        """Draw ``(members, n, count)`` values with this covariance."""
        return torch.stack([series.draw(count) for series in self._series])

    def gradients(
        self, logdet_weight: Tensor | None, left: Tensor, right: Tensor, needed: Collection[str]
    ) -> Gradients:
        weights = [None] * len(left) if logdet_weight is None else list(logdet_weight)
        found = zip(*map(_Series.gradients, self._series, weights, left, right), strict=True)
        return dict(zip(["noise", *self._names], map(torch.stack, found), strict=True))

    def inverse_diagonal(self) -> Tensor:
        return torch.stack([series.inverse_diagonal() for series in self._series])

    @property
    def can_invert_selectively(self) -> bool:
        return True

    def selected_variances(self, points: Covariance, term: int | None) -> Tensor:
        """Take so many points at a time that they cost about as much as the pass over the rows."""
        step, members = max(self.size // 2, block_size(len(self._series[0].rates))), []
        for k, series in enumerate(self._series):
            parts = (
                slice(first, first + step) for first in range(0, points.terms[0].x.size(-1), step)
            )
            pieces = [series.variances(*self._queries(points, k, term, part)) for part in parts]
            members.append(torch.cat(pieces))
        return torch.stack(members)

    def selected_covariance(self, points: Covariance) -> Tensor:
        asked = (self._queries(points, k, None, slice(None)) for k in range(len(self._series)))
        return torch.stack(
            [s.covariance(*each) for s, each in zip(self._series, asked, strict=True)]
        )

    def _queries(
        self, points: Covariance, member: int, term: int | None, rows: slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the points' times and generators; for one term, the others' are zero."""
        terms = [each.member(member).take(rows) for each in _all_terms(points)]
        ranks = self._series[0].ranks
        margins = (0, 0) if term is None else (sum(ranks[:term]), sum(ranks[term + 1 :]))
        u, v = (torch.nn.functional.pad(each, margins) for each in _generators(terms))
        return terms[0].x, u, v


def _all_terms(covariance: Covariance) -> list[FadingTerm]:
    terms, features = list(covariance.terms), covariance.features
    if features:
        rates = torch.zeros_like(features.covariance[..., 0])
        terms.append(FadingTerm(**vars(features), x=terms[0].x, rates=rates))
    return terms


def _generators(terms: Sequence[FadingTerm]) -> tuple[Tensor, Tensor]:
    us = [term.dense() for term in terms]
    vs = [u @ term.covariance for u, term in zip(us, terms, strict=True)]
    return torch.cat(us, -1), torch.cat(vs, -1)


def _explain(explained: Tensor, block: _Block) -> None:
    """Take what the rows explain of the features' covariance from a block's start to its stop."""
    explained.mul_(block.kept).mul_(block.kept[:, None]).addmm_(block.gains.mT, block.gains)


def _folded(symmetric: Tensor) -> Tensor:
    """Move the lower half onto the upper."""
    return symmetric.triu().add_(symmetric.triu(1))
