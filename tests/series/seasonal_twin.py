"""Series to fit, and a ``HatGP`` as dense matrices, from the definitions of its terms."""

import itertools

import numpy as np
import pandas as pd
import torch
from helpers import formula

DAY, WEEK = pd.Timedelta(days=1), pd.Timedelta(days=7)


def traffic(days=21, seed=0):
    """Return hourly counts with rush hours, quiet weekends, and effects of rain and holidays."""
    random = np.random.default_rng(seed)
    time = pd.date_range("2024-05-06", periods=24 * days, freq="h")
    rush = np.exp(-((time.hour - 8) ** 2) / 4) + np.exp(-((time.hour - 17) ** 2) / 6)
    rain = random.exponential(2, len(time)) * (random.random(len(time)) < 0.2)
    holiday = np.asarray(time.day % 10 == 0)
    root = 3 + 20 * rush * np.where(time.day_of_week < 5, 1, 0.4) - 0.2 * rain - 1.0 * holiday
    flow = random.poisson(np.maximum(root, 0) ** 2)
    return pd.DataFrame({"time": time, "flow": flow, "rain": rain, "holiday": holiday})


def group_terms(group, season, a, b):
    lag, kind = (a[:, None] - b).abs(), type(group).__name__
    if kind == "Trend":
        line = torch.outer(a - group.centre, b - group.centre) / group.unit**2
        return [line + 8 * torch.exp(-lag / (16 * group.unit))]
    if kind == "Levels":
        pairs = itertools.pairwise(group.times) if group.is_smooth else ()
        smooth = [(t * (-lag / t).exp() - s * (-lag / s).exp()) / (t - s) for s, t in pairs]
        return [torch.exp(-lag / time) for time in group.times] + smooth
    knots = torch.arange(group.knots, dtype=torch.float64) / group.knots

    def hat(one, other, width):
        return torch.relu(1 - ((one[:, None] - other + 0.5) % 1 - 0.5).abs() / width)

    u, v = (hat((t - season.origin) / season.period, knots, 1 / group.knots) for t in (a, b))
    return [u @ hat(knots, knots, w) @ v.T * torch.exp(-lag / group.time) for w in group.widths]


def term_matrix(kernel, a, b):
    """The tables ``a`` and ``b`` hold the times, and then any covariates."""
    if hasattr(base := getattr(kernel, "base_kernel", None), "centres"):
        u, v = ((each[:, 1:] - base.centres) / base.sizes for each in (a, b))
        return kernel.outputscale * u @ v.T
    if not hasattr(kernel, "groups"):
        return formula(kernel)(a, b)
    a, b, terms = a[:, 0], b[:, 0], []
    for group in kernel.groups:
        scales = torch.outer(kernel.spread(a)[:, group.scale], kernel.spread(b)[:, group.scale])
        terms += [scales * term for term in group_terms(group, kernel.season, a, b)]
    return sum(variance * term for variance, term in zip(kernel.variance, terms, strict=True))


class SeriesTwin:
    def __init__(self, model):
        self.model, self.x = model, torch.cat(model.train_inputs, -1)
        self.kernels = getattr(model.covar_module, "kernels", [model.covar_module])
        self.residual = model.train_targets - model.mean_module.constant
        excess = getattr(model.likelihood, "excess", None)
        noise = self.noise(self.x) + (excess.noise if excess else 0)
        self.matrix = self.prior(self.x, self.x) + noise.diag()

    def prior(self, a, b, terms=slice(None)):
        return sum(term_matrix(kernel, a, b) for kernel in self.kernels[terms])

    def noise(self, x):
        spread = getattr(self.model.likelihood, "spread", None)
        return self.model.likelihood.noise * (
            spread(x[:, 0])[:, 3] ** 2 if spread else x[:, 0] ** 0
        )

    def log_likelihood(self):
        law = torch.distributions.MultivariateNormal(0 * self.residual, self.matrix)
        return law.log_prob(self.residual)

    def posterior(self, x, terms=slice(None)):
        """Return the mean, without the constant, and the covariance of some terms' sum."""
        cross = self.prior(self.x, x, terms)
        weights = torch.linalg.solve(self.matrix, cross)
        return self.residual @ weights, self.prior(x, x, terms) - cross.T @ weights
