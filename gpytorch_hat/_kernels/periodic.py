"""The hat on a circle. Below the kernel, phases and lengthscales are in turns."""

import math
from datetime import tzinfo
from typing import Any

import torch
from torch import Tensor

from .._errors import FEWER_KNOTS, require_dense_memory, require_knots
from .._operators.circle import (
    circulant_hat,
    circular_hat,
    distinct_phases,
    interpolate,
    knotted_hat,
)
from .._operators.pointwise import KernelOperator
from .._operators.terms import LowRankOperator
from .._solvers.covariance import Features
from .base import require_one_column
from .compact import CompactKernel
from .hat import hat_matmul
from .wall_clock import clock_changes, clock_phases

_MOST_PHASES = 4096  # The largest rank at which a periodic hat still counts as features.


class PeriodicHatKernel(CompactKernel):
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
        require_knots(knots)
        if zone is not None:
            clock_changes(zone)  # Raises if there is no such zone.
        super().__init__(**kwargs)
        self.period, self.origin, self.zone = float(period), float(origin), zone
        self.knots = None if knots is None else int(knots)

    def structure(self) -> dict[str, Any]:
        return super().structure() | {"zone": self.zone and str(self.zone)}

    def restore(self, structure: dict[str, Any]) -> None:
        is_own = structure["zone"] == str(self.zone)  # Not every zone can be found by its name.
        super().restore(structure | {"zone": self.zone} if is_own else structure)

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
        return clock_phases(x, self.period, self.origin, self.zone)


class PeriodicLinearOperator(LowRankOperator):
    """The hat on a circle. The inputs, and the lengthscale in ``parameter``, are in turns."""

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        return circular_hat(a, b, parameter).squeeze(-1)

    def _fast_product(self, rhs: Tensor) -> Tensor:
        return circular_matmul(*self._unexpanded(), rhs)

    def _features(self, x: Tensor) -> Features | None:
        phases, columns = distinct_phases(x)
        if len(phases) > _MOST_PHASES or (x.requires_grad and torch.is_grad_enabled()):
            return None
        return Features(
            columns, torch.ones_like(x), circular_hat(phases.unsqueeze(-1), phases, self.parameter)
        )


class KnottedLinearOperator(LowRankOperator):
    """The hat on a circle at ``knots`` even phases, interpolated linearly between them."""

    copies_per_column = 8

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        return knotted_hat(a, b, parameter, self.options["knots"]).squeeze(-1)

    def _matrix(self) -> Tensor:
        if self.shape[-2:].numel() < self.options["knots"] ** 2:
            return super()._matrix()
        rows, columns = self._features(self.x1), self._features(self.x2)
        return rows.expand(columns.expand(columns.covariance).mT)

    def _features(self, x: Tensor) -> Features:
        knots = self.options["knots"]
        shape = torch.Size([*self.batch_shape, knots, knots])
        require_dense_memory(shape, x.dtype, x.device, 8, FEWER_KNOTS)
        return Features(*interpolate(x, knots), circulant_hat(self.parameter[..., 0], knots))


def circular_matmul(rows: Tensor, columns: Tensor, lengthscale: Tensor, rhs: Tensor) -> Tensor:
    """Multiply the kernel matrix by ``rhs`` in linear time; the shapes are ``hat_matmul``'s."""
    # Beyond half a turn, the kernel is a constant plus a multiple of the hat of half a turn.
    reach = lengthscale.clamp_max(0.5)
    unrolled = torch.cat([columns - 1, columns, columns + 1], -2)
    local = hat_matmul(rows, unrolled, reach, torch.cat([rhs] * 3, -2))
    return torch.lerp(rhs.sum(-2, keepdim=True), local, reach / lengthscale)
