"""A surrogate for Bayesian optimisation. This module needs BoTorch (the ``botorch`` extra)."""

import math
from functools import partial
from typing import Any
from warnings import WarningMessage

import torch
from botorch.fit import DEFAULT_WARNING_HANDLER, _fit_fallback
from botorch.models import SingleTaskGP
from botorch.utils.types import DEFAULT
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from gpytorch.means import Mean
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.module import Module
from gpytorch.priors import NormalPrior
from torch import Tensor

from ._exact_gp import ExactNormal
from ._fitting.fit import fit
from ._kernels.bounded import Extent
from ._kernels.constraints import LogInterval
from ._kernels.hat import HatKernel
from ._kernels.rounded import RoundedHatKernel
from ._kernels.strategy import ExactPredictionStrategy
from ._linalg.batches import broadcast
from ._solvers.dense import DENSE_LIMIT

__all__ = ["HatSingleTaskGP"]

_FIT_TOLERANCE = 1e-4  # The relative gain in an iteration at which fitting stops.
_LEAST_SPAN = 0.01  # Inputs that span less of the unit cube are in a unit of their own.


class HatSingleTaskGP(SingleTaskGP):
    """BoTorch's ``SingleTaskGP``, with defaults for objectives that have kinks and plateaus.

    The kernel is a scaled :class:`~gpytorch_hat.RoundedHatKernel`, so the data choose how rough
    it is. Its lengthscales bridge every gap, those to the faces of the unit cube included. Learned
    noise may fall to 1e-8 of the outcomes' variance. All have weak log-normal priors.

    With one input column and over 300 points the kernel is the plain
    :class:`~gpytorch_hat.HatKernel` on its sparse solver, and ``fit_gpytorch_mll`` searches its
    lengthscale by :func:`~gpytorch_hat.fit`.

    The arguments are those of ``SingleTaskGP``.
    """

    def __init__(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        train_Yvar: Tensor | None = None,
        likelihood: Likelihood | None = None,
        covar_module: Kernel | None = None,
        mean_module: Mean | None = None,
        outcome_transform: Any = DEFAULT,
        input_transform: Any = None,
    ) -> None:
        batch = self.get_batch_dimensions(train_X, train_Y)[1]
        if likelihood is None and train_Yvar is None:
            likelihood = _likelihood(batch)
        own_kernel = covar_module is None
        if own_kernel:
            with torch.no_grad():
                n, d = self.transform_inputs(train_X, input_transform).shape[-2:]
            covar_module = _kernel(n, d, batch)
        super().__init__(
            train_X,
            train_Y,
            train_Yvar,
            likelihood,
            covar_module,
            mean_module,
            outcome_transform,
            input_transform,
        )
        self._scans = own_kernel and isinstance(self.covar_module.base_kernel, HatKernel)
        if own_kernel:  # For `subset_output`: where each tensor has its outputs.
            self._subset_batch_dict = {
                name: len(batch) - 1
                for name, tensor in self.state_dict().items()
                if name.startswith(("likelihood.", "mean_module.", "covar_module."))
                and tensor.dim()
            }

    def forward(self, x: Tensor) -> MultivariateNormal:
        x = self.transform_inputs(x) if self.training else x
        return ExactNormal(self.mean_module(x), self.covar_module(x))

    def compute_custom_loss(self, mll: MarginalLogLikelihood) -> Tensor:
        """Return the loss that BoTorch minimises, with the kernel evaluated only once."""
        with settings.lazily_evaluate_kernels(False):
            (x,) = self.train_inputs
            return -mll(self(x), self.train_targets, self.transform_inputs(x))

    def _get_test_prior_mean_and_covariances(
        self, train_inputs: list[Tensor], test_inputs: list[Tensor], **kwargs: Any
    ) -> tuple[Any, ...]:
        if not isinstance(self.prediction_strategy, ExactPredictionStrategy):
            return super()._get_test_prior_mean_and_covariances(train_inputs, test_inputs, **kwargs)
        # GPyTorch would copy the training inputs for each candidate, which the strategy ignores.
        (x,), batch = test_inputs, broadcast(train_inputs[0].shape[:-2], test_inputs[0].shape[:-2])
        with settings.lazily_evaluate_kernels(False):
            prior = self.forward(x.expand(*batch, -1, -1))
        return (
            prior.mean,
            prior.lazy_covariance_matrix,
            None,
            prior.batch_shape,
            prior.event_shape,
            ExactNormal,
        )

    def custom_fit(
        self,
        mll: MarginalLogLikelihood,
        optimizer_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> MarginalLogLikelihood:
        """Fit the hyperparameters; ``fit_gpytorch_mll`` calls this."""
        options = dict(optimizer_kwargs or {})
        is_stock = not any(kwargs.get(name) for name in ("optimizer", "closure"))
        if self._scans and is_stock and set(options) <= {"callback"}:
            fit(self, callback=options.get("callback"), progress=False)
            return mll.eval()
        if is_stock and not options.get("options"):  # BoTorch's batched L-BFGS-B also has `factr`.
            batched = {"factr": None} if self._aug_batch_shape.numel() > 1 else {}
            options["options"] = {"ftol": _FIT_TOLERANCE, **batched}
        kwargs.setdefault("warning_handler", _accept_kinks)
        return _fit_fallback(mll, optimizer_kwargs=options, **kwargs)


class _CubeKernel(RoundedHatKernel):
    """Bounds its lengthscales for a search of the unit cube, if the inputs lie in it."""

    def _gap_points(self, x: Tensor) -> Tensor:
        low, high = x.amin(-2, keepdim=True), x.amax(-2, keepdim=True)
        span = high - low
        in_cube = (low >= 0) & (high <= 1) & ((span >= _LEAST_SPAN) | (span == 0))
        return torch.cat([x, low * ~in_cube, torch.where(in_cube, 1, high)], -2)

    def _extent(self, x: Tensor, bound: Tensor) -> Extent:
        bound, span, _ = super()._extent(x, bound)
        return Extent(bound, span, torch.maximum(0.8 * x.size(-1) * span, 1.5 * bound))


def _kernel(n: int, d: int, batch: torch.Size) -> ScaleKernel:
    if d == 1 and n > DENSE_LIMIT:
        base = HatKernel(batch_shape=batch)
    else:
        base = _CubeKernel(ard_num_dims=d, batch_shape=batch, skip_outages=False)
        _add_prior(base, "raw_lengthscale", 1.2)
        _add_prior(base, "raw_rounding", 1.5)
    kernel = ScaleKernel(base, outputscale_constraint=_interval(1e-6, 1, 1e4), batch_shape=batch)
    _add_prior(kernel, "raw_outputscale", 1.0)
    return kernel


def _likelihood(batch: torch.Size) -> GaussianLikelihood:
    likelihood = GaussianLikelihood(
        noise_constraint=_interval(1e-8, math.exp(-10), 1e4), batch_shape=batch
    )
    _add_prior(likelihood.noise_covar, "raw_noise", 4.0)
    return likelihood


def _interval(lower: float, start: float, upper: float) -> LogInterval:
    return LogInterval(*torch.tensor([lower, upper, start], dtype=torch.float64))


def _add_prior(module: Module, raw: str, deviation: float) -> None:
    """Centre a parameter on its start. Its raw value is its logarithm, near enough."""
    # GPyTorch's own closures for a name cannot be pickled.
    module.register_prior(
        f"{raw}_prior", NormalPrior(0.0, deviation), partial(_get, raw), partial(_set, raw)
    )


def _get(raw: str, module: Module) -> Tensor:
    return getattr(module, raw)


def _set(raw: str, module: Module, value: Tensor) -> None:
    module.initialize(**{raw: value})


def _accept_kinks(warning: WarningMessage) -> bool:
    """A line search that ends on a kink of the likelihood has found a peak, and needs no retry."""
    return "ABNORMAL" in str(warning.message) or DEFAULT_WARNING_HANDLER(warning)
