"""The posterior covariance as an operator, so that a variance never costs a full matrix."""

from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._linalg.batches import block_size, broadcast, fold
from .._solvers.dense import DENSE_LIMIT
from .._solvers.sparse import SparseFactor
from .._solvers.structure import Features
from .exact import ExactLinearOperator, NoisyLinearOperator
from .pointwise import KernelOperator
from .terms import LowRankOperator

_FEW = 8  # Queries up to which a solve each beats one sweep for them all.


class PosteriorLinearOperator(ExactLinearOperator):
    """``K_ab - K_ax C^-1 K_xb``, given the prior ``K_ab`` and the training covariance ``C``.

    If ``K`` is only one term of ``C``'s kernel, ``term`` says which.
    """

    def __init__(
        self, prior: KernelOperator, train: NoisyLinearOperator, term: int | None = None
    ) -> None:
        batch = broadcast(prior.batch_shape, train.batch_shape)
        self.prior, self.train = prior._expand_batch(batch), train._expand_batch(batch)
        self.term = term
        super().__init__(self.prior, self.train, term=term)

    def to_dense(self) -> Tensor:
        self._require_memory("`variance` and `sample` take memory linear in the number of points.")
        this = self.compact()
        if this.batch_dim and 1 < this.size(0) > (
            step := block_size(this.train.shape[1:-1].numel())
        ):
            parts = (this[start : start + step] for start in range(0, this.size(0), step))
            return torch.cat([part.to_dense() for part in parts]).to(self.dtype).expand(self.shape)
        system, left = this.train.system(), this.cross()
        blocks = [
            left._matmul(system.solve(this.mT._part(rows).cross().to_dense().mT))
            for rows in this.mT._blocks()
        ]
        matrix = this.prior.to_dense() - torch.cat(blocks, -1)
        if self.prior.is_symmetric:
            matrix = (matrix + matrix.mT) / 2
        return matrix.to(self.dtype).expand(self.shape)

    def cross(self) -> KernelOperator:
        """Return the prior covariance between the rows and the training inputs."""
        train = self.train.prior
        return self.prior.cross(train if self.term is None else train.terms[self.term])

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        """Draw by Matheron's rule: a joint prior draw, less what its noisy observations explain."""
        wants_gradient = any(term.x1.requires_grad for term in self.prior.terms)
        this = self.compact()._expand_batch(self.batch_shape)
        small = self.size(-1) <= DENSE_LIMIT
        if self.term is not None or (small and wants_gradient) or not this.prior.structure():
            return super().zero_mean_mvn_samples(num_samples)
        joint = this.prior.join(this.train.prior)
        if small and not joint.structure():
            return super().zero_mean_mvn_samples(num_samples)
        draws = joint.zero_mean_mvn_samples(num_samples).movedim(0, -1)
        draws, observed = draws.split([self.size(-1), self.train.size(-1)], -2)
        observed = observed + this.train.noise.sqrt().unsqueeze(-1) * torch.randn_like(observed)
        draws = draws - this.cross()._matmul(this.train.system().solve(observed))
        return draws.movedim(-1, 0).contiguous().to(self.dtype)

    def _diagonal(self) -> Tensor:
        this = self.compact()
        if this._has_many_queries() or len(list(this._blocks())) > 1:
            variance = _Variance.apply(this.representation_tree(), *this.representation())
        else:
            variance = this._variance_by_solves()
        return variance.to(self.dtype).expand(self.shape[:-1])

    def _has_many_queries(self) -> bool:
        members = self.train.compact().batch_shape.numel()
        return self.train.size(-1) > DENSE_LIMIT and self.shape[:-1].numel() > _FEW * members

    def _variance_by_sweep(self) -> Tensor | None:
        """Find all variances at once, if the training inputs' features serve for the queries."""
        train, own, m = self.train.prior, self.train.sparse_structure(), self.size(-1)
        if own is None or not self.prior.is_symmetric or not self.train.can_sweep():
            return None
        term = self.term
        if term is None:
            joint = self.prior.join(train).structure()
            if joint is None or joint.features.covariance.shape != own.features.covariance.shape:
                return None
            tensors = [t[..., :m, :] for t in (joint.x.unsqueeze(-1), *joint.features[:2])]
        elif isinstance(self.prior, LowRankOperator):
            return None
        else:
            term -= sum(isinstance(earlier, LowRankOperator) for earlier in train.terms[:term])
            nothing = self.prior.x1.new_zeros(*self.shape[:-1], own.features.values.size(-1))
            tensors = [self.prior.x1, nothing.long(), nothing]
        factor = self.train.system().factor
        assert isinstance(factor, SparseFactor)
        (queries, unfold), (columns, _), (values, _) = (
            fold(t.mT, factor.logdet.shape) for t in tensors
        )
        found = factor.variances(
            queries.squeeze(-2), Features(columns.mT, values.mT, own.features.covariance), term
        )
        return unfold(found.unsqueeze(-2)).squeeze(-2)

    def _variance_by_solves(self) -> Tensor:
        left = self.cross().to_dense().mT
        right = left if self.prior.is_symmetric else self.mT.cross().to_dense().mT
        return self.prior._diagonal() - (left * self.train.system().solve(right)).sum(-2)

    def _part(self, rows: Any, columns: Any = slice(None)) -> Self:
        return self._with(self.prior._getitem(rows, columns, *[slice(None)] * self.batch_dim))

    def _with(self, prior: KernelOperator) -> Self:
        return type(self)(prior, self.train, self.term)

    def _blocks(self) -> Iterator[slice]:
        """Split the rows so that their cross-covariance with the training inputs stays small."""
        step = block_size(self.train.shape[:-1].numel())
        return (slice(start, start + step) for start in range(0, max(1, self.size(-2)), step))

    def _matmul(self, rhs: Tensor) -> Tensor:
        this, rhs = self.compact(), rhs.double()
        weights = this.train.system().solve(this.mT.cross().mT._matmul(rhs))
        product = (this.prior._matmul(rhs) - this.cross()._matmul(weights)).to(self.dtype)
        return product.expand(*self._batch_with(rhs), -1, -1)

    def _size(self) -> torch.Size:
        return self.prior.shape

    def _transpose_nonbatch(self) -> Self:
        return self._with(self.prior.mT)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> Self:
        train = self.train._getitem(slice(None), slice(None), *batch_indices)
        return type(self)(
            self.prior._getitem(row_index, col_index, *batch_indices), train, self.term
        )

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        (rows, row_index), (columns, col_index) = (
            index.unique(return_inverse=True) for index in (row_index, col_index)
        )
        return self._part(rows, columns).to_dense()[(*batch_indices, row_index, col_index)]

    def _expand_batch(self, batch_shape: torch.Size) -> Self:
        return self._with(self.prior._expand_batch(batch_shape))


class _Variance(torch.autograd.Function):
    """Many variances in linear memory. The backward pass solves for them again, block by block."""

    @staticmethod
    def forward(ctx: Any, rebuild: Any, *tensors: Tensor) -> Tensor:
        ctx.rebuild = rebuild
        ctx.save_for_backward(*tensors)
        posterior = rebuild(*tensors)
        variance = posterior._variance_by_sweep()
        if variance is not None:
            return variance
        blocks = (posterior._part(rows, rows) for rows in posterior._blocks())
        return torch.cat([block._variance_by_solves() for block in blocks], -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_variance: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        leaves = [tensor.detach().requires_grad_(needed) for tensor, needed in pairs]
        for rows in ctx.rebuild(*leaves)._blocks():
            with torch.enable_grad():
                variance = ctx.rebuild(*leaves)._part(rows, rows)._variance_by_solves()
            variance.backward(by_variance[..., rows])
        return None, *(leaf.grad for leaf in leaves)
