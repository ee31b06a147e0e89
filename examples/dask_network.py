"""Fit a network of detectors, whose series differ in length, on a Dask cluster.

A series that cannot be fitted is reported, and the others are saved all the same. Needs
`dask[distributed]`; the workers of a remote cluster need this package too.
"""

import argparse

import numpy as np
import torch
from distributed import Client, as_completed

from gpytorch_hat import HatGP, fit


def simulate(detectors):
    """Return minutes and speeds by detector. One of them has only ever sent NaN."""
    random, network = np.random.default_rng(0), {}
    for k in range(detectors):
        minutes = random.uniform(0, 7 * 1440, random.integers(500, 3000))
        rush = np.maximum(np.sin(minutes * 4 * np.pi / 1440 + random.normal()), 0) ** 4
        network[f"detector {k}"] = minutes, 100 - 50 * rush + random.normal(0, 4, len(minutes))
    network["detector 1"][1][:] = np.nan
    return network


def fit_series(series):
    """Run on a worker. The state is small, so only it travels back, not the model."""
    torch.set_num_threads(1)  # Dask runs one task for each core already.
    model = HatGP(*series)
    return fit(model, progress=False), model.state_dict()


def fit_network(client, network):
    """Return the `state_dict` of each series that could be fitted."""
    data = client.scatter(list(network.values()), hash=False)
    names, states = dict(zip(client.map(fit_series, data), network, strict=True)), {}
    for future in as_completed(names):
        name = names[future]
        try:
            result, states[name] = future.result()
        except Exception as error:  # That includes the death of its worker.
            print(f"{name} failed: {error}")
        else:
            print(f"{name} is {result.deformation.status}: {result.log_likelihood:,.1f} nats")
    return states


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheduler", help="its address; by default a local cluster is started")
    parser.add_argument("--detectors", type=int, default=12)
    options = parser.parse_args()
    local = {} if options.scheduler else {"threads_per_worker": 1, "dashboard_address": None}
    with Client(options.scheduler, **local) as client:
        states = fit_network(client, simulate(options.detectors))
    torch.save(states, "dask_network.pt")
    print(f"saved {len(states)} of {options.detectors} models in dask_network.pt")
