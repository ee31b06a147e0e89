"""``SingleTaskGP`` with this package's defaults and fast paths."""

from functools import cached_property
from typing import Any

import torch
from botorch.models import SingleTaskGP
from botorch.utils.types import DEFAULT
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import Mean
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor

from .._exact_gp import exact_prior, predicts_exactly
from .._kernels.base import NeedsFloat64
from .._kernels.hat import HatKernel
from .._operators.memo import Memo
from ._defaults import default_likelihood, is_scaled_hat, scaled_hat
from ._fit import fit_surrogate
from ._kernel import SurrogateKernel
from ._posterior import Solved, posterior
from ._upstream import describe_outputs


class HatSingleTaskGP(NeedsFloat64, SingleTaskGP):
    """BoTorch's ``SingleTaskGP``, with a kernel that learns the objective's roughness and trend.

    That is :class:`SurrogateKernel`. Learned noise may fall to 1e-8 of the outcomes' variance, and
    has a weak log-normal prior.

    With one input column the kernel is by default the plain :class:`~gpytorch_hat.HatKernel`,
    which is sparse at any size, and ``fit_gpytorch_mll`` searches its lengthscale by
    :func:`~gpytorch_hat.fit`. The number of points never changes the kernel.

    The other arguments are those of ``SingleTaskGP``: ``train_X`` is ``(*batch, n, d)``, and
    ``train_Y`` and any ``train_Yvar`` are ``(*batch, n, m)``.

    Args:
        rounded: Whether to use :class:`SurrogateKernel`, at a cost of :math:`n^3`; by default, if
            ``d > 1``. A ``state_dict`` restores the kernel that it was saved with.
    """

    covar_module: Kernel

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
        rounded: bool | None = None,
    ) -> None:
        batch = self.get_batch_dimensions(train_X, train_Y)[1]
        if likelihood is None and train_Yvar is None:
            likelihood = default_likelihood(batch)
        own_kernel = covar_module is None
        if own_kernel:
            rounded = train_X.size(-1) > 1 if rounded is None else rounded
            with torch.no_grad():
                x = self.transform_inputs(train_X, input_transform)
            x = x.unsqueeze(-3) if train_Y.size(-1) > 1 else x
            covar_module = _surrogate_kernel(x, batch) if rounded else scaled_hat(x, batch)
        elif rounded is not None:
            raise ValueError("rounded chooses the default kernel, so it excludes a covar_module.")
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
        if own_kernel:
            describe_outputs(self)

    @cached_property
    def _solved(self) -> Memo[Solved]:
        return Memo()

    def _clear_cache(self) -> None:
        super()._clear_cache()
        self._solved = Memo()

    def __call__(self, *inputs: Tensor, **kwargs: Any) -> MultivariateNormal:
        if predicts_exactly(self):
            return posterior(self, inputs[0], self._solved)
        return super().__call__(*inputs, **kwargs)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return exact_prior(self, self.transform_inputs(x) if self.training else x)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Take on the default kernel that the state was saved with, which its keys tell."""
        own, start = self.covar_module, f"{prefix}covar_module."
        saved = {key.removeprefix(start) for key in state if key.startswith(start)}
        is_own = is_scaled_hat(own) or isinstance(own, SurrogateKernel)
        if is_own and saved != set(own.state_dict()) and (kernel := _kernel_like(own, saved)):
            self.covar_module = kernel.train(own.training)
            describe_outputs(self)
        super()._load_from_state_dict(state, prefix, *args)

    def custom_fit(
        self,
        mll: MarginalLogLikelihood,
        optimizer_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> MarginalLogLikelihood:
        """Fit the hyperparameters; ``fit_gpytorch_mll`` calls this."""
        return fit_surrogate(mll, optimizer_kwargs or {}, **kwargs)


def _surrogate_kernel(x: Tensor, batch: torch.Size) -> SurrogateKernel:
    kernel = SurrogateKernel(x.size(-1), batch).to(x)
    kernel.observe(x)
    return kernel


def _kernel_like(own: Kernel, keys: set[str]) -> Kernel | None:
    """Return the default kernel whose state has these keys, in the shape of ``own``."""
    like, batch = getattr(own, "base_kernel", own).raw_lengthscale, own.batch_shape
    x = like.new_zeros(0, like.size(-1))  # The state brings the bounds.
    if "raw_trend" in keys:
        kernel = _surrogate_kernel(x, batch)
    else:
        kernel = scaled_hat(x, batch, rounded="base_kernel.raw_rounding" in keys)
        if "base_kernel.raw_lengthscale_prior.loc" not in keys:  # Format 1, above 300 points.
            kernel.base_kernel = HatKernel(batch_shape=batch)
    return kernel.to(like) if set(kernel.state_dict()) == keys else None
