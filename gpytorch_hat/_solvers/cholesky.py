"""The dense solver: for matrices that have no structure, or are too small for it to pay."""

from collections.abc import Collection

import torch
from torch import Tensor

from .._errors import singular_error
from .covariance import Covariance
from .factor import Factor, Gradients


class CholeskyFactor(Factor):
    """The Cholesky factor of one ``DenseTerm``, on its own device and without jitter."""

    name = "dense"

    def __init__(self, covariance: Covariance) -> None:
        matrix = covariance.terms[0].matrix.detach()
        self._lower, failed = torch.linalg.cholesky_ex(matrix)
        pivots = self._lower.diagonal(dim1=-2, dim2=-1)
        rounding = 8 * torch.finfo(matrix.dtype).eps * matrix.diagonal(dim1=-2, dim2=-1)
        if failed.any() or not (pivots.square() > rounding).all():
            raise singular_error()
        self.size, self.logdet = matrix.size(-1), 2 * pivots.log().sum(-1)

    def solve(self, rhs: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self._lower, rhs, upper=False)
        return torch.linalg.solve_triangular(self._lower.mT, half, upper=True)

    def gradients(
        self, logdet_weight: Tensor, left: Tensor, right: Tensor, needed: Collection[str]
    ) -> Gradients:
        by_matrix = left @ right.mT
        if logdet_weight.any():
            by_matrix.addcmul_(torch.cholesky_inverse(self._lower), logdet_weight[..., None, None])
        return {"terms.0.matrix": by_matrix, "noise": by_matrix.diagonal(dim1=-2, dim2=-1)}
