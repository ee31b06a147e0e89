"""Time every call that users make, on small and large series."""

import argparse
import subprocess
import sys
import tempfile
import time

import matplotlib.pyplot as plt
import torch
from common import Tutorial, compile_solvers, header, row, seconds, series, training_step

import gpytorch_hat as hat
from gpytorch_hat import plot

SIZES = (30, 1000, 100_000, 1_000_000)


def calls(n, b, layout):
    """Return named functions for one series. A prediction's time leaves out the factorisation."""
    x, y = series(n, layout)
    model, queries = Tutorial(x, y, lengthscale=b).eval(), n * torch.rand(n, dtype=torch.float64)
    few, single = queries[:100], Tutorial(x, y, lengthscale=b).float()
    terms = (hat.HatKernel(), hat.PeriodicHatKernel(24, knots=24), hat.WienerKernel())
    terms[0].lengthscale = b
    total = Tutorial(x, y, hat.SumKernel(*terms))
    grad = torch.enable_grad()
    return {
        "training step": grad(training_step(Tutorial(x, y, lengthscale=b))),
        "the same, shuffled": grad(training_step(Tutorial(queries, y, lengthscale=b))),
        "the same, float32": grad(training_step(single)),
        "the same, with a season and a Wiener term": grad(training_step(total)),
        "mean at n points": lambda: model(queries).mean,
        "variance at n points": lambda: model(queries).variance,
        "covariance of 100 points": lambda: model(few).covariance_matrix,
        "a sample at n points": lambda: model(queries).sample(),
        "a fantasy and its mean": lambda: model.get_fantasy_model(few[:1], few[:1])(few).mean,
        "`lengthscale_bound`": lambda: hat.lengthscale_bound(queries),
        "`deformation`, or a monitor's check": lambda: hat.deformation(model),
        "`components` of that sum at 100 points": lambda: hat.components(total, few),
        "`plot.posterior`": lambda: plt.close(plot.posterior(model).figure),
        "`HatGP`": lambda: hat.HatGP(x, y),
    }


@torch.no_grad()
def everything(options):
    table = {}
    for n in options.sizes:
        for name, call in calls(n, options.b, options.layout).items():
            table.setdefault(name, []).append(seconds(call, 0.3))
        started = time.perf_counter()
        hat.fit(hat.HatGP(*series(n, options.layout)), progress=False)
        table.setdefault("`fit`", []).append(time.perf_counter() - started)
    header(f"ms (b = {options.b:g}, {options.layout})", *(f"n = {n:,}" for n in options.sizes))
    for name, times in table.items():
        row(name, *(f"{1e3 * time:,.{int(time < 0.02)}f}" for time in times))


def batches(options):
    header("200 series of 2,000 points", "one batch, s", "a loop, s", "speed-up")
    x, y = (
        torch.stack(each) for each in zip(*(series(2000, seed=k) for k in range(200)), strict=True)
    )
    for b in (3, 30, 300):
        steps = [training_step(Tutorial(*pair, lengthscale=b)) for pair in zip(x, y, strict=True)]
        loop = seconds(lambda steps=steps: [step() for step in steps])
        batch = seconds(training_step(Tutorial(x.unsqueeze(-1), y, lengthscale=b)))
        row(f"a step, b = {b}", f"{batch:.3f}", f"{loop:.3f}", f"{loop / batch:.1f}x")
    times, totals = [], []
    for pairs in ([(x.unsqueeze(-1), y)], zip(x, y, strict=True)):
        started = time.perf_counter()
        totals.append(
            sum(hat.fit(Tutorial(*pair), progress=False).log_likelihood for pair in pairs)
        )
        times.append(time.perf_counter() - started)
    row("`fit`", *(f"{time:.1f}" for time in times), f"{times[1] / times[0]:.1f}x")
    print(f"\nThe batch ends {(totals[0] - totals[1]) / 200:+.3f} nats a series from the loop.")


FIRST_FIT = """
import os, sys, time
os.environ["NUMBA_CACHE_DIR"], n, started = sys.argv[1], int(sys.argv[2]), time.perf_counter()
import gpytorch, torch
marks = [started, time.perf_counter()]
from gpytorch_hat import HatGP, fit
marks.append(time.perf_counter())
x = torch.arange(float(n))
fit(HatGP(x, (x / 9).sin() + 0.3 * torch.randn(n)), progress=False)
marks.append(time.perf_counter())
print(*(f"{b - a:.2f}" for a, b in zip(marks, marks[1:])))
"""


def first(options):
    header("a new process", "import GPyTorch, s", "then this package, s", "first `fit`, s")
    with tempfile.TemporaryDirectory() as cache:
        for name, n in (("n = 200", 200), ("n = 2,000", 2000), ("n = 2,000, again", 2000)):
            command = [sys.executable, "-c", FIRST_FIT, cache, str(n)]
            row(name, *subprocess.check_output(command, text=True).split())


if __name__ == "__main__":
    tables = {f.__name__: f for f in (everything, batches, first)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables), help=", ".join(tables))
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--b", type=float, default=30, help="points in a lengthscale")
    parser.add_argument("--layout", default="random", help="random, grid, bursty or log")
    options = parser.parse_args()
    compile_solvers()
    for name in options.tables:
        tables[name](options)
        print()
