"""Tune three traffic signals on a simulated avenue, with our surrogate and BoTorch's default.

The delay is rough: vehicles either catch a green or wait a whole red. Needs `uxsim`.
"""

import argparse
import itertools

import matplotlib.pyplot as plt
import torch
import uxsim
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.utils.sampling import draw_sobol_samples
from gpytorch import ExactMarginalLogLikelihood

from gpytorch_hat.botorch import HatSingleTaskGP

CYCLE, DEMAND_ENDS, HORIZON = 90, 900, 2400  # Seconds.
CROSS_FLOWS = (0.12, 0.25, 0.18)  # Vehicles a second.
# The avenue's green at each signal, then the offsets of the second and third, in seconds.
BOUNDS = torch.tensor([[25, 25, 25, 0, 0], [75, 75, 75, CYCLE, CYCLE]], dtype=torch.float64)
INITIAL = 10


def delay(plan):
    """Simulate a plan, and return the mean delay of a trip in seconds."""
    world = uxsim.World(deltan=2, tmax=HORIZON, random_seed=0, print_mode=0, save_mode=0, cpp=True)
    avenue = [world.addNode("west", 0, 0)]
    for k, (green, offset) in enumerate(zip(plan[:3], [0, *plan[3:]], strict=True)):
        signal = {"signal": [green, CYCLE - green], "signal_offset": offset}
        avenue.append(world.addNode(f"signal {k}", k + 1, 0, **signal))
    avenue.append(world.addNode("east", 4, 0))

    def road(a, b, phase):
        world.addLink(f"{a.name} to {b.name}", a, b, 350, free_flow_speed=14, signal_group=[phase])

    for a, b in itertools.pairwise(avenue):
        road(a, b, 0)
        road(b, a, 0)
    world.adddemand(avenue[0], avenue[-1], 0, DEMAND_ENDS, 0.38)
    world.adddemand(avenue[-1], avenue[0], 0, DEMAND_ENDS, 0.22)
    for k, flow in enumerate(CROSS_FLOWS):
        north, south = world.addNode(f"north {k}", k + 1, 1), world.addNode(f"south {k}", k + 1, -1)
        road(north, avenue[k + 1], 1)
        road(avenue[k + 1], south, 1)
        world.adddemand(north, south, 0, DEMAND_ENDS, flow)
    world.exec_simulation()
    world.analyzer.basic_analysis()
    assert world.analyzer.trip_completed == world.analyzer.trip_all
    return world.analyzer.average_delay


def tune(surrogate, iterations, seed):
    """Return the plans tried and their delays."""
    torch.manual_seed(seed)
    plans = draw_sobol_samples(BOUNDS, INITIAL, 1, seed=seed).squeeze(1)
    delays = [delay(plan) for plan in plans.tolist()]
    for _ in range(iterations):
        score = -plans.new_tensor(delays).log().unsqueeze(-1)  # Gridlock would dwarf the rest.
        model = surrogate(plans, score, input_transform=Normalize(5, bounds=BOUNDS))
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        plan, _ = optimize_acqf(LogExpectedImprovement(model, score.max()), BOUNDS, 1, 10, 512)
        plans = torch.cat([plans, plan])
        delays.append(delay(plan[0].tolist()))
    return plans, plans.new_tensor(delays)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=50)
    parser.add_argument("--runs", type=int, default=8)
    options = parser.parse_args()

    figure, ax = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for surrogate in (HatSingleTaskGP, SingleTaskGP):
        runs = [tune(surrogate, options.iterations, seed) for seed in range(options.runs)]
        plans, delays = map(torch.stack, zip(*runs, strict=True))
        best = delays.cummin(1).values[:, INITIAL - 1 :]
        low, middle, high = best.quantile(best.new_tensor([0.25, 0.5, 0.75]), 0)
        simulations = range(INITIAL, delays.size(1) + 1)
        ax.plot(simulations, middle, label=surrogate.__name__)
        ax.fill_between(simulations, low, high, alpha=0.2, linewidth=0)
        winner = plans.flatten(0, 1)[delays.argmin()].round().int().tolist()
        print(
            f"{surrogate.__name__}: median delay {middle[-1]:.1f} s, quartiles {low[-1]:.1f} and "
            f"{high[-1]:.1f}; best {delays.min():.1f} s, greens {winner[:3]}, offsets {winner[3:]}"
        )
    ax.set(xlabel="simulations", ylabel="least mean delay, s (median, quartiles)")
    ax.legend(frameon=False)
    figure.savefig("signal_timing.png", dpi=120)
    print("saved signal_timing.png")
