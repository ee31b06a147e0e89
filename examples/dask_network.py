"""Fill the gaps of a network of detectors from their neighbours, on a Dask cluster.

Each detector is a seasonal `HatGP` whose covariates are the others' readings. Those have gaps too,
which a few rounds of ridge regression close first. A detector that cannot be fitted is reported,
and the others are filled all the same. Needs `dask[distributed]`; remote workers need this package.
"""

import argparse

import numpy as np
import pandas as pd
import torch
from distributed import Client, as_completed

from gpytorch_hat import HatGP, fit

STEPS_IN_A_DAY = 288
NEIGHBOURS, NEAREST, PATTERNS = 16, 6, 12
KNOTS = 24
NEAR = 6  # The steps over which a reading still says much.
ROUNDS, RIDGE, PATTERN_WEIGHT = 6, 300, 0.4


def simulate(detectors):
    """Return a week of speeds along a road, whose jams differ by day and travel upstream."""
    random, steps = np.random.default_rng(0), np.arange(7 * STEPS_IN_A_DAY)
    jams = np.zeros((len(steps), detectors))
    for peak in 96 + 288 * np.arange(7)[:, None] + [0, 120] + random.normal(0, 12, (7, 2)):
        for centre in peak:
            apart = steps[:, None] - centre - np.arange(detectors) / 2
            jams += random.uniform(0, 50) * np.exp(-((apart / 14) ** 2))
    speeds = 100 - jams * random.uniform(0.6, 1.2, detectors) + random.normal(0, 2, jams.shape)
    return pd.DataFrame(speeds).add_prefix("detector ")


def first_guess(readings):
    """Bridge short gaps by a line, and long ones by the mean at that time of day."""
    usual = readings.groupby(readings.index % STEPS_IN_A_DAY).transform("mean")
    usual = usual.interpolate(limit_direction="both")
    return usual + (readings - usual).interpolate(limit=NEAR, limit_direction="both").fillna(0)


def covariates(filled, neighbours):
    """Return a function that gives a detector's table of covariates."""
    centred = filled - filled.mean()
    directions = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :PATTERNS]
    directions = pd.DataFrame(directions, filled.columns).add_prefix("pattern ")
    patterns = centred @ directions
    others = {
        " before": filled.shift(1).bfill(),
        " after": filled.shift(-1).ffill(),
        " in a jam": filled.clip(upper=0.8 * filled.median(), axis=1),
    }

    def table(name):
        nearest = [each[neighbours[name][:NEAREST]].add_suffix(k) for k, each in others.items()]
        without_it = patterns - np.outer(centred[name], directions.loc[name])
        return pd.concat([filled[neighbours[name]], *nearest, without_it], axis=1)

    return table


def regress(series, table):
    """Return a ridge regression's guess at each reading."""
    known, weights = series.notna(), np.where(table.columns.str.match("pattern"), PATTERN_WEIGHT, 1)
    x = ((table - table[known].mean()) * weights / (table.std() + 1e-3)).to_numpy()
    gram = x[known].T @ x[known] + RIDGE * np.eye(x.shape[1])
    guess = x @ np.linalg.solve(gram, x[known].T @ (series[known] - series.mean())) + series.mean()
    return guess.clip(series.min(), series.max())


def fill_detector(series, table):
    """Run on a worker, and return the prediction of the missing readings."""
    torch.set_num_threads(1)  # Dask runs one task for each core already.
    model = HatGP(series.index, series, [STEPS_IN_A_DAY], covariates=table, knots=KNOTS)
    # The likelihood would loosen the effects' prior to follow each reading, and fill a day worse.
    model.covar_module.kernels[-1].requires_grad_(False)
    fit(model, progress=False)
    gaps = series.index[series.isna()]
    prediction = model.predict(gaps, table.loc[gaps])
    # The model learns its effects mostly from quick changes, and the regression from slow ones.
    # Far from any reading, they do best together.
    is_far = series.rolling(2 * NEAR + 1, center=True, min_periods=1).count()[gaps] == 0
    shift = (regress(series, table)[gaps] - prediction["mean"]) / 2
    prediction = prediction.add(shift.where(is_far, 0), axis=0)
    return prediction.assign(mean=prediction["mean"].clip(series.min(), series.max()))


def complete(readings):
    """Return a guess at every reading, and each detector's most correlated neighbours."""
    likeness, filled = readings.corr(min_periods=50).fillna(0), first_guess(readings)
    neighbours = {name: likeness[name].drop(name).nlargest(NEIGHBOURS).index for name in readings}
    for _ in range(ROUNDS):
        table = covariates(filled, neighbours)
        guesses = {name: regress(series, table(name)) for name, series in readings.items()}
        filled = readings.fillna(pd.DataFrame(guesses))
    return filled, neighbours


def fill_network(client, readings):
    """Return the prediction of each detector's missing readings."""
    table = covariates(*complete(readings.dropna(axis=1, how="all")))
    names, predictions = {}, {}
    for name, series in readings.items():
        if series.isna().all():
            print(f"{name} failed: it has no reading")
        elif series.hasnans:
            names[client.submit(fill_detector, series, client.scatter(table(name)))] = name
    for future in as_completed(names):
        try:
            predictions[names[future]] = future.result()
        except Exception as error:  # That includes the death of its worker.
            print(f"{names[future]} failed: {error}")
    return predictions


def score(predictions, truth):
    """Return the RMSE of the filled readings, and the coverage of their 95% bands."""
    table = pd.concat([each.assign(truth=truth[name]) for name, each in predictions.items()])
    error = np.sqrt(np.mean((table["mean"] - table["truth"]) ** 2))
    return error, table["truth"].between(table["lower"], table["upper"]).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheduler", help="its address; by default a local cluster is started")
    parser.add_argument("--detectors", type=int, default=12)
    options = parser.parse_args()
    truth = simulate(options.detectors)
    readings = truth.copy()
    readings.iloc[2 * STEPS_IN_A_DAY : 4 * STEPS_IN_A_DAY, 0] = np.nan  # It fails for two days.
    readings.iloc[:, 1] = np.nan  # This one has never worked.
    local = {} if options.scheduler else {"threads_per_worker": 1, "dashboard_address": None}
    with Client(options.scheduler, **local) as client:
        predictions = fill_network(client, readings)
    error, coverage = score(predictions, truth)
    alone = (first_guess(readings) - truth)[readings.isna()].iloc[:, 0]
    print(f"from its neighbours: RMSE {error:.1f} km/h, coverage {coverage:.0%}")
    print(f"by its own daily mean: RMSE {np.sqrt(np.mean(alone**2)):.1f} km/h")
    pd.concat(predictions, names=["detector", "step"]).to_csv("dask_network.csv")
