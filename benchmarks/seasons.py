"""Hold out days and hours of an hourly series, and fill them with daily and weekly seasons."""

import argparse
import time

import celerite2
import gpytorch
import numpy as np
import torch
from celerite2 import terms
from common import (
    Tutorial,
    add_series_option,
    header,
    in_new_process,
    read_series,
    row,
    seconds,
    training_step,
)
from gpytorch.kernels import MaternKernel, PeriodicKernel, ScaleKernel
from scipy.optimize import minimize

from gpytorch_hat import HatGP, fit

PERIODS = (24, 168)
WINDOW = 1344  # Eight weeks: what a dense Cholesky factorisation fits in minutes.


def split(hours, seed):
    """Return masks for a tenth of the days, a tenth of the other hours, and the rest."""
    random, day = np.random.default_rng(seed), hours // 24
    days = np.unique(day)
    held_days = np.isin(day, random.choice(days, len(days) // 10, replace=False))
    held_hours = ~held_days & (random.random(len(hours)) < 0.1)
    return held_days, held_hours, ~held_days & ~held_hours


def predictor(model):
    @torch.no_grad()
    def predict(x):
        with gpytorch.settings.max_cholesky_size(10_000):
            posterior = model.likelihood(model(torch.from_numpy(x)))
            return posterior.mean.numpy(), posterior.variance.numpy()

    fit(model, progress=False)
    return predict


def hat(x, y):
    return predictor(HatGP(x, y, PERIODS))


def matern(x, y):
    """A short and a long Matérn-3/2, with GPyTorch's periodic kernel for each season."""
    parts = [MaternKernel(1.5), MaternKernel(1.5), PeriodicKernel(), PeriodicKernel()]
    for kernel, lengthscale in zip(parts, (3, 250, 0.1, 0.005), strict=True):
        kernel.lengthscale = lengthscale
    for kernel, period in zip(parts[2:], PERIODS, strict=True):
        kernel.period_length = period
        kernel.raw_period_length.requires_grad_(False)
    model = Tutorial(torch.from_numpy(x), torch.from_numpy(y))
    model.covar_module = gpytorch.kernels.AdditiveKernel(*map(ScaleKernel, parts)).double()
    return predictor(model)


def celerite(x, y):
    """A Matérn-3/2 and an exponential drift, with undamped harmonics of both seasons."""
    weekly = [k for k in range(1, 29) if k % 7]

    def process(logs):
        short, length, drift, slow, day, week, noise = np.exp(logs)
        kernel = terms.Matern32Term(sigma=short**0.5, rho=length) + terms.RealTerm(
            a=drift, c=1 / slow
        )
        harmonics = [(day / k**2, k / 24) for k in range(1, 9)] + [(week, k / 168) for k in weekly]
        for power, frequency in harmonics:
            kernel += terms.ComplexTerm(a=power, b=0.0, c=1e-9, d=2 * np.pi * frequency)
        return celerite2.GaussianProcess(kernel, t=x, diag=noise, quiet=True), noise

    start = np.log([0.05, 3, 0.02, 250, 0.5, 0.003, 0.01])
    bounds = [(value - 8, value + 8) for value in start]
    best = minimize(lambda logs: -process(logs)[0].log_likelihood(y), start, bounds=bounds).x
    model, noise = process(best)

    def predict(queries):
        mean, variance = model.predict(y, queries, return_var=True)
        return mean, variance + noise

    return predict


def score(method, x, y, seed):
    """Return the RMSEs relative to the hour-of-week average's, the coverages, and the time."""
    *held, kept = split(x, seed)
    y, phase = (y - y[kept].mean()) / y[kept].std(), (x % 168).astype(int)
    average = np.bincount(phase[kept], y[kept]) / np.bincount(phase[kept])
    started = time.perf_counter()
    predict = method(x[kept], y[kept])
    elapsed, errors, coverages = time.perf_counter() - started, [], []
    for mask in held:
        mean, variance = predict(x[mask])
        errors.append(
            np.linalg.norm(mean - y[mask]) / np.linalg.norm(average[phase[mask]] - y[mask])
        )
        coverages.append(np.mean(np.abs(mean - y[mask]) < 1.96 * variance**0.5))
    return [*errors, *coverages, elapsed]


def table(methods, cases):
    header("model", "RMSE, days", "RMSE, hours", "coverage, days", "coverage, hours", "fit, s")
    for method in methods:
        scores = np.array([score(method, *case) for case in cases])
        errors = (f"{s.mean():.3f} ({s.min():.2f} to {s.max():.2f})" for s in scores.T[:2])
        means = scores.mean(0)
        row(method.__name__, *errors, f"{means[2]:.1%}", f"{means[3]:.1%}", f"{means[4]:.0f}")


def whole(x, y):
    table([hat], [(x, y, seed) for seed in (10, 11, 12)])
    plain, seasonal = (seconds(training_step(HatGP(x, y, periods))) for periods in ((), PERIODS))
    print(f"\nA step takes {seasonal:.3f} s, or {seasonal / plain:.1f} plain steps.")


def rivals(x, y):
    windows = [slice(-k * 5000 - WINDOW, -k * 5000) for k in (1, 2, 3)]
    table([hat, matern, celerite], [(x[window], y[window], 10) for window in windows])


def fit_fine_year():
    random, hours = np.random.default_rng(0), np.arange(365 * 288) / 12
    season = np.maximum(np.sin(hours * np.pi / 12), 0) * (1 + (hours % 168 < 120))
    wobble = np.convolve(random.normal(size=len(hours)), np.full(9, 0.05), "same")
    model = HatGP(hours, season + wobble + 0.1 * random.normal(size=len(hours)), PERIODS)
    started = time.perf_counter()
    return fit(model, progress=False).ok, time.perf_counter() - started


def fine(*_):
    (is_ok, elapsed), peak = in_new_process(fit_fine_year)
    print(f"Five-minute year: fit {elapsed:.0f} s (ok: {is_ok}), {peak:.2f} GB.")


def faults(x, y):
    """Spoil a series, and see how far its filled days move."""
    held, _, kept = split(x, 10)
    spikes, stuck, middle = y[kept].copy(), y[kept].copy(), kept.sum() // 2
    spikes[[middle // 2, middle, middle + 999]], stuck[middle : middle + 72] = 65_535, 0
    header("series", "noise", "RMSE of the filled days", "moved by, of their size", "verdict")
    for noise in (None, "robust"):
        clean = None
        for name, values in {"clean": y[kept], "three of 65,535": spikes, "stuck": stuck}.items():
            model = HatGP(x[kept], values, PERIODS, noise=noise)
            causes = [each.split(":")[0] for each in fit(model, progress=False).problems]
            filled = model.predict(x[held])["mean"].to_numpy()
            clean = filled if clean is None else clean
            error = np.sqrt(np.mean((filled - y[held]) ** 2))
            moved = np.linalg.norm(filled - clean) / np.linalg.norm(clean)
            row(name, noise or "default", f"{error:.0f}", f"{moved:.2%}", ", ".join(causes) or "ok")


if __name__ == "__main__":
    tables = {function.__name__: function for function in (whole, rivals, fine, faults)}
    parser = argparse.ArgumentParser(description=__doc__)
    add_series_option(parser)
    parser.add_argument("--tables", nargs="*", default=list(tables), choices=tables)
    options = parser.parse_args()
    for source in options.series:
        _, x, y = read_series(*source)
        for name in options.tables:
            tables[name](x.numpy(), y.numpy())
            print()
