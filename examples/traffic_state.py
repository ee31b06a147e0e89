"""Rebuild a road's speed over space and time from a few probe vehicles, and draw it.

The road is simulated by UXsim. Queues travel upstream as waves, so the model measures time along
those waves, whose speed it learns. Hats taper its smooth kernels, which keeps them sparse.
"""

import argparse
import time

import gpytorch
import matplotlib.pyplot as plt
import numpy as np
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel

from gpytorch_hat import HatKernel, SumKernel, fit, solver

# For the waves, the background and the detail: the taper in seconds, and the first lengthscales in
# metres and seconds. A taper is a budget, so it is not learned: a step costs its square.
TERMS = (240.0, 600.0, 60.0), (900.0, 300.0, 200.0), (30.0, 30.0, 5.0)
ROWS_IN_A_TAPER = 3600  # With many probes the tapers are shortened to hold no more.


class SpeedField(gpytorch.models.ExactGP):
    """Speed at (metres, seconds), as three patterns that each travel along the road."""

    def __init__(self, x, y, longest_taper):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.paces = torch.nn.Parameter(torch.zeros(len(TERMS)))  # Seconds a metre, downstream.
        terms = []
        for column, (taper, *lengths) in enumerate(TERMS, 1):
            smooth = MaternKernel(1.5, ard_num_dims=2, active_dims=[0, column])
            hat = HatKernel(active_dims=[column]).requires_grad_(False)
            smooth.lengthscale, hat.lengthscale = torch.tensor(lengths), min(taper, longest_taper)
            terms.append(ScaleKernel(smooth * hat))
        self.covar_module = SumKernel(*terms)
        self.double()

    def forward(self, x):
        metres, seconds = x[..., :1], x[..., 1:]
        sheared = torch.cat([metres, seconds - self.paces * metres], -1)
        covariance = self.covar_module(sheared)
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), covariance)


def fit_field(x, y):
    """Learn the hyperparameters from a random part of the rows, and then take all of them.

    That is quicker, and it weighs the differences between vehicles above those along one path.
    """
    rows = np.random.default_rng(0).permutation(len(y))[: max(2000, len(y) // 10)]
    duration = (x[:, 1].max() - x[:, 1].min()).item()
    model = SpeedField(x[rows], y[rows], duration * ROWS_IN_A_TAPER / len(y))
    fit(model, "lbfgs", progress=False)
    model.set_train_data(x, y, strict=False)
    return model


def cell_centres(shape, metres, seconds):
    """Return the place and time of each cell of a grid, row after row."""
    return torch.cartesian_prod(
        *(torch.arange(count) + 0.5 for count in shape)
    ).double() * torch.tensor([metres, seconds])


def simulate(minutes):
    """Return each vehicle's number, place, time and speed, on a road that ends at a signal."""
    import uxsim

    world = uxsim.World(
        deltan=1, tmax=60 * minutes, random_seed=0, print_mode=0, save_mode=0, show_mode=0
    )
    world.addNode("entry", 0, 0)
    world.addNode("signal", 1, 0, signal=[75, 45])
    world.addNode("exit", 2, 0)
    road = world.addLink("road", "entry", "signal", length=1000, free_flow_speed=20)
    world.addLink("beyond", "signal", "exit", length=200, free_flow_speed=20)
    for k, flow in enumerate([0.4, 0.6, 0.65, 0.5, 0.35]):
        world.adddemand("entry", "exit", 12 * minutes * k, 12 * minutes * (k + 1), flow)
    world.exec_simulation()
    return np.array(
        [
            (number, place, moment, 3.6 * speed)
            for number, vehicle in enumerate(world.VEHICLES.values())
            for link, place, moment, speed in zip(
                vehicle.log_link, vehicle.log_x, vehicle.log_t, vehicle.log_v, strict=True
            )
            if link is road
        ]
    )


def mean_speeds(records, shape, extent):
    """Average the speeds in each cell of a grid; an empty cell is NaN."""
    _, place, moment, speed = records.T
    sums, counts = (
        np.histogram2d(place, moment, shape, extent, weights=w)[0] for w in (speed, None)
    )
    return torch.tensor(sums) / torch.tensor(counts)


def draw(fields, extent, path):
    figure, axes = plt.subplots(
        2, 2, figsize=(11, 6), sharex=True, sharey=True, layout="constrained"
    )
    (_, metres), (_, seconds) = extent
    for ax, (title, field) in zip(axes.flat, fields.items(), strict=True):
        colours = (
            {"cmap": "Purples"}
            if "deviation" in title
            else {"cmap": "RdYlBu", "vmin": 0, "vmax": 75}
        )
        image = ax.imshow(
            field,
            origin="lower",
            aspect="auto",
            extent=(0, seconds / 60, 0, metres),
            interpolation="none",
            **colours,
        )
        ax.set(title=title, xlabel="minutes", ylabel="metres", facecolor="0.8")
        ax.label_outer()
        figure.colorbar(image, label="km/h")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", nargs="?", default="traffic_state.png", help="where to save it")
    parser.add_argument("--minutes", type=int, default=45)
    options = parser.parse_args()

    records, random = simulate(options.minutes), np.random.default_rng(0)
    is_probe = random.random(int(records[:, 0].max()) + 1) < 0.05
    probes = records[is_probe[records[:, 0].astype(int)]]
    probes[:, 3] += random.normal(0, 3, len(probes))
    shape, extent = (50, 12 * options.minutes), ((0, 1000), (0, 60 * options.minutes))
    truth, seen = (mean_speeds(each, shape, extent) for each in (records, probes))
    cells, is_seen = cell_centres(shape, 20, 5), ~seen.flatten().isnan()

    started = time.perf_counter()
    model = fit_field(cells[is_seen], seen.flatten()[is_seen])
    with torch.no_grad():
        posterior = model(cells)
        mean, deviation = posterior.mean.view(shape), posterior.stddev.view(shape)
    print(f"{is_probe.sum()} probes saw {is_seen.sum():,} of {len(cells):,} cells")
    elapsed = time.perf_counter() - started
    print(f"fitted and predicted in {elapsed:.0f} s, on the {solver(model)} solver")
    print(f"wave speed: {3.6 / model.paces[0]:.1f} km/h; the simulation's is -18")
    error, plain = ((truth - guess).square().nanmean().sqrt() for guess in (mean, seen.nanmean()))
    print(f"RMSE: {error:.1f} km/h, against {plain:.1f} for the probes' mean")

    fields = {"All vehicles": truth, "Probes": seen, "Posterior mean": mean}
    draw(fields | {"Posterior standard deviation": deviation}, extent, options.figure)
    print(f"saved {options.figure}")


if __name__ == "__main__":
    main()
