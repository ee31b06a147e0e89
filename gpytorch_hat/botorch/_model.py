"""``SingleTaskGP`` with this package's defaults and fast paths."""

import contextlib
import itertools
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any
from warnings import WarningMessage

import torch
from botorch.exceptions import ModelFittingError
from botorch.fit import DEFAULT_WARNING_HANDLER
from botorch.models import SingleTaskGP
from botorch.optim.core import OptimizationResult, OptimizationStatus
from botorch.utils.types import DEFAULT
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import Mean
from gpytorch.mlls import ExactMarginalLogLikelihood, MarginalLogLikelihood
from torch import Tensor

from .._exact_gp import exact_prior, predicts_exactly
from .._fitting.fit import fit
from .._kernels.base import NeedsFloat64
from .._kernels.hat import HatKernel
from .._operators.memo import Memo
from ._defaults import default_likelihood, scaled_hat
from ._kernel import SurrogateKernel
from ._posterior import Solved, posterior
from ._upstream import describe_outputs, fit_with_retries

_FIT_TOLERANCE = 1e-4  # The relative gain in an iteration at which fitting stops.
_NOISY_START = 0.1  # The noise that a second fit starts from.
_ROWS_FOR_TWO_PEAKS = 5  # For each hyperparameter; with fewer, a second fit seldom ends higher.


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

    @property
    def _has_own_hat(self) -> bool:
        """Whether the kernel is a ``scaled_hat``, and so not the user's."""
        return hasattr(self.covar_module, "raw_outputscale_prior")

    @cached_property
    def _solved(self) -> Memo[Solved]:
        return Memo()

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
        is_own = self._has_own_hat or isinstance(own, SurrogateKernel)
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
        options = dict(optimizer_kwargs or {})
        is_stock = not any(kwargs.get(name) for name in ("optimizer", "closure"))
        is_plain = type(mll) is ExactMarginalLogLikelihood and set(options) <= {"callback"}
        is_line = self._has_own_hat and isinstance(self.covar_module.base_kernel, HatKernel)
        if is_line and is_stock and is_plain:
            return self._scan(mll, options.get("callback"))
        if is_stock and not options.get("options"):  # BoTorch's batched L-BFGS-B also has `factr`.
            batched = {"factr": None} if self.train_targets[..., 0].numel() > 1 else {}
            options["options"] = {"ftol": _FIT_TOLERANCE, **batched}
        kwargs.setdefault("warning_handler", accept_kinks)
        climb = partial(fit_with_retries, mll, optimizer_kwargs=options, **kwargs)
        noise = getattr(self.likelihood, "noise_covar", None)
        is_learned = hasattr(noise, "raw_noise_prior") and self.likelihood.raw_noise.requires_grad
        n, d = self.train_inputs[0].shape[-2:]
        if is_learned and n >= _ROWS_FOR_TWO_PEAKS * (d + 8):
            return self._climb_twice(mll, climb)
        return climb()

    def _climb_twice(
        self, mll: MarginalLogLikelihood, climb: Callable[[], object]
    ) -> MarginalLogLikelihood:
        """Climb from the present noise and from a large one, and keep each output's better end.

        A rough kernel can explain noise as signal, which makes a second, poorer peak.
        """
        parameters = list(self.parameters())
        start = [raw.detach().clone() for raw in parameters]
        climb()
        if (self.likelihood.noise > _NOISY_START / 10).all():
            return mll
        first, first_value = [raw.detach().clone() for raw in parameters], self._objective(mll)
        is_better = torch.zeros_like(first_value, dtype=torch.bool)
        try:
            for raw, value in zip(parameters, start, strict=True):
                raw.data.copy_(value)
            self.likelihood.noise = _NOISY_START
            with contextlib.suppress(ModelFittingError):  # The first end stands.
                climb()
                is_better = self._objective(mll) > first_value
        finally:
            if any(raw.shape[: is_better.dim()] != is_better.shape for raw in parameters):
                is_better = is_better.all()  # The outputs share a parameter.
            for raw, value in zip(parameters, first, strict=True):
                chosen = is_better[(..., *[None] * (raw.dim() - is_better.dim()))]
                raw.data.copy_(raw.detach().where(chosen, value))
        return mll.eval()

    @torch.no_grad()
    def _objective(self, mll: MarginalLogLikelihood) -> Tensor:
        (x,) = mll.train().model.train_inputs
        return mll(self(x), self.train_targets, self.transform_inputs(x))

    def _scan(self, mll: MarginalLogLikelihood, callback: Any) -> MarginalLogLikelihood:
        steps = itertools.count(1)

        def report(_: object) -> None:
            loss = -self._objective(mll).sum().item()
            result = OptimizationResult(next(steps), loss, OptimizationStatus.RUNNING)
            callback(dict(mll.named_parameters()), result)

        fit(self, callback=None if callback is None else report, progress=False)
        return mll.eval()


def _surrogate_kernel(x: Tensor, batch: torch.Size) -> SurrogateKernel:
    kernel = SurrogateKernel(x.size(-1), batch).to(x)
    kernel.observe(x)
    return kernel


def _kernel_like(own: Kernel, keys: set[str]) -> Kernel | None:
    """Return the default kernel whose state has these keys, in the shape of ``own``."""
    like, batch = getattr(own, "base_kernel", own).raw_lengthscale, own.batch_shape
    x = like.new_zeros(0, like.size(-1))  # The state brings the bounds.
    if "raw_trend" in keys:
        return _surrogate_kernel(x, batch)
    if not {"base_kernel.raw_lengthscale", "raw_outputscale_prior.loc"} <= keys:
        return None
    kernel = scaled_hat(x, batch, rounded="base_kernel.raw_rounding" in keys)
    if "base_kernel.raw_lengthscale_prior.loc" not in keys:  # Format 1, above 300 points.
        kernel.base_kernel = HatKernel(batch_shape=batch)
    return kernel.to(like)


def accept_kinks(warning: WarningMessage) -> bool:
    """A ``warning_handler`` for ``fit_gpytorch_mll`` of any model with one of these kernels.

    A hat's likelihood often peaks at a kink. The line search fails there, and by default BoTorch
    then discards the fit and retries.
    """
    return "ABNORMAL" in str(warning.message) or DEFAULT_WARNING_HANDLER(warning)
