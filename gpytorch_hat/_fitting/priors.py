"""Priors that each belong to one parameter, evaluated at many points at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from gpytorch import priors
from torch import Tensor

from .coordinates import INSIDE, Block
from .objective import Objective

# These act on each entry, and admit any positive value.
_OF_VALUES = (
    priors.LogNormalPrior,
    priors.GammaPrior,
    priors.HalfNormalPrior,
    priors.HalfCauchyPrior,
)
_STEP = 1e-3  # Of a finite difference, in the logarithm of a parameter.


class LogPrior(NamedTuple):
    """For each point: the value, and each coordinate's slope and downward curvature."""

    value: np.ndarray
    slopes: np.ndarray
    curvatures: np.ndarray


class _Prior(NamedTuple):
    block: Block
    log_prob: Callable[[Tensor], Tensor]
    is_raw: bool


class SeparatePriors:
    """All of a model's priors, if each is on one positive number of each series."""

    def __init__(self, objective: Objective, found: list[_Prior]) -> None:
        self._objective, self._priors = objective, found

    @staticmethod
    @torch.no_grad()
    def of(objective: Objective) -> "SeparatePriors | None":
        """Return None for any other priors. The model's parameters must all differ."""
        model, found = objective.model, []
        blocks = [block for block in objective.coordinates.blocks if block.is_log]
        for _, module, prior, closure, _ in model.named_priors():
            argument = closure(module)
            owners = (b for b in blocks if argument is b.raw or torch.equal(argument, b.value()))
            block = next(owners, None)
            if block is None:
                return None
            is_raw = argument is block.raw
            is_known = type(prior) is priors.NormalPrior or (
                type(prior) in _OF_VALUES and not is_raw
            )
            if not is_known or prior.log_prob(argument).shape != argument.shape:
                return None
            found.append(_Prior(block, prior.log_prob, is_raw))
        return None if [*model.added_loss_terms()] else SeparatePriors(objective, found)

    def __call__(self, rows: np.ndarray, points: np.ndarray) -> LogPrior:
        """Evaluate feasible points, each of one series."""
        coordinates = self._objective.coordinates
        total = LogPrior(np.zeros(len(rows)), np.zeros_like(points), np.zeros_like(points))
        for prior in self._priors:
            column = prior.block.columns.start
            place = points[:, column]
            low, high = coordinates.lower[rows, column], coordinates.upper[rows, column]
            # A prior on a raw value falls without end towards a bound.
            step = _STEP * np.minimum(np.minimum(place - low, high - place) + INSIDE, 1)
            left, middle, right = self._at(prior, rows, place + np.outer([-1, 0, 1], step))
            total.value[:] += middle
            total.slopes[:, column] += (right - left) / (2 * step)
            total.curvatures[:, column] += np.maximum(2 * middle - left - right, 0) / step**2
        return total

    def _at(self, prior: _Prior, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Evaluate a stack of whole parameters, since bounds and priors may vary by series."""
        raw, constraint, columns, _ = prior.block
        depths = _repeats(rows)
        table = np.tile(self._objective.best_point[:, columns.start], (3, depths.max() + 1, 1))
        table[:, depths, rows] = places
        values = torch.tensor(np.exp(table), device=raw.device).view(-1, *raw.shape)
        if prior.is_raw and constraint is not None:
            values = constraint.inverse_transform(values)
        return prior.log_prob(values).numpy(force=True).reshape(table.shape)[:, depths, rows]


def _repeats(rows: np.ndarray) -> np.ndarray:
    """Count the earlier entries that equal each one."""
    order = rows.argsort(kind="stable")
    counts = np.empty_like(rows)
    counts[order] = np.arange(len(rows)) - rows[order].searchsorted(rows[order])
    return counts
