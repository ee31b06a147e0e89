"""The kernel in stock BoTorch. `test_imports.py` runs these in a process of their own."""

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from gpytorch import ExactMarginalLogLikelihood
from gpytorch.kernels import Kernel
from helpers import assert_close, dense_hat

from gpytorch_hat import DeformationMonitor, HatKernel, deformation, fit, lengthscale_bound

pytestmark = pytest.mark.filterwarnings("ignore::gpytorch_hat.DeformationWarning")


class Dense(Kernel):
    def __init__(self, lengthscale):
        super().__init__()
        self.length = lengthscale.detach()

    def forward(self, a, b, diag=False, **params):
        matrix = dense_hat(a, b, self.length)
        return matrix.diagonal(dim1=-2, dim2=-1) if diag else matrix


def data(n, d, outputs=1):
    x = 100 + 50 * torch.rand(n, d, dtype=torch.float64)
    y = (x - 120).abs().sum(-1, keepdim=True) * torch.arange(1, outputs + 1)
    return x, y + 0.3 * torch.randn_like(y)


def build(x, y, kernel, noise=None):
    return SingleTaskGP(x, y, noise, covar_module=kernel, input_transform=Normalize(x.size(-1)))


@pytest.mark.parametrize(("n", "d", "outputs"), [(25, 1, 1), (25, 3, 1), (25, 2, 2), (400, 1, 1)])
@pytest.mark.parametrize("known_noise", [False, True])
def test_fit_and_posterior(n, d, outputs, known_noise):
    x, y = data(n, d, outputs)
    noise = torch.full_like(y, 0.09) if known_noise else None
    kernel = HatKernel(ard_num_dims=d, batch_shape=torch.Size([outputs] * (outputs > 1)))
    model = build(x, y, kernel, noise)
    monitor = DeformationMonitor(model, every=5)
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    fit_gpytorch_mll(mll, optimizer_kwargs={"callback": monitor})
    assert monitor.history[0].step == 0
    bound = kernel.raw_lengthscale_constraint.lower_bound.view(-1, d)[0]
    assert_close(bound, lengthscale_bound(x) / (x.amax(0) - x.amin(0)))
    assert min(torch.tensor(deformation(model).location).view(-1)) >= 100

    twin = build(x, y, Dense(kernel.lengthscale), noise)
    twin(*twin.train_inputs)
    twin.likelihood, twin.mean_module = model.likelihood, model.mean_module
    queries = (100 + 50 * torch.rand(6, 3, d, dtype=torch.float64)).requires_grad_()
    results = []
    for each in (model, twin):
        posterior = each.posterior(queries)
        draws = SobolQMCNormalSampler(torch.Size([4]), seed=0)(posterior)
        results.append([posterior.mean, posterior.variance, draws])
        results[-1] += torch.autograd.grad(draws.sum() + posterior.variance.sum(), queries)
        sampler = SobolQMCNormalSampler(torch.Size([2]), seed=0)
        results[-1].append(each.fantasize(queries, sampler).posterior(queries[0] + 1).mean)
    assert_close(*results, tolerance=1e-6)


@pytest.mark.parametrize("d", [1, 2])
def test_acquisitions_find_the_kink(d):
    x, y = data(40, d)
    model = build(x, -y, HatKernel(ard_num_dims=d))
    assert fit(model).deformation.status == "ok"
    box = torch.tensor([[100.0] * d, [150.0] * d], dtype=torch.float64)
    for q, acquisition in [
        (1, LogExpectedImprovement(model, -y.min())),
        (2, qLogNoisyExpectedImprovement(model, x)),
    ]:
        candidates, _ = optimize_acqf(acquisition, box, q, num_restarts=3, raw_samples=64)
        assert (candidates - 120).abs().amax(-1).min() < 8
