"""Newton's method for a model that is linear in its variances, by their average information.

With ``a = C^-1 r`` and ``K_i`` the part of ``C`` that variance ``i`` scales, the mean of the
observed and the expected information is ``(K_i a)^T C^-1 (K_j a) / 2``, which takes one solve for
them all (Gilmour, Thompson and Cullis, 1995).
"""

from collections.abc import Callable

import numpy as np
import torch
from gpytorch.models import ExactGP
from scipy.optimize import lsq_linear
from torch import Tensor

from .._errors import singular_error
from .._kernels.seasonal import CovariateKernel, FadingKernel
from .._operators.exact import NoisyLinearOperator
from .._operators.memo import Memo
from .._training_data import density_terms, keep_rows, observations, prior
from .objective import Objective
from .optimizers import OnStep
from .views import cheaper_copy

_MOST_STEPS = 40
_MOST_FALL = 0.95  # Of a variance, in one step.
_ENOUGH, _ENOUGH_PER_ROW = 0.3, 1e-4  # The nats that a further step must promise.
_DAMPING = 0.01  # Neighbouring terms are nearly collinear, and would trade wildly.
_VIEW_ROWS, _VIEW_WINDOWS = 6000, 3


def is_mixture(model: ExactGP) -> bool:
    """Whether a model is made of fading mixtures, so that it has no lengthscale to search."""
    first, *others = getattr(getattr(model, "covar_module", None), "kernels", [None])
    is_linear = all(
        isinstance(getattr(k, "base_kernel", k), FadingKernel | CovariateKernel) for k in others
    )
    return isinstance(first, FadingKernel) and is_linear and model.train_targets.dim() == 1


class ScoringObjective(Objective):
    """An objective of one series, whose latest evaluation also gives its ``information``."""

    _latest: tuple[NoisyLinearOperator, Tensor] | None = None

    def forget(self) -> None:
        """Free the latest evaluation's factor."""
        self._latest = None

    def _likelihood_terms(self) -> tuple[Tensor, Tensor, Tensor]:
        self.forget()
        covariance, residual, excess = observations(self.model, prior(self.model))
        covariance = NoisyLinearOperator(covariance.prior, covariance.noise, Memo())
        self._latest = covariance, residual.detach()
        return density_terms(self.model, covariance, residual, excess)

    @torch.no_grad()
    def information(self, gradient: np.ndarray) -> np.ndarray:
        """Estimate the expected information of the coordinates, given their gradient."""
        assert self._latest is not None
        covariance, residual = self._latest
        model, coordinates, system = self.model, self.coordinates, covariance.system()
        weights = system.solve(residual.unsqueeze(-1)).squeeze(-1)
        # Each module's part of `C a`. The mean's information has no half, which the root cancels.
        scaled = {model.likelihood: covariance.noise * weights}
        scaled[model.mean_module] = torch.full_like(weights, 2**0.5)
        for kernel, term in zip(model.covar_module.kernels, covariance.prior.terms, strict=True):
            if isinstance(kernel, FadingKernel):
                scaled[kernel] = term.products_by_variance(weights).mul(kernel.variance).T
            else:  # It has one scale.
                scaled[kernel] = term.product(weights.unsqueeze(-1)).T
        slopes = weights.new_zeros(len(coordinates.is_mean), len(weights))
        for module, products in scaled.items():
            for columns in filter(None, map(coordinates.columns, module.parameters())):
                slopes[columns.start : columns.stop] = products
        slopes = slopes.T
        information = (slopes.mT @ system.solve(slopes)).numpy(force=True) / 2
        # Away from the peak the average is off by the ratio of a data fit to its expectation. A
        # variance would then overshoot downwards, and at most double in a step.
        fits = (weights @ slopes).numpy(force=True)
        with np.errstate(all="ignore"):
            ratios = np.nan_to_num(fits / (fits - 2 * gradient), nan=1.0).clip(1e-4, 1e4)
        roots = np.where(coordinates.is_mean, 1, np.sqrt(ratios))
        information = information / np.outer(roots, roots)
        # The mean is independent of the variances, in expectation.
        return np.where(coordinates.is_mean == coordinates.is_mean[:, None], information, 0)


def fresh_start(objective: Objective, on_evaluation: Callable[[], object]) -> np.ndarray:
    """Return the point of a new model; for a long series, the optimum of a few windows of it."""
    coordinates, times = objective.coordinates, objective.model.train_inputs[0][:, 0]
    for raw in coordinates.parameters:
        raw.data.zero_()
    start = coordinates.clip(coordinates.read())
    if len(times) < 3 * _VIEW_ROWS:
        return start
    length, model = _VIEW_ROWS // _VIEW_WINDOWS, cheaper_copy(objective.model)
    starts = np.linspace(0, len(times) - length, _VIEW_WINDOWS).astype(int)
    order = times.argsort(stable=True)
    keep_rows(model, torch.cat([order[start : start + length] for start in starts]))
    view = ScoringObjective(model, on_evaluation)
    climb_by_scoring(view, start, lambda point: None)
    return view.best_point


def climb_by_scoring(objective: ScoringObjective, point: np.ndarray, on_step: OnStep) -> None:
    """Leave the peak as the objective's best point. A variance's step is a share of its value."""
    is_log, lower, best = objective.coordinates.is_log, objective.coordinates.lower, None
    enough = max(_ENOUGH, _ENOUGH_PER_ROW * objective.targets.size(-1))
    step, promise = np.zeros_like(point), np.inf
    for _ in range(_MOST_STEPS):
        trial = objective(point)
        if best is None and not np.isfinite(trial.value):
            raise singular_error()
        if best is None or trial.value > best.value:
            best = trial
            on_step(best.point)
            least = np.maximum(np.expm1((lower - best.point).clip(max=0)), -_MOST_FALL)
            information = objective.information(best.gradient[0])
            least = np.where(is_log, least[0], -np.inf)
            step, promise = _newton_step(best.gradient[0], information, least)
        else:
            step, promise = step / 3, promise / 3
        if promise < enough:
            break
        point = best.point + np.where(is_log, np.log1p(np.where(is_log, step, 0)), step)
    objective.forget()


def _newton_step(
    gradient: np.ndarray, information: np.ndarray, least: np.ndarray
) -> tuple[np.ndarray, float]:
    """Maximise the quadratic model above the ``least`` step; return the step and its gain."""
    units = np.sqrt(information.diagonal().clip(1e-200))
    scaled = information / np.outer(units, units) + _DAMPING * np.eye(len(units))
    root = np.linalg.cholesky(scaled).T
    target = np.linalg.solve(root.T, gradient / units)
    step = lsq_linear(root, target, (least * units, np.inf), method="bvls").x / units
    step = np.maximum(step, least)
    return step, float(gradient @ step - step @ information @ step / 2)
