"""Hats and knots on a circle. Phases and lengthscales are in turns."""

import torch
from torch import Tensor

SAME_PHASE = 1e-9  # Phases this close differ only by the rounding of the times.


def circular_hat(a: Tensor, b: Tensor, lengthscale: Tensor) -> Tensor:
    """Return ``max(0, 1 - d / l)``, where ``d`` is the shorter way round from ``a`` to ``b``."""
    apart = (a - b).abs()
    return torch.relu(1 - torch.minimum(apart, 1 - apart) / lengthscale)


def distinct_phases(phases: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct phases in ascending order, and which of them each entry is."""
    phases = phases.detach()
    values, inverse = torch.where(phases > 1 - SAME_PHASE, 0, phases).unique(return_inverse=True)
    is_new = values.diff(prepend=values[:1] - 1) > SAME_PHASE
    return values[is_new], (is_new.cumsum(0) - 1)[inverse]


def interpolate(phases: Tensor, knots: int) -> tuple[Tensor, Tensor]:
    """Return the two knots ``k / knots`` around each of ``(..., 1)`` phases, and their weights."""
    place = phases * knots
    below = (place.detach() + SAME_PHASE * knots).floor()
    share = place - below
    if not share.requires_grad and (share < SAME_PHASE * knots).all():
        return below.long() % knots, torch.ones_like(share)  # On the knots, one each will do.
    return torch.cat([below, below + 1], -1).long() % knots, torch.cat([1 - share, share], -1)


def knotted_hat(a: Tensor, b: Tensor, lengthscales: Tensor, knots: int) -> Tensor:
    """Return the hat of each lengthscale between ``(..., 1)`` phases, linear between the knots."""
    (i, u), (j, v) = interpolate(a, knots), interpolate(b, knots)
    rows, columns = i.to(a.dtype)[..., None, None], j.to(a.dtype)[..., None, :, None]
    values = circular_hat(rows / knots, columns / knots, lengthscales[..., None, None, :])
    return (u[..., None, None] * values * v[..., None, :, None]).sum((-3, -2))


def circulant_hat(lengthscale: Tensor, knots: int) -> Tensor:
    """Return the hat's matrix at the knots, for ``(..., 1)`` lengthscales. One row gives it all."""
    phases = torch.arange(knots, device=lengthscale.device, dtype=torch.float64) / knots
    row = circular_hat(phases, phases.new_zeros(()), lengthscale)
    return torch.cat([row, row], -1)[..., 1:].unfold(-1, knots, 1).flip(-2)
