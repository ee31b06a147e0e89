"""The hat on a circle, on plain tensors. Phases and lengthscales are in turns."""

import torch
from torch import Tensor

from .hat import hat_matmul

SAME_PHASE = 1e-9  # Phases this close differ only by the rounding of the times.


def circular_hat(a: Tensor, b: Tensor, lengthscale: Tensor) -> Tensor:
    """Return ``max(0, 1 - d / l)``, where ``d`` is the shorter way round from ``a`` to ``b``."""
    apart = (a - b).abs()
    return torch.relu(1 - torch.minimum(apart, 1 - apart) / lengthscale)


def circular_matmul(rows: Tensor, columns: Tensor, lengthscale: Tensor, rhs: Tensor) -> Tensor:
    """Multiply the kernel matrix by ``rhs`` in linear time; the shapes are ``hat_matmul``'s."""
    # Beyond half a turn, the kernel is a constant plus a multiple of the hat of half a turn.
    reach = lengthscale.clamp_max(0.5)
    unrolled = torch.cat([columns - 1, columns, columns + 1], -2)
    local = hat_matmul(rows, unrolled, reach, torch.cat([rhs] * 3, -2))
    return torch.lerp(rhs.sum(-2, keepdim=True), local, reach / lengthscale)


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
