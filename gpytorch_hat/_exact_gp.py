"""What models, fitting and diagnostics need from any ``ExactGP``."""

import contextlib
import math
from collections.abc import Iterator

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods.noise_models import FixedGaussianNoise
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor

from ._errors import require_finite
from ._numbers import Clock

# What an evaluation raises when its hyperparameters, not its data, are at fault.
BAD_HYPERPARAMETERS = (NanError, NotPSDError)

_CHOLESKY_LIMIT = 10_000  # Up to here, other kernels are solved exactly too.


class ExactNormal(MultivariateNormal):
    """A normal distribution that no global setting makes dense, and whose variance has no floor."""

    def log_prob(self, value: Tensor) -> Tensor:
        with settings.fast_computations(log_prob=True):
            return super().log_prob(value)

    @property
    def variance(self) -> Tensor:
        # GPyTorch rounds up to 1e-10, which is not small in every unit.
        return self.lazy_covariance_matrix.diagonal().clamp_min(0).expand(self.loc.shape)


@contextlib.contextmanager
def exact_settings() -> Iterator[None]:
    """Reach the exact solvers, whatever the user or ``import botorch`` has set."""
    with (
        settings.fast_computations(log_prob=True),
        settings.fast_pred_var(False),
        settings.max_cholesky_size(_CHOLESKY_LIMIT),
        settings.skip_posterior_variances(False),
        settings.observation_nan_policy("ignore"),
        settings.debug(False),
    ):
        yield


@contextlib.contextmanager
def observed_rows(model: ExactGP) -> Iterator[None]:
    """Check the training data of a model in training mode, and hide rows whose target is NaN."""
    inputs, targets = model.train_inputs, model.train_targets
    row_dim = _check_shapes(model)
    if not targets.isnan().any():
        require_finite(targets, "The training targets")
        yield
        return

    rows = (~targets.isnan()).movedim(row_dim, 0).reshape(targets.size(row_dim), -1).all(-1)
    rows = rows.nonzero().squeeze(-1)
    if not len(rows):
        raise ValueError("Every training target is NaN.")
    known = targets.index_select(row_dim, rows)
    require_finite(known, "The training targets")
    noises = {m: m.noise for m in model.likelihood.modules() if isinstance(m, FixedGaussianNoise)}
    try:
        model.set_train_data([x.index_select(-2, rows) for x in inputs], known, strict=False)
        for module, noise in noises.items():
            module.noise = noise.index_select(-1, rows)
        yield
    finally:
        model.set_train_data(inputs, targets, strict=False)
        for module, noise in noises.items():
            module.noise = noise


def _check_shapes(model: ExactGP) -> int:
    """Check inputs, targets and noise against each other; return the targets' row dimension."""
    inputs, targets = model.train_inputs, model.train_targets
    for x in inputs:
        require_finite(x, "The training inputs")
    with torch.no_grad():
        event = prior(model).event_shape
    if targets.shape[-len(event) :] != event:
        raise ValueError(
            f"The model gives {tuple(event)} outputs for training inputs of shape "
            f"{tuple(inputs[0].shape)}, but its targets have shape {tuple(targets.shape)}."
        )
    for module in model.likelihood.modules():
        if isinstance(module, FixedGaussianNoise) and module.noise.shape[-1:] != event[:1]:
            raise ValueError(
                f"There are {event[0]} observations, but the fixed noise has shape "
                f"{tuple(module.noise.shape)}."
            )
    return -len(event)


def require_exact_gp(model: object) -> None:
    """Raise unless ``model`` is an ``ExactGP`` with training data."""
    if not isinstance(model, ExactGP):
        raise TypeError(f"Expected a gpytorch.models.ExactGP, but got {type(model).__name__}.")
    if model.train_inputs is None or model.train_targets is None or not model.train_targets.numel():
        raise ValueError("The model has no training data; give it some with `set_train_data`.")


def clock(model: ExactGP) -> Clock | None:
    """Return the clock of a model that was given datetimes."""
    return getattr(model, "_clock", None)


def prior(model: ExactGP) -> MultivariateNormal:
    """Return the prior at the training inputs of a model in training mode."""
    return model(*model.train_inputs)


def hyperparameters(model: ExactGP) -> dict[str, Tensor]:
    """Return a copy of each parameter's constrained value, under its name less ``raw_``."""
    return {
        name.replace("raw_", ""): (raw if constraint is None else constraint.transform(raw))
        .detach()
        .clone()
        for name, raw, constraint in model.named_parameters_and_constraints()
    }


def likelihood_terms(model: ExactGP) -> tuple[Tensor, Tensor, Tensor]:
    """Return the complexity, data-fit and constant terms of the log likelihood, in float64."""
    marginal = model.likelihood(prior(model), *model.train_inputs)
    residual = model.train_targets - marginal.mean
    if len(marginal.event_shape) > 1:
        residual = (residual if marginal._interleaved else residual.mT).flatten(-2)
    covariance = marginal.lazy_covariance_matrix.evaluate_kernel()
    covariance = (
        covariance.expand(*residual.shape[:-1], -1, -1) if residual.dim() > 1 else covariance
    )
    inv_quad, logdet = covariance.inv_quad_logdet(residual.unsqueeze(-1), logdet=True)
    constant = torch.full_like(logdet, -residual.size(-1) / 2, dtype=torch.float64)
    return logdet.double() / -2, inv_quad.double() / -2, constant * math.log(2 * math.pi)


def spread(targets: Tensor) -> Tensor:
    """Return each row's standard deviation as a column; for a constant row, its size or one."""
    deviation, size = targets.std(-1, correction=0, keepdim=True), targets[..., :1].abs()
    return torch.where(deviation > 1e-14 * size, deviation, torch.where(size > 0, size, 1.0))
