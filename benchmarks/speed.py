"""Time a training step, predictions and the monitor against the alternatives."""

import argparse
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import torch
from common import (
    Tutorial,
    compile_solvers,
    header,
    in_new_process,
    row,
    seconds,
    series,
    training_step,
)
from gpytorch.kernels import PiecewisePolynomialKernel
from rivals import celerite_likelihood, rival_times

from gpytorch_hat import DeformationMonitor

MILLION = 1_000_000


def step_time(n, b, layout="random", kernel=None):
    return seconds(training_step(Tutorial(*series(n, layout), kernel, b)))


def prediction_time(n, b):
    x, y = series(n)
    model, queries = Tutorial(x, y, lengthscale=b), torch.rand(n, dtype=torch.float64) * n

    @torch.no_grad()
    def predict():
        posterior = model.train().eval()(queries)  # Drops the factorisation.
        return posterior.mean, posterior.variance

    return seconds(predict)


def small():
    header("n (b = 30)", "hat, ms", "`PiecewisePolynomialKernel(q=0)`, ms", "speed-up")
    for n in (30, 200, 1000, 10_000):
        ours, theirs = step_time(n, 30), step_time(n, 30, kernel=PiecewisePolynomialKernel(q=0))
        row(f"{n:,}", f"{ours * 1e3:.2f}", f"{theirs * 1e3:,.2f}", f"{theirs / ours:,.1f}x")


def rivals():
    header("n", "inputs", "b", "step, s", "3 x banded", "3 x CHOLMOD", "speed-up", "celerite2")
    for n, layout, b in [
        *((100_000, "random", b) for b in (1.5, 3, 10, 30, 100, 300, 3000, 100_000)),
        *((MILLION, "random", b) for b in (3, 30, 100, 1000, 30_000, MILLION)),
        *((MILLION, "grid", b) for b in (1.5, 3.5, 10.5, 30.5, 50.5, 1000.5)),
    ]:
        x, y = (tensor.numpy() for tensor in series(n, layout))
        ours, theirs = step_time(n, b, layout), 3 * np.array(rival_times(x, y, b))
        floor = seconds(partial(celerite_likelihood, x, y, b), 0.2)
        times = (f"{time:.3f}".replace("inf", "") for time in (ours, *theirs))
        row(f"{n:,}", layout, f"{b:,}", *times, f"{theirs.min() / ours:.1f}x", f"{floor:.3f}")


def lengthscales():
    layouts = ("random", "grid", "bursty", "log")
    header("b (n = 1,000,000)", *(f"{layout}, s" for layout in layouts), "peak GB")
    for b in (3, 30, 300, 1000, 3000, 30_000, MILLION):
        times, peaks = zip(
            *(in_new_process(step_time, MILLION, b, k) for k in layouts), strict=True
        )
        row(f"{b:,}", *(f"{time:.2f}" for time in times), f"{max(peaks):.2f}")


def scaling():
    """Also draws `scaling.png`. Memory is the peak beyond that of a problem of 1,000 points."""
    header("n (b = 30)", "step, s", "GB", "mean and variance at n points, s", "GB", "in steps")
    sizes, steps, predictions = (1000, 10_000, 100_000, MILLION, 10 * MILLION), [], []
    for n in sizes:
        steps.append(in_new_process(step_time, n, 30))
        predictions.append(in_new_process(prediction_time, n, 30))
        cells = (
            f"{each[-1][0]:.3g} | {each[-1][1] - each[0][1]:.2f}" for each in (steps, predictions)
        )
        row(f"{n:,}", *cells, f"{predictions[-1][0] / steps[-1][0]:.1f}")
    print(f"\nThe problem of 1,000 points takes {steps[0][1]:.2f} GB, imports included.")

    figure, ax = plt.subplots(figsize=(6, 3.8), layout="constrained")
    stock = [step_time(n, 30, kernel=PiecewisePolynomialKernel(q=0)) for n in (1000, 3000, 10_000)]
    data = [[tensor.numpy() for tensor in series(n)] for n in sizes]
    ax.loglog((1000, 3000, 10_000), stock, "o-", label="PiecewisePolynomialKernel, step")
    others = [3 * min(rival_times(*pair, 30)) for pair in data[:-1]]
    ax.loglog(sizes[:-1], others, "o-", label="bands or CHOLMOD, 3 likelihoods")
    ax.loglog(sizes, [time for time, _ in steps], "o-", linewidth=2.5, label="HatKernel, step")
    floor = [seconds(partial(celerite_likelihood, *pair, 30), 0.2) for pair in data]
    ax.loglog(sizes, floor, "o:", color="0.5", label="celerite2, 1 likelihood")
    ax.set(xlabel="points, with 30 in a lengthscale", ylabel="seconds", ylim=(None, 1e3))
    ax.legend(frameon=False, fontsize="small", ncols=2, loc="upper left")
    figure.savefig("scaling.png", dpi=120)


def monitored_run(n, watched):
    model = Tutorial(*series(n))
    step, optimizer = training_step(model), torch.optim.Adam(model.parameters(), lr=0.1)
    callback = DeformationMonitor(model) if watched else lambda: None
    for _ in range(100):
        step()
        optimizer.step()
        callback()


def monitor():
    header("n", "100 Adam steps, s", "with the monitor, s", "added")
    for n in (50, 300, 1000, 10_000, 100_000):
        plain, watched = (seconds(lambda n=n, w=w: monitored_run(n, w)) for w in (False, True))
        row(f"{n:,}", f"{plain:.2f}", f"{watched:.2f}", f"{watched / plain - 1:.0%}")


if __name__ == "__main__":
    tables = {f.__name__: f for f in (small, rivals, lengthscales, scaling, monitor)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables), help=", ".join(tables))
    compile_solvers()
    for name in parser.parse_args().tables:
        tables[name]()
        print()
