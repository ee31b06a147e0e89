"""Train on a million points with Adam, on a GPU if there is one, then predict."""

import argparse

import gpytorch
import torch
from tqdm.auto import trange

from gpytorch_hat import DeformationMonitor, HatKernel, deformation


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(HatKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def flow(hours):
    return torch.sin(hours * 2 * torch.pi / 24) + 0.5 * torch.sin(hours * 2 * torch.pi / 7)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--points", type=int, default=1_000_000)
parser.add_argument("--steps", type=int, default=60)
options = parser.parse_args()

torch.manual_seed(0)
span = options.points / 12  # A reading every five minutes, on average.
hours = span * torch.rand(options.points, dtype=torch.float64)  # float32 would merge these times.
readings = flow(hours) + 0.2 * torch.randn_like(hours)

model = Model(hours, readings).to(options.device, torch.float64)
mll = gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)
optimizer, monitor = torch.optim.Adam(model.parameters(), lr=0.1), DeformationMonitor(model)
for _ in (bar := trange(options.steps, desc=f"Adam on {options.device}")):
    optimizer.zero_grad()
    loss = -mll(model(*model.train_inputs), model.train_targets)
    loss.backward()
    optimizer.step()
    monitor()  # Warns if the fit turns bad.
    bar.set_postfix(loss=f"{loss.item():.4f}")

print(f"lengthscale: {model.covar_module.base_kernel.lengthscale.item():.2f} hours")
print(deformation(model))
queries = span * torch.rand(options.points, dtype=torch.float64, device=options.device)
with torch.no_grad():
    posterior = model.eval()(queries)
    error = (posterior.mean - flow(queries)).square().mean().sqrt().item()
    deviation = posterior.stddev.mean().item()
print(f"at {len(queries):,} new times: RMSE {error:.3f}, posterior deviation {deviation:.3f}")
