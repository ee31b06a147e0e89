"""Factorisations of a batch of covariance matrices, in float64 and outside autograd."""

from typing import Any, Protocol

import numpy as np
import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from .structure import Structure

# Up to this many points a dense Cholesky is about as quick, and needs no compiler.
DENSE_LIMIT = 300

_SINGULAR = (
    "The covariance matrix is singular. Repeated inputs need noise, and variances must be "
    "positive: add noise, or merge the repeats."
)


class Factor(Protocol):
    """A factorised ``C`` of shape ``(*batch, n, n)``. Vectors have shape ``(*batch, n, c)``."""

    logdet: Tensor

    def solve(self, rhs: Tensor) -> Tensor:
        """Return ``C^-1 rhs``."""

    def gradients(self, logdet_weight: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
        """Differentiate ``logdet_weight * logdet + tr(left^T C right)`` by ``C``'s sources."""


class DenseFactor:
    """The Cholesky factor of any matrix, on its own device and without jitter."""

    def __init__(self, matrix: Tensor) -> None:
        matrix = matrix.detach()
        self._lower, failed = torch.linalg.cholesky_ex(matrix)
        pivots = self._lower.diagonal(dim1=-2, dim2=-1)
        rounding = 8 * torch.finfo(matrix.dtype).eps * matrix.diagonal(dim1=-2, dim2=-1)
        if failed.any() or not (pivots.square() > rounding).all():
            raise NotPSDError(_SINGULAR)
        self.logdet = 2 * pivots.log().sum(-1)

    def solve(self, rhs: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self._lower, rhs, upper=False)
        return torch.linalg.solve_triangular(self._lower.mT, half, upper=True)

    def gradients(self, logdet_weight: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
        by_matrix = left @ right.mT
        if logdet_weight.any():
            by_matrix.addcmul_(torch.cholesky_inverse(self._lower), logdet_weight[..., None, None])
        return (by_matrix,)


class SparseFactor:
    """The sparse factor of a structured covariance plus ``diag(noise)``, computed on the host."""

    def __init__(self, structure: Structure, noise: Tensor) -> None:
        # Small problems never import Numba.
        from .._sparse.factor import SeriesFactor
        from .._sparse.terms import Features, Hat, Wiener

        self._batch, self._device = noise.shape[:-1], noise.device
        kinds: list[Any] = [{"hat": Hat, "wiener": Wiener}[term.kind] for term in structure.terms]
        fields = [field for term in structure.terms for field in (term.parameter, term.scale)]
        self._members = []
        for x, diagonal, index, values, covariance, *numbers in self._split(
            structure.x, noise, *structure.features, *fields
        ):
            pairs = np.reshape(numbers, (-1, 2)).tolist()
            terms = [kind(*pair) for kind, pair in zip(kinds, pairs, strict=True)]
            self._members.append(
                SeriesFactor(x, terms, Features(index, values, covariance), diagonal)
            )
        self.logdet = self._join([member.logdet for member in self._members])
        if not self.logdet.isfinite().all():
            raise NotPSDError(_SINGULAR)

    def solve(self, rhs: Tensor) -> Tensor:
        parts = zip(self._members, self._split(rhs.mT), strict=True)
        return self._join([member.solve(*args) for member, args in parts]).mT

    def gradients(self, logdet_weight: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, ...]:
        parts = zip(self._members, self._split(logdet_weight, left.mT, right.mT), strict=True)
        results = [member.gradients(float(weight), u, v) for member, (weight, u, v) in parts]
        return tuple(self._join(list(values)) for values in zip(*results, strict=True))

    def can_sweep(self) -> bool:
        """Whether ``variances`` is accurate for every member."""
        return all(member.can_sweep() for member in self._members)

    def variances(
        self, queries: Tensor, columns: Tensor, values: Tensor, term: int | None
    ) -> Tensor:
        """Return posterior variances: of the sum, given the queries' features, or of a term."""
        parts = zip(self._members, self._split(queries, columns, values), strict=True)
        return self._join([member.variances(q, c, v, term) for member, (q, c, v) in parts])

    def _split(self, *tensors: Tensor) -> list[list[np.ndarray]]:
        arrays = [tensor.numpy(force=True) for tensor in tensors]
        return [[array[index] for array in arrays] for index in np.ndindex(self._batch)]

    def _join(self, values: list[Any]) -> Tensor:
        array = np.asarray(values[0])[None] if len(values) == 1 else np.stack(values)
        return torch.from_numpy(array.reshape((*self._batch, *array.shape[1:]))).to(self._device)
