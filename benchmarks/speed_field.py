"""Run the model of `examples/traffic_state.py` on the NGSIM speed field of Wu et al. (2024)."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import header, in_new_process, row

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from traffic_state import cell_centres, fit_field

PUBLISHED = {5: (6.35, 6.57, 7.34), 20: (4.25, 3.72, 4.35)}  # RMSE in km/h, by percent of probes.
CHECKED_CELLS = 1000


def score(path, name):
    """Score as they do: on all cells, with the truth filled along space and observations kept."""
    with np.load(path) as arrays:
        full, probes = arrays["full"].astype(float), arrays[name].astype(float)
    truth = torch.tensor(
        pd.DataFrame(full).interpolate(limit_direction="both").to_numpy()
    ).flatten()
    seen, cells = torch.tensor(probes).flatten(), cell_centres(probes.shape, 3, 5)
    is_seen, started = ~seen.isnan(), time.perf_counter()
    model = fit_field(cells[is_seen], seen[is_seen])
    unseen = (~is_seen).nonzero()[:, 0]
    checked = unseen[np.random.default_rng(0).permutation(len(unseen))[:CHECKED_CELLS]]
    with torch.no_grad():
        field = seen.index_put((unseen,), model(cells[unseen]).mean)
        spread = model.likelihood(model(cells[checked])).stddev
    coverage = ((field - truth)[checked].abs() < 1.96 * spread).double().mean()
    error = (field - truth).square().nanmean().sqrt()
    cells = f"{is_seen.sum():,}", f"{coverage:.1%}", f"{3.6 / model.paces[0].abs():.1f}"
    return error.item(), *cells, f"{time.perf_counter() - started:.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="an .npz of `full` and `probes_<percent>_<0 to 2>`")
    parser.add_argument("--percents", type=int, nargs="+", default=list(PUBLISHED))
    parser.add_argument("--samples", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    header("probes", "RMSE", "published", "rows", "coverage", "wave, km/h", "seconds", "peak GB")
    for percent in options.percents:
        for k in options.samples:
            (error, *others), peak = in_new_process(score, options.path, f"probes_{percent}_{k}")
            row(f"{percent}%", f"{error:.2f}", PUBLISHED[percent][k], *others, f"{peak:.1f}")
