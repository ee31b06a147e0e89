"""The tutorial model, input layouts, and a dense twin that shares no code with the package."""

import itertools
import math
import subprocess
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import gpytorch
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood

from gpytorch_hat import DeformationWarning, HatKernel
from gpytorch_hat._solvers.choose import choose_solver

LAYOUTS = ["grid", "random", "unsorted", "repeated", "bursty", "log", "unix"]


class Tutorial(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel=None, likelihood=None, batch=()):
        batch = torch.Size(batch)
        super().__init__(x, y, likelihood or GaussianLikelihood(batch_shape=batch))
        self.mean_module = gpytorch.means.ConstantMean(batch_shape=batch)
        self.covar_module = kernel or ScaleKernel(HatKernel(batch_shape=batch), batch_shape=batch)
        if y.dtype == torch.float64:
            for module in (self.likelihood, self.mean_module, self.covar_module):
                module.double()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def layout(name, n):
    """Return n float64 inputs with a mean spacing of about one."""
    uniform = torch.rand(n, dtype=torch.float64) * n
    grid = torch.arange(n, dtype=torch.float64)
    return {
        "grid": grid,
        "random": uniform.sort().values,
        "unsorted": uniform,
        "repeated": (uniform / 4).floor() * 4,
        "bursty": (uniform / 90).floor() * 90 + torch.randn(n, dtype=torch.float64) * 0.5,
        "log": torch.logspace(-4, math.log10(n), n, dtype=torch.float64),
        "unix": 1.7e9 + grid * 1.1,
    }[name]


def wave(x):
    return torch.sin(x / 4) + 0.3 * torch.randn_like(x)


def make(x, y, lengthscale, noise=0.1, scale=1.3):
    """Build the tutorial model. A tensor of noise is fixed; a number is learned."""
    fixed = torch.is_tensor(noise)
    model = Tutorial(x, y, likelihood=FixedNoiseGaussianLikelihood(noise) if fixed else None)
    model.covar_module.base_kernel.lengthscale = lengthscale
    model.covar_module.outputscale = scale
    model.mean_module.constant = 0.2
    if not fixed:
        model.likelihood.noise = noise
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeformationWarning)
        model(*model.train_inputs).lazy_covariance_matrix.evaluate_kernel()
    return model


def lengthscale(model):
    return model.covar_module.base_kernel.lengthscale


def log_likelihood(model):
    """Return the total log likelihood by GPyTorch's stock route."""
    mll = gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)
    output = model(*model.train_inputs)
    return mll(output, model.train_targets) * output.event_shape.numel()


def dense_hat(a, b, lengthscale):
    distance = (a.double().unsqueeze(-2) - b.double().unsqueeze(-3)).abs()
    return torch.relu(1 - distance / lengthscale.double().unsqueeze(-2)).prod(-1)


def rounded_hat(a, b, lengthscale, rounding):
    """Two second differences of |d|^3: a hat convolved with a narrower one."""
    r, steps = rounding.unsqueeze(-1), {-1: 1, 0: -2, 1: 1}

    def spline(d):
        terms = (
            u * v * (d + i + j * r).abs() ** 3 for i, u in steps.items() for j, v in steps.items()
        )
        return sum(terms)

    d = ((a.unsqueeze(-2) - b.unsqueeze(-3)) / lengthscale.unsqueeze(-2)).clamp(-2, 2)
    return (spline(d) / spline(0 * r)).prod(-1)


class Twin:
    """The same model by a dense Cholesky factor; `kernel(a, b)` defaults to the scaled hat."""

    def __init__(self, model, kernel=None):
        self.kernel = kernel or (
            lambda a, b: (
                model.covar_module.outputscale.double()[..., None, None]
                * dense_hat(a, b, model.covar_module.base_kernel.lengthscale)
            )
        )
        self.x = model.train_inputs[0]
        self.constant = model.mean_module.constant.double().unsqueeze(-1)
        self.residual = (model.train_targets.double() - self.constant).unsqueeze(-1)
        noise = model.likelihood.noise.double() * torch.ones(self.x.size(-2))
        self.lower = torch.linalg.cholesky(self.kernel(self.x, self.x) + torch.diag_embed(noise))

    def whiten(self, values):
        return torch.linalg.solve_triangular(self.lower, values, upper=False)

    def log_likelihood(self):
        logdet = 2 * self.lower.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        quad = self.whiten(self.residual).square().sum((-2, -1))
        return -0.5 * (quad + logdet + self.x.size(-2) * math.log(2 * math.pi))

    def posterior(self, queries):
        queries = queries.unsqueeze(-1) if queries.dim() == 1 else queries
        cross = self.whiten(self.kernel(self.x, queries))
        mean = self.constant + (cross.mT @ self.whiten(self.residual)).squeeze(-1)
        return mean, self.kernel(queries, queries) - cross.mT @ cross


def assert_close(actual, expected, tolerance=1e-8):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def assert_matches_twin(model, queries, kernel=None, tolerance=1e-8):
    """Compare likelihood, gradients, mean, variance and covariance."""
    model.train()
    value, twin = log_likelihood(model), Twin(model, kernel)
    expected = twin.log_likelihood()
    assert_close(value, expected, tolerance)
    parameters = [p for p in model.parameters() if p.requires_grad]
    assert_close(
        torch.autograd.grad(value.sum(), parameters),
        torch.autograd.grad(expected.sum(), parameters),
        tolerance,
    )
    with torch.no_grad():
        posterior = model.eval()(queries)
        mean, covariance = twin.posterior(queries)
        assert_close(posterior.mean, mean, tolerance)
        variance = covariance.diagonal(dim1=-2, dim2=-1)
        assert_close(posterior.variance, variance.expand_as(mean), tolerance)
        assert_close(posterior.covariance_matrix, covariance, tolerance)


def hats_about_a_trend(a, b, kernel):
    hats, w, d = kernel.variance, kernel.interaction, a.size(-1)
    for j in range(d):
        one = (each[..., j, None] for each in (a, b, kernel.lengthscale))
        hats = hats * (1 - w + w * rounded_hat(*one, kernel.rounding))
    typical = (kernel.lengthscale / kernel.sides).prod(-1, keepdim=True) ** (1 / d)
    u, v = (12**0.5 * typical * (x - kernel.centre) / kernel.lengthscale for x in (a, b))
    p, q = ((z**2 - 1) * (1.25 / d) ** 0.5 for z in (u, v))
    bowls = p.sum(-1, keepdim=True) @ q.sum(-1, keepdim=True).mT
    terms = u @ v.mT / d, p @ q.mT, bowls, (u @ v.mT / d) ** 2
    return hats + sum(s * term for s, term in zip(kernel.trend.split(1, -1), terms, strict=True))


def formula(kernel):
    """Return `k(a, b)` for a tree of kernels, with ours written out from their definitions."""

    def circle(a, b):
        apart = torch.remainder(a - b.mT + kernel.period / 2, kernel.period) - kernel.period / 2
        return torch.relu(1 - apart.abs() / kernel.lengthscale)

    def selected(a, b):
        if isinstance(kernel, ScaleKernel):
            return kernel.outputscale[..., None, None] * formula(kernel.base_kernel)(a, b)
        if hasattr(kernel, "kernels"):
            combine = math.prod if isinstance(kernel, gpytorch.kernels.ProductKernel) else sum
            return combine(formula(part)(a, b) for part in kernel.kernels)
        if not type(kernel).__module__.startswith("gpytorch_hat"):
            return kernel(a, b).to_dense()
        if kernel.active_dims is not None:
            a, b = a[..., kernel.active_dims], b[..., kernel.active_dims]
        if hasattr(kernel, "trend"):
            return hats_about_a_trend(a, b, kernel)
        if hasattr(kernel, "rounding"):
            return rounded_hat(a, b, kernel.lengthscale, kernel.rounding)
        if hasattr(kernel, "q"):
            return kernel.forward(a, b).to_dense()  # Held to its formula by its own tests.
        if isinstance(kernel, HatKernel):
            return dense_hat(a, b, kernel.lengthscale)
        if hasattr(kernel, "features"):
            return kernel.features(a) @ kernel.features(b).mT
        if not hasattr(kernel, "period"):
            return ((a - kernel.origin).abs() + (b - kernel.origin).abs().mT - (a - b.mT).abs()) / 2
        if kernel.knots is None:
            return circle(a, b)
        step = kernel.period / kernel.knots
        knots = kernel.origin + step * torch.arange(kernel.knots, dtype=torch.float64).unsqueeze(-1)

        def tents(x):
            apart = torch.remainder(x - knots.T + kernel.period / 2, kernel.period)
            return torch.relu(1 - (apart - kernel.period / 2).abs() / step)

        return tents(a) @ circle(knots, knots) @ tents(b).mT

    return selected


def run(code):
    """Run code in a new process that can import these helpers; return what it prints."""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def forced_solver(name):
    """Return a context in which every operator gets this solver."""

    def choose(size, describe, forced=None):
        return choose_solver(size, describe, name)

    return patch("gpytorch_hat._operators.exact.choose_solver", choose)


def failing_after(count, error):
    """Return a context in which dense factorisations raise, once there have been so many."""
    calls, cholesky = itertools.count(), torch.linalg.cholesky_ex

    def failing(matrix):
        if next(calls) >= count:
            raise error
        return cholesky(matrix)

    return patch("torch.linalg.cholesky_ex", failing)
