import copy

import numpy as np
import pytest
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.priors import LogNormalPrior
from helpers import Tutorial, assert_close, dense_hat, layout, wave

from gpytorch_hat import HatKernel, SumKernel, average, fit, lengthscale_bound


@pytest.mark.slow
def test_against_brute_force_integration():
    """Lengthscale and noise uniform in their logarithms, and a prior on the outputscale."""
    x = layout("random", 14).unsqueeze(-1)
    y, queries = wave(3 * x[:, 0]), torch.tensor([[-1.0], [4.2], [9.1], [16.0]]).double()
    kernel = ScaleKernel(HatKernel(), outputscale_prior=LogNormalPrior(0.0, 1.0))
    model = Tutorial(x, y, kernel, GaussianLikelihood(noise_constraint=Interval(1e-3, 1.0)))
    model.mean_module.requires_grad_(False)
    fit(model)

    def midpoints(low, high, count):
        edges = torch.linspace(np.log(low), np.log(high), count + 1, dtype=torch.float64)
        return ((edges[1:] + edges[:-1]) / 2).exp()

    axes = (
        midpoints(lengthscale_bound(x).item(), 2 * np.ptp(x.numpy()), 150),
        midpoints(0.02, 50, 20),
        midpoints(1e-3, 1, 16),
    )
    length, scale, noise = torch.cartesian_prod(*axes).T[..., None, None]
    noisy = scale * dense_hat(x, x, length) + noise * torch.eye(14)
    evidence = torch.distributions.MultivariateNormal(0 * y, noisy).log_prob(y)
    weights = (evidence - scale.flatten().log() ** 2 / 2).softmax(0)
    cross = scale * dense_hat(x, queries, length)
    solved = torch.linalg.solve(noisy, cross)
    means, variances = y @ solved, scale[..., 0] - (cross * solved).sum(-2)
    mean = weights @ means
    deviation = (weights @ (variances + (means - mean) ** 2)).sqrt()

    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    averaged = average(model, samples=250)
    mixture = averaged(queries)
    assert ((mixture.mean - mean) / deviation).abs().max() < 0.08
    assert (mixture.stddev / deviation - 1).abs().max() < 0.08
    logs = averaged.hyperparameters["covar_module.base_kernel.lengthscale"].flatten().log()
    assert abs(averaged.weights.double() @ logs - weights @ length.flatten().log()) < 0.15
    # The best state alone is further off, so the tolerances above mean something.
    assert (model(queries).stddev / deviation - 1).abs().max() > 0.15
    assert_close(model.state_dict(), state, 0)
    assert torch.equal(random_state, torch.get_rng_state())


def test_bad_arguments():
    x = layout("grid", 9)
    with pytest.raises(ValueError, match="samples"):
        average(Tutorial(x, x), samples=0)
    with pytest.raises(ValueError, match="without a batch"):
        average(Tutorial(x, x.expand(2, -1), batch=[2]))


@pytest.mark.parametrize("n", [2000, 2001])
@pytest.mark.slow
def test_the_prior_of_a_second_hat_is_not_cut(n):
    x, hats = layout("grid", n), [HatKernel(), HatKernel()]
    hats[0].lengthscale, hats[1].lengthscale = 80.0, 500.0
    kernel = SumKernel(*hats).double().eval()
    y = kernel(x).evaluate_kernel().zero_mean_mvn_samples(1)[0].detach()
    model = Tutorial(x, y, kernel)
    model.likelihood.noise = 2e-4
    lengths = average(model, samples=1).hyperparameters["covar_module.kernels.0.lengthscale"]
    assert lengths.item() == pytest.approx(80, abs=2)
