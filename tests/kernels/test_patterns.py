"""GPyTorch's usual models, each trained by a short run of Adam, against a plain constraint."""

import gpytorch
import pytest
import torch
from gpytorch import kernels, likelihoods, variational
from gpytorch.constraints import Positive
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from helpers import assert_close, formula

from gpytorch_hat import HatKernel

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def wave(x, phase=0.0):
    return (5 * x + phase).sin()


def readings(truth):
    return truth + 0.05 * torch.randn_like(truth)


class Exact(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel, likelihood=None):
        super().__init__(x, y, likelihood or likelihoods.GaussianLikelihood())
        self.covar_module = kernel

    def forward(self, x):
        return MultivariateNormal(torch.zeros(len(x)), self.covar_module(x))


class Hadamard(Exact):
    def __init__(self, *args):
        super().__init__(*args)
        self.tasks = kernels.IndexKernel(2)

    def forward(self, x, task):
        return MultivariateNormal(torch.zeros(len(x)), self.covar_module(x) * self.tasks(task))


class Independent(Exact):
    def forward(self, x):
        each = MultivariateNormal(torch.zeros(2, len(x)), self.covar_module(x))
        return MultitaskMultivariateNormal.from_batch_mvn(each)


class Sparse(gpytorch.models.ApproximateGP):
    def __init__(self, points, kernel, family):
        super().__init__(variational.VariationalStrategy(self, points, family(len(points))))
        self.mean_module, self.covar_module = gpytorch.means.ZeroMean(), kernel
        self.likelihood = likelihoods.GaussianLikelihood()

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


def trained(model, steps, rate, mll=None, x=None, y=None):
    mll = mll or gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)
    inputs, y = (model.train_inputs, model.train_targets) if x is None else ([x], y)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        (-mll(model(*inputs), y)).backward()
        optimizer.step()
    return model.eval()


def hadamard(hat):
    x, task, queries = torch.rand(160), torch.arange(160) % 2, torch.rand(160)
    model = trained(Hadamard((x, task), readings(wave(x, task)), hat()), 40, 0.03)
    return model(queries, task).mean - wave(queries, task)


def independent(hat):
    x, queries, phases = torch.rand(60, 1), torch.rand(99, 1), torch.tensor([0, 1])
    kernel = kernels.ScaleKernel(hat(batch_shape=torch.Size([2])))
    likelihood = likelihoods.MultitaskGaussianLikelihood(2)
    model = trained(Independent(x, readings(wave(x, phases)), kernel, likelihood), 40, 0.1)
    return model(queries).mean - wave(queries, phases)


def interpolated(hat, unit=1.0):
    x, queries = torch.rand(150, 2), 0.1 + 0.8 * torch.rand(99, 2)
    line = kernels.GridInterpolationKernel(kernels.ScaleKernel(hat()), 50, num_dims=1)
    kernel = kernels.ProductStructureKernel(line, 2)
    model = trained(Exact(unit * x, readings(wave(x / 2).prod(-1)), kernel), 15, 0.2)
    return model(unit * queries).mean - wave(queries / 2).prod(-1)


def inducing(hat):
    x, queries, likelihood = torch.rand(200), torch.rand(99), likelihoods.GaussianLikelihood()
    kernel = kernels.InducingPointKernel(hat(), torch.linspace(0, 1, 20), likelihood)
    model = trained(Exact(x, readings(wave(x)), kernel, likelihood), 40, 0.1)
    return model(queries).mean - wave(queries)


def delta(hat):
    x, queries, points = torch.rand(200), torch.rand(99), torch.linspace(0, 1, 20)
    model = Sparse(points, kernels.ScaleKernel(hat()), variational.DeltaVariationalDistribution)
    mll = gpytorch.mlls.PredictiveLogLikelihood(model.likelihood, model, len(x))
    return trained(model, 100, 0.02, mll, x, readings(wave(x)))(queries).mean - wave(queries)


def plain(**options):
    return HatKernel(lengthscale_constraint=Positive(), **options)


def error(pattern, *args):
    torch.manual_seed(0)
    return pattern(*args).abs().mean().item()


@pytest.mark.parametrize("pattern", [hadamard, independent, interpolated, inducing, delta])
def test_the_default_is_about_as_good_as_a_plain_constraint(pattern):
    assert error(pattern, HatKernel) < min(0.1, 1.3 * error(pattern, plain))


def test_a_grid_bounds_the_lengthscale_in_any_unit():
    assert error(interpolated, HatKernel, 1e3) < 1.3 * error(interpolated, HatKernel)


class Twin(kernels.Kernel):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, a, b, diag=False, **params):
        matrix = formula(self.kernel)(a, b)
        return matrix.diagonal() if diag else matrix


def test_fantasies_of_a_variational_model_are_those_of_a_dense_twin():
    x, kernel = torch.rand(30, 1).double(), plain().double().requires_grad_(False)
    results = []
    for each in (kernel, Twin(kernel)):
        torch.manual_seed(0)
        model = Sparse(x[:8], each, variational.CholeskyVariationalDistribution).double()
        mll = gpytorch.mlls.VariationalELBO(model.likelihood, model, len(x))
        trained(model, 5, 0.05, mll, x, wave(x[:, 0]))
        posterior = model.get_fantasy_model(x[20:] / 2, wave(x[20:, 0]))(x)
        results.append([posterior.mean, posterior.variance])
    assert_close(*results, tolerance=1e-6)
