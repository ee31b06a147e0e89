"""Compare the surrogate with BoTorch's default on equal data: predictions, time and memory."""

import argparse
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch
from botorch.optim.closures import get_loss_closure
from common import header, row, seconds
from gpytorch import ExactMarginalLogLikelihood
from objectives import HEADLINE, bbob
from searches import CASES, MODELS, fitted, propose, sobol

RIVALS = MODELS["default"], MODELS["ours"]
HELD_OUT = 300


def held_out(surrogate, problem, n, noise, seed):
    """Return the mean log density of other points, and the share within the 95% interval."""
    torch.manual_seed(seed)
    x = torch.cat([sobol(n, problem.dimensions, seed), torch.rand(HELD_OUT, problem.dimensions)])
    y = problem.outcomes(x)
    y += noise * y.std() * torch.randn_like(y)
    posterior = fitted(surrogate, x[:n], y[:n]).posterior(x[n:, None], observation_noise=True)
    squares = (y[n:, None] - posterior.mean).square() / posterior.variance
    density = -(squares + posterior.variance.log()).mean() / 2
    return density.item(), (squares < 1.96**2).double().mean().item()


def predictions(seeds=3):
    header("rows", "noise", "gain in log density", "problems behind", "default's 95%", "ours")
    for label, rows in {"3d + 10": lambda d: 3 * d + 10, "100": lambda d: 100}.items():
        for noise in (0, 0.05, 0.3):
            problems = [(build(seed), seed) for build in HEADLINE.values() for seed in range(seeds)]
            found = [
                [held_out(each, problem, rows(problem.dimensions), noise, seed) for each in RIVALS]
                for problem, seed in problems
            ]
            densities, coverages = np.reshape(found, (-1, seeds, 2, 2)).mean(1).T
            gains = densities[1] - densities[0]
            gain = f"{np.median(gains):+.2f} (mean {gains.mean():+.2f})"
            row(label, noise, gain, (gains < -0.05).sum(), *(f"{c:.1%}" for c in coverages.mean(1)))


def iterations(seeds=2):
    """Time both models at stages of a search that they take turns to lead."""
    header("case", "default, s", "time ratio", "least", "greatest")
    for name, case in CASES.items():
        totals = np.zeros((len(case.problems), 2))
        for total, build in zip(totals, case.problems.values(), strict=True):
            for seed in range(seeds):
                problem = build(seed)
                x = sobol(2 * problem.dimensions + 3, problem.dimensions, seed)
                for step in range(case.iterations):
                    y, found = problem.outcomes(x), {}
                    y += case.noise * y.std() * torch.randn_like(y)
                    is_timed = step % 3 == 0
                    for k in (0, 1) if is_timed else (step % 2,):
                        started = time.perf_counter()
                        found[k] = propose(case, problem, RIVALS[k], x, y)
                        total[k] += is_timed * (time.perf_counter() - started)
                    x = torch.cat([x, found[step % 2]])
        ratios = totals[:, 1] / totals[:, 0]
        each = totals[:, 0].mean() / seeds / len(range(0, case.iterations, 3))
        figures = each, np.exp(np.log(ratios).mean()), ratios.min(), ratios.max()
        row(name, *(f"{figure:.2f}" for figure in figures))


def gradient(model, n, d):
    """Return the seconds of a likelihood and its gradient, and the process's peak in GB."""
    x = sobol(n, d, 0)
    model = MODELS[model](x, bbob(15, d, 0).outcomes(x))
    loss = get_loss_closure(ExactMarginalLogLikelihood(model.likelihood, model).train())
    loss().backward()
    elapsed = seconds(lambda: loss().backward())
    return elapsed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def gradients():
    header("n", "d", "default, s", "default, GB", "time ratio", "memory ratio")
    for n, d in [(1000, 6), (1000, 20), (3000, 6), (3000, 20)]:
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            default, ours = np.array([*pool.map(gradient, ["default", "ours"], [n] * 2, [d] * 2)])
        row(f"{n:,}", d, *(f"{figure:.2f}" for figure in (*default, *(ours / default))))


if __name__ == "__main__":
    tables = {table.__name__: table for table in (predictions, iterations, gradients)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    warnings.simplefilter("ignore")
    tables[parser.parse_args().table]()
