"""The commonest model, one hat with a constant mean and noise, evaluated without GPyTorch.

Candidates go to a solver together, as the members of a batch. The mean and the overall scale have
closed forms, and the average information matrix (Gilmour, Thompson and Cullis) stands in for the
Hessian, so that one factorisation gives a Newton step. Priors add their slopes and curvatures.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import wrightomega
from torch import Tensor

from .._operators.exact import NoisyLinearOperator
from .._solvers.choose import hat_batches
from .._solvers.covariance import HatTerm
from .._solvers.unit_hat import unit_hat_factor, window_sums
from .._tensors import sorting, to_order
from .._training_data import observations, prior
from .objective import Objective
from .optimizers import restart_point
from .priors import LogPrior, SeparatePriors
from .trials import Request, Trial

_LEAST_FACTOR, _MOST_FACTOR = 0.01, 1e4  # By which one step may multiply a variance.
_SAME = 1e-5  # Relative; a float32 model rounds its parameters.


class Columns(NamedTuple):
    """Where the coordinates hold each parameter. A mean of zero has no column."""

    scale: int
    noise: int
    length: int
    mean: int | None


class _Sums(NamedTuple):
    """For each candidate, at a scale of one and the best mean.

    With ``a = C^-1 r`` and ``D`` the derivatives of ``C`` by the logarithms of the scale, the noise
    and the lengthscale: ``traces`` is ``tr(C^-1 D)``, ``fits`` is ``a D a``, and ``information`` is
    the matrix of ``a D C^-1 D a``.
    """

    logdet: np.ndarray
    mean: np.ndarray
    traces: np.ndarray
    fits: np.ndarray
    information: np.ndarray


class PlainSeries:
    """Gives the trials of an objective's series, and tells it of each better point."""

    def __init__(
        self, objective: Objective, columns: Columns, x: Tensor, priors: SeparatePriors
    ) -> None:
        self._objective, self.columns, self._priors = objective, columns, priors
        self._level = objective.level[:, 0] * (columns.mean is not None)
        order, level = sorting(x), torch.tensor(self._level, device=x.device).unsqueeze(-1)
        self._x, self._y = to_order(x, order), to_order(objective.targets - level, order)

    @staticmethod
    def of(objective: Objective, length: int) -> "PlainSeries | None":
        """Return None unless the model is such a series, whose lengthscale is in that column."""
        coordinates = objective.coordinates
        kinds = coordinates.is_variance & ~coordinates.is_noise, coordinates.is_noise
        scales, noises, means = (np.flatnonzero(each) for each in (*kinds, coordinates.is_mean))
        has_others = len(coordinates.is_log) != 3 + len(means)
        is_plain = len(scales) == len(noises) == 1 and len(means) <= 1 and not has_others
        if not is_plain or objective.targets.isnan().any():
            return None
        columns = Columns(scales[0], noises[0], length, means[0] if len(means) else None)
        # Two points tell each parameter from a coincidence, and show that the inputs are fixed.
        moves = np.linspace(0.3, 0.7, len(coordinates.is_log))
        moves = moves * np.where(coordinates.is_mean, objective.spread, 1)
        first, second = (
            _plain_inputs(objective, columns, coordinates.clip(objective.best_point + move))
            for move in (moves, -moves)
        )
        priors = SeparatePriors.of(objective)
        coordinates.write(objective.best_point)
        if first is None or second is None or priors is None or not torch.equal(first, second):
            return None
        return PlainSeries(objective, columns, first, priors)

    def trials(self, requests: Sequence[Request]) -> list[Trial]:
        """Evaluate some points, each at its best mean and overall scale."""
        coordinates, (scale, noise, length, _) = self._objective.coordinates, self.columns
        rows, points = map(np.array, zip(*requests, strict=True))
        points = np.clip(points, coordinates.lower[rows], coordinates.upper[rows])
        lengths, ratios = np.exp(points[:, length]), np.exp(points[:, noise] - points[:, scale])
        batches = hat_batches(self._x, rows, lengths)
        parts = [self._sums(rows[each], lengths[each], ratios[each]) for each in batches]
        order = np.concatenate(batches).argsort()
        sums = _Sums(*(np.concatenate(field)[order] for field in zip(*parts, strict=True)))
        with np.errstate(all="ignore"):
            return self._step(rows, points, sums)

    @torch.no_grad()
    def _sums(self, rows: np.ndarray, lengths: np.ndarray, ratios: np.ndarray) -> _Sums:
        x, y = (each[torch.as_tensor(rows, device=each.device)] for each in (self._x, self._y))
        length, ratio = (torch.tensor(each, device=x.device)[:, None] for each in (lengths, ratios))
        factor, logdet_slopes = unit_hat_factor(x, length[:, 0], ratio[:, 0])

        def solve(*vectors: Tensor) -> Tensor:
            return factor.solve(torch.stack(vectors, 1).mT).mT

        mean = y.new_zeros(len(y), 1)
        if self.columns.mean is None:
            a = solve(y)[:, 0]
        else:
            a, by_one = solve(y, torch.ones_like(y)).unbind(1)
            mean = a.sum(1, keepdim=True) / by_one.sum(1, keepdim=True)
            a = a - mean * by_one
        by_noise = ratio * a
        by_scale = y - mean - by_noise
        by_length = window_sums(x, length, a) - by_scale
        twice, solved = solve(by_noise, by_length).unbind(1)
        changes = torch.stack([by_scale, by_noise, by_length], 1)
        products = changes @ torch.stack([a, a - twice, twice, solved], 1).mT
        fields = factor.logdet, mean[:, 0], logdet_slopes, products[..., 0], products[..., 1:]
        return _Sums(*(field.numpy(force=True) for field in fields))

    def _step(self, rows: np.ndarray, points: np.ndarray, sums: _Sums) -> list[Trial]:
        objective, columns, n = self._objective, self.columns, self._x.size(1)
        # First the exact value at the best overall scale, then a step in the two variances.
        variances = [columns.scale, columns.noise]
        lower, upper = (
            bound[rows][:, variances]
            for bound in (objective.coordinates.lower, objective.coordinates.upper)
        )
        relative = points[:, variances] - points[:, [columns.scale]]
        misfit = np.maximum(sums.fits[:, :2].sum(1), 1e-300)
        log_scale = _best_scale(
            misfit, n, points[:, columns.scale], self._priors(rows, points), variances
        )
        log_scale = np.clip(log_scale, (lower - relative).max(1), (upper - relative).min(1))
        scale = np.exp(log_scale)
        value = -(misfit / scale + sums.logdet + n * (np.log(2 * np.pi) + log_scale)) / 2
        best = points.copy()
        best[:, variances] = logs = relative + log_scale[:, None]
        if columns.mean is not None:
            best[:, columns.mean] = self._level[rows] + sums.mean
        prior = self._priors(rows, np.where(np.isfinite(best), best, points))
        value = np.where(np.isfinite(value + prior.value), value + prior.value, -np.inf)
        objective.record(rows, best, value)

        slopes = (sums.fits / scale[:, None] - sums.traces) / 2
        information = sums.information / (2 * scale[:, None, None])
        _add_prior(slopes, information, prior, [*variances, columns.length])
        least = np.maximum(np.exp(lower - logs), _LEAST_FACTOR)
        most = np.minimum(np.exp(upper - logs), _MOST_FACTOR)
        change, gain, slope, curvature = _newton(slopes, information, least - 1, most - 1)
        best[:, variances] += np.log1p(change)
        freedom, gradient = np.ones_like(points), np.zeros_like(points)
        freedom[:, variances] = sums.traces[:, :2] * (1 + change)
        gradient[:, columns.length] = slope
        failed = ~np.isfinite(value + gain)
        best[failed], gain[failed] = points[failed], 0
        restart = restart_point(objective, best, np.where(freedom > 0, freedom, 1e-300))
        # The longer a step is, the more of its gain lies beyond it.
        hope = gain * (2 + 6 * np.fmin(np.abs(change).max(1), 1))
        fields = best, restart, value + gain, value + hope, np.nan_to_num(gradient), curvature
        return list(map(Trial, rows.tolist(), *fields))


def _best_scale(
    misfit: np.ndarray, n: int, start: np.ndarray, prior: LogPrior, variances: list[int]
) -> np.ndarray:
    """Return the best log scale, with the log prior as a quadratic about ``start``.

    Without a prior that is ``log(misfit / n)``.
    """
    slope = prior.slopes[:, variances].sum(1)
    curvature = prior.curvatures[:, variances].sum(1) + 1e-12
    level = np.log(misfit / (2 * curvature))
    return level - np.log(wrightomega(level - start + (n / 2 - slope) / curvature))


def _add_prior(
    slopes: np.ndarray, information: np.ndarray, prior: LogPrior, columns: list[int]
) -> None:
    """Add a prior to the slopes and the information of the scale, the noise and the lengthscale."""
    # Where a prior holds a variance up, the average information lacks up to that much curvature.
    held = np.minimum(prior.slopes[:, columns], -slopes).clip(0) * [1, 1, 0]
    information += (prior.curvatures[:, columns] + held)[..., None] * np.eye(3)
    slopes += prior.slopes[:, columns]


def _newton(
    slopes: np.ndarray, information: np.ndarray, least: np.ndarray, most: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Find the best relative change of the two variances, within its limits.

    Also returns what that gains, and the slope and curvature that it leaves in the lengthscale.
    """
    by_scale, by_noise, by_length = slopes.T
    (ss, sn, sl), (_, nn, nl), (_, _, ll) = information.transpose(1, 2, 0)
    # The noise's own part of each, once the scale has followed it.
    own, coupling = np.maximum(nn - sn**2 / ss, 1e-12 * nn), nl - sn * sl / ss
    free = (by_noise - sn * by_scale / ss) / own

    def limited(change: np.ndarray, k: int) -> np.ndarray:
        # A fall is taken as a step in the precision, which does not overshoot.
        return np.clip(change / (1 - np.minimum(change, 0)), least[:, k], most[:, k])

    scale = limited((by_scale - sn * limited(free, 1)) / ss, 0)
    noise = limited((by_noise - sn * scale) / nn, 1)
    cost = (ss * scale**2 + 2 * sn * scale * noise + nn * noise**2) / 2
    gain = np.maximum(by_scale * scale + by_noise * noise - cost, 0)
    is_free = (free > least[:, 1]) & (free < most[:, 1])
    curvature = ll - sl**2 / ss - np.where(is_free, coupling**2 / own, 0)
    slope = by_length - sl * scale - nl * noise
    return np.stack([scale, noise], 1), gain, slope, np.fmax(curvature, 1e-9)


@torch.no_grad()
def _plain_inputs(objective: Objective, columns: Columns, point: np.ndarray) -> Tensor | None:
    """Return each series' inputs to the hat, if the model at ``point`` is what the columns say."""
    objective.coordinates.write(point)
    latent = prior(objective.model)
    noisy, residual, _ = observations(objective.model, latent)
    covariance = noisy.compact().describe() if isinstance(noisy, NoisyLinearOperator) else None
    if not covariance or covariance.features or [*map(type, covariance.terms)] != [HatTerm]:
        return None
    (hat,), shape = covariance.terms, objective.targets.shape
    if residual.numel() != shape.numel() or residual.size(-1) != shape[-1]:
        return None
    found = hat.scale.unsqueeze(-1), noisy.noise, hat.lengthscale.unsqueeze(-1), latent.mean
    expected = np.exp(point[:, list(columns[:3])]).T
    mean = 0 * expected[0] if columns.mean is None else point[:, columns.mean]
    for values, value in zip(found, (*expected, mean), strict=True):
        ends = torch.stack(values.double().aminmax(dim=-1), -1).numpy(force=True)
        if not np.allclose(ends.reshape(-1, 2), value[:, None], _SAME, 0):
            return None
    return hat.x.expand(residual.shape).reshape(shape).contiguous()
