"""Fill the gaps of a network of detectors from their neighbours, on a Dask cluster.

Each detector is a seasonal `HatGP` whose covariates are the others' readings. Those have gaps too,
so the network is filled a few times over. A detector that cannot be fitted is reported, and the
others are filled all the same. Needs `dask[distributed]`; remote workers need this package too.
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
REFITS = True, False, True, False  # For each round. The others only take new covariates.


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
    return usual + (readings - usual).interpolate(limit=6, limit_direction="both").fillna(0)


def covariates(filled, name, neighbours):
    """Return a detector's neighbours, more about the nearest, and the network's main patterns."""
    others, nearest = filled.drop(columns=name), filled[neighbours[:NEAREST]]
    centred = (others - others.mean()).to_numpy()
    directions = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :PATTERNS]
    parts = [
        filled[neighbours],
        nearest.shift(1).bfill().add_suffix(" before"),
        nearest.shift(-1).ffill().add_suffix(" after"),
        nearest.clip(upper=0.8 * nearest.median(), axis=1).add_suffix(" in a jam"),
        pd.DataFrame(centred @ directions).add_prefix("pattern "),
    ]
    return pd.concat(parts, axis=1)


def fill_detector(series, filled, neighbours, state):
    """Run on a worker. Returns the prediction of the missing readings, and the model's state."""
    torch.set_num_threads(1)  # Dask runs one task for each core already.
    table, gaps = covariates(filled, series.name, neighbours), series.index[series.isna()]
    model = HatGP(series.index, series, [STEPS_IN_A_DAY], covariates=table, knots=KNOTS)
    if state is None:
        fit(model, progress=False)
    else:
        model.load_state_dict(state)
    prediction = model.predict(gaps, table.loc[gaps])
    prediction["mean"] = prediction["mean"].clip(series.min(), series.max())
    return prediction, model.state_dict()


def fill_network(client, readings):
    """Return the prediction of each detector's missing readings."""
    for name in readings.columns[readings.isna().all()]:
        print(f"{name} failed: it has no reading")
    readings = readings.dropna(axis=1, how="all")
    filled, states, predictions = first_guess(readings), {}, {}
    likeness = readings.corr(min_periods=50).fillna(0)
    neighbours = {name: likeness[name].drop(name).nlargest(NEIGHBOURS).index for name in readings}
    for refits in REFITS:
        shared = client.scatter(filled, broadcast=True)
        states = {} if refits else states
        names = {
            client.submit(fill_detector, series, shared, neighbours[name], states.get(name)): name
            for name, series in readings.items()
            if series.hasnans
        }
        for future in as_completed(names):
            name = names[future]
            try:
                predictions[name], states[name] = future.result()
            except Exception as error:  # That includes the death of its worker.
                print(f"{name} failed: {error}")
        means = pd.DataFrame({name: table["mean"] for name, table in predictions.items()})
        filled = readings.fillna(means).fillna(filled)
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
