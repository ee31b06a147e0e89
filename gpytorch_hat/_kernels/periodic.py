"""The hat on a circle."""

import math
from typing import Any

import torch
from torch import Tensor

from .._linalg.circle import distinct_phases
from .._operators.pointwise import KernelOperator
from .._operators.terms import KnottedLinearOperator, PeriodicLinearOperator
from .base import require_one_column
from .bounded import BoundedKernel


class PeriodicHatKernel(BoundedKernel):
    r"""The hat of the distance round a circle, for a season of one input column.

    .. math:: k(x, x') = \max(0, 1 - d / \ell), \quad d = \min_j |x - x' + j \cdot \text{period}|

    It is positive semidefinite for every :math:`\ell`, which is bounded from below by the gaps
    between the phases of the inputs. Its rank is the number of distinct phases, so in a
    :class:`SumKernel` on gridded times it keeps the sparse solver.

    Args:
        period: The length of a season, in the unit of the inputs. It is not learned.
        knots: Bounds the rank for times off a grid: the season is then linear between this
            many evenly spaced phases. At those phases nothing changes.
        origin: A time that lies on a knot.
        **kwargs: As for :class:`HatKernel`.
    """

    def __init__(
        self, period: float, knots: int | None = None, origin: float = 0.0, **kwargs: Any
    ) -> None:
        if not 0 < period < math.inf:
            raise ValueError(f"period must be positive and finite, but got {period}.")
        if knots is not None and knots < 2:
            raise ValueError(f"knots must be at least 2, but got {knots}.")
        super().__init__(**kwargs)
        self.period, self.knots, self.origin = float(period), knots, float(origin)

    def _operator(self, one: Tensor, lengthscale: Tensor, inputs: list[Tensor]) -> KernelOperator:
        args = one, lengthscale / self.period, *map(self._phases, inputs)
        if self.knots is None:
            return PeriodicLinearOperator(*args)
        return KnottedLinearOperator(*args, knots=self.knots)

    def _gap_points(self, x: Tensor) -> Tensor:
        """Return the phases, with the first once more a turn later to close the circle."""
        phases = self._phases(x)
        if self.knots is None:
            distinct, which = distinct_phases(phases)
            phases = distinct[which]
        else:
            phases = (phases * self.knots).round() / self.knots
        return self.period * torch.cat([phases, phases.amin(-2, keepdim=True) + 1], -2)

    def _phases(self, x: Tensor) -> Tensor:
        require_one_column(self, x)
        return (x.double() - self.origin).remainder(self.period) / self.period
