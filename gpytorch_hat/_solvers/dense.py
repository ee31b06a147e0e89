"""The factor of a matrix that has no structure, or is too small for that to pay."""

from collections.abc import Sequence

import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from .system import SINGULAR

# Up to this many points a dense Cholesky is about as quick, and needs no compiler.
DENSE_LIMIT = 300


class DenseFactor:
    """The Cholesky factor of any matrix, on its own device and without jitter."""

    def __init__(self, matrix: Tensor) -> None:
        matrix = matrix.detach()
        self._lower, failed = torch.linalg.cholesky_ex(matrix)
        pivots = self._lower.diagonal(dim1=-2, dim2=-1)
        rounding = 8 * torch.finfo(matrix.dtype).eps * matrix.diagonal(dim1=-2, dim2=-1)
        if failed.any() or not (pivots.square() > rounding).all():
            raise NotPSDError(SINGULAR)
        self.logdet = 2 * pivots.log().sum(-1)

    def solve(self, rhs: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self._lower, rhs, upper=False)
        return torch.linalg.solve_triangular(self._lower.mT, half, upper=True)

    def gradients(
        self, logdet_weight: Tensor, left: Tensor, right: Tensor, needed: Sequence[bool]
    ) -> list[Tensor | None]:
        by_matrix = left @ right.mT
        if logdet_weight.any():
            by_matrix.addcmul_(torch.cholesky_inverse(self._lower), logdet_weight[..., None, None])
        return [by_matrix]
