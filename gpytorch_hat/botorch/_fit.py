"""How ``fit_gpytorch_mll`` fits the surrogate."""

import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any
from warnings import WarningMessage

import torch
from botorch.exceptions import ModelFittingError
from botorch.fit import DEFAULT_WARNING_HANDLER
from botorch.optim.core import OptimizationResult, OptimizationStatus
from gpytorch.mlls import ExactMarginalLogLikelihood, MarginalLogLikelihood
from torch import Tensor

from .._fitting.fit import scan_without_verdict
from .._kernels.hat import HatKernel
from ._defaults import is_scaled_hat
from ._upstream import fit_with_retries

_FIT_TOLERANCE = 1e-4  # The relative gain in an iteration at which fitting stops.
_NOISY_START = 0.1  # The noise that a second fit starts from.
_ROWS_FOR_TWO_PEAKS = 5  # For each hyperparameter; with fewer, a second fit seldom ends higher.


def fit_surrogate(
    mll: MarginalLogLikelihood, options: dict[str, Any], **kwargs: Any
) -> MarginalLogLikelihood:
    """Scan a plain hat's lengthscale, or else climb; ``options`` are the optimiser's."""
    kernel, (x,) = mll.model.covar_module, mll.model.train_inputs
    is_stock = not any(kwargs.get(name) for name in ("optimizer", "closure"))
    is_plain = type(mll) is ExactMarginalLogLikelihood and set(options) <= {"callback"}
    is_line = is_scaled_hat(kernel) and isinstance(kernel.base_kernel, HatKernel)
    if is_line and is_stock and is_plain:
        return _scan(mll, options.get("callback"))
    if is_stock and not options.get("options"):  # BoTorch's batched L-BFGS-B also has `factr`.
        batched = {"factr": None} if x.shape[:-2].numel() > 1 else {}
        options = options | {"options": {"ftol": _FIT_TOLERANCE, **batched}}
    kwargs.setdefault("warning_handler", accept_kinks)
    climb = partial(fit_with_retries, mll, optimizer_kwargs=options, **kwargs)
    noise = getattr(mll.likelihood, "noise_covar", None)
    is_learned = hasattr(noise, "raw_noise_prior") and mll.likelihood.raw_noise.requires_grad
    if is_learned and x.size(-2) >= _ROWS_FOR_TWO_PEAKS * (x.size(-1) + 8):
        return _climb_twice(mll, climb)
    return climb()


def _climb_twice(mll: MarginalLogLikelihood, climb: Callable[[], object]) -> MarginalLogLikelihood:
    """Climb from the present noise and from a large one, and keep each output's better end.

    A rough kernel can explain noise as signal, which makes a second, poorer peak.
    """
    parameters = list(mll.parameters())
    start = [raw.detach().clone() for raw in parameters]
    climb()
    if (mll.likelihood.noise > _NOISY_START / 10).all():
        return mll
    first, first_value = [raw.detach().clone() for raw in parameters], _objective(mll)
    is_better = torch.zeros_like(first_value, dtype=torch.bool)
    try:
        for raw, value in zip(parameters, start, strict=True):
            raw.data.copy_(value)
        mll.likelihood.noise = _NOISY_START
        with contextlib.suppress(ModelFittingError):  # The first end stands.
            climb()
            is_better = _objective(mll) > first_value
    finally:
        if any(raw.shape[: is_better.dim()] != is_better.shape for raw in parameters):
            is_better = is_better.all()  # The outputs share a parameter.
        for raw, value in zip(parameters, first, strict=True):
            chosen = is_better[(..., *[None] * (raw.dim() - is_better.dim()))]
            raw.data.copy_(raw.detach().where(chosen, value))
    return mll.eval()


@torch.no_grad()
def _objective(mll: MarginalLogLikelihood) -> Tensor:
    model = mll.train().model
    (x,) = model.train_inputs
    return mll(model(x), model.train_targets, model.transform_inputs(x))


def _scan(mll: MarginalLogLikelihood, callback: Any) -> MarginalLogLikelihood:
    steps = itertools.count(1)

    def report(_: object) -> None:
        loss = -_objective(mll).sum().item()
        result = OptimizationResult(next(steps), loss, OptimizationStatus.RUNNING)
        callback(dict(mll.named_parameters()), result)

    scan_without_verdict(mll.model, None if callback is None else report)
    return mll.eval()


def accept_kinks(warning: WarningMessage) -> bool:
    """A ``warning_handler`` for ``fit_gpytorch_mll`` of any model with one of these kernels.

    A hat's likelihood often peaks at a kink. The line search fails there, and by default BoTorch
    then discards the fit and retries.
    """
    return "ABNORMAL" in str(warning.message) or DEFAULT_WARNING_HANDLER(warning)
