"""The posterior of a few points, which an acquisition function asks for thousands of times."""

from functools import partial
from typing import NamedTuple

import torch
from gpytorch import settings
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.models import ExactGP
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from .._exact_gp import ExactNormal, exact_posterior, update_strategy
from .._operators.memo import Memo
from .._operators.rounded_matrix import rounded_matrix
from .._tensors import block_size, broadcast, fold, solve_lower
from ._kernel import SurrogateKernel

_PLAIN = GaussianLikelihood, FixedNoiseGaussianLikelihood
_MOST_POINTS = 500  # In a joint posterior; beyond this, a variance should not cost a matrix.


class Solved(NamedTuple):
    """What the kernel takes, the stretched training inputs, their factor and the mean's weights."""

    rates: Tensor
    parameter: Tensor
    points: Tensor
    lower: Tensor
    weights: Tensor


def posterior(model: ExactGP, x: Tensor, memo: Memo[Solved]) -> ExactNormal:
    """Return what ``exact_posterior`` does; at once and densely, where being lazy costs more.

    Gradients then reach the points, but not the kernel's hyperparameters.
    """
    if not _is_few(model, x):
        return exact_posterior(model, x)
    if model.prediction_strategy is None:  # Fantasies need one.
        update_strategy(model)
    state = [*model.parameters(), *model.train_inputs, model.train_targets, model.likelihood.noise]
    rates, parameter, observed, lower, weights = memo.get(state, partial(_solve, model))
    points = (x - model.covar_module.centre) * rates
    batch = broadcast(points.shape[:-2], observed.shape[:-2])
    joined = torch.cat([each.expand(*batch, -1, -1) for each in (observed, points)], -2)
    matrix = rounded_matrix(points, joined, parameter)
    cross, prior = matrix.split_with_sizes([observed.size(-2), x.size(-2)], -1)
    columns, unfold = fold(cross.mT, lower.shape[:-2])
    whitened = unfold(solve_lower(lower, columns))
    mean = model.mean_module(x) + (cross * weights).sum(-1).to(x.dtype)
    covariance = (prior - whitened.mT @ whitened).to(x.dtype)
    return ExactNormal(mean, DenseLinearOperator(covariance.expand(*mean.shape, -1))).at(x)


def _is_few(model: ExactGP, x: Tensor) -> bool:
    kernel, (train,) = model.covar_module, model.train_inputs
    if type(kernel) is not SurrogateKernel or kernel.active_dims is not None:
        return False
    if type(model.likelihood) not in _PLAIN or settings.detach_test_caches.off() or x.dim() < 2:
        return False
    (q, d), n = x.shape[-2:], train.size(-2)
    members = broadcast(x.shape[:-2], train.shape[:-2]).numel()
    is_small = q <= _MOST_POINTS and members * (q + d) <= block_size(n + q)
    return is_small and (d, x.dtype) == (train.size(-1), train.dtype) and bool(x.isfinite().all())


@torch.no_grad()
def _solve(model: ExactGP) -> Solved:
    prior = update_strategy(model)
    train, weights = model.prediction_strategy.solve(prior.mean, prior.lazy_covariance_matrix)
    points, lower = train.prior.compact().x1, train.system().factor.lower
    rates, parameter = model.covar_module.arguments()
    return Solved(rates, parameter, points, lower, weights.mT)
