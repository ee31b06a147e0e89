"""Exact prediction for models whose covariance is one of the package's operators."""

from typing import Any

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator.operators import DenseLinearOperator, LinearOperator, ZeroLinearOperator
from linear_operator.utils.errors import NanError
from torch import Tensor

from .._errors import require_finite
from .._linalg.batches import broadcast
from .._operators.exact import NoisyLinearOperator
from .._operators.memo import Memo
from .._operators.posterior import PosteriorLinearOperator
from .._operators.terms import PeriodicLinearOperator
from .._solvers.dense import DENSE_LIMIT
from .._solvers.system import Factor

# A missing observation is one with this much more noise than signal: to float64, infinite.
_MISSING = 1e40


class ExactPredictionStrategy(DefaultPredictionStrategy):
    """Predicts from one direct factorisation, which it renews when a hyperparameter changes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._factor: Memo[Factor] = Memo()
        self._weights: Memo[Tensor] = Memo()

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: Any, test_train_covar: Any
    ) -> tuple[Tensor, LinearOperator]:
        # `test_train_covar` holds a copy of the training inputs for each batch of test points.
        train, residual = self.training_data()
        prior, weights = test_test_covar.square(), self.weights(train, residual)
        batch, dtype = broadcast(prior.batch_shape, train.batch_shape), prior.dtype
        cross = prior.compact().cross(train.prior.compact())
        skipped = settings.skip_posterior_variances.on()
        if prior.size(-1) == 1 and train.size(-1) <= DENSE_LIMIT and not skipped:
            # An acquisition function asks this thousands of times; laziness doubles the cost.
            row = cross.to_dense()
            explained = (row.mT * train.system().solve(row.mT)).sum(-2, keepdim=True)
            variance = (
                (prior.compact()._diagonal().unsqueeze(-1) - explained)
                .clamp_min(0)
                .to(dtype)
                .expand(*batch, 1, 1)
            )
            return test_mean + (row @ weights).squeeze(-1).to(dtype), DenseLinearOperator(variance)
        mean = test_mean + cross._matmul(weights).squeeze(-1).to(dtype)
        if skipped:
            return mean, ZeroLinearOperator(
                *batch, *prior.shape[-2:], dtype=dtype, device=mean.device
            )
        return mean, PosteriorLinearOperator(prior, train)

    @property
    def sweeps_variances(self) -> bool:
        """Whether variances at about as many points as there are observations are cheap."""
        train = self.training_data()[0]
        # An exact periodic hat has other features at new points than at the observed ones.
        periodic = any(isinstance(term, PeriodicLinearOperator) for term in train.prior.terms)
        return train.can_sweep() and not periodic

    def training_data(self) -> tuple[NoisyLinearOperator, Tensor]:
        """Return the noisy training covariance and the targets less their mean, as of now."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and settings.detach_test_caches.off()):
            prior, mean = self.train_prior_dist.lazy_covariance_matrix, self.train_prior_dist.mean
            if isinstance(prior, LazyEvaluatedKernelTensor):  # The old one caches its value.
                prior = LazyEvaluatedKernelTensor(
                    prior.x1, prior.x2, prior.kernel, prior.last_dim_is_batch, **prior.params
                ).evaluate_kernel()
            marginal = self.likelihood(MultivariateNormal(mean, prior), self.train_inputs)
            train = marginal.lazy_covariance_matrix
            residual = self.train_labels.double() - mean.double()
            noise = train.noise

            policy = settings.observation_nan_policy.value()
            if policy != "ignore":
                missing = self.train_labels.isnan()
                if policy == "mask":  # A row that one batch member lacks is hidden from all.
                    missing = missing.reshape(-1, missing.size(-1)).any(0)
                noise = torch.where(missing, _MISSING * train.diagonal().detach().double(), noise)
                residual = residual.masked_fill(missing, 0.0)
            advice = 'Leave those rows out, or predict under `observation_nan_policy("mask")`.'
            if not residual.detach().sum().isfinite() and not mean.isfinite().all():
                raise NanError("The prior mean is not finite; has the optimiser diverged?")
            require_finite(residual, "The training targets", advice)
            train = NoisyLinearOperator(train.prior, noise, self._factor)
            return train if torch.is_grad_enabled() else train.detach(), residual

    def weights(self, train: NoisyLinearOperator, residual: Tensor) -> Tensor:
        """Return ``C^-1 (y - mean)`` as a column."""

        def solve() -> Tensor:
            return train.system().solve(residual.unsqueeze(-1))

        if torch.is_grad_enabled() and settings.detach_test_caches.off():
            return solve()
        return self._weights.get([*train.representation(), residual], solve)

    def get_fantasy_strategy(
        self,
        inputs: list[Tensor],
        targets: Tensor,
        full_inputs: list[Tensor],
        full_targets: Tensor,
        full_output: MultivariateNormal,
        **kwargs: Any,
    ) -> "ExactPredictionStrategy":
        likelihood = self.likelihood.get_fantasy_likelihood(**kwargs)
        # `full_output` is tied to the parent model's parameters, which may yet change.
        covariance = full_output.lazy_covariance_matrix.evaluate_kernel()
        prior = MultivariateNormal(full_output.mean.clone(), covariance)
        return ExactPredictionStrategy(full_inputs, prior, full_targets, likelihood)
