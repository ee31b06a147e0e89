"""Other people's test problems, from BoTorch and from COCO's BBOB suite, on the unit cube.

Each is built from a seed. The reported sets were fixed before the surrogate was tuned on `TUNING`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cocoex
import torch
from botorch import test_functions


class Problem(NamedTuple):
    """`outcomes` gives objectives to maximise, then any constraints, which hold below zero."""

    dimensions: int
    outcomes: Callable
    best: float  # The greatest feasible objective, or the greatest hypervolume.
    reference: torch.Tensor | None = None  # The corner that hypervolume is measured from.


def bbob(number, d, seed):
    function = cocoex.BareProblem("bbob", number, d, seed + 1)

    def outcomes(x):
        return x.new_tensor([[-function(point)] for point in (10 * x - 5).numpy()])

    return Problem(d, outcomes, -function.best_value())


def stock(kind, seed, moved=False, **options):
    """With `moved`, shift the box at random, so that the optimum is not at its centre."""
    function = kind(**options)
    low, high = function.bounds
    if moved:
        random = torch.Generator().manual_seed(seed)
        shift = 0.4 * (high - low) * (torch.rand(len(low), generator=random) - 0.5)
        low, high = low + shift, high + shift
        function = kind(bounds=torch.stack([low, high], -1).tolist(), **options)

    def outcomes(x):
        points = low.lerp(high, x).clamp(low, high)
        columns = [function.evaluate_true(points).view(len(x), -1)]
        if hasattr(function, "evaluate_slack_true"):
            columns.append(function.evaluate_slack_true(points))
        return -torch.cat(columns, -1)

    if hasattr(function, "ref_point"):
        return Problem(function.dim, outcomes, function.max_hv, -function.ref_point)
    return Problem(function.dim, outcomes, -function.optimal_value)


def padded(build, d, seed):
    """Add columns that have no effect."""
    problem = build(seed)
    return Problem(d, lambda x: problem.outcomes(x[:, : problem.dimensions]), problem.best)


def from_bbob(dimensions):
    return {f"BBOB f{number}": partial(bbob, number, d) for number, d in dimensions.items()}


def from_botorch(name, **options):
    kind = getattr(test_functions, name, None) or getattr(test_functions.synthetic, name)
    return {name: partial(stock, kind, **options)}


HEADLINE = {
    **from_botorch("Branin"),
    **from_botorch("Bukin"),
    **from_botorch("EggHolder"),
    **from_botorch("Michalewicz", dim=5),
    **from_botorch("Hartmann", dim=6),
    **from_botorch("Ackley", dim=10, moved=True),
    **from_botorch("DixonPrice", dim=10, moved=True),
    **from_botorch("Levy", dim=20, moved=True),
    **from_bbob({3: 5, 6: 10, 9: 3, 12: 20, 15: 10, 18: 5, 21: 2, 24: 3}),  # Every third.
}
SHORT_LIST = {
    name: HEADLINE[name]
    for name in ("Branin", "Hartmann", "DixonPrice", "BBOB f3", "BBOB f9", "BBOB f18")
}
ONE_COLUMN = {
    name: partial(stock, getattr(test_functions, name), dim=1, moved=True)
    for name in ("Ackley", "Griewank", "Levy", "Rastrigin", "StyblinskiTang")
}
CONSTRAINED = from_botorch("ConstrainedGramacy") | from_botorch("ConstrainedHartmann", dim=6)
TWO_OBJECTIVES = from_botorch("BraninCurrin") | from_botorch("DTLZ2", dim=4)

TUNING = {
    **from_botorch("Beale"),
    **from_botorch("SixHumpCamel"),
    **from_botorch("HolderTable"),
    **from_botorch("DropWave", moved=True),
    **from_botorch("Shekel"),
    **from_botorch("Rosenbrock", dim=4),
    **from_botorch("StyblinskiTang", dim=6),
    **from_botorch("Powell", dim=8, moved=True),
    **from_botorch("Griewank", dim=8, moved=True),
    **from_bbob({1: 15, 2: 5, 4: 10, 7: 5, 8: 10, 10: 3, 11: 5, 13: 6, 14: 4, 16: 3}),
    **from_bbob({17: 10, 19: 3, 20: 5, 22: 5, 23: 2}),
    "Hartmann-3 in 12": partial(padded, partial(stock, test_functions.Hartmann, dim=3), 12),
    "BBOB f14 in 10": partial(padded, partial(bbob, 14, 2), 10),
}
