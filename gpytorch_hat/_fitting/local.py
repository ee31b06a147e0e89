"""Local optimisers, in the coordinates of an objective."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import Bounds, minimize

from .objective import Objective
from .variances import Step

_TOLERANCE = 1e-3  # In nats for each iteration.
_REACH = 30.0  # How far a logarithm may move in one run.


def step_sizes(objective: Objective, step: Step) -> np.ndarray:
    """Estimate how far each coordinate must move to change the objective by about a nat."""
    coordinates = objective.coordinates
    sizes = np.where(coordinates.is_variance, np.sqrt(2 / np.maximum(step.counts, 2)), 0.1)
    return np.where(coordinates.is_level, 0.1 * objective.spread, sizes)


def lbfgs(
    objective: Objective,
    start: np.ndarray,
    sizes: np.ndarray,
    evaluations: int,
    on_step: Callable[[], None] = lambda: None,
) -> None:
    """Climb from ``start`` by L-BFGS-B. Coordinates whose size is zero stay where they are."""
    coordinates, free = objective.coordinates, sizes > 0
    start, base = coordinates.clip(start), []

    def locate(moves: np.ndarray) -> np.ndarray:
        point = start.copy()
        point[free] += moves * sizes[free]
        return point

    def loss(moves: np.ndarray) -> tuple[float, np.ndarray]:
        _, value, gradient, _ = objective(locate(moves))
        base.append(value.sum())
        # A line search backs away from a large value, but gives up at an infinite one.
        drop = base[0] - value.sum() if np.isfinite(base[-1] + base[0]) else 1e6
        return drop, -(gradient * sizes)[free]

    losses = [np.inf]

    def iterate(intermediate_result: object) -> None:
        coordinates.write(coordinates.clip(locate(intermediate_result.x)))  # type: ignore[attr-defined]
        on_step()
        losses.append(intermediate_result.fun)  # type: ignore[attr-defined]
        if losses[max(0, len(losses) - 3)] - losses[-1] < _TOLERANCE:
            raise StopIteration

    reach = np.where(coordinates.is_level, np.inf, _REACH)
    low, high = (
        np.maximum(coordinates.lower - start, -reach),
        np.minimum(coordinates.upper - start, reach),
    )
    if free.any():
        minimize(
            loss,
            np.zeros(free.sum()),
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(low[free] / sizes[free], high[free] / sizes[free]),
            callback=iterate,
            options={"maxfun": evaluations, "maxls": 8, "ftol": 0, "gtol": _TOLERANCE},
        )


def adam(objective: Objective, start: np.ndarray, steps: int, on_step: Callable[[], None]) -> None:
    """Climb from ``start`` by Adam, with a learning rate that falls from 0.1 to zero."""
    coordinates = objective.coordinates
    sizes = np.where(coordinates.is_level, objective.spread, 1.0)
    moves = torch.zeros(start.shape, dtype=torch.float64, device="cpu")
    optimizer = torch.optim.Adam([moves], lr=0.1, maximize=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        point, _, gradient, _ = objective(start + moves.numpy() * sizes)
        on_step()
        moves.copy_(torch.from_numpy((point - start) / sizes))
        moves.grad = torch.from_numpy(gradient * sizes)
        optimizer.step()
        schedule.step()
