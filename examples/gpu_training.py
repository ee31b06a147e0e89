"""Train a batch of detectors, each with its own inputs and lengthscale, on any device."""

import argparse

import gpytorch
import torch

from gpytorch_hat import DeformationMonitor, HatKernel, deformation


class Detectors(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        batch = {"batch_shape": y.shape[:-1]}
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(**batch))
        self.mean_module = gpytorch.means.ConstantMean(**batch)
        self.covar_module = gpytorch.kernels.ScaleKernel(HatKernel(**batch), **batch)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--detectors", type=int, default=8)
parser.add_argument("--points", type=int, default=20_000)
options = parser.parse_args()

torch.manual_seed(0)
hours = torch.rand(options.detectors, options.points, 1) * options.points / 12
periods = torch.linspace(6, 24, options.detectors).unsqueeze(-1)
flows = torch.sin(hours[..., 0] * 2 * torch.pi / periods) + 0.2 * torch.randn(hours.shape[:2])

model = Detectors(hours, flows).to(options.device)  # The only line that names the device.
mll = gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)
optimizer, monitor = torch.optim.Adam(model.parameters(), lr=0.1), DeformationMonitor(model)
for _ in range(80):
    optimizer.zero_grad()
    loss = -mll(model(*model.train_inputs), model.train_targets).sum()
    loss.backward()
    optimizer.step()
    monitor()

lengthscales = model.covar_module.base_kernel.lengthscale.flatten().tolist()
for k, (report, length) in enumerate(zip(deformation(model).members, lengthscales, strict=True)):
    print(f"detector {k} is {report.status}: a lengthscale of {length:.2f} hours")
