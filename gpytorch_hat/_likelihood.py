"""Known noise that differs from row to row."""

import copy
from typing import Any, Self

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor

from ._numbers import as_numbers
from ._operators.pointwise import KernelOperator

_ASK = (
    "This model has a known noise for each of its rows, so it cannot know that of a new reading. "
    "Pass `noise=`, with one variance for all new readings or one for each."
)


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
