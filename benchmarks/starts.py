"""Test the paper's claim: how often does training reach a good fit from a random start?

A run is good if it ends within one nat of the best likelihood that its kernel has on the data.
The data are the paper's function, or else windows of the series given.
"""

import argparse
import contextlib

import gpytorch
import numpy as np
import torch
from common import Tutorial, add_series_option, best_likelihood, header, read_series, row
from gpytorch.constraints import Positive
from gpytorch.kernels import RBFKernel

from gpytorch_hat import HatKernel, deformation, fit, lengthscale_bound, lml_profile, lml_terms

WINDOW = 400


def climb(model):
    """Run the loop that a user would write: torch's L-BFGS with a line search."""
    mll = gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = -mll(model(*model.train_inputs), model.train_targets)
        loss.backward()
        return loss

    optimizer.step(closure)


def outcome(model, train):
    """Return the likelihood that training reaches, and whether that fit is called ok."""
    with contextlib.suppress(RuntimeError):  # A run that diverges has failed.
        train(model)
        return lml_terms(model).total.item(), deformation(model).status == "ok"
    return -np.inf, False


def trial(x, y, starts):
    """Return, for each method and start, whether the fit is good and whether it is ok."""
    methods = [
        (lambda start: Tutorial(x, y, RBFKernel(), start), climb),
        (lambda start: Tutorial(x, y, HatKernel(lengthscale_constraint=Positive()), start), climb),
        (lambda start: Tutorial(x, y, HatKernel().initialize_from_data(x), bound + start), climb),
        (
            lambda start: Tutorial(x, y, HatKernel(), start),
            lambda model: fit(model, progress=False),
        ),
    ]
    bound = lengthscale_bound(x).item()
    runs = np.array(
        [[outcome(build(start), train) for start in starts] for build, train in methods]
    )
    values = runs[..., 0]
    lengthscales = np.geomspace(bound / 20, 2 * np.ptp(x.numpy()), 25)
    smooth = (
        lml_profile(Tutorial(x, y, RBFKernel()), lengthscales, optimize=True).total.max().item()
    )
    # Every hat is held to the best fit within the bound; an unbounded one may exceed it.
    hat = max(best_likelihood(x, y, 500, least_noise=1e-4), values[2:].max())
    best = np.array([max(smooth, values[0].max()), hat, hat, hat])
    return np.stack([values > best[:, None] - 1, runs[..., 1]], -1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_series_option(parser)
    parser.add_argument("--samples", type=int, default=10, help="data sets from each source")
    parser.add_argument("--starts", type=int, default=10, help="starts on each data set")
    options = parser.parse_args()
    torch.set_num_threads(1)
    random = np.random.default_rng(2)

    def paper():
        x = torch.from_numpy(random.uniform(-20, 20, 50))
        return x, x.sin() + 5

    def window(x, y):
        at = random.integers(len(x) - WINDOW)
        x, y = x[at : at + WINDOW], y[at : at + WINDOW]
        return x, (y - y.mean()) / y.std()

    sources = {} if options.series else {"sin x + 5": paper}
    for name, x, y in (read_series(*source) for source in options.series):
        sources[name] = lambda x=x, y=y: window(x, y)
    header("data: good (ok)", "RBF", "unbounded hat", "bounded hat", "`fit`")
    for name, draw in sources.items():
        results = []
        for _ in range(options.samples):
            starts = 10 ** (10 * (np.arange(options.starts) + random.random()) / options.starts - 5)
            results.append(trial(*draw(), starts))
        row(name, *(f"{good:.0%} ({ok:.0%})" for good, ok in np.mean(results, (0, 2))))


if __name__ == "__main__":
    main()
