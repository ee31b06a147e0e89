"""Measure how often the verdict cries wolf, what it says of bad fits, and what it costs."""

import argparse
import time
from collections import Counter
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from common import add_series_option, compile_solvers, header, row, seconds, series, training_step

from gpytorch_hat import HatGP, fit, leave_one_out
from gpytorch_hat._diagnostics.problems import find_problems


def inputs(random, n):
    return np.arange(float(n)) if random.random() < 0.5 else np.sort(random.uniform(0, n, n))


def from_a_hat(random):
    """Draw from a hat of 10 samples to a third of the span, with 3 to 50% of noise."""
    n = int(10 ** random.uniform(1.7, 3.6))
    x, length = inputs(random, n), np.exp(random.uniform(np.log(10), np.log(n / 3)))
    ends, order = (
        np.sort(np.append(x, x + length)),
        np.argsort(np.argsort(np.append(x, x + length))),
    )
    path = np.append(0, np.cumsum(random.normal(size=2 * n - 1) * np.sqrt(np.diff(ends))))[order]
    noise = np.exp(random.uniform(np.log(0.03), np.log(0.5)))
    return HatGP(x, (path[n:] - path[:n]) / length**0.5 + noise * random.normal(size=n))


def from_the_seasonal_model(random):
    """Draw from the prior of a new model, with each variance moved by a random factor."""
    n, periods = int(random.integers(400, 1500)), [[24], [24, 168]][random.integers(2)]
    x = inputs(random, n)
    source = HatGP(x, random.normal(size=n), periods)
    with torch.no_grad():
        for raw in source.parameters():
            raw.normal_()
        y = source.likelihood(source(x)).sample()
    return HatGP(x, y, periods)


def white_noise(random):
    n = int(10 ** random.uniform(1.48, 3))
    return HatGP(inputs(random, n), random.normal(size=n), [24] if random.random() < 0.25 else None)


def rates(options):
    header("data", "fits", "ok", "causes")
    for draw in (from_a_hat, from_the_seasonal_model, white_noise):
        torch.manual_seed(options.seed)
        random = np.random.default_rng(options.seed)
        results = [fit(draw(random), progress=False) for _ in range(options.fits)]
        causes = Counter(each.split(":")[0] for result in results for each in result.problems)
        named = ", ".join(f"{cause} {count}" for cause, count in causes.most_common())
        row(draw.__name__.replace("_", " "), options.fits, sum(r.ok for r in results), named)


def timed_fit(model):
    """Return the seconds of a fit without its checks, and those of the checks."""
    spent = []

    def timed(*arguments):
        started = time.perf_counter()
        problems = find_problems(*arguments)
        spent.append(time.perf_counter() - started)
        return problems

    with patch("gpytorch_hat._fitting.fit.find_problems", timed):
        whole = seconds(lambda: fit(model, progress=False), least=2)
    return whole - np.median(spent), np.median(spent)


def costs(options):
    compile_solvers()
    header("model", "`fit`, s", "the checks add", "`leave_one_out`, steps")
    models = {f"hat, n = {n:,}": HatGP(*series(n)) for n in (30, 2000, 10**5, 10**6)}
    x, y = series(1344, "grid")
    models["seasons, n = 1,344"] = HatGP(x, y + (x * np.pi / 12).sin(), [24, 168])
    for name, model in models.items():
        search, checks = timed_fit(model)
        steps = seconds(lambda m=model: leave_one_out(m)) / seconds(training_step(model))
        row(name, f"{search + checks:.2f}", f"{checks / search:.0%}", f"{steps:.1f}")


def advice(options):
    """Fit each file plainly, and then as the verdict advises until it has nothing new to say."""
    for path, time_column, value_column in options.series:
        table, arguments, tried = pd.read_csv(path, parse_dates=[time_column]), {}, []
        while arguments not in tried and len(tried) < 5:
            tried.append(dict(arguments))
            model = HatGP(table[time_column], table[value_column], **arguments)
            result = fit(model, progress=False)
            print(f"{path} with {arguments}:", *result.problems or ["ok"], sep="\n- ")
            for problem in result.problems:
                code = [each for each in problem.split("`")[1::2] if "=" in each[:-1]]
                arguments |= eval(f"dict({code[0]})", {"pd": pd}) if code else {}
        print()


if __name__ == "__main__":
    tables = {function.__name__: function for function in (rates, costs, advice)}
    parser = argparse.ArgumentParser(description=__doc__)
    add_series_option(parser)
    parser.add_argument("--tables", nargs="*", default=list(tables), choices=tables)
    parser.add_argument("--fits", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for name in options.tables:
        tables[name](options)
        print()
