"""Objectives on the unit cube whose least value is zero. Each is built from a seed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from botorch import test_functions
from scipy.stats import special_ortho_group


class Objective(NamedTuple):
    dimensions: int
    function: Callable
    noise: float = 0.0


def shifted(function, d, rotated=False, noise=0.0):
    """Move a function of z, least at zero, to a random place, and perhaps turn it at random."""

    def build(seed):
        random = np.random.default_rng(seed + 1000)
        centre = torch.tensor(random.uniform(0.2, 0.8, d))
        turn = special_ortho_group.rvs(d, random_state=random) if rotated else np.eye(d)
        return Objective(d, lambda x: function((x - centre) @ torch.tensor(turn)), noise)

    return build


def stock(problem):
    low, high = problem.double().bounds

    def function(x):
        return problem.evaluate_true(low.lerp(high, x)) - problem.optimal_value

    return lambda seed: Objective(problem.dim, function)


def weighted(z, *weights):
    return (z * z.new_tensor(weights)).sum(-1)


def terraces(z):
    height = 10 * z.abs().sum(-1)
    return torch.where(height < 1, height, height.ceil())


REPORTED = {
    "rough": {
        "sawtooth": shifted(lambda z: (z.abs() + 0.3 * (9 * z - (9 * z).round()).abs())[:, 0], 1),
        "terraces": shifted(terraces, 2),
        "bent valley, rotated": shifted(
            lambda z: z[:, 0].abs() + 4 * (z[:, 1] - z[:, 0].abs()).abs(), 2, rotated=True
        ),
        "cone in a plateau": shifted(lambda z: z.norm(dim=-1).clamp_max(0.4), 3),
        "kinks, rotated": shifted(lambda z: weighted(z.abs(), 1, 2, 3, 4), 4, rotated=True),
        "bottleneck": shifted(lambda z: z.relu().amax(-1) + (-z).relu().mean(-1), 6),
    },
    "smooth": {
        "Branin": stock(test_functions.Branin()),
        "Hartmann-3": stock(test_functions.Hartmann(3)),
        "Rosenbrock": stock(test_functions.Rosenbrock(4)),
        "Hartmann-6": stock(test_functions.Hartmann(6)),
    },
    "noisy": {
        "noisy cone": shifted(lambda z: z.norm(dim=-1), 3, noise=0.05),
        "noisy bowl": shifted(lambda z: z.square().sum(-1), 3, noise=0.05),
    },
}

# The defaults of `HatSingleTaskGP` were chosen on these.
TUNING = {
    "rough": {
        "kinks": shifted(lambda z: z.abs().sum(-1), 3),
        "pyramid": shifted(lambda z: z.abs().amax(-1), 2, True),
        "cusps": shifted(lambda z: z.abs().sqrt().sum(-1), 4, True),
        "stairs": shifted(lambda z: ((z.abs() * 8).floor() / 8 + 0.3 * z.abs()).sum(-1), 2, True),
        "Weierstrass": shifted(
            lambda z: sum(0.5**k * (1 - (3**k * 6 * z[:, 0]).cos()) for k in range(5)), 1
        ),
        "pinball": shifted(lambda z: torch.maximum(3 * z, -z).clamp_max(0.8).sum(-1), 5),
        "noisy pinball": shifted(lambda z: torch.maximum(3 * z, -z).sum(-1), 3, True, 0.05),
    },
    "smooth": {
        "Levy": stock(test_functions.Levy(2)),
        "Styblinski-Tang": stock(test_functions.StyblinskiTang(3)),
        "six-hump camel": stock(test_functions.SixHumpCamel()),
        "Dixon-Price": stock(test_functions.DixonPrice(4)),
        "Michalewicz": stock(test_functions.Michalewicz(5)),
        "quartic": shifted(lambda z: weighted(z**2, 1, 3, 10, 0.3) + z[:, 0] ** 4, 4, True),
        "bump": shifted(lambda z: 1 - (-weighted(z**2, 2, 12, 5, 1, 8)).exp(), 5),
        "ripple": shifted(lambda z: 1 - (-8 * (z**2).sum(-1)).exp() * (4 * z[:, 0]).cos(), 2, True),
    },
}
