"""The hat kernel's matrix as an operator."""

from typing import Any

import torch
from linear_operator.operators import LinearOperator, to_linear_operator
from linear_operator.utils.errors import NanError
from torch import Tensor

from .._errors import require_finite
from .._linalg.batches import collapse
from .._linalg.factors import DENSE_LIMIT, Factor, SparseFactor
from .._linalg.hat import hat, hat_draws, hat_matmul
from .exact import ExactLinearOperator, broadcast, same_index

_SMALL_PRODUCT = 2**16  # Entries up to which a dense product beats prefix sums.
_BLOCK = 2**22  # Entries of a dense block of rows.


class HatLinearOperator(ExactLinearOperator):
    """``scale * prod_k max(0, 1 - |x1_k - x2_k| / lengthscale_k)``.

    Args:
        scale: ``(*batch, 1, 1)``. Its dtype is the operator's.
        lengthscale: ``(*batch, 1, 1)`` or ``(*batch, 1, d)``.
        inputs: The rows ``(*batch, m, d)``, then the columns ``(*batch, n, d)`` if they differ.

    For ``d = 1``, products and samples take linear time and solves are sparse.
    """

    def __init__(self, scale: Tensor, lengthscale: Tensor, *inputs: Tensor) -> None:
        args = [scale, lengthscale, *inputs]
        batch = broadcast(*(arg.shape[:-2] for arg in args))
        args = [arg if arg.shape[:-2] == batch else arg.expand(*batch, -1, -1) for arg in args]
        super().__init__(*args)
        self.scale, self.lengthscale, *self.inputs = args
        self.x1, self.x2, self.is_symmetric = args[2], args[-1], len(inputs) == 1
        self._shape = torch.Size([*batch, self.x1.size(-2), self.x2.size(-2)])

    def square(self) -> "HatLinearOperator":
        """Return the covariance of this operator's rows with themselves."""
        return self._on(self.x1)

    def cross(self, other: "HatLinearOperator") -> "HatLinearOperator":
        """Return the covariance between this operator's rows and the other's columns."""
        return self._on(self.x1, other.x2)

    def join(self, other: "HatLinearOperator") -> "HatLinearOperator":
        """Return the joint covariance of this operator's rows followed by the other's."""
        return self._on(torch.cat([self.x1, other.x1], -2))

    def _on(self, *inputs: Tensor) -> "HatLinearOperator":
        return HatLinearOperator(self.scale, self.lengthscale, *inputs)

    @property
    def is_series(self) -> bool:
        """Whether this is the covariance of 1-D inputs with themselves."""
        return self.is_symmetric and self.x1.size(-1) == 1 and bool((self.scale > 0).all())

    def sparse_sources(self, noise: Tensor) -> tuple[Tensor, ...] | None:
        if self.size(-1) <= DENSE_LIMIT or not self.is_series:
            return None
        self._validate()
        return self.x1[..., 0], self.lengthscale[..., 0, 0], self.scale[..., 0, 0], noise

    def sparse_factor(self, *sources: Tensor) -> Factor:
        return SparseFactor(*sources)

    def to_dense(self) -> Tensor:
        self._validate()
        self._require_memory("Only 1-D inputs have a sparse solver; products need no matrix.")
        lengthscale = self.lengthscale.unsqueeze(-2)
        return self.scale * hat(self.x1.unsqueeze(-2), self.x2.unsqueeze(-3), lengthscale)

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        # A Brownian path has no derivative, so small problems that need one use a Cholesky factor.
        wants_gradient = self.requires_grad and torch.is_grad_enabled()
        if not self.is_series or (wants_gradient and self.size(-1) <= DENSE_LIMIT):
            return super().zero_mean_mvn_samples(num_samples)
        self._validate()
        draws = hat_draws(self.x1.double(), self.lengthscale.double(), num_samples)
        return (self.scale.sqrt() * draws).movedim(-1, 0).contiguous().to(self.dtype)

    def mul(self, other: Any) -> LinearOperator:
        if isinstance(other, Tensor) and other.shape[-2:] == (1, 1):
            return HatLinearOperator(collapse(self.scale, self.batch_dim) * other, *self._args[1:])
        return super().mul(other)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return self.mul(other[..., None, None])

    def _mul_matrix(self, other: LinearOperator) -> LinearOperator:
        # The stock product goes through approximate roots.
        return to_linear_operator(self.to_dense() * other.to_dense())

    def _matmul(self, rhs: Tensor) -> Tensor:
        if self._shape.numel() <= _SMALL_PRODUCT:
            return self.to_dense() @ rhs
        self._validate()
        if self.x1.size(-1) > 1:
            rows = max(1, _BLOCK * self.size(-2) // self._shape.numel())
            blocks = (self._on(x, self.x2) for x in self.x1.split(rows, -2))
            return torch.cat([block.to_dense() @ rhs for block in blocks], -2)
        x1, x2, lengthscale = (
            collapse(arg, self.batch_dim).double() for arg in (self.x1, self.x2, self.lengthscale)
        )
        return (self.scale * hat_matmul(x1, x2, lengthscale, rhs.double())).to(self.dtype)

    def _size(self) -> torch.Size:
        return self._shape

    def _transpose_nonbatch(self) -> "HatLinearOperator":
        return self._on(*reversed(self.inputs))

    def _diagonal(self) -> Tensor:
        return self.scale[..., 0] * hat(self.x1, self.x2, self.lengthscale)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        x1, x2 = self.x1[(*batch_indices, row_index)], self.x2[(*batch_indices, col_index)]
        lengthscale = self.lengthscale[(*batch_indices, 0)]
        return self.scale[(*batch_indices, 0, 0)] * hat(x1, x2, lengthscale)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> "HatLinearOperator":
        inputs = [self.x1[batch_indices][..., row_index, :]]
        if not (self.is_symmetric and same_index(row_index, col_index)):
            inputs.append(self.x2[batch_indices][..., col_index, :])
        return HatLinearOperator(
            self.scale[batch_indices], self.lengthscale[batch_indices], *inputs
        )

    def _expand_batch(self, batch_shape: torch.Size) -> "HatLinearOperator":
        if batch_shape == self.batch_shape:
            return self
        return HatLinearOperator(self.scale.expand(*batch_shape, 1, 1), *self._args[1:])

    def _validate(self) -> None:
        """Check the arguments on use: an error inside ``forward`` would cost the kernel its ``active_dims``."""
        for x in self.inputs:
            require_finite(x, "The kernel's inputs")
        if not (self.lengthscale.detach().min() > 0 and self.scale.detach().sum().isfinite()):
            raise NanError(
                "The lengthscale must be positive and the outputscale finite, but they are "
                f"{self.lengthscale.min():g} and {self.scale.max():g}; has the optimiser diverged?"
            )
