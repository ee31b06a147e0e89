"""The dense solver: for matrices that have no structure, or are too small for it to pay."""

from collections.abc import Collection

import torch
from torch import Tensor

from .._tensors import solve_lower, solve_upper
from .covariance import Covariance
from .factor import Factor, Gradients, log_determinant

_MOST_COLUMNS = 2**18  # CUDA's batched triangular solve goes wrong from about twice as many.


class CholeskyFactor(Factor):
    """The Cholesky factor of one ``DenseTerm``, on its own device and without jitter."""

    name = "dense"

    def __init__(self, covariance: Covariance) -> None:
        matrix = covariance.terms[0].matrix.detach()
        self.lower, failed = torch.linalg.cholesky_ex(matrix)
        roots = self.lower.diagonal(0, -2, -1)
        roots.masked_fill_(failed.bool().unsqueeze(-1), torch.nan)
        self.size = matrix.size(-1)
        self.logdet = log_determinant(roots.square(), matrix.diagonal(0, -2, -1))

    def solve(self, rhs: Tensor) -> Tensor:
        if rhs.size(-1) > _MOST_COLUMNS:
            return torch.cat([self.solve(part) for part in rhs.split(_MOST_COLUMNS, -1)], -1)
        return solve_upper(self.lower, solve_lower(self.lower, rhs))

    def gradients(
        self, logdet_weight: Tensor | None, left: Tensor, right: Tensor, needed: Collection[str]
    ) -> Gradients:
        by_matrix = left @ right.mT
        if logdet_weight is not None:
            by_matrix.addcmul_(torch.cholesky_inverse(self.lower), logdet_weight[..., None, None])
        return {"terms.0.matrix": by_matrix, "noise": by_matrix.diagonal(dim1=-2, dim2=-1)}
