"""Time a training step, predictions and the monitor against the alternatives."""

import argparse

import numpy as np
import torch
from common import Tutorial, header, in_new_process, row, seconds, series, training_step
from gpytorch.kernels import PiecewisePolynomialKernel
from scipy.linalg import cho_solve_banded, cholesky_banded
from threadpoolctl import threadpool_limits

from gpytorch_hat import DeformationMonitor

MILLION = 1_000_000


def banded_likelihood(x, y, lengthscale, width):
    bands = np.zeros((width, len(x)), order="F")
    for start in range(0, len(x), 2048):  # In blocks that stay in the cache.
        padded = np.full(2048 + width - 1, np.inf)
        chunk = x[start : start + len(padded)]
        padded[: len(chunk)] = chunk
        here, block = x[start : start + 2048], bands.T[start : start + 2048]
        windows = np.lib.stride_tricks.sliding_window_view(padded, width)[: len(here)]
        np.maximum(1 - (windows - here[:, None]) / lengthscale, 0, out=block)
    bands[0] += 1.0
    factor = cholesky_banded(bands, overwrite_ab=True, lower=True, check_finite=False)
    solution = cho_solve_banded((factor, True), y, check_finite=False)
    return -0.5 * y @ solution - np.log(factor[0]).sum()


def three_banded(n, b, layout="random"):
    x, y = (tensor.numpy() for tensor in series(n, layout))
    width = int((np.searchsorted(x, x + b) - np.arange(n)).max())
    times = []
    for threads in (1, None):  # Narrow bands are often quicker on one thread.
        with threadpool_limits(threads, user_api="blas"):
            times.append(seconds(lambda: banded_likelihood(x, y, b, width)))
    return 3 * min(times)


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


def banded():
    header("n", "inputs", "b", "hat, s", "three banded likelihoods, s", "speed-up")
    for n, layout, b in [
        *((100_000, "random", b) for b in (3, 40, 300)),
        *((MILLION, layout, b) for layout in ("random", "grid") for b in (3, 40)),
    ]:
        ours, theirs = step_time(n, b, layout), three_banded(n, b, layout)
        row(f"{n:,}", layout, b, f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.1f}x")


def lengthscales():
    layouts = ("random", "grid", "bursty", "log")
    header("b (n = 1,000,000)", *(f"{layout}, s" for layout in layouts), "peak GB")
    for b in (3, 40, 300, 700, 1000, 1400, 3000, 30_000, MILLION):
        times, peaks = zip(
            *(in_new_process(step_time, MILLION, b, k) for k in layouts), strict=True
        )
        row(f"{b:,}", *(f"{time:.2f}" for time in times), f"{max(peaks):.2f}")


def scaling():
    header("n (b = 30)", "step, s", "peak GB", "mean and variance at n points, s", "peak GB")
    for n in (10_000, 100_000, MILLION, 2 * MILLION):
        step, predict = in_new_process(step_time, n, 30), in_new_process(prediction_time, n, 30)
        row(f"{n:,}", f"{step[0]:.3f}", f"{step[1]:.2f}", f"{predict[0]:.3f}", f"{predict[1]:.2f}")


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
    tables = {f.__name__: f for f in (small, banded, lengthscales, scaling, monitor)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables), help=", ".join(tables))
    for name in parser.parse_args().tables:
        tables[name]()
        print()
