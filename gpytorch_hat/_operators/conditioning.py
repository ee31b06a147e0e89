"""Observations that are missing."""

import torch
from linear_operator.operators import LinearOperator
from torch import Tensor

from .exact import NoisyLinearOperator, as_exact

# A missing observation is one with this much more noise than signal: to float64, infinite.
_MISSING = 1e40


def hide_missing(
    covariance: LinearOperator, residual: Tensor
) -> tuple[NoisyLinearOperator, Tensor, Tensor]:
    """Take away the effect of each entry of ``residual`` that is NaN, member by member.

    Returns the covariance, the residual, and what those entries add to the log determinant.
    """
    missing, covariance = residual.isnan(), as_exact(covariance).compact()
    noise = torch.where(missing, _MISSING * covariance.diagonal().detach().clamp_min(1e-200), 0)
    excess = noise.where(missing, 1).log().sum(-1)
    return covariance.add_diagonal(noise), residual.masked_fill(missing, 0.0), excess
