"""The parts that make the package's own models exact under any of GPyTorch's settings."""

import copy
import math
from typing import Any, Self

import torch
from gpytorch import settings
from gpytorch.constraints import Interval
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, Likelihood
from gpytorch.likelihoods.noise_models import FixedGaussianNoise
from gpytorch.models import ExactGP
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from ._errors import require_target_vector
from ._kernels.base import ExactLazyKernel, is_exact
from ._kernels.spread import QUICK, Spread
from ._kernels.strategy import ExactPredictionStrategy
from ._kernels.sum import evaluate, with_direct_solver
from ._numbers import as_numbers
from ._operators.pointwise import KernelOperator

_ASK = (
    "This model has a known noise for each of its rows, so it cannot know that of a new reading. "
    "Pass `noise=`, with one variance for all new readings or one for each."
)


class ExactNormal(MultivariateNormal):
    """A normal distribution that no global setting makes dense, and whose variance has no floor.

    ``inputs`` are the points that a model gave it for, which a likelihood may need to know.
    """

    inputs: Tensor | None = None

    def at(self, inputs: Tensor) -> Self:
        """Take note of the inputs."""
        self.inputs = inputs
        return self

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
    return ExactNormal(model.mean_module(x), ExactLazyKernel.of(model.covar_module, x)).at(x)


def predicts_exactly(model: ExactGP) -> bool:
    """Whether a call of a model whose ``forward`` is ``exact_prior`` is for ``exact_posterior``."""
    return not model.training and settings.prior_mode.off() and is_exact(model.covar_module)


def update_strategy(model: ExactGP) -> ExactNormal:
    """Give the model a ``prediction_strategy`` for its present data, and return the prior there."""
    train = model.forward(*model.train_inputs)
    data = list(model.train_inputs), train, model.train_targets, model.likelihood
    if isinstance(model.prediction_strategy, ExactPredictionStrategy):
        model.prediction_strategy.follow(*data)
    else:
        model.prediction_strategy = ExactPredictionStrategy(*data)
    return train


def exact_posterior(model: ExactGP, *inputs: Tensor) -> ExactNormal:
    """Predict as ``ExactGP`` does, but without a copy of the training inputs for each query."""
    train = update_strategy(model)
    test = model.forward(*inputs)
    moments = (train.mean, train.lazy_covariance_matrix, test.mean, test.lazy_covariance_matrix)
    mean, covariance = model.prediction_strategy.predict(*moments)
    if covariance.batch_shape != mean.shape[:-1]:  # Fantasies share a covariance.
        covariance = covariance.expand(*mean.shape[:-1], -1, -1)
    return ExactNormal(mean, covariance).at(inputs[0])


class RowNoiseLikelihood(FixedNoiseGaussianLikelihood):
    """Never rounds a variance up, and never guesses that of a new reading."""

    def __init__(self, noise: Tensor) -> None:
        super().__init__(torch.ones_like(noise))
        self.noise_covar.noise = noise

    def marginal(
        self, function_dist: MultivariateNormal, *args: Any, noise: Any = None, **kwargs: Any
    ) -> MultivariateNormal:
        if noise is None and _is_of_rows(self, function_dist, self.noise_covar.noise):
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


class ReadingLikelihood(GaussianLikelihood):
    """Learned noise that may follow a ``spread``. If it is robust, each row has an ``excess``."""

    def __init__(self, constraint: Interval, spread: Spread | None, rows: Tensor | None) -> None:
        super().__init__(noise_constraint=constraint)
        self.spread, self.excess = spread, None
        if rows is not None:
            self.excess = FixedGaussianNoise(torch.ones_like(rows))
            self.excess.noise = torch.zeros_like(rows)

    def marginal(
        self, function_dist: MultivariateNormal, *params: Any, **kwargs: Any
    ) -> MultivariateNormal:
        params = params or (getattr(function_dist, "inputs", None),)
        noise = self._shaped_noise_covar(function_dist.mean.shape, *params, **kwargs)
        if self.excess and _is_of_rows(self, function_dist, self.excess.noise):
            noise = noise.add_diagonal(self.excess.noise)
        covariance = function_dist.lazy_covariance_matrix + noise
        return type(function_dist)(function_dist.mean, covariance)

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> Any:
        if kwargs.get("noise") is not None:
            return DiagLinearOperator(_stated(kwargs["noise"], self.noise.expand(base_shape)))
        if self.spread is None:
            return DiagLinearOperator(self.noise.expand(base_shape[-1:]))
        x = params[0] if params else None
        x = x[0] if isinstance(x, list | tuple) and torch.is_tensor(x[0]) else x
        if x is None:
            raise ValueError(
                "This model's noise depends on the time of a reading. Give the likelihood the "
                "model's own output, or the times as well: `model.likelihood(latent, x)`."
            )
        times = as_numbers(x, "x").to(self.noise.device)
        scales = self.spread(times if times.dim() == 1 else times[..., 0])[..., QUICK]
        return DiagLinearOperator(self.noise * scales.square().to(self.noise))


def is_robust(model: ExactGP) -> bool:
    """Whether a model's rows may have an excess of noise."""
    return isinstance(model.likelihood, ReadingLikelihood) and model.likelihood.excess is not None


def _is_of_rows(likelihood: Likelihood, latent: MultivariateNormal, rows: Tensor) -> bool:
    """Whether a distribution is the prior of the training rows."""
    covariance = latent.lazy_covariance_matrix
    is_prior = isinstance(covariance, LazyEvaluatedKernelTensor | KernelOperator)
    return (likelihood.training or is_prior) and covariance.size(-1) == rows.size(-1)


def _stated(noise: Any, values: Tensor) -> Tensor:
    if noise is None:
        raise ValueError(_ASK)
    noise, count = as_numbers(noise, "noise").to(values), values.size(-1)
    if noise.size(-1) not in (1, count) or not (noise >= 0).all():
        raise ValueError(f"noise must hold 1 or {count} variances, none negative or missing.")
    return noise.expand(*noise.shape[:-1], count)
