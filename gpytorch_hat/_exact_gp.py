"""The parts that make the package's own models exact under any of GPyTorch's settings."""

import copy
import math
from typing import Any, Self

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.models import ExactGP
from torch import Tensor

from ._errors import require_target_vector
from ._kernels.base import ExactLazyKernel, is_exact
from ._kernels.strategy import ExactPredictionStrategy
from ._kernels.sum import evaluate, with_direct_solver
from ._numbers import as_numbers
from ._operators.pointwise import KernelOperator

_ASK = (
    "This model has a known noise for each of its rows, so it cannot know that of a new reading. "
    "Pass `noise=`, with one variance for all new readings or one for each."
)


class ExactNormal(MultivariateNormal):
    """A normal distribution that no global setting makes dense, and whose variance has no floor."""

    def log_prob(self, value: Tensor) -> Tensor:
        count = self.event_shape[0]
        if value.numel() > 1:
            require_target_vector(value, count)
        covariance = with_direct_solver(evaluate(self.lazy_covariance_matrix))
        residual = (value - self.loc).unsqueeze(-1)
        inv_quad, logdet = covariance.inv_quad_logdet(residual, logdet=True)
        return -(inv_quad + logdet + count * math.log(2 * math.pi)) / 2

    @property
    def variance(self) -> Tensor:
        # GPyTorch rounds up to 1e-10, which is not small in every unit.
        return self.lazy_covariance_matrix.diagonal().clamp_min(0).expand(self.loc.shape)


def exact_prior(model: ExactGP, x: Tensor) -> ExactNormal:
    """Return the prior of a model's ``mean_module`` and ``covar_module``."""
    x = x.unsqueeze(-1) if x.dim() == 1 else x
    return ExactNormal(model.mean_module(x), ExactLazyKernel.of(model.covar_module, x))


def predicts_exactly(model: ExactGP) -> bool:
    """Whether a call of a model whose ``forward`` is ``exact_prior`` is for ``exact_posterior``."""
    return not model.training and settings.prior_mode.off() and is_exact(model.covar_module)


def exact_posterior(model: ExactGP, x: Tensor) -> ExactNormal:
    """Predict as ``ExactGP`` does, but without a copy of the training inputs for each query."""
    train = model.forward(*model.train_inputs)
    data = list(model.train_inputs), train, model.train_targets, model.likelihood
    if isinstance(model.prediction_strategy, ExactPredictionStrategy):
        model.prediction_strategy.follow(*data)
    else:
        model.prediction_strategy = ExactPredictionStrategy(*data)
    test = model.forward(x)
    moments = (train.mean, train.lazy_covariance_matrix, test.mean, test.lazy_covariance_matrix)
    mean, covariance = model.prediction_strategy.predict(*moments)
    if covariance.batch_shape != mean.shape[:-1]:  # Fantasies share a covariance.
        covariance = covariance.expand(*mean.shape[:-1], -1, -1)
    return ExactNormal(mean, covariance)


class RowNoiseLikelihood(FixedNoiseGaussianLikelihood):
    """Never rounds a variance up, and never guesses that of a new reading."""

    def __init__(self, noise: Tensor) -> None:
        super().__init__(torch.ones_like(noise))
        self.noise_covar.noise = noise

    def marginal(
        self, function_dist: MultivariateNormal, *args: Any, noise: Any = None, **kwargs: Any
    ) -> MultivariateNormal:
        covariance = function_dist.lazy_covariance_matrix
        is_prior = self.training or isinstance(
            covariance, LazyEvaluatedKernelTensor | KernelOperator
        )
        if noise is None and is_prior and covariance.size(-1) == self.noise_covar.noise.size(-1):
            return super().marginal(function_dist, *args, **kwargs)
        noise = _stated(noise, function_dist.mean)
        return super().marginal(function_dist, *args, noise=noise, **kwargs)

    def forward(
        self, function_samples: Tensor, *args: Any, noise: Any = None, **kwargs: Any
    ) -> torch.distributions.Normal:
        noise = _stated(noise, function_samples)
        return super().forward(function_samples, *args, noise=noise, **kwargs)

    def get_fantasy_likelihood(self, noise: Tensor | None = None, **kwargs: Any) -> Self:
        if noise is None:
            raise ValueError(_ASK)
        known, fantasy = self.noise_covar.noise, copy.deepcopy(self)
        fantasy.noise_covar.noise = torch.cat([known.expand(*noise.shape[:-1], -1), noise], -1)
        return fantasy


def _stated(noise: Any, values: Tensor) -> Tensor:
    if noise is None:
        raise ValueError(_ASK)
    noise, count = as_numbers(noise, "noise").to(values), values.size(-1)
    if noise.size(-1) not in (1, count) or not (noise >= 0).all():
        raise ValueError(f"noise must hold 1 or {count} variances, none negative or missing.")
    return noise.expand(*noise.shape[:-1], count)
