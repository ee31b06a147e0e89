"""What fitting and diagnostics read from any ``ExactGP``: its rows, its prior and its likelihood.

GPyTorch's settings belong to the whole process, so nothing here changes one. That rules out
``ExactGP.__call__`` in eval mode and ``evaluate_kernel`` of a stock lazy kernel, which both do.
"""

import contextlib
import math
from collections.abc import Iterator

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods.noise_models import FixedGaussianNoise
from gpytorch.models import ExactGP
from linear_operator.operators import LinearOperator
from torch import Tensor

from ._errors import require_finite, require_finite_mean
from ._kernels.sum import evaluate, with_direct_solver
from ._numbers import Clock, Column
from ._operators.exact import ExactLinearOperator, hide_missing
from ._tensors import align, take
from ._upstream import is_interleaved


@contextlib.contextmanager
def observed_rows(model: ExactGP) -> Iterator[None]:
    """Check the training data of a model in training mode, and hide rows whose target is NaN.

    A member of a batch that has fewer rows than another is filled up with repeats of its own
    inputs, which add no gap, and whose targets are NaN. A row stays if any of its tasks is known.
    """
    inputs, targets = model.train_inputs, model.train_targets
    has_tasks = _check_shapes(model) > 1
    is_known = ~targets.isnan()
    require_finite(targets.where(is_known, 0), "The training targets")
    if is_known.all():
        yield
        return

    rows, is_real = known_rows(is_known.any(-1) if has_tasks else is_known)
    noises = {module: module.noise for module in _fixed_noises(model)}
    try:
        keep_rows(model, rows, has_tasks)
        is_real = is_real.unsqueeze(-1) if has_tasks else is_real
        model.train_targets = model.train_targets.where(is_real, torch.nan)
        yield
    finally:
        model.train_inputs, model.train_targets = inputs, targets
        for module, noise in noises.items():
            module.noise = noise


def keep_rows(model: ExactGP, rows: Tensor, has_tasks: bool = False) -> None:
    """Replace a model's inputs, targets and any fixed noise by some ``(*batch, m)`` rows."""
    targets = model.train_targets
    targets = _take_rows(targets if has_tasks else targets.unsqueeze(-1), rows)
    model.train_inputs = tuple(_take_rows(x, rows) for x in model.train_inputs)
    model.train_targets = targets if has_tasks else targets.squeeze(-1)
    for module in _fixed_noises(model):
        module.noise = _take_rows(module.noise.unsqueeze(-1), rows).squeeze(-1)


def _fixed_noises(model: ExactGP) -> list[FixedGaussianNoise]:
    return [each for each in model.likelihood.modules() if isinstance(each, FixedGaussianNoise)]


def known_rows(is_known: Tensor) -> tuple[Tensor, Tensor]:
    """List each member's known rows, again and again up to the largest count; mark the first."""
    members = is_known.reshape(-1, is_known.size(-1))
    is_known = members[0] if (members == members[0]).all() else is_known
    counts = is_known.sum(-1, keepdim=True)
    if not counts.all():
        member = tuple((counts == 0).nonzero()[0, :-1].tolist())
        raise ValueError(f"Every training target is NaN{f' in member {member}' if member else ''}.")
    places = torch.arange(int(counts.max()), device=counts.device)
    known_first = (~is_known).to(torch.uint8).argsort(dim=-1, stable=True)
    return known_first.gather(-1, places % counts), places < counts


def _take_rows(values: Tensor, rows: Tensor) -> Tensor:
    return take(*align(values, rows.unsqueeze(-1)))


def _check_shapes(model: ExactGP) -> int:
    """Check inputs, targets and noise against each other; return the dimensions of an event."""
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
    for module in _fixed_noises(model):
        if module.noise.shape[-1:] != event[:1]:
            raise ValueError(
                f"There are {event[0]} observations, but the fixed noise has shape "
                f"{tuple(module.noise.shape)}."
            )
    return len(event)


def require_exact_gp(model: object) -> None:
    """Raise unless ``model`` is an ``ExactGP`` with training data."""
    if not isinstance(model, ExactGP):
        raise TypeError(f"Expected a gpytorch.models.ExactGP, but got {type(model).__name__}.")
    if model.train_inputs is None or model.train_targets is None or not model.train_targets.numel():
        raise ValueError("The model has no training data; give it some with `set_train_data`.")


def columns(model: ExactGP) -> tuple[Column, ...]:
    """Return what a model's inputs were before they became numbers."""
    return getattr(model, "_columns", (Column(),) * model.train_inputs[0].size(-1))


def clock(model: ExactGP) -> Clock | None:
    """Return the clock of a model whose one column held datetimes."""
    first, *others = columns(model)
    return Clock(first.zone) if first.kind == "datetimes" and not others else None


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


def observations(
    model: ExactGP, latent: MultivariateNormal
) -> tuple[LinearOperator, Tensor, Tensor | float]:
    """Return the targets' covariance, with a direct solver, and the targets less their mean.

    NaN targets have no effect, but add the third result to the log determinant.
    """
    covariance = evaluate(latent.lazy_covariance_matrix)
    residual = model.train_targets - latent.mean
    if isinstance(latent, MultitaskMultivariateNormal):
        residual = (residual if is_interleaved(latent) else residual.mT).flatten(-2)
        latent = type(latent)(latent.mean, covariance, interleaved=is_interleaved(latent))
    else:
        latent = MultivariateNormal(latent.mean, covariance)
    covariance = model.likelihood(latent, *model.train_inputs).lazy_covariance_matrix
    if residual.detach().sum().isfinite():
        return with_direct_solver(covariance), residual, 0.0
    require_finite_mean(latent.mean)
    return hide_missing(covariance, residual)


def likelihood_terms(model: ExactGP) -> tuple[Tensor, Tensor, Tensor]:
    """Return the complexity, data-fit and constant terms of the log likelihood, in float64."""
    return density_terms(model, *observations(model, prior(model)))


def density_terms(
    model: ExactGP, covariance: LinearOperator, residual: Tensor, excess: Tensor | float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return those terms, given the model's ``observations``."""
    if isinstance(covariance, ExactLinearOperator):
        inv_quad, logdet = covariance.system().inv_quad_logdet(residual.unsqueeze(-1))
        inv_quad = inv_quad.squeeze(-1)
    else:
        covariance = covariance.expand(*residual.shape[:-1], -1, -1)
        inv_quad, logdet = covariance.inv_quad_logdet(residual.unsqueeze(-1), logdet=True)
    is_known = ~model.train_targets.isnan()
    count = is_known.flatten(-2 if is_known.size(-1) < residual.size(-1) else -1).sum(-1)
    terms = logdet.double() - excess, inv_quad.double(), count.double() * math.log(2 * math.pi)
    complexity, data_fit, constant = (term / -2 for term in torch.broadcast_tensors(*terms))
    return complexity, data_fit, constant


def spread(targets: Tensor) -> Tensor:
    """Return each row's standard deviation as a column; for a constant row, its size or one."""
    mean = targets.nanmean(-1, keepdim=True)
    deviation, size = (targets - mean).square().nanmean(-1, keepdim=True).sqrt(), mean.abs()
    return torch.where(deviation > 1e-14 * size, deviation, torch.where(size > 0, size, 1.0))
