"""Local optimisers in the coordinates of an objective: MacKay's update, L-BFGS and Adam.

For a variance ``v`` with ``C = v A + ...``, the slope of the log likelihood in ``log v`` is
``(a - p) / 2``. Here ``p = v tr(C^-1 A)`` is the effective degrees of freedom of that term, and
``a`` is twice the slope of the data-fit term. MacKay's fixed-point update multiplies ``v`` by
``a / p``, which is exact if ``v`` is the only variance, and stable from any start in any unit.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import Bounds, minimize

from .objective import Objective

_LONGEST_STEP = 12.0  # In the logarithm of a variance.
_LEAST_NOISE = 0.01  # The share of the observations that a restart gives to the noise,
_LEAST_SIGNAL = 0.3  # and the number that it gives to any other variance.
_TOLERANCE = 1e-3  # In nats for each iteration.
_REACH = 30.0  # How far a logarithm may move in one run.

OnStep = Callable[[np.ndarray], None]  # Is told of the point that a local step has reached.


class Step(NamedTuple):
    """One evaluation, with a row for each series, and what it suggests."""

    point: np.ndarray  # Where to go next.
    restart: np.ndarray  # The same, with every variance large enough to grow again if it should.
    degrees_of_freedom: np.ndarray  # `p` for each variance.
    score: np.ndarray  # The value to expect there.
    optimistic_score: np.ndarray  # What many more updates might reach.
    gradient: np.ndarray


def mackay_update(objective: Objective, point: np.ndarray) -> Step:
    """Evaluate a point, and rescale its variances by MacKay's update."""
    coordinates = objective.coordinates
    point, value, gradient, data_fit_gradient = objective(point, with_data_fit=True)
    assert data_fit_gradient is not None
    wanted = np.maximum(2 * data_fit_gradient, 1e-300)
    degrees_of_freedom = np.maximum(2 * (data_fit_gradient - gradient), 1e-300)
    shift = np.clip(np.log(wanted) - np.log(degrees_of_freedom), -_LONGEST_STEP, _LONGEST_STEP)
    target = coordinates.clip(point + shift * coordinates.is_variance)
    shift = target - point

    gain = (wanted * -np.expm1(-shift) - degrees_of_freedom * shift) / 2
    # Variances that compete for the same observations have further to go than one step says.
    reach = np.abs(gradient) * np.minimum(4 * np.abs(shift), 1)
    restart = restart_point(objective, target, degrees_of_freedom * np.exp(shift))
    scores = value + gain.sum(-1), value + np.maximum(gain, reach).sum(-1)
    return Step(target, restart, degrees_of_freedom, *scores, gradient)


def restart_point(objective: Objective, point: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """Raise the variances that have too few degrees of ``freedom``, and so no gradient."""
    coordinates, count = objective.coordinates, objective.targets.size(-1)
    least = np.where(coordinates.is_noise, _LEAST_NOISE * count, _LEAST_SIGNAL)
    lift = np.clip(np.log(least) - np.log(freedom), 0, _LONGEST_STEP)
    return point + lift * coordinates.is_variance


def initial_variances(objective: Objective, point: np.ndarray) -> Step:
    """Update the variances, from ``point`` or from the spread of the targets if that is better."""
    fresh = objective.fresh_variances(point)
    is_better = objective(point).value > objective(fresh).value
    step = mackay_update(objective, np.where(is_better[:, None], point, fresh))
    for _ in range(6):
        if np.all(step.score < objective.best_value + 1):
            break
        step = mackay_update(objective, step.point)
    return step


def step_sizes(objective: Objective, step: Step) -> np.ndarray:
    """Estimate how far each coordinate must move to change the objective by about a nat."""
    coordinates = objective.coordinates
    sizes = np.where(
        coordinates.is_variance, np.sqrt(2 / np.maximum(step.degrees_of_freedom, 2)), 0.1
    )
    return np.where(coordinates.is_mean, 0.1 * objective.spread, sizes)


def lbfgs(
    objective: Objective,
    start: np.ndarray,
    sizes: np.ndarray,
    evaluations: int,
    on_step: OnStep = lambda point: None,
    ceiling: np.ndarray | float = np.inf,
) -> np.ndarray:
    """Climb by L-BFGS-B, and return the end. Coordinates whose size is zero stay where they are."""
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
        on_step(coordinates.clip(locate(intermediate_result.x)))  # type: ignore[attr-defined]
        losses.append(intermediate_result.fun)  # type: ignore[attr-defined]
        if losses[max(0, len(losses) - 3)] - losses[-1] < _TOLERANCE:
            raise StopIteration

    reach = np.where(coordinates.is_mean, np.inf, _REACH)
    low, high = (
        np.maximum(coordinates.lower - start, -reach),
        np.minimum(np.minimum(coordinates.upper, ceiling) - start, reach),
    )
    if not free.any():
        return start
    result = minimize(
        loss,
        np.zeros(free.sum()),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(low[free] / sizes[free], high[free] / sizes[free]),
        callback=iterate,
        options={"maxfun": evaluations, "maxls": 8, "ftol": 0, "gtol": _TOLERANCE},
    )
    return locate(result.x)


def adam(objective: Objective, start: np.ndarray, steps: int, on_step: OnStep) -> None:
    """Climb from ``start`` by Adam, with a learning rate that falls from 0.1 to zero."""
    coordinates = objective.coordinates
    sizes = np.where(coordinates.is_mean, objective.spread, 1.0)
    moves = torch.zeros(start.shape, dtype=torch.float64, device="cpu")
    optimizer = torch.optim.Adam([moves], lr=0.1, maximize=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        point, _, gradient, _ = objective(start + moves.numpy() * sizes)
        on_step(point)
        moves.copy_(torch.from_numpy((point - start) / sizes))
        moves.grad = torch.from_numpy(gradient * sizes)
        optimizer.step()
        schedule.step()
