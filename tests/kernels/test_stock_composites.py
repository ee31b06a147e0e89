"""GPyTorch's own kernel algebra around the hat."""

import operator

import gpytorch
import pytest
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import LinearKernel, MultitaskKernel, RBFKernel, ScaleKernel
from helpers import (
    Tutorial,
    Twin,
    assert_close,
    assert_matches_twin,
    dense_hat,
    formula,
    layout,
    log_likelihood,
    wave,
)
from linear_operator import to_linear_operator

from gpytorch_hat import HatKernel, PeriodicHatKernel, deformation, fit, lengthscale_bound


def hat(column):
    return HatKernel(active_dims=[column])


def table(n=60):
    x = torch.rand(n, 2, dtype=torch.float64) * torch.tensor([10.0, 1000.0])
    return x, torch.sin(x[:, 0]) + torch.cos(x[:, 1] / 150) + 0.1 * torch.randn(n)


COMPOSITES = {
    "sum": lambda: ScaleKernel(hat(0)) + ScaleKernel(hat(1)),
    "product": lambda: ScaleKernel(hat(0) * hat(1)),
    "with smooth": lambda: ScaleKernel(RBFKernel(active_dims=[0]) * hat(1)) + hat(0),
    "with linear": lambda: LinearKernel(active_dims=[0]) * hat(1) + hat(0),
    "anova": lambda: ScaleKernel(hat(0)) + ScaleKernel(hat(1)) + ScaleKernel(hat(0) * hat(1)),
    "seasonal": lambda: ScaleKernel(PeriodicHatKernel(6.28, active_dims=[0]) * hat(1)),
}


@pytest.mark.parametrize("name", COMPOSITES)
@pytest.mark.slow
def test_stock_composites(name):
    x, y = table()
    model = Tutorial(x, y, COMPOSITES[name]())
    start = log_likelihood(model).item()
    for kernel in model.modules():
        if type(kernel) is HatKernel:
            own = lengthscale_bound(x[:, kernel.active_dims])
            assert kernel.raw_lengthscale_constraint.lower_bound == own
            kernel.lengthscale = 1.01 * kernel.lengthscale  # Off the kink at twice a gap.
    assert_matches_twin(model, table(20)[0], formula(model.covar_module))
    result = fit(model)
    assert result.log_likelihood > start + 10
    assert result.log_likelihood == pytest.approx(
        Twin(model, formula(model.covar_module)).log_likelihood().item()
    )


def test_a_stock_sum_of_hats_keeps_an_exact_likelihood(no_dense):
    x = layout("random", 1200)
    model = Tutorial(x, wave(x), ScaleKernel(HatKernel()) + HatKernel())
    assert_close(log_likelihood(model), Twin(model, formula(model.covar_module)).log_likelihood())


@pytest.mark.parametrize("degree", [1, 2])
def test_additive_structure_by_batches(degree):
    class Additive(Tutorial):
        def forward(self, x):
            each = self.covar_module(x.mT.unsqueeze(-1))
            if degree == 1:
                return MultivariateNormal(self.mean_module(x), each.sum(dim=-3))
            total = gpytorch.utils.sum_interaction_terms(each.to_dense(), max_degree=2, dim=-3)
            return MultivariateNormal(self.mean_module(x), to_linear_operator(total))

    def twin(a, b):
        each = dense_hat(a.mT.unsqueeze(-1), b.mT.unsqueeze(-1), model.covar_module.lengthscale)
        return each.sum(0) + (degree - 1) * each.prod(0)

    x, y = table()
    model = Additive(x, y, HatKernel(batch_shape=torch.Size([2])))
    assert_matches_twin(model, table(20)[0], twin)
    bounds = model.covar_module.raw_lengthscale_constraint.lower_bound
    assert_close(bounds.flatten(), lengthscale_bound(x.mT.unsqueeze(-1)).flatten())
    assert fit(model).deformation.status == "ok"


class Warped(Tutorial):
    def __init__(self, x, y, warp):
        super().__init__(x, y)
        self.warp = warp

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(self.warp(x)))


@pytest.mark.parametrize("n", [50, 900])
@pytest.mark.parametrize("kind", ["monotonic", "folded", "learned"])
@pytest.mark.slow
def test_input_warps(kind, n, no_dense):
    layers = torch.nn.Linear(1, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)
    learned = torch.nn.Sequential(*layers).double()
    warp = {"monotonic": torch.exp, "folded": torch.sin, "learned": learned}[kind]
    x = 6 * torch.rand(n, dtype=torch.float64) - 3
    model = Warped(x, wave(9 * x.sin()), warp)

    def twin(a, b):
        return formula(model.covar_module)(warp(a), warp(b))

    assert_matches_twin(model, 6 * torch.rand(30, dtype=torch.float64) - 3, twin)
    bound = model.covar_module.base_kernel.raw_lengthscale_constraint.lower_bound
    assert bound == lengthscale_bound(warp(x.unsqueeze(-1)))
    assert fit(model, "lbfgs").log_likelihood == pytest.approx(
        Twin(model, twin).log_likelihood().item()
    )


class Tasks(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.MultitaskGaussianLikelihood(2))
        self.mean_module = gpytorch.means.MultitaskMean(gpytorch.means.ZeroMean(), 2)
        self.covar_module = MultitaskKernel(HatKernel(), num_tasks=2)
        self.double()

    def forward(self, x):
        return MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))


@pytest.mark.slow
def test_multitask():
    x = layout("random", 40).unsqueeze(-1)
    y, queries = torch.cat([wave(x), -wave(x)], -1), x[:7] + 0.4
    model = Tasks(x, y)
    result = fit(model)
    assert result.deformation.status == "ok"

    def twin(a, b):
        kernel = model.covar_module
        data = dense_hat(a, b, kernel.data_covar_module.lengthscale)
        return torch.kron(data, kernel.task_covar_module.covar_matrix.to_dense())

    noise = (model.likelihood.noise + model.likelihood.task_noises).repeat(40)
    noisy, cross = twin(x, x) + noise.diag(), twin(x, queries)
    expected = torch.distributions.MultivariateNormal(0 * noise, noisy).log_prob(y.flatten())
    assert result.log_likelihood == pytest.approx(expected.item())
    weights, posterior = torch.linalg.solve(noisy, cross), model(queries)
    assert_close(posterior.mean.flatten(), y.flatten() @ weights, 1e-6)
    assert_close(posterior.covariance_matrix, twin(queries, queries) - cross.T @ weights, 1e-6)


@pytest.mark.slow
def test_a_task_index_as_a_second_input():
    class Hadamard(Tutorial):
        def forward(self, x, task):
            return MultivariateNormal(
                self.mean_module(x), self.covar_module(x).mul(self.tasks(task))
            )

    x, task = layout("random", 60), torch.arange(60) % 2
    model = Hadamard((x, task), wave(x) * (1 + task))
    model.tasks = gpytorch.kernels.IndexKernel(2).double()
    result = fit(model, "lbfgs")
    tasks = model.tasks.covar_matrix.to_dense()
    twin = Twin(model, lambda a, b: formula(model.covar_module)(a, b) * tasks[task][:, task])
    assert result.log_likelihood == pytest.approx(twin.log_likelihood().item())
    assert (tasks[1, 1] / tasks[0, 0]).item() > 2
    assert deformation(model).status == "ok"


def test_variational():
    class Dense(gpytorch.kernels.Kernel):
        def forward(self, a, b, diag=False, **params):
            matrix = dense_hat(a, b, kernel.lengthscale)
            return matrix.diagonal() if diag else matrix

    class Sparse(gpytorch.models.ApproximateGP):
        def __init__(self, kernel):
            start = gpytorch.variational.CholeskyVariationalDistribution(20, mean_init_std=0)
            points = torch.linspace(0, 200, 20)
            super().__init__(gpytorch.variational.VariationalStrategy(self, points, start))
            self.kernel = kernel
            self.double()

        def forward(self, x):
            return MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))

    x, kernel = layout("random", 200), HatKernel()
    y, likelihood, results = wave(x / 3), gpytorch.likelihoods.GaussianLikelihood().double(), []
    for model in (Sparse(kernel), Sparse(Dense())):
        model(x)
        strategy = model.variational_strategy
        strategy._variational_distribution.variational_mean.data.copy_(torch.linspace(-1, 1, 20))
        kernel.lengthscale = 33.3
        elbo = gpytorch.mlls.VariationalELBO(likelihood, model, 200)(model(x), y)
        results.append(
            [elbo, *torch.autograd.grad(elbo, (kernel.raw_lengthscale, strategy.inducing_points))]
        )
    assert_close(*results)
    assert kernel.raw_lengthscale_constraint.lower_bound.item() == pytest.approx(200 / 19, rel=1e-4)


@pytest.mark.parametrize("combine", [operator.add, operator.mul])
def test_arguments_for_a_users_kernel_reach_it(combine):
    class Stretched(RBFKernel):
        def forward(self, a, b, stretch=1, **params):
            return super().forward(a / stretch, b / stretch, **params)

    class Model(Tutorial):
        def forward(self, x):
            return MultivariateNormal(self.mean_module(x), self.covar_module(x, stretch=5))

    def twin(a, b):
        first, second = model.covar_module.kernels
        return combine(formula(first)(a, b), second(a / 5, b / 5).to_dense())

    x = layout("random", 40)
    model = Model(x, wave(x), combine(HatKernel(), Stretched()))
    assert_matches_twin(model, x[:9] + 0.3, twin, 1e-5)
