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

from .._errors import (
    require_dense_memory,
    require_finite,
    require_memory,
    require_target_vector,
    singular_error,
)
from .._solvers.choose import Choice, choose_solver, factorize
from .._solvers.covariance import Covariance, DenseTerm
from .._solvers.factor import Factor, System
from .._tensors import broadcast, collapse, gaussian_draws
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
# A missing observation is one with this much more noise than signal: to float64, infinite.
_MISSING = 1e40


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

    def describe(self) -> Covariance | None:
        """Describe this operator to the sparse solvers, or return None if only dense will do."""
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

    def system(self, targets: Tensor | None = None) -> System:
        """Factorise this operator, and check the factor and any columns of ``targets``."""
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        return self.add_diagonal(zero).system(targets)

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        solution = self.system().solve(self._as_columns(right_tensor)).to(self.dtype)
        solution = solution.expand(*self._batch_with(solution), -1, -1)
        if left_tensor is not None:
            solution = left_tensor @ solution
        return solution.squeeze(-1) if right_tensor.dim() == 1 else solution

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor | None, Tensor | None]:
        if inv_quad_rhs is None:
            rhs = torch.zeros(self.size(-1), 1, device=self.device)
        else:
            rhs = self._as_columns(inv_quad_rhs)
        system = self.system(rhs)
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


def _check_system(logdet: Tensor, noise: Tensor, targets: Tensor | None) -> None:
    """Name any fault. If there is none, a GPU is waited for only once."""
    total = logdet.sum() if targets is None else logdet.sum() + targets.detach().sum()
    has_noise = noise.sum() >= 0
    if has_noise & total.isfinite():
        return
    if not has_noise:
        raise NanError("The noise variance is NaN or negative; has the optimiser diverged?")
    if not logdet.isfinite().all():
        raise singular_error()
    assert targets is not None
    require_finite(targets.squeeze(-1), "The targets, less the mean,", "Leave those rows out.")


def _refuse_broadcast_targets(rhs: Tensor) -> None:
    """Recognise ``y[:, None] - mean``, which is what GPyTorch makes of a column of targets."""
    n = rhs.size(-2)
    if n > 2 and rhs.numel() == n * n and n in (rhs.size(-1), rhs.size(0) if rhs.dim() > 2 else 0):
        square = rhs.detach().reshape(n, n)
        remainder = square - square[:1] - square[:, :1] + square[0, 0]
        if remainder.abs().max() < 1e-5 * square.abs().max():
            require_target_vector(rhs.new_empty(n, 1), n)


class NoisyLinearOperator(ExactLinearOperator):
    """``prior + diag(noise)``.

    With a ``memo``, equal operators share one factorisation. ``solver`` forces one by its name.
    """

    def __init__(
        self,
        prior: ExactLinearOperator,
        noise: Tensor,
        memo: Memo[Factor] | None = None,
        solver: str | None = None,
    ) -> None:
        batch = broadcast(prior.batch_shape, noise.shape[:-1])
        self.prior, self.memo, self.solver = prior._expand_batch(batch), memo, solver
        shape = (*batch, prior.size(-1))
        self.noise = noise if noise.shape == shape else noise.expand(shape)
        super().__init__(self.prior, self.noise, memo=memo, solver=solver)

    def describe(self) -> Covariance | None:
        covariance = self.prior.describe()
        return covariance and Covariance(covariance.terms, covariance.features, self.noise)

    def choice(self) -> Choice:
        """Return the solvers that this operator gets."""
        return choose_solver(self.size(-1), self.describe, self.solver)

    def system(self, targets: Tensor | None = None) -> System:
        this = self.compact()
        solvers, covariance = this.choice()
        if covariance is None and this.requires_grad and torch.is_grad_enabled():
            covariance = this._describe_densely()

        def compute() -> Factor:
            return factorize(covariance or this._describe_densely(), solvers)

        factor = self.memo.get(this.representation(), compute) if self.memo else compute()
        _check_system(factor.logdet, this.noise.detach(), targets)
        if covariance:
            return System(factor, covariance.tensors())
        # No gradient is wanted, but forward-mode differentiation must meet these and be refused.
        return System(factor, {str(k): each for k, each in enumerate(this.representation())})

    def to_dense(self) -> Tensor:
        by_settings = settings.fast_computations.log_prob.off()
        if by_settings and self.size(-1) >= _WORTH_A_WARNING and self.choice().covariance:
            self._require_memory(_DENSE_BY_SETTINGS)
            warnings.warn(_DENSE_BY_SETTINGS, PerformanceWarning, stacklevel=2)
        return self._dense()

    def _describe_densely(self) -> Covariance:
        return Covariance((DenseTerm(self._dense()),))

    def _with(self, prior: ExactLinearOperator, noise: Tensor) -> "NoisyLinearOperator":
        return NoisyLinearOperator(prior, noise, self.memo, self.solver)

    def _dense(self) -> Tensor:
        matrix = self.prior.to_dense()
        diagonal = matrix.diagonal(dim1=-2, dim2=-1) + self.noise
        return matrix.diagonal_scatter(diagonal.to(matrix.dtype), dim1=-2, dim2=-1)

    def add_diagonal(self, diag: Tensor) -> "NoisyLinearOperator":
        return self._with(self.prior, self.noise + self.prior.add_diagonal(diag).noise)

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        draws = self.prior.zero_mean_mvn_samples(num_samples)
        return draws + self.noise.sqrt() * torch.randn_like(draws)

    def _size(self) -> torch.Size:
        return self.prior.shape

    def _transpose_nonbatch(self) -> "NoisyLinearOperator":
        return self._with(self.prior.mT, self.noise)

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
            return self._with(block, self.noise[(*batch_indices, row_index)])
        return block + DiagLinearOperator(self.noise)._getitem(row_index, col_index, *batch_indices)

    def _expand_batch(self, batch_shape: torch.Size) -> "NoisyLinearOperator":
        if batch_shape == self.batch_shape:
            return self
        return self._with(self.prior._expand_batch(batch_shape), self.noise)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return self.prior._mul_constant(other).add_diagonal(self.noise * other.unsqueeze(-1))


def same_index(rows: Any, columns: Any) -> bool:
    """Whether two indices are the same slice."""
    return isinstance(rows, slice) and isinstance(columns, slice) and rows == columns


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
