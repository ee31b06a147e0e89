"""Cheap steps towards the best outputscales and noise, from any start and in any unit.

For a variance ``v`` with ``C = v A + ...``, the slope of the log likelihood in ``log v`` is
``(a - p) / 2``. Here ``p = v tr(C^-1 A)`` counts the observations that ``v`` explains, and
``a``, twice the slope of the data-fit term, is what the data say that count should be.
Multiplying ``v`` by ``a / p`` is exact if ``v`` is the only variance, and stable otherwise.
"""

from typing import NamedTuple

import numpy as np

from .objective import Objective

_LONGEST_STEP = 12.0  # In the logarithm of a variance.
_LEAST_NOISE = 0.01  # The share of the observations that a restart gives to the noise,
_LEAST_SIGNAL = 0.3  # and the number that it gives to any other variance.


class Step(NamedTuple):
    """One evaluation, with a row for each series, and what it suggests."""

    point: np.ndarray  # Where to go next.
    restart: np.ndarray  # The same, with every variance large enough to grow again if it should.
    counts: np.ndarray  # `p` for each variance.
    score: np.ndarray  # The value to expect there.
    hope: np.ndarray  # What many more steps might reach.


def balance(objective: Objective, point: np.ndarray) -> Step:
    """Evaluate a point and rescale its variances."""
    coordinates = objective.coordinates
    point, value, gradient, pull = objective(point, with_pull=True)
    assert pull is not None
    wanted = np.maximum(2 * pull, 1e-300)
    counts = np.maximum(2 * (pull - gradient), 1e-300)
    shift = np.clip(np.log(wanted) - np.log(counts), -_LONGEST_STEP, _LONGEST_STEP)
    target = coordinates.clip(point + shift * coordinates.is_variance)
    shift = target - point

    gain = (wanted * -np.expm1(-shift) - counts * shift) / 2
    # Variances that compete for the same observations have further to go than one step says.
    reach = np.abs(gradient) * np.minimum(4 * np.abs(shift), 1)
    # A variance that explains next to nothing has next to no gradient, and would never return.
    least = np.where(
        coordinates.is_noise, _LEAST_NOISE * objective.targets.shape[-1], _LEAST_SIGNAL
    )
    lift = np.clip(np.log(least / counts) - shift, 0, _LONGEST_STEP) * coordinates.is_variance
    restart = target + lift
    return Step(
        target, restart, counts, value + gain.sum(-1), value + np.maximum(gain, reach).sum(-1)
    )


def settle(objective: Objective, point: np.ndarray) -> Step:
    """Balance the variances, from ``point`` or from the spread of the targets if that is better."""
    coordinates = objective.coordinates
    shares = np.where(coordinates.is_noise, 0.1, 1 / max(1, coordinates.is_variance.sum() - 1))
    fresh = np.where(coordinates.is_variance, np.log(objective.spread**2 * shares), point)
    fresh = np.where(coordinates.is_level, objective.level, fresh)
    is_better = objective(point).value > objective(fresh).value
    step = balance(objective, np.where(is_better[:, None], point, fresh))
    for _ in range(6):
        if np.all(step.score < objective.best_value + 1):
            break
        step = balance(objective, step.point)
    return step
