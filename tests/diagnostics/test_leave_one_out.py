import gpytorch
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from helpers import Tutorial, assert_close, layout, wave

from gpytorch_hat import HatKernel, PeriodicHatKernel, SumKernel, leave_one_out, solver


def by_deletion(covariance, residual, rows):
    """Return the mean and the variance of some rows, each from a solve without it."""
    moments = []
    for row in rows:
        others = ~residual.isnan() & (torch.arange(len(residual)) != row)
        weights = torch.linalg.solve(covariance[others][:, others], covariance[others, row])
        variance = covariance[row, row] - weights @ covariance[others, row]
        moments.append(torch.stack([weights @ residual[others], variance]))
    return torch.stack(moments).T


def hat(lengthscale):
    kernel = HatKernel()
    kernel.lengthscale = lengthscale
    return kernel


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (lambda: ScaleKernel(hat(9.0)), "band"),
        (lambda: ScaleKernel(hat(150.0)), "graph"),
        (lambda: hat(12.0) * MaternKernel(), "band"),
        (lambda: SumKernel(hat(12.0), PeriodicHatKernel(24, 12)), "graph"),
        (lambda: ScaleKernel(RBFKernel()), "dense"),
    ],
)
def test_against_deleting_rows(kernel, name):
    x = layout("unsorted", 400)
    y = wave(x).index_fill(0, torch.tensor([3, 50]), torch.nan)
    model, rows = Tutorial(x, y, kernel()), [0, 4, 399]
    found = leave_one_out(model)
    assert solver(model) == name
    assert model.training
    assert torch.equal(found.mean.isnan(), y.isnan())
    covariance = model.likelihood(model(x)).lazy_covariance_matrix.to_dense()
    moments = torch.stack([found.mean, found.variance])[:, rows]
    assert_close(moments, by_deletion(covariance, y, rows))


def test_each_member_of_a_batch_has_its_own_gaps():
    x = torch.stack([layout("grid", 30), layout("grid", 30) * 2])
    y = wave(x)
    y[0, :4] = y[1, 9] = torch.nan
    model = Tutorial(x[..., None], y, batch=[2])
    model.covar_module.base_kernel.lengthscale = 7.0
    found, covariances = (
        leave_one_out(model),
        model.likelihood(model(x[..., None])).covariance_matrix,
    )
    assert torch.equal(found.variance.isnan(), y.isnan())
    for k in range(2):
        moments = torch.stack([found.mean[k], found.variance[k]])[:, [5, 29]]
        assert_close(moments, by_deletion(covariances[k], y[k], [5, 29]))


def test_tasks():
    class Tasks(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.MultitaskGaussianLikelihood(2))
            self.kernel = gpytorch.kernels.MultitaskKernel(hat(5.0), 2)

        def forward(self, x):
            mean = x.new_zeros(len(x), 2)
            return gpytorch.distributions.MultitaskMultivariateNormal(mean, self.kernel(x))

    x = layout("grid", 12)
    y = torch.stack([wave(x), -wave(x)], -1)
    model = Tasks(x, y).double()
    found, covariance = leave_one_out(model), model.likelihood(model(x)).covariance_matrix
    moments = torch.stack([found.mean.flatten(), found.variance.flatten()])
    assert_close(moments, by_deletion(covariance, y.flatten(), range(24)))


def test_inducing_points_stay_low_rank(no_dense):
    x, likelihood = layout("grid", 900), gpytorch.likelihoods.GaussianLikelihood()
    kernel = gpytorch.kernels.InducingPointKernel(RBFKernel(), x[::30], likelihood)
    kernel.base_kernel.lengthscale = 40.0
    model = Tutorial(x, wave(x), kernel, likelihood).eval()
    found = leave_one_out(model)
    covariance = likelihood(model.forward(x[:, None])).lazy_covariance_matrix.to_dense()
    moments = torch.stack([found.mean, found.variance])[:, [0, 450]]
    assert_close(moments, by_deletion(covariance, model.train_targets, [0, 450]), 1e-6)
