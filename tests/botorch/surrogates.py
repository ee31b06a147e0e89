"""Data and models that the BoTorch tests share."""

import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch import ExactMarginalLogLikelihood

from gpytorch_hat import HatKernel
from gpytorch_hat.botorch import HatSingleTaskGP


def data(n, d, outputs=1):
    x = 100 + 50 * torch.rand(n, d, dtype=torch.float64)
    y = -(x - 120).abs().sum(-1, keepdim=True) * torch.arange(1, outputs + 1)
    return x, y + 0.3 * torch.randn_like(y)


def box(d):
    return torch.tensor([[100.0] * d, [150.0] * d], dtype=torch.float64)


def stock(x, y, noise=None, **options):
    batch = SingleTaskGP.get_batch_dimensions(x, y)[1]
    kernel = HatKernel(ard_num_dims=x.size(-1), batch_shape=batch, **options)
    return SingleTaskGP(x, y, noise, covar_module=kernel, input_transform=Normalize(x.size(-1)))


def ours(x, y, noise=None):
    return HatSingleTaskGP(x, y, noise, input_transform=Normalize(x.size(-1)))


def fitted(model, **options):
    return fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), **options).model
