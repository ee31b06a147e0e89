"""The hat on a circle."""

import math
from datetime import tzinfo
from typing import Any

import torch
from torch import Tensor

from .._linalg.circle import distinct_phases
from .._operators.pointwise import KernelOperator
from .._operators.terms import KnottedLinearOperator, PeriodicLinearOperator
from .._zones import changes, wall_clock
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
        zone: A time zone whose wall clock the season follows. The inputs are then seconds since
            1970 in UTC.
        **kwargs: As for :class:`HatKernel`.
    """

    _STRUCTURE = ("period", "knots", "origin", "zone")
    zone: tzinfo | str | None = None

    def __init__(
        self,
        period: float,
        knots: int | None = None,
        origin: float = 0.0,
        zone: tzinfo | str | None = None,
        **kwargs: Any,
    ) -> None:
        if not 0 < period < math.inf:
            raise ValueError(f"period must be positive and finite, but got {period}.")
        if knots is not None and (knots < 2 or knots != int(knots)):
            raise ValueError(f"knots must be a whole number of at least 2, but got {knots}.")
        if zone is not None:
            changes(zone)  # Raises if there is no such zone.
        super().__init__(**kwargs)
        self.period, self.origin, self.zone = float(period), float(origin), zone
        self.knots = None if knots is None else int(knots)

    def structure(self) -> dict[str, Any]:
        return super().structure() | {"zone": self.zone and str(self.zone)}

    def restore(self, structure: dict[str, Any]) -> None:
        is_own = structure["zone"] == str(self.zone)  # Not every zone can be found by its name.
        super().restore(structure | {"zone": self.zone} if is_own else structure)

    def for_inputs(self, x: Tensor) -> "PeriodicHatKernel":
        """Return a new kernel for the same season, with its bounds from ``x``."""
        kernel = PeriodicHatKernel(self.period, self.knots, self.origin, self.zone)
        return kernel.initialize_from_data(x)

    def _operator(self, one: Tensor, lengthscale: Tensor, inputs: list[Tensor]) -> KernelOperator:
        args = one, lengthscale / self.period, *map(self.phases, inputs)
        if self.knots is None:
            return PeriodicLinearOperator(*args)
        return KnottedLinearOperator(*args, knots=self.knots)

    def _gap_points(self, x: Tensor) -> Tensor:
        """Return the phases, with the first once more a turn later to close the circle."""
        phases = self.phases(x)
        if self.knots is None:
            distinct, which = distinct_phases(phases)
            phases = distinct[which]
        else:
            phases = (phases * self.knots).round() / self.knots
        return self.period * torch.cat([phases, phases.amin(-2, keepdim=True) + 1], -2)

    def phases(self, x: Tensor) -> Tensor:
        """Return how far each input is through the season, from 0 at the origin to 1."""
        require_one_column(self, x)
        origin = wall_clock(x.new_full((), self.origin, dtype=torch.float64), self.zone)
        return (wall_clock(x.double(), self.zone) - origin).remainder(self.period) / self.period
