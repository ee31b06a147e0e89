"""The posterior covariance as an operator, so that a variance never costs a full matrix."""

from collections.abc import Iterator
from typing import Any

import torch
from linear_operator.operators import LinearOperator
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._linalg.batches import fold
from .._linalg.factors import DENSE_LIMIT, SparseFactor
from .exact import ExactLinearOperator, NoisyLinearOperator, broadcast
from .hat import HatLinearOperator

_BLOCK = 2**22  # Entries of a dense block of cross-covariances.
_FEW = 8  # Queries up to which a solve each beats one sweep for them all.


class PosteriorLinearOperator(ExactLinearOperator):
    """``K_ab - K_ax C^-1 K_xb``, given the prior ``K_ab`` and the training covariance ``C``."""

    def __init__(self, prior: HatLinearOperator, train: NoisyLinearOperator) -> None:
        batch = broadcast(prior.batch_shape, train.batch_shape)
        self.prior, self.train = prior._expand_batch(batch), train._expand_batch(batch)
        super().__init__(self.prior, self.train)

    def to_dense(self) -> Tensor:
        self._require_memory("`variance` and `sample` take memory linear in the number of points.")
        this = self.compact()
        system, left = this.train.system(), this._left()
        blocks = [
            left._matmul(system.solve(this.mT._rows(rows)._left().to_dense().mT))
            for rows in this.mT._blocks()
        ]
        matrix = this.prior.to_dense() - torch.cat(blocks, -1)
        if self.prior.is_symmetric:
            matrix = (matrix + matrix.mT) / 2
        return matrix.to(self.dtype).expand(self.shape)

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        """Draw by Matheron's rule: a joint prior draw, less what its noisy observations explain."""
        small = self.size(-1) <= DENSE_LIMIT
        if not self.prior.is_series or (small and self.prior.x1.requires_grad):
            return super().zero_mean_mvn_samples(num_samples)
        this = self.compact()._expand_batch(self.batch_shape)
        joint = this.prior.join(this.train.prior).zero_mean_mvn_samples(num_samples).movedim(0, -1)
        draws, observed = joint.split([self.size(-1), self.train.size(-1)], -2)
        observed = observed + this.train.noise.sqrt().unsqueeze(-1) * torch.randn_like(observed)
        draws = draws - this._left()._matmul(this.train.system().solve(observed))
        return draws.movedim(-1, 0).contiguous().to(self.dtype)

    def _diagonal(self) -> Tensor:
        this = self.compact()
        if this._sweeps() or len(list(this._blocks())) > 1:
            variance = _Variance.apply(this.representation_tree(), *this.representation())
        else:
            variance = this._variance_by_solves()
        return variance.to(self.dtype).expand(self.shape[:-1])

    def _sweeps(self) -> bool:
        """Whether the variances are best found all at once, on the sparse solver's dual graph."""
        factor = self.train.system().factor
        many = self.shape[:-1].numel() > _FEW * factor.logdet.numel()
        return many and isinstance(factor, SparseFactor) and self.prior.is_symmetric

    def _variance_by_sweep(self) -> Tensor:
        factor = self.train.system().factor
        assert isinstance(factor, SparseFactor)
        self.prior._validate()
        queries, unfold = fold(self.prior.x1.mT, factor.logdet.shape)
        return unfold(factor.variances(queries.squeeze(-2)).unsqueeze(-2)).squeeze(-2)

    def _variance_by_solves(self) -> Tensor:
        left = self._left().to_dense().mT
        right = left if self.prior.is_symmetric else self.mT._left().to_dense().mT
        return self.prior._diagonal() - (left * self.train.system().solve(right)).sum(-2)

    def _left(self) -> HatLinearOperator:
        return self.prior.cross(self.train.prior)

    def _rows(self, rows: slice, columns: slice = slice(None)) -> "PosteriorLinearOperator":
        whole = [slice(None)] * self.batch_dim
        return PosteriorLinearOperator(self.prior._getitem(rows, columns, *whole), self.train)

    def _blocks(self) -> Iterator[slice]:
        """Split the rows so that their cross-covariance with the training inputs stays small."""
        step = max(1, _BLOCK // self.train.shape[:-1].numel())
        return (slice(start, start + step) for start in range(0, max(1, self.size(-2)), step))

    def _matmul(self, rhs: Tensor) -> Tensor:
        this, rhs = self.compact(), rhs.double()
        weights = this.train.system().solve(this.mT._left().mT._matmul(rhs))
        product = (this.prior._matmul(rhs) - this._left()._matmul(weights)).to(self.dtype)
        return product.expand(*self._batch_with(rhs), -1, -1)

    def _size(self) -> torch.Size:
        return self.prior.shape

    def _transpose_nonbatch(self) -> "PosteriorLinearOperator":
        return PosteriorLinearOperator(self.prior.mT, self.train)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        train = self.train._getitem(slice(None), slice(None), *batch_indices)
        return PosteriorLinearOperator(
            self.prior._getitem(row_index, col_index, *batch_indices), train
        )

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        (rows, row_index), (columns, col_index) = (
            index.unique(return_inverse=True) for index in (row_index, col_index)
        )
        return self._rows(rows, columns).to_dense()[(*batch_indices, row_index, col_index)]

    def _expand_batch(self, batch_shape: torch.Size) -> "PosteriorLinearOperator":
        return PosteriorLinearOperator(self.prior._expand_batch(batch_shape), self.train)


class _Variance(torch.autograd.Function):
    """Many variances in linear memory. The backward pass solves for them again, block by block."""

    @staticmethod
    def forward(ctx: Any, rebuild: Any, *tensors: Tensor) -> Tensor:
        ctx.rebuild = rebuild
        ctx.save_for_backward(*tensors)
        posterior = rebuild(*tensors)
        if posterior._sweeps():
            return posterior._variance_by_sweep()
        blocks = (posterior._rows(rows, rows) for rows in posterior._blocks())
        return torch.cat([block._variance_by_solves() for block in blocks], -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_variance: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        leaves = [tensor.detach().requires_grad_(needed) for tensor, needed in pairs]
        for rows in ctx.rebuild(*leaves)._blocks():
            with torch.enable_grad():
                variance = ctx.rebuild(*leaves)._rows(rows, rows)._variance_by_solves()
            variance.backward(by_variance[..., rows])
        return None, *(leaf.grad for leaf in leaves)
