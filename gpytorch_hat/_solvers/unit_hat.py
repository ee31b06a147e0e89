"""Hats of scale one, as a search evaluates them: by the batch, and without autograd."""

import torch
from torch import Tensor

from .._tensors import support_edge
from .cholesky import CholeskyFactor
from .choose import choose_solver, factorize, is_small
from .covariance import Covariance, DenseTerm, HatTerm
from .factor import Factor


def unit_hat_factor(x: Tensor, lengthscale: Tensor, noise: Tensor) -> tuple[Factor, Tensor]:
    """Factorise hats of scale one on ``(members, n)`` inputs, each with one noise variance.

    Also returns the slopes of ``logdet`` by the logarithms of scale, noise and lengthscale.
    """
    ones, (members, n) = torch.ones_like(noise), x.shape
    none = x.new_empty(members, n, 0)
    if is_small(n):
        matrix = (x.unsqueeze(2) - x.unsqueeze(1)).abs_().div_(lengthscale[:, None, None])
        by_length = torch.where(matrix < 1, matrix, 0)
        matrix.neg_().add_(1).relu_().diagonal(0, 1, 2).add_(noise.unsqueeze(1))
        factor: Factor = CholeskyFactor(Covariance((DenseTerm(matrix),)))
        found = factor.gradients(ones, none, none, ["terms.0.matrix", "noise"])
        by_length = by_length.mul_(found["terms.0.matrix"]).sum((1, 2))
    else:
        term = HatTerm(x, lengthscale, ones)
        covariance = Covariance((term,), None, noise.unsqueeze(1).expand_as(x))
        factor = factorize(covariance, choose_solver(n, lambda: covariance).solvers)
        found = factor.gradients(ones, none, none, ["terms.0.lengthscale", "noise"])
        by_length = lengthscale * found["terms.0.lengthscale"]
    by_noise = noise * found["noise"].sum(1)
    return factor, torch.stack([n - by_noise, by_noise, by_length], 1)


def window_sums(x: Tensor, length: Tensor, values: Tensor) -> Tensor:
    """Sum the values in the support of each of the sorted ``(members, n)`` inputs."""
    if is_small(x.size(1)):
        reach = torch.searchsorted(x, support_edge(x, length), right=True)
    else:
        from .brownian_edges import count_windows  # It imports Numba.

        reach = count_windows(x, length)[:, 1].long()
    totals = torch.nn.functional.pad(values.cumsum(1), (1, 0))
    gone = torch.zeros_like(totals).scatter_add_(1, reach, values).cumsum(1)
    return totals.gather(1, reach) - gone[:, :-1]
