"""Time a training step of a Matern-3/2 kernel times a hat, and of related detectors."""

import argparse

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
    tapered,
    training_step,
)
from gpytorch.kernels import IndexKernel, PiecewisePolynomialKernel
from scipy.linalg import cho_solve_banded, cholesky_banded
from threadpoolctl import threadpool_limits

from gpytorch_hat import HatKernel, solver


def step_time(n, b, layout="random"):
    return seconds(training_step(tapered(*series(n, layout), b)))


def banded_likelihood(x, y, b):
    """Build the bands one diagonal at a time, which stays in the cache, and factorise them."""
    n = len(x)
    width = int((np.searchsorted(x, x + b) - np.arange(n)).max())
    bands = np.zeros((width, n))
    for k in range(width):
        apart = x[k:] - x[: n - k]
        r = apart * (3**0.5 * 3 / b)
        bands[k, : n - k] = np.maximum(1 - apart / b, 0) * (1 + r) * np.exp(-r)
    bands[0] += 0.5
    lower = cholesky_banded(bands, lower=True, overwrite_ab=True, check_finite=False)
    return np.log(lower[0]).sum() + y @ cho_solve_banded((lower, True), y, check_finite=False) / 2


def stock():
    header("n = 10,000, b = 30", "step, s", "stock product, s", "speed-up")
    x, y = series(10_000)
    theirs = seconds(training_step(tapered(x, y, 30, lambda: PiecewisePolynomialKernel(q=0))))
    ours = step_time(10_000, 30)
    row("random", f"{ours:.4f}", f"{theirs:.1f}", f"{theirs / ours:,.0f}x")


def banded():
    """The rival takes a value and a difference for each lengthscale and for the noise's share."""
    header("n = 100,000", "b", "step, s", "4 x banded, s", "speed-up")
    for layout in ("random", "grid"):
        for b in (10.5, 30.5, 100.5):
            arrays, times = [each.numpy() for each in series(100_000, layout)], []
            for threads in (1, 2):
                with threadpool_limits(threads):
                    times.append(seconds(lambda a=arrays, b=b: banded_likelihood(*a, b), 0.5))
            ours, theirs = step_time(100_000, b, layout), 4 * min(times)
            row(layout, b, f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.1f}x")


def prediction_time(n, b):
    model, queries = tapered(*series(n), b), n * torch.rand(n, dtype=torch.float64)
    return seconds(torch.no_grad()(lambda: model.train().eval()(queries).variance), least=1)


def scaling():
    header(
        "n (b = 30, random)", "step, s", "peak GB", "mean and variance at n points, s", "peak GB"
    )
    for n in (1000, 10_000, 100_000, 1_000_000):
        results = (in_new_process(function, n, 30) for function in (step_time, prediction_time))
        row(f"{n:,}", *(f"{time:.3g} | {peak:.2f}" for time, peak in results))


def detectors():
    torch.manual_seed(0)
    x = torch.cartesian_prod(torch.arange(2016.0), torch.arange(20.0)).double()
    x = x[torch.rand(len(x)) > 0.3]
    kernel = HatKernel(active_dims=[0]) * IndexKernel(20, rank=2, active_dims=[1])
    model = Tutorial(x, (x[:, 0] / 30).sin() + torch.randn(len(x)), kernel)
    kernel.kernels[0].lengthscale = 12.0
    step = seconds(training_step(model))
    print(
        f"20 detectors, {len(x):,} rows: a step takes {step:.2f} s on the {solver(model)} solver."
    )


if __name__ == "__main__":
    tables = {function.__name__: function for function in (stock, banded, scaling, detectors)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables), help=", ".join(tables))
    compile_solvers()
    for name in parser.parse_args().tables:
        tables[name]()
        print()
