"""A fitted model's terms, in its user's units."""

import math

import pandas as pd
import torch
from gpytorch.kernels import Kernel
from gpytorch.models import ExactGP

from .._exact_gp import is_robust
from .._kernels.seasonal import CovariateKernel, FadingKernel
from .._kernels.sum import split_terms
from .._model_copy import ModelCopy
from .._numbers import Column
from .._operators.pointwise import PointwiseOperator
from .._training_data import columns, hyperparameters
from .components import feature_moments
from .wording import is_hat_gp, length, number, term_names

_MOST_VALUES = 10
_SAMPLE = 500  # The rows over which a term's variance is averaged.


def covariate_effects(private: ModelCopy) -> pd.DataFrame | None:
    """Return the posterior mean and the 95% limits of the effects of a model's covariates."""
    if not (is_hat_gp(private.model) and private.model._design.covariates) or private.batch:
        return None
    terms, system = private.train.prior.terms, private.train.system()
    asked = terms[-1].select(slice(1), slice(1))
    _, mean, covariance = feature_moments(terms, asked, system, private.weights)
    reach = 1.96 * covariance.diagonal().clamp_min(0).sqrt()
    table = torch.stack([mean, mean - reach, mean + reach], -1).numpy(force=True)
    return pd.DataFrame(table, private.model._design.effects, ["mean", "lower", "upper"])


def summarise(private: ModelCopy, effects: pd.DataFrame | None) -> tuple[str, ...]:
    """Describe a ``HatGP`` by its terms' roles, and any other model by its parameters."""
    model = private.model
    if not is_hat_gp(model) or private.batch:
        values = {k: v.flatten().tolist() for k, v in hyperparameters(model).items()}
        short = {name: each for name, each in values.items() if len(each) <= _MOST_VALUES}
        return tuple(f"{k}: {', '.join(f'{v:.4g}' for v in each)}" for k, each in short.items())

    x = torch.cat(private.inputs, -1)
    x = x[torch.linspace(0, len(x) - 1, _SAMPLE, device=x.device).long()]
    kernels, terms = zip(*split_terms(model.covar_module, [x]), strict=True)
    transform = model._design.transform
    lines = [f"values are of {transform}(y)"] if transform else []
    if not model._design.seasons:  # Seasons and drift share the level with the constant.
        lines.append(f"mean: {number(model.mean_module.constant.item(), 4)}")
    for name, kernel, term in zip(term_names(model, kernels), kernels, terms, strict=True):
        if not isinstance(kernel, CovariateKernel):
            spread = number(term.diagonal().mean().sqrt().item())
            lines.append(f"{name}: spread {spread}{_details(kernel, term, columns(model))}")
    lines.append(_noise(model))
    for name, *values in () if effects is None else effects.itertuples():
        lines.append("{}: {} (95% between {} and {})".format(name, *map(number, values)))
    return tuple(lines)


def _details(kernel: Kernel, term: PointwiseOperator, inputs: tuple[Column, ...]) -> str:
    if isinstance(kernel, FadingKernel) and kernel.season is None:
        return f", half gone after {length(_half_life(kernel, term), inputs[0])}"
    if isinstance(kernel, FadingKernel) and (season := kernel.season):
        changing = kernel.variance[kernel.groups[0].size :].sum().sqrt().item()
        zone = f", by the clocks of {season.zone}" if season.zone else ""
        return f", of which {number(changing)} changes; {season.knots} knots{zone}"
    lengths = map(length, kernel.lengthscale.flatten().tolist(), inputs)
    return f", lengthscale {', '.join(lengths)}"


def _half_life(kernel: FadingKernel, term: PointwiseOperator) -> float:
    """Return the lag at which a mixture of levels keeps half of its correlation."""
    times = [1 / rate for group in kernel.groups for rate in group.rates() if rate]
    ends = math.log10(min(times) / 2), math.log10(max(times) * 2)
    points = term.x1.new_ones(300, term.x1.size(-1))
    points[:, 0] = torch.logspace(*ends, len(points), dtype=points.dtype, device=points.device)
    points[0, 0] = 0
    covariances = term._values(points, points[:1], term.parameter)
    return points[(covariances - covariances[0] / 2).abs().argmin(), 0].item()


def _noise(model: ExactGP) -> str:
    likelihood = model.likelihood
    line = f"noise: spread {number(likelihood.noise.mean().sqrt().item())}"
    if spread := getattr(likelihood, "spread", None):
        least, most = spread.profiles[:, 1].aminmax()
        line += f", and from {least:.2g} to {most:.2g} times that through the season"
    if is_robust(model):
        line += f"; {int(likelihood.excess.noise.count_nonzero()):,} wild readings weigh less"
    return line
