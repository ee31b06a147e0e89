"""Compare the regret and the time of Bayesian optimisation under several surrogates."""

import argparse
import time
import warnings
from functools import partial
from multiprocessing import get_context

import numpy as np
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from botorch.optim import optimize_acqf
from common import header, row
from gpytorch import ExactMarginalLogLikelihood
from objectives import REPORTED, TUNING
from scipy import stats

from gpytorch_hat.botorch import HatSingleTaskGP

FLOOR = 1e-5  # Regret counts down to this share of the initial design's median.

MODELS = {
    "default": SingleTaskGP,
    "ours": HatSingleTaskGP,
    "Sobol": None,
    # The default's kernel with our noise prior and fit, to tell what the kernel adds.
    "RBF": lambda x, y: HatSingleTaskGP(
        x, y, covar_module=get_covar_module_with_dim_scaled_prior(x.size(-1))
    ),
}


def optimize(objective, surrogate, seed):
    """Return the regret of the best observation, and the seconds that an iteration took."""
    d, function, noise = objective
    torch.manual_seed(seed)
    first, iterations = 2 * d + 3, 15 + 5 * d
    sobol = torch.quasirandom.SobolEngine(d, True, seed).draw(
        first + iterations, dtype=torch.double
    )
    errors, cube = noise * torch.randn(len(sobol)), torch.tensor([[0.0] * d, [1.0] * d]).double()
    x, started = sobol[:first] if surrogate else sobol, time.perf_counter()
    while True:
        y = -(function(x) + errors[: len(x)]).unsqueeze(-1)
        if len(x) == len(sobol):
            regret = max(function(x)[y.argmax()], FLOOR * function(x[:first]).median())
            return regret.item(), (time.perf_counter() - started) / iterations
        model = surrogate(x, y)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        acquisition = LogExpectedImprovement(model, y.max())
        x = torch.cat([x, optimize_acqf(acquisition, cube, 1, 10, 512)[0]])


def compare(tuning, kind, name, models, seed):
    """Run the models one after another, so that they meet the same load."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # Quicker for every model at this size.
    objective = (TUNING if tuning else REPORTED)[kind][name](seed)
    return [optimize(objective, MODELS[model], seed) for model in models]


def ratio(logs):
    """Format the geometric mean of paired ratios, one a seed, with its 95% interval."""
    reach = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    middle, low, high = (f"{np.exp(logs.mean() + shift):.2f}" for shift in (0, -reach, reach))
    return f"{middle} ({low} to {high})"


def report(name, d, results):
    """Print a row, given regrets and times of shape (objectives, seeds, models, 2)."""
    logs = np.log(results[..., 0])
    ratios = (logs - logs[..., :1]).mean(0).T[1:]
    seconds = results[..., 1].mean((0, 1))
    row(
        name,
        d,
        f"{np.exp(logs[..., 0].mean()):.2g}",
        *map(ratio, ratios),
        f"{seconds[1] / seconds[0]:.2f}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--models", nargs="+", default=["ours", "RBF", "Sobol"], choices=MODELS)
    parser.add_argument("--tuning", action="store_true", help="use the other objectives")
    parser.add_argument("--jobs", type=int, default=1, help="processes, one for each core")
    options = parser.parse_args()
    models = "default", *options.models
    header("objective", "d", "default's regret", *options.models, f"time of {options.models[0]}")
    with get_context("spawn").Pool(options.jobs) as pool:
        for kind, builders in (TUNING if options.tuning else REPORTED).items():
            results = []
            for name, build in builders.items():
                run = partial(compare, options.tuning, kind, name, models)
                results.append(pool.map(run, range(options.seeds), 1))
                report(name, build(0).dimensions, np.array(results[-1:]))
            report(f"**all {kind}**", "", np.array(results))
