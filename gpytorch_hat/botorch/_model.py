"""``SingleTaskGP`` with this package's defaults and fast paths."""

import itertools
from typing import Any
from warnings import WarningMessage

import torch
from botorch.fit import DEFAULT_WARNING_HANDLER, _fit_fallback
from botorch.models import SingleTaskGP
from botorch.optim.core import OptimizationResult, OptimizationStatus
from botorch.utils.types import DEFAULT
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import Mean
from gpytorch.mlls import ExactMarginalLogLikelihood, MarginalLogLikelihood
from torch import Tensor

from .._exact_gp import ExactNormal
from .._fitting.fit import fit
from .._kernels.hat import HatKernel
from .._kernels.strategy import ExactPredictionStrategy
from .._linalg.batches import broadcast
from ._defaults import default_kernel, default_likelihood

_FIT_TOLERANCE = 1e-4  # The relative gain in an iteration at which fitting stops.


class HatSingleTaskGP(SingleTaskGP):
    """BoTorch's ``SingleTaskGP``, with defaults for objectives that have kinks and plateaus.

    The kernel is a scaled :class:`~gpytorch_hat.RoundedHatKernel`, so the data choose how rough
    it is. Its lengthscales bridge every gap, those to the faces of the unit cube included. Learned
    noise may fall to 1e-8 of the outcomes' variance. All have weak log-normal priors.

    With one input column and over 300 points the kernel is the plain
    :class:`~gpytorch_hat.HatKernel` on its sparse solver, and ``fit_gpytorch_mll`` searches its
    lengthscale by :func:`~gpytorch_hat.fit`.

    The arguments are those of ``SingleTaskGP``: ``train_X`` is ``(*batch, n, d)``, and ``train_Y``
    and any ``train_Yvar`` are ``(*batch, n, m)``. A likelihood costs :math:`n^3` in several
    dimensions.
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
            likelihood = default_likelihood(batch)
        own_kernel = covar_module is None
        if own_kernel:
            with torch.no_grad():
                covar_module = default_kernel(
                    self.transform_inputs(train_X, input_transform), batch
                )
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
        is_plain = type(mll) is ExactMarginalLogLikelihood and set(options) <= {"callback"}
        if self._scans and is_stock and is_plain:
            return self._scan(mll, options.get("callback"))
        if is_stock and not options.get("options"):  # BoTorch's batched L-BFGS-B also has `factr`.
            batched = {"factr": None} if self._aug_batch_shape.numel() > 1 else {}
            options["options"] = {"ftol": _FIT_TOLERANCE, **batched}
        kwargs.setdefault("warning_handler", _accept_kinks)
        return _fit_fallback(mll, optimizer_kwargs=options, **kwargs)

    def _scan(self, mll: MarginalLogLikelihood, callback: Any) -> MarginalLogLikelihood:
        steps = itertools.count(1)

        def report(_: object) -> None:
            loss = self.compute_custom_loss(mll).sum().item()
            result = OptimizationResult(next(steps), loss, OptimizationStatus.RUNNING)
            callback(dict(mll.named_parameters()), result)

        fit(self, callback=None if callback is None else report, progress=False)
        return mll.eval()


def _accept_kinks(warning: WarningMessage) -> bool:
    """A line search that ends on a kink of the likelihood has found a peak, and needs no retry."""
    return "ABNORMAL" in str(warning.message) or DEFAULT_WARNING_HANDLER(warning)
