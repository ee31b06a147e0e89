"""Run `examples/dask_network.py` on a week of a real network, with 30% of it hidden."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import header, row
from distributed import Client

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from dask_network import STEPS_IN_A_DAY, complete, fill_network, score

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a .npz file whose array `speed` has a row for each detector")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    speeds, random = (
        np.load(options.path)["speed"].astype(float),
        np.random.default_rng(options.seed),
    )
    cells = random.random(speeds.shape) < 0.3
    days = random.random((len(speeds), speeds.shape[1] // STEPS_IN_A_DAY)) < 0.3
    truth = pd.DataFrame(speeds.T).add_prefix("detector ")
    header("hidden", "RMSE", "RMSE of the ridge regression alone", "coverage of 95%", "seconds")
    for name, mask in (("cells", cells), ("detector-days", days.repeat(STEPS_IN_A_DAY, 1))):
        started, readings = time.perf_counter(), truth.mask(mask.T)
        with Client(threads_per_worker=1, dashboard_address=None) as client:
            error, coverage = score(fill_network(client, readings), truth)
        seconds = time.perf_counter() - started
        guess = np.sqrt(np.mean((complete(readings)[0] - truth).to_numpy()[mask.T] ** 2))
        row(name, f"{error:.2f}", f"{guess:.2f}", f"{coverage:.1%}", f"{seconds:.0f}")
