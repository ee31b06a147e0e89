"""Time `fit` against another checkout of the package, and compare the optima that they find."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from common import Tutorial, add_series_option, header, read_series, row, series
from simulated import hat, simulate

from gpytorch_hat import HatGP, fit

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from jfk_delays import load_delays


def draw(n, layout, b, seed=0):
    x, random = series(n, layout, seed)[0].numpy(), np.random.default_rng(seed)
    return x, hat(x, b, random) + 0.3 * random.normal(size=n)


def small(options):
    for n in (30, 100, 300, 1000, 2000):
        for layout in ("grid", "random"):
            yield f"{n:,} {layout}", HatGP(*draw(n, layout, n**0.5))


def large(options):
    for n in options.sizes:
        for layout in options.layouts:
            for b in (3.3, n**0.5, n / 10):
                yield f"{n:,} {layout}, b = {b:,.0f}", HatGP(*draw(n, layout, b))


def batch(options):
    pairs = [draw(2000, "random", b, seed) for seed, b in enumerate(np.geomspace(3, 200, 200))]
    x, y = torch.tensor(np.array(pairs)).unbind(1)
    yield "200 series of 2,000", Tutorial(x.unsqueeze(-1), y)


def real(options):
    yield "JFK", HatGP(*load_delays())
    for source in options.series:
        name, x, y = read_series(*source)
        yield name, HatGP(x, y)
    for path, key in options.matrix:
        for k, y in enumerate(np.load(path)[key]):
            yield f"{Path(path).stem} {k}", HatGP(np.arange(len(y)), y)


def simulated(options):
    for seed in range(*options.seeds):
        name, x, y = simulate(seed, *options.rows)
        yield f"{seed}: {name}", HatGP(x, y)


def work(models):
    """Print a line for each fit, after two that load the compiled solvers."""
    for b in (3.3, 100):
        fit(HatGP(*draw(20_000, "grid", b)), progress=False)
    for name, model in models:
        started = time.perf_counter()
        value = fit(model, progress=False).log_likelihood
        print(json.dumps([name, time.perf_counter() - started, value]), flush=True)


def run(checkout, table):
    command = [sys.executable, *sys.argv, "--worker", table]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    return map(json.loads, lines)


if __name__ == "__main__":
    tables = {f.__name__: f for f in (small, large, batch, real, simulated)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("tables", nargs="*", default=list(tables), help=", ".join(tables))
    parser.add_argument("--sizes", type=int, nargs="+", default=(10**5, 10**6), help="for large")
    parser.add_argument(
        "--layouts", nargs="+", default=("grid", "random", "bursty"), help="for large"
    )
    parser.add_argument("--seeds", type=int, nargs=2, default=(100, 200), help="for simulated")
    parser.add_argument("--rows", type=int, nargs=2, default=(30, 30_000), help="likewise")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    add_series_option(parser)
    described = {"metavar": ("NPZ", "KEY"), "help": "an array with an even series in each row"}
    parser.add_argument("--matrix", nargs=2, action="append", default=[], **described)
    options = parser.parse_args()
    if options.worker:
        sys.exit(work(tables[options.worker](options)))
    header("case", "`fit`, s", "the other, s", "speed-up", "lead, nats")
    for table in options.tables:
        pairs = zip(run(Path(__file__).parents[1], table), run(options.other, table), strict=True)
        for (name, ours, value), (_, theirs, other) in pairs:
            row(
                name,
                f"{ours:.2f}",
                f"{theirs:.2f}",
                f"{theirs / ours:.1f}x",
                f"{value - other:+.2f}",
            )
