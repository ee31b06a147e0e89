"""Recover the effects of overlapping habits on a body weight, from simulated weighings.

The model follows Philipp Hennig's lecture "Gaussian Processes II: Kernel Algebra" (MLSS 2013):
each habit changes the weight by a constant amount a day, on top of a random drift, short
fluctuations and the known noise of the scales.
"""

import argparse

import gpytorch
import torch
from gpytorch.kernels import ScaleKernel

from gpytorch_hat import FeatureKernel, HatKernel, SumKernel, WienerKernel, components, fit, plot

# First day, last day, and the planted effect in kilograms a day.
HABITS = {
    "running": (100, 600, -0.025),
    "desk job": (450, 1100, 0.015),
    "diet": (900, 1200, -0.030),
    "gym": (1300, 1800, 0.0),
}
NOISE = 0.1  # The scales' standard deviation, in kilograms.
FIRST, LAST, EFFECTS = torch.tensor(list(HABITS.values()), dtype=torch.float64).T


def days_kept(day):
    """For how many days each habit has been kept."""
    return day.clamp(FIRST, LAST) - FIRST


class WeightModel(gpytorch.models.ExactGP):
    def __init__(self, days, weights):
        noise = torch.full_like(weights, NOISE**2)
        super().__init__(days, weights, gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise))
        self.mean_module = gpytorch.means.ConstantMean()
        terms = FeatureKernel(days_kept), WienerKernel(), HatKernel()
        self.covar_module = SumKernel(*map(ScaleKernel, terms))
        self.double()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def simulate():
    torch.manual_seed(0)
    days = torch.arange(1800, dtype=torch.float64)
    drift = 0.04 * torch.randn(1800).cumsum(0)
    fluctuation = 0.1 * torch.randn(1809).unfold(0, 10, 1).sum(-1)
    weights = 82 + days_kept(days[:, None]) @ EFFECTS + drift + fluctuation
    weighed = torch.rand(1800) < 0.7
    return days[weighed], (weights + NOISE * torch.randn(1800))[weighed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", nargs="?", default="superposed_effects.png")
    path = parser.parse_args().figure

    days, weights = simulate()
    model = WeightModel(days, weights)
    print(fit(model), end="\n\n")
    habits = components(model, days).terms[0]
    reaches = 1.96 * habits.weight_covariance.diagonal().sqrt()
    for name, planted, mean, reach in zip(
        HABITS, EFFECTS, habits.weight_mean, reaches, strict=True
    ):
        verdict = "within" if abs(mean - planted) < reach else "outside"
        print(
            f"{name:>9}: {1e3 * mean:+5.1f} ± {1e3 * reach:.1f} g a day; "
            f"the planted {1e3 * planted:+.0f} is {verdict} the 95% interval"
        )
    axes = plot.components(model)
    axes[-1].set_xlabel("day")
    axes[-1].figure.supylabel("kilograms", fontsize="medium")
    axes[-1].figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
