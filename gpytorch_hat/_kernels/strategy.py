"""Exact prediction for models whose covariance is one of the package's operators."""

from typing import Any

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.likelihoods import Likelihood
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator.operators import DenseLinearOperator, LinearOperator, ZeroLinearOperator
from torch import Tensor

from .._errors import require_finite, require_finite_mean, require_memory, require_target_vector
from .._operators.exact import NoisyLinearOperator, hide_missing
from .._operators.memo import Memo
from .._operators.pointwise import KernelOperator
from .._operators.posterior import PosteriorLinearOperator
from .._solvers.choose import is_small
from .._solvers.factor import Factor, explained_variance
from .._tensors import broadcast, first_members
from .._upstream import entries_before

_BYTES_PER_QUERY = 64


class ExactPredictionStrategy(DefaultPredictionStrategy):
    """Predicts from one direct factorisation, which it renews when any parameter changes.

    To that end each prediction takes the prior at the training inputs afresh.
    """

    def __init__(
        self,
        train_inputs: list[Tensor],
        train_prior_dist: MultivariateNormal,
        train_labels: Tensor,
        likelihood: Likelihood,
    ) -> None:
        require_target_vector(train_labels, train_prior_dist.event_shape[0])
        self.follow(train_inputs, train_prior_dist, train_labels, likelihood)
        self._batch_shape = train_prior_dist.batch_shape
        self._factor: Memo[Factor] = Memo()
        self._weights: Memo[Tensor] = Memo()

    def follow(
        self,
        inputs: list[Tensor],
        prior: MultivariateNormal,
        labels: Tensor,
        likelihood: Likelihood,
    ) -> None:
        """Take a model's present data. The factorisation stays for as long as it is right."""
        self.train_inputs, self.train_prior_dist, self.train_labels = inputs, prior, labels
        self.likelihood = likelihood

    @property
    def train_shape(self) -> torch.Size:
        return self.train_labels.shape[-1:]

    @property
    def num_train(self) -> int:
        return self.train_labels.size(-1)

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: LinearOperator, test_train_covar: LinearOperator
    ) -> tuple[Tensor, LinearOperator]:
        """Predict from the blocks of the joint prior that ``ExactGP`` has just evaluated."""
        train_mean = entries_before(test_mean, self.num_train)
        train = _operator(test_train_covar).mT.square()
        return self.predict(train_mean, train, test_mean, test_test_covar)

    def predict(
        self, train_mean: Tensor, train_prior: Any, test_mean: Tensor, test_prior: Any
    ) -> tuple[Tensor, LinearOperator]:
        """Return the posterior mean and covariance, given the priors at the inputs and queries."""
        size = _BYTES_PER_QUERY * test_mean.numel()
        require_memory(size, test_mean.device, "This prediction", "Ask for fewer points at a time.")
        prior = _operator(test_prior).square()
        train, weights = self.solve(train_mean, train_prior)
        batch, dtype = broadcast(prior.batch_shape, train.batch_shape), prior.dtype
        cross = prior.compact().cross(train.prior.compact())
        skipped = settings.skip_posterior_variances.on()
        if prior.size(-1) == 1 and is_small(train.size(-1)) and not skipped:
            # An acquisition function asks this thousands of times; laziness doubles the cost.
            row = cross.to_dense()
            explained = explained_variance(train.system().solve, row.mT)
            variance = (prior.compact()._diagonal() - explained).clamp_min(0).unsqueeze(-1)
            mean = test_mean + (row @ weights).squeeze(-1).to(dtype)
            return mean, DenseLinearOperator(variance.to(dtype).expand(*batch, 1, 1))
        mean = test_mean + cross.product(weights).squeeze(-1).to(dtype)
        if skipped:
            shape = *batch, *prior.shape[-2:]
            return mean, ZeroLinearOperator(*shape, dtype=dtype, device=mean.device)
        return mean, PosteriorLinearOperator(prior, train)

    def solve(self, mean: Tensor, prior: Any) -> tuple[NoisyLinearOperator, Tensor]:
        """Return the noisy training covariance and the mean's weights, given the prior there."""
        keeps_graph = torch.is_grad_enabled() and settings.detach_test_caches.off()
        with torch.set_grad_enabled(keeps_graph):
            train, residual = self._training_data(mean, _operator(prior))
            train = train if keeps_graph else train.detach()

            def weights() -> Tensor:
                return train.system().solve(residual.unsqueeze(-1))

            key = [*train.representation(), residual]
            return train, weights() if keeps_graph else self._weights.get(key, weights)

    def _training_data(
        self, mean: Tensor, prior: KernelOperator
    ) -> tuple[NoisyLinearOperator, Tensor]:
        """Return the noisy training covariance, and the targets less their mean."""
        # The joint prior, and a fantasy's inputs, repeat the training inputs for each batch.
        mean = mean[first_members(mean.shape[:-1], self._batch_shape)]
        if prior.batch_shape != self._batch_shape and prior.batch_shape:
            members = first_members(prior.batch_shape, self._batch_shape)
            prior = prior._getitem(slice(None), slice(None), *members)
        marginal = self.likelihood(MultivariateNormal(mean, prior), self.train_inputs)
        train = marginal.lazy_covariance_matrix
        residual = self.train_labels.to(mean.device, torch.float64) - mean.double()
        if not residual.detach().sum().isfinite():
            require_finite_mean(mean)
            if settings.observation_nan_policy.value() != "ignore":
                train, residual, _ = hide_missing(train, residual)
            advice = 'Leave those rows out, or predict under `observation_nan_policy("mask")`.'
            require_finite(residual, "The training targets", advice)
        return NoisyLinearOperator(train.prior, train.noise, self._factor), residual

    def get_fantasy_strategy(
        self,
        inputs: list[Tensor],
        targets: Tensor,
        full_inputs: list[Tensor],
        full_targets: Tensor,
        full_output: MultivariateNormal,
        **kwargs: Any,
    ) -> DefaultPredictionStrategy:
        if "lik_train_train_covar" in vars(self):
            # A variational model has put correlated noise there, which only a stock strategy reads.
            data = self.train_inputs, self.train_prior_dist, self.train_labels, self.likelihood
            stock = DefaultPredictionStrategy(*data)
            stock.lik_train_train_covar = self.lik_train_train_covar
            return stock.get_fantasy_strategy(
                inputs, targets, full_inputs, full_targets, full_output, **kwargs
            )
        likelihood = self.likelihood.get_fantasy_likelihood(**kwargs)
        return ExactPredictionStrategy(full_inputs, full_output, full_targets, likelihood)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"train_prior_dist": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_batch_shape" not in state:  # Format 1.
            self._batch_shape = self.train_prior_dist.batch_shape
            del self.lik_train_train_covar


def _operator(covariance: LinearOperator) -> KernelOperator:
    """Evaluate a block that is still lazy, as it may be if another thread switches that setting."""
    if isinstance(covariance, LazyEvaluatedKernelTensor):
        return covariance.kernel.forward(covariance.x1, covariance.x2)
    return covariance
