"""The tutorial model, test series and a timer, shared by the benchmarks."""

import multiprocessing
import resource
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize_scalar

from gpytorch_hat import DeformationWarning, HatKernel, lengthscale_bound

warnings.simplefilter("ignore", DeformationWarning)  # Some cases set short lengthscales on purpose.


class Tutorial(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel=None, lengthscale=None):
        batch = {"batch_shape": y.shape[:-1]}
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(**batch))
        self.mean_module = gpytorch.means.ConstantMean(**batch)
        self.covar_module = gpytorch.kernels.ScaleKernel(kernel or HatKernel(**batch), **batch)
        self.double()
        if lengthscale is not None:
            self.covar_module.base_kernel.lengthscale = float(lengthscale)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def series(n, layout="random", seed=0):
    """Return sorted inputs with a mean spacing of one, and noisy targets."""
    random = np.random.default_rng(n + seed)
    x = {
        "random": lambda: np.sort(random.uniform(0, n, n)),
        "grid": lambda: np.arange(float(n)),
        "bursty": lambda: np.sort(
            random.choice(random.uniform(0, n, n // 300), n) + random.normal(0, 3, n)
        ),
        "log": lambda: np.geomspace(1, n, n),
    }[layout]()
    return torch.tensor(x), torch.tensor(np.sin(x / 20) + 0.3 * random.normal(size=n))


def tapered(x, y, b, taper=HatKernel):
    model = Tutorial(x, y, taper() * gpytorch.kernels.MaternKernel(1.5))
    first, second = model.covar_module.base_kernel.kernels
    first.lengthscale, second.lengthscale = float(b), b / 3
    return model


DEVICE_CASES = [*(("hat", b) for b in (3, 30, 64, 200, 1000, 30_000, 10**6)), ("Matérn x hat", 30)]


def million_points(kernel, b):
    x, y = series(10**6)
    return Tutorial(x, y, None, b) if kernel == "hat" else tapered(x, y, b)


def add_series_option(parser):
    parser.add_argument(
        "--series",
        nargs=3,
        action="append",
        default=[],
        metavar=("CSV", "TIME", "VALUE"),
        help="a file, its column of timestamps and its column of values; may be repeated",
    )


def read_series(path, time_column, value_column):
    """Return a CSV file's name, its times in hours since the first midnight, and its values."""
    table = pd.read_csv(path, usecols=[time_column, value_column], parse_dates=[time_column])
    table = table.drop_duplicates().sort_values(time_column)
    hours = (table[time_column] - table[time_column].min().floor("D")) / pd.Timedelta(hours=1)
    values = table[value_column].to_numpy(float)
    return Path(path).stem, torch.tensor(hours.to_numpy()), torch.tensor(values)


@torch.no_grad()
def best_likelihood(x, y, points, least_noise=0.0):
    """Scan the hat's lengthscale, sharing no optimiser with `fit`.

    The mean and outputscale have closed forms, and Brent's method finds the noise ratio.
    """
    n, kernel = len(x), HatKernel().double().eval()
    columns = torch.stack([y - y.mean(), torch.ones_like(y)], -1)

    def loss(log_ratio, matrix):
        system = matrix.add_jitter(np.exp(log_ratio)).system()
        (yy, y1), (_, ones) = (columns.T @ system.solve(columns)).tolist()
        misfit = yy - y1**2 / ones
        scale = max(misfit / n, least_noise / np.exp(log_ratio))
        return (misfit / scale + system.factor.logdet.item() + n * np.log(2 * np.pi * scale)) / 2

    def profile(lengthscale):
        kernel.lengthscale = lengthscale
        matrix = kernel(x).evaluate_kernel()
        return -minimize_scalar(loss, bounds=(-20, 6), args=(matrix,), options={"xatol": 0.01}).fun

    low, high = 1.000001 * lengthscale_bound(x).item(), 2 * (x.max() - x.min()).item()
    return max(map(profile, np.geomspace(low, high, points)))


def with_peak(function, *args):
    return function(*args), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def in_new_process(function, *args):
    """Return a function's result, and the peak memory of its process in GB (on Linux)."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(with_peak, function, *args).result()


def training_step(model):
    """Return a function that computes the stock likelihood and its gradients."""
    mll = gpytorch.ExactMarginalLogLikelihood(model.train().likelihood, model)

    def step():
        model.zero_grad()
        (-mll(model(*model.train_inputs), model.train_targets)).sum().backward()

    return step


def seconds(function, budget=2.0, least=3):
    """Return the median time of some calls; a first call warms up unless it is slow."""
    times = []
    while len(times) <= least or sum(times) < budget:
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
        if times[0] > 15:
            return times[0]
    return statistics.median(times[1:])


def compile_solvers():
    """Small problems would otherwise do without compiled code, in a new installation."""
    for b in (3, 300):
        training_step(Tutorial(*series(20_000, "grid"), None, b))()


def header(*names):
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("| " + " | ".join(str(cell) for cell in cells) + " |", flush=True)
