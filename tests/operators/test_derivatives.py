"""Derivatives beyond the first, through Pyro, and through samples: right, or refused."""

import pyro
import pytest
import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import ScaleKernel
from gpytorch.priors import LogNormalPrior
from helpers import Tutorial, Twin, assert_close, layout, log_likelihood, make, wave
from torch.autograd import forward_ad
from torch.autograd.functional import hessian

from gpytorch_hat import HatKernel, PeriodicHatKernel


@pytest.mark.parametrize(("n", "m"), [(12, 1), (12, 4), (400, 4), (400, 12)])
@pytest.mark.slow
def test_the_hessian_of_a_prediction_by_its_queries(n, m):
    x = layout("random", n)
    model, queries = make(x, wave(x), 4.1).eval(), 10 * torch.rand(m, dtype=torch.float64)

    def ours(points):
        posterior = model(points)
        return (posterior.mean**2 + posterior.variance).sum() + posterior.covariance_matrix.sum()

    def twin(points):
        mean, covariance = Twin(model).posterior(points)
        return (mean**2 + covariance.diagonal()).sum() + covariance.sum()

    assert_close(hessian(ours, queries), hessian(twin, queries))


@pytest.mark.parametrize("n", [12, 400])
def test_second_derivatives_of_the_likelihood(n):
    x = layout("random", n)
    model = make(x, wave(x), 4.1)
    level = model.mean_module.raw_constant
    (slope,) = torch.autograd.grad(log_likelihood(model), level, create_graph=True)
    (expected,) = torch.autograd.grad(Twin(model).log_likelihood(), level, create_graph=True)
    assert_close(torch.autograd.grad(slope, level), torch.autograd.grad(expected, level))
    for raw in model.covar_module.parameters():
        (slope,) = torch.autograd.grad(log_likelihood(model), raw, create_graph=True)
        with pytest.raises(NotImplementedError, match="Second derivatives"):
            torch.autograd.grad(slope.sum(), raw, allow_unused=True)


@pytest.mark.parametrize("n", [12, 400])
def test_forward_mode_is_refused(n):
    x = layout("random", n)
    matrix = HatKernel().double().requires_grad_(False)(x).evaluate_kernel()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        matrix.add_diagonal(forward_ad.make_dual(x[1], x[1])).logdet()


def pyro_model(kernel, x, y):
    kernel.register_prior("prior", LogNormalPrior(1.0, 1.0), "lengthscale")
    model = Tutorial(x, y, ScaleKernel(kernel))

    def sample():
        drawn = model.pyro_sample_from_prior()
        pyro.sample("y", drawn.likelihood(drawn(x)), obs=y)

    return model, sample


@pytest.mark.parametrize("value", [0.7, 6.3])
@pytest.mark.parametrize("has_bounds", [False, True])
@pytest.mark.parametrize("n", [30, 400])
def test_pyro_gets_the_gradient_of_a_stock_constraint(n, has_bounds, value):
    x = layout("grid", n)
    y, results = wave(x), []
    for kernel in (HatKernel(), HatKernel(lengthscale_constraint=Positive())):
        _, sample = pyro_model(kernel.initialize_from_data(x) if has_bounds else kernel, x, y)
        draw = torch.tensor([[value]], dtype=torch.float64, requires_grad=True)
        given = pyro.condition(sample, {"covar_module.base_kernel.prior": draw})
        density = pyro.poutine.trace(given).get_trace().log_prob_sum()
        results.append([density, *torch.autograd.grad(density, draw)])
    assert_close(*results)


def test_pyros_samples_load_as_a_batch():
    x = layout("grid", 30)
    y, draws = wave(x), torch.tensor([0.7, 2.5, 6.3], dtype=torch.float64)
    model, _ = pyro_model(HatKernel().initialize_from_data(x), x, y)
    model.pyro_load_from_samples({"covar_module.base_kernel.prior": draws.view(3, 1, 1)})
    assert_close(model.covar_module.base_kernel.lengthscale.flatten(), draws)
    means = model.eval()(x[:5, None].expand(3, 5, 1) + 0.3).mean
    assert_close(means, Twin(model).posterior(x[:5] + 0.3)[0])


@pytest.mark.parametrize("lengthscale", [3.3, 12.0])  # The second makes the covariance singular.
def test_samples_of_a_season_have_the_gradient_of_its_covariance(lengthscale):
    kernel, x = PeriodicHatKernel(24, 24).double().eval(), layout("grid", 400)
    kernel.lengthscale = lengthscale * (1 + 1e-15)
    draws = kernel(x).evaluate_kernel().zero_mean_mvn_samples(4000)
    (slope,) = torch.autograd.grad((draws[:, 2:] * draws[:, :-2]).mean(), kernel.raw_lengthscale)
    (expected,) = torch.autograd.grad(kernel(x[:3]).to_dense()[0, 2], kernel.raw_lengthscale)
    assert slope.item() == pytest.approx(expected.item(), rel=0.1)
