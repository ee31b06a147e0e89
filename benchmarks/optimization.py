"""Compare the regret of Bayesian optimisation under several surrogates."""

import argparse
import json
import warnings
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from common import header, row
from objectives import TUNING
from scipy import stats
from searches import CASES, MODELS, optimize


def problems_of(case, is_tuning):
    return TUNING if is_tuning else CASES[case].problems


def run(job):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # Quicker for every model at this size.
    case, is_tuning, name, model, seed = job
    build = problems_of(case, is_tuning)[name]
    return job, optimize(CASES[case], build(seed), MODELS[model], seed)


def measure(jobs, record, processes):
    """Return each job's regret, from the record of an earlier run if it is there."""
    record.touch()
    found = {tuple(job): regret for job, regret in map(json.loads, record.open())}
    with get_context("spawn").Pool(processes) as pool, record.open("a", buffering=1) as file:
        for job, regret in pool.imap_unordered(run, [job for job in jobs if job not in found]):
            found[job] = regret
            print(json.dumps([job, regret]), file=file)
    return found


def ratio(logs):
    """Format the geometric mean of paired ratios, one a seed, with its 95% interval."""
    reach = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    middle, low, high = (f"{np.exp(logs.mean() + shift):.2f}" for shift in (0, -reach, reach))
    return f"{middle} ({low} to {high})"


def report(name, d, regrets):
    """Print a row, given regrets of shape (problems, models, seeds)."""
    logs = np.log(regrets).mean(0)
    row(name, d, f"{np.exp(logs[0].mean()):.2g}", *map(ratio, logs[1:] - logs[0]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path, help="a file of results, which a later run adds to")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--models", nargs="*", default=["ours"], choices=MODELS)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--tuning", action="store_true", help="use the other problems")
    parser.add_argument("--jobs", type=int, default=1, help="processes, one for each core")
    options = parser.parse_args()
    models, seeds = ["default", *options.models], range(options.seeds)
    header("problem", "d", "default's regret", *options.models)
    for case in options.cases:
        problems = problems_of(case, options.tuning)
        jobs = [
            (case, options.tuning, name, model, seed)
            for name in problems
            for model in models
            for seed in seeds
        ]
        found = measure(jobs, options.record, options.jobs)
        regrets = np.reshape([found[job] for job in jobs], (len(problems), len(models), -1))
        for (name, build), each in zip(problems.items(), regrets, strict=True):
            report(name, build(0).dimensions, each[None])
        report(f"**all, {case}**", "", regrets)
