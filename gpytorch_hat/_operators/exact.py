"""The base of the package's operators, and their sum with observation noise."""

import warnings
from abc import abstractmethod
from functools import cached_property
from typing import Any, Self

import torch
from linear_operator import settings
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator, LinearOperator
from linear_operator.utils.errors import NanError
from linear_operator.utils.warnings import NumericalWarning, PerformanceWarning
from torch import Tensor

from .._errors import require_finite, require_target_vector
from .._linalg.batches import broadcast, collapse
from .._linalg.draws import gaussian_draws
from .._memory import require_memory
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
_ITERATIVE = (
    "GPyTorch is approximating this model by CG or Lanczos, since a stock operator hides the "
    "kernel's exact solver; variances can be far too large. Make `SumKernel(...)` the outermost "
    "kernel, and return its output as it is, without `add_jitter` or a factor. Give the likelihood "
    'a vector of targets, not a column, and leave out NaN rows rather than use the "mask" policy.'
)
_ITERATIONS = 6  # Only an iterative solver asks one operator for so many products.


class ExactLinearOperator(LinearOperator):
    """An operator whose solves are direct, in float64: never CG, Lanczos or jitter.

    Subclasses expand all their arguments to one batch shape, as the base class's batch
    operations expect; ``compact`` takes the repetition out again before any real work.
    """

    _products = 0

    @abstractmethod
    def product(self, rhs: Tensor) -> Tensor:
        """Multiply by ``(..., n, c)`` columns."""

    def _matmul(self, rhs: Tensor) -> Tensor:
        """Multiply for a stock operator that wraps this one."""
        self._products += 1
        if self._products == _ITERATIONS and self.is_square:
            warnings.warn(_ITERATIVE, NumericalWarning, stacklevel=1)
        return self.product(rhs)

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
            _refuse_broadcast_targets(rhs)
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
        product = self.product(self._as_columns(other))  # Differentiable as it stands.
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

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        self._require_memory_for_draws(num_samples, copies=3)
        return gaussian_draws(self.compact().to_dense(), self.batch_shape, num_samples).to(
            self.dtype
        )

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

    def _require_memory(self, advice: str, saved_copies: int = 4) -> None:
        """Refuse the dense matrix if it would not fit, with the copies that autograd saves."""
        copies = 4 + saved_copies * (self.requires_grad and torch.is_grad_enabled())
        require_dense_memory(self.shape, self.dtype, self.device, copies, advice)

    def _require_memory_for_draws(self, count: int, copies: int = 10) -> None:
        size = 8 * count * self.shape[:-1].numel()
        what = f"Drawing {count:,} samples at {self.size(-1):,} points"
        require_memory(copies * size, self.device, what, "Draw fewer at a time.")


class MatrixOperator(ExactLinearOperator, DenseLinearOperator):
    """Any dense matrix."""

    def product(self, rhs: Tensor) -> Tensor:
        return self.tensor @ rhs


def as_exact(operator: LinearOperator) -> ExactLinearOperator:
    """Return one of the package's operators as it is, and any other as a dense matrix."""
    if isinstance(operator, ExactLinearOperator):
        return operator
    copies = 8 if torch.is_grad_enabled() else 4
    advice = "Of GPyTorch's own kernels, only `InducingPointKernel` is exact without one."
    require_dense_memory(operator.shape, torch.float64, operator.device, copies, advice)
    return MatrixOperator(operator.to_dense())


def require_dense_memory(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, copies: int, advice: str
) -> None:
    """Raise a ``MemoryError`` unless so many copies of a matrix fit."""
    size = shape.numel() * dtype.itemsize
    sides = " x ".join(f"{side:,}" for side in shape)
    what = f"Working with a dense {sides} matrix of {size / 1e9:,.1f} GB"
    require_memory(size * copies, device, what, advice)


def _refuse_broadcast_targets(rhs: Tensor) -> None:
    """Recognise ``y[:, None] - mean``, which is what GPyTorch makes of a column of targets."""
    n = rhs.size(-2)
    if n > 2 and rhs.numel() == n * n and n in (rhs.size(-1), rhs.size(0) if rhs.dim() > 2 else 0):
        square = rhs.detach().reshape(n, n)
        remainder = square - square[:1] - square[:, :1] + square[0, 0]
        if remainder.abs().max() < 1e-5 * square.abs().max():
            require_target_vector(rhs.new_empty(n, 1), n)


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
        # Even without a gradient to pass on, forward-mode differentiation must meet the tensors.
        return System(factor, sources or tuple(this.representation()))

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

    def product(self, rhs: Tensor) -> Tensor:
        return self.prior.product(rhs) + self.noise.unsqueeze(-1) * rhs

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
