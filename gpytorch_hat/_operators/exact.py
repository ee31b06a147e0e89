"""The base of the package's operators, and their sum with observation noise."""

import warnings
from functools import cached_property
from typing import Any, Self

import torch
from linear_operator import settings
from linear_operator.operators import DiagLinearOperator, LinearOperator
from linear_operator.utils.errors import NanError
from linear_operator.utils.warnings import PerformanceWarning
from torch import Tensor

from .._errors import require_finite, require_memory
from .._linalg.batches import broadcast, collapse
from .._solvers.dense import DENSE_LIMIT, DenseFactor
from .._solvers.sparse import SparseFactor
from .._solvers.structure import Structure
from .._solvers.system import Factor, System
from .memo import Memo

_DENSE_BY_SETTINGS = (
    "GPyTorch computes the likelihood from a dense matrix while fast `log_prob` is off, and "
    "`import botorch` turns it off for the whole process. To get the exact sparse solver back, "
    "train inside `with gpytorch.settings.fast_computations(log_prob=True):`."
)
_WORTH_A_WARNING = 1000  # Points from which going dense is felt.


class ExactLinearOperator(LinearOperator):
    """An operator whose solves are direct, in float64: never CG, Lanczos or jitter.

    Subclasses expand all their arguments to one batch shape, as the base class's batch
    operations expect; ``compact`` takes the repetition out again before any real work.
    """

    def structure(self) -> Structure | None:
        """Describe this operator to the sparse solver, or return None if only dense will do."""
        return None

    @cached_property
    def _float64(self) -> bool:
        return all(tensor.dtype == torch.float64 for tensor in self.representation())

    def compact(self) -> Self:
        """Return this operator in float64, with repeated batch dimensions of size one."""
        if not self.batch_shape and self._float64:
            return self
        tensors = (collapse(tensor, self.batch_dim).double() for tensor in self.representation())
        return self.representation_tree()(*tensors)

    def system(self) -> System:
        """Factorise this operator."""
        return self.add_diagonal(torch.zeros((), dtype=self.dtype, device=self.device)).system()

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        solution = self.system().solve(self._as_columns(right_tensor)).to(self.dtype)
        solution = solution.expand(*self._batch_with(solution), -1, -1)
        if left_tensor is not None:
            solution = left_tensor @ solution
        return solution.squeeze(-1) if right_tensor.dim() == 1 else solution

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor | None, Tensor | None]:
        system = self.system()
        if inv_quad_rhs is None:
            rhs = torch.zeros(self.size(-1), 1, device=self.device)
        else:
            rhs = self._as_columns(inv_quad_rhs)
            require_finite(rhs.squeeze(-1), "The targets, less the mean,", "Leave those rows out.")
        quad, det = system.inv_quad_logdet(rhs)
        quad = quad.to(self.dtype).expand(*self._batch_with(rhs), -1)
        return (
            None if inv_quad_rhs is None else quad.sum(-1) if reduce_inv_quad else quad,
            det.to(self.dtype).expand(self.batch_shape) if logdet else None,
        )

    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor | None:
        return self.inv_quad_logdet(inv_quad_rhs, reduce_inv_quad=reduce_inv_quad)[0]

    def matmul(self, other: Tensor | LinearOperator) -> Tensor | LinearOperator:
        if isinstance(other, LinearOperator):
            return super().matmul(other)
        product = self._matmul(self._as_columns(other))  # Differentiable as it stands.
        return product.squeeze(-1) if other.dim() == 1 else product

    def add_diagonal(self, diag: Tensor) -> "NoisyLinearOperator":
        if not self.is_square or diag.shape[-1:] not in ((), (1,), self.shape[-1:]):
            raise RuntimeError(
                f"Cannot add a diagonal of shape {tuple(diag.shape)} to an operator of shape "
                f"{tuple(self.shape)}: it needs one value, or one for each row of a square matrix."
            )
        return NoisyLinearOperator(self, diag)

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, DiagLinearOperator):
            return self.add_diagonal(other._diagonal())
        return super().__add__(other)

    def evaluate_kernel(self) -> Self:
        return self

    def _choose_root_method(self) -> str:
        return "cholesky"

    def _batch_with(self, other: Tensor) -> torch.Size:
        return broadcast(self.batch_shape, other.shape[:-2])

    def _as_columns(self, rhs: Tensor) -> Tensor:
        columns = rhs.unsqueeze(-1) if rhs.dim() == 1 else rhs
        if columns.size(-2) != self.size(-1):
            raise RuntimeError(
                f"An operator of shape {tuple(self.shape)} needs {self.size(-1)} rows on its "
                f"right, but got a tensor of shape {tuple(rhs.shape)}."
            )
        return columns

    def _require_memory(self, advice: str) -> None:
        if self.device.type == "cpu":  # An accelerator's allocator refuses by itself.
            size = self.shape.numel() * self.dtype.itemsize
            copies = 8 if self.requires_grad and torch.is_grad_enabled() else 4
            sides = " x ".join(f"{side:,}" for side in self.shape)
            what = f"Working with a dense {sides} matrix of {size / 1e9:,.1f} GB"
            require_memory(size * copies, what, advice)


class NoisyLinearOperator(ExactLinearOperator):
    """``prior + diag(noise)``. With a ``memo``, equal operators share one factorisation."""

    def __init__(
        self, prior: ExactLinearOperator, noise: Tensor, memo: Memo[Factor] | None = None
    ) -> None:
        batch = broadcast(prior.batch_shape, noise.shape[:-1])
        self.prior, self.memo = prior._expand_batch(batch), memo
        shape = (*batch, prior.size(-1))
        self.noise = noise if noise.shape == shape else noise.expand(shape)
        super().__init__(self.prior, self.noise, memo=memo)

    def system(self) -> System:
        this = self.compact()
        if not (this.noise.detach().sum() >= 0):
            raise NanError("The noise variance is NaN or negative; has the optimiser diverged?")
        structure = this.sparse_structure()
        sources: tuple[Tensor, ...] = ()
        if structure:
            sources = structure.sources(this.noise)
        elif this.requires_grad and torch.is_grad_enabled():
            sources = (this._dense(),)

        def factorize() -> Factor:
            if structure:
                return SparseFactor(structure, this.noise)
            return DenseFactor(sources[0] if sources else this._dense())

        factor = self.memo.get(this.representation(), factorize) if self.memo else factorize()
        return System(factor, sources)

    def to_dense(self) -> Tensor:
        by_settings = settings.fast_computations.log_prob.off()
        if by_settings and self.size(-1) >= _WORTH_A_WARNING and self.sparse_structure():
            self._require_memory(_DENSE_BY_SETTINGS)
            warnings.warn(_DENSE_BY_SETTINGS, PerformanceWarning, stacklevel=2)
        return self._dense()

    def can_sweep(self) -> bool:
        """Whether the factor gives posterior variances at many points at once."""
        factor = self.system().factor
        return isinstance(factor, SparseFactor) and factor.can_sweep

    def sparse_structure(self) -> Structure | None:
        """Return the prior's structure if the sparse solver is the one to use."""
        n = self.size(-1)
        structure = self.prior.structure() if n > DENSE_LIMIT else None
        return structure if structure and 2 * structure.features.rank <= n else None

    def _dense(self) -> Tensor:
        matrix = self.prior.to_dense()
        diagonal = matrix.diagonal(dim1=-2, dim2=-1) + self.noise
        return matrix.diagonal_scatter(diagonal.to(matrix.dtype), dim1=-2, dim2=-1)

    def add_diagonal(self, diag: Tensor) -> "NoisyLinearOperator":
        return NoisyLinearOperator(self.prior, self.noise + self.prior.add_diagonal(diag).noise)

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        draws = self.prior.zero_mean_mvn_samples(num_samples)
        return draws + self.noise.sqrt() * torch.randn_like(draws)

    def _size(self) -> torch.Size:
        return self.prior.shape

    def _transpose_nonbatch(self) -> "NoisyLinearOperator":
        return NoisyLinearOperator(self.prior.mT, self.noise, self.memo)

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.prior._matmul(rhs) + self.noise.unsqueeze(-1) * rhs

    def _diagonal(self) -> Tensor:
        return self.prior._diagonal() + self.noise

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        noise = self.noise[(*batch_indices, row_index)] * (row_index == col_index)
        return self.prior._get_indices(row_index, col_index, *batch_indices) + noise

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        block = self.prior._getitem(row_index, col_index, *batch_indices)
        if same_index(row_index, col_index):
            return NoisyLinearOperator(block, self.noise[(*batch_indices, row_index)], self.memo)
        return block + DiagLinearOperator(self.noise)._getitem(row_index, col_index, *batch_indices)

    def _expand_batch(self, batch_shape: torch.Size) -> "NoisyLinearOperator":
        if batch_shape == self.batch_shape:
            return self
        return NoisyLinearOperator(self.prior._expand_batch(batch_shape), self.noise, self.memo)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return self.prior._mul_constant(other).add_diagonal(self.noise * other.unsqueeze(-1))


def same_index(rows: Any, columns: Any) -> bool:
    """Whether two indices are the same slice."""
    return isinstance(rows, slice) and isinstance(columns, slice) and rows == columns
