"""Your own GPyTorch model and training loop, watched by the monitor.

Detectors report every ten minutes or so. From GPyTorch's default lengthscale of 0.69 an RBF
kernel sees no neighbours, gets no gradient and deforms. The hat starts above the gaps.
"""

import warnings

import gpytorch
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel

from gpytorch_hat import DeformationMonitor, DeformationWarning, HatKernel, deformation


class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = ScaleKernel(kernel)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def train(model, optimizer, steps, monitor):
    mll = gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)

    def closure():
        optimizer.zero_grad()
        loss = -mll(model(*model.train_inputs), model.train_targets)
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
        monitor()


def main():
    warnings.simplefilter("ignore", DeformationWarning)  # The reports below say it all.
    torch.manual_seed(0)
    minutes = 10 * torch.arange(144, dtype=torch.float64) + torch.rand(144)
    flow = torch.sin(minutes / 60) + 0.1 * torch.randn(144)

    for kernel in (HatKernel, RBFKernel):
        for name, steps in (("Adam", 100), ("L-BFGS", 5)):
            model = Model(minutes, flow, kernel()).double()
            if name == "Adam":
                optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
            else:
                optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
            monitor = DeformationMonitor(model, every=steps // 5)
            train(model, optimizer, steps, monitor)
            lengthscale = model.covar_module.base_kernel.lengthscale.item()
            print(f"{kernel.__name__} by {name}: lengthscale {lengthscale:.3g} minutes")
            print("ratio while training:", *(f"{report.ratio:.2f}" for report in monitor.history))
            print(deformation(model), end="\n\n")


if __name__ == "__main__":
    main()
