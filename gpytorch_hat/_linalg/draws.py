"""Draws from a dense covariance matrix that may be singular."""

import torch
from torch import Tensor


def gaussian_draws(covariance: Tensor, batch: torch.Size, count: int) -> Tensor:
    """Draw ``(count, *batch, n)`` values without jitter; gradients reach the covariance."""
    root, failed = torch.linalg.cholesky_ex(covariance)
    if failed.any():
        root = _semidefinite_root(covariance)
    noise = root.new_empty(*batch, root.size(-1), count).normal_()
    return (root @ noise).movedim(-1, 0).contiguous()


def _semidefinite_root(covariance: Tensor) -> Tensor:
    fixed = covariance.detach()
    values, vectors = torch.linalg.eigh(fixed)
    is_positive = values > 1e-14 * values[..., -1:]
    roots = values.where(is_positive, 0).sqrt().unsqueeze(-2)
    if not covariance.requires_grad:
        return vectors * roots
    # Repeated eigenvalues have no derivative. This term is zero, and has the right one.
    inverse_roots = torch.where(roots > 0, 1 / roots, 0)
    return vectors * roots + (covariance - fixed) @ (vectors * inverse_roots) / 2
