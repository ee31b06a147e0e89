"""The surrogate on a GPU. Without one, ``tests/device`` checks its kernel's tensor operations."""

import copy

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.optim import optimize_acqf
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch import ExactMarginalLogLikelihood
from helpers import assert_close

from gpytorch_hat.botorch import HatSingleTaskGP

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def fitted(x, outputs=1):
    y = -(x - 0.4).abs().sum(-1, keepdim=True) * torch.arange(1, outputs + 1).to(x)
    model = HatSingleTaskGP(x, y + 0.05 * (40 * x[:, :1]).sin())
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("d", [1, 4])
def test_a_posterior_and_its_slopes_equal_the_cpu(d, outputs):
    model = fitted(torch.rand(70, d, dtype=torch.float64).cuda(), outputs)
    queries, results = torch.rand(9, 3, d, dtype=torch.float64), []
    for place in ("cpu", "cuda"):
        points = queries.to(place).requires_grad_()
        posterior = copy.deepcopy(model).to(place).posterior(points)
        (slopes,) = torch.autograd.grad((posterior.mean + posterior.variance).sum(), points)
        results.append([each.cpu() for each in (posterior.mean, posterior.variance, slopes)])
    assert_close(*results, 1e-6)


@pytest.mark.parametrize("q", [1, 2])
@pytest.mark.parametrize("d", [1, 3])
def test_a_search_goes_to_the_peak(d, q):
    x = torch.rand(40, d, dtype=torch.float64).cuda()
    model = fitted(x)
    best = model.posterior(x).mean.max().detach()
    function = (
        LogExpectedImprovement(model, best) if q == 1 else qLogNoisyExpectedImprovement(model, x)
    )
    candidates, _ = optimize_acqf(function, x.new_tensor([[0], [1]]).expand(2, d), q, 4, 128)
    assert candidates.is_cuda
    assert (candidates - 0.4).abs().amax(-1).min() < 0.2


@pytest.mark.parametrize("d", [1, 3])
def test_paths_have_the_posterior_mean(d):
    model = fitted(torch.rand(30, d, dtype=torch.float64).cuda())
    queries = torch.rand(10, d, dtype=torch.float64).cuda()
    posterior, values = (
        model.posterior(queries),
        draw_matheron_paths(model, torch.Size([512]))(queries),
    )
    assert (
        (values.mean(0) - posterior.mean[:, 0]).abs() < 0.3 * posterior.variance[:, 0].sqrt()
    ).all()
