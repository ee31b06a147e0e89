"""The tutorial model, test series and a timer, shared by the benchmarks."""

import statistics
import time
import warnings

import gpytorch
import numpy as np
import pandas as pd
import torch

from gpytorch_hat import DeformationWarning, HatKernel

warnings.simplefilter("ignore", DeformationWarning)  # Some cases set short lengthscales on purpose.


class Tutorial(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel=None, lengthscale=None):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(kernel or HatKernel())
        self.double()
        if lengthscale is not None:
            self.covar_module.base_kernel.lengthscale = float(lengthscale)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def series(n, layout="random"):
    """Return sorted inputs with a mean spacing of one, and noisy targets."""
    random = np.random.default_rng(n)
    x = {
        "random": lambda: np.sort(random.uniform(0, n, n)),
        "grid": lambda: np.arange(float(n)),
        "bursty": lambda: np.sort(
            random.choice(random.uniform(0, n, n // 300), n) + random.normal(0, 3, n)
        ),
        "log": lambda: np.geomspace(1, n, n),
    }[layout]()
    return torch.tensor(x), torch.tensor(np.sin(x / 20) + 0.3 * random.normal(size=n))


def read_series(path, time_column, value_column):
    """Return a CSV file's times, in hours from the first, and its values."""
    table = pd.read_csv(path, usecols=[time_column, value_column], parse_dates=[time_column])
    table = table.drop_duplicates().sort_values(time_column)
    hours = (table[time_column] - table[time_column].min()) / pd.Timedelta(hours=1)
    return torch.tensor(hours.to_numpy()), torch.tensor(table[value_column].to_numpy(float))


def training_step(model):
    """Return a function that computes the stock likelihood and its gradients."""
    mll = gpytorch.ExactMarginalLogLikelihood(model.train().likelihood, model)

    def step():
        model.zero_grad()
        (-mll(model(*model.train_inputs), model.train_targets)).backward()

    return step


def seconds(function, budget=2.0):
    """Return the median time of at least three calls; a first call warms up unless it is slow."""
    times = []
    while len(times) < 4 or sum(times) < budget:
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
        if times[0] > 15:
            return times[0]
    return statistics.median(times[1:])


def header(*names):
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("| " + " | ".join(str(cell) for cell in cells) + " |", flush=True)
