"""The posterior covariance as an operator, so that a variance never costs a full matrix."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from .._solvers.choose import BORDER_QUERIES, FEW_QUERIES, is_small
from .._solvers.covariance import Covariance
from .._solvers.factor import Queries, explained_variance
from .._tensors import block_size, broadcast, fold
from .exact import ExactLinearOperator, NoisyLinearOperator
from .pointwise import KernelOperator
from .terms import LowRankOperator

_DRAW_COST = 200  # What an observation adds to a draw, in multiplications.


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
        with torch.no_grad():
            known = this._covariance_by_factor()
        matrix = this._in_blocks(PosteriorLinearOperator._covariance_columns, known)
        if self.prior.is_symmetric:
            matrix = (matrix + matrix.mT) / 2
        return matrix.to(self.dtype).expand(self.shape)

    def _covariance_by_factor(self) -> Tensor | None:
        """Ask the factor, if there are enough queries and they have its batch. No gradient."""
        train = self.train.compact()
        is_suitable = self._has_many_queries() and self.size(-1) in BORDER_QUERIES
        if not is_suitable or self.term is not None or self.batch_shape != train.batch_shape:
            return None
        factor, points = train.system().factor, _describe_queries(self.prior, train.prior, True)
        return (
            factor.selected_covariance(points) if points and factor.can_invert_selectively else None
        )

    def _covariance_columns(self, columns: slice) -> Tensor:
        block = self._part(slice(None), columns)
        solved = self.train.system().solve(block.mT.cross().to_dense().mT)
        return block.prior.to_dense() - self.cross().product(solved)

    def _in_blocks(self, method: Callable[..., Tensor], known: Tensor | None) -> Tensor:
        """Join the results for all blocks of columns, holding one block's graph at a time.

        If the result is ``known``, they are computed only for a gradient.
        """
        if known is None and len(list(self._blocks())) == 1:
            return method(self, slice(None))
        return _Recomputed.apply(method, known, self.representation_tree(), *self.representation())

    def cross(self) -> KernelOperator:
        """Return the prior covariance between the rows and the training inputs."""
        train = self.train.prior
        return self.prior.cross(train if self.term is None else train.terms[self.term])

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        """Draw by Matheron's rule: a joint prior draw, less what its noisy observations explain."""
        m, n = self.size(-1), self.train.size(-1)
        wants_gradient = any(term.x1.requires_grad for term in self.prior.terms)
        this, small = self.compact(), is_small(m)
        # The covariance costs a solve a point, and Matheron's rule one a sample.
        matrix_is_cheaper = m <= num_samples and m * m <= _DRAW_COST * n
        if matrix_is_cheaper or self.term is not None or (small and wants_gradient):
            return super().zero_mean_mvn_samples(num_samples)
        this = this._expand_batch(self.batch_shape)
        joint = this.prior.join(this.train.prior)
        if not this.prior.describe() or (small and not joint.describe()):
            return super().zero_mean_mvn_samples(num_samples)

        self._require_memory_for_draws(num_samples, copies=3)
        system, noise = this.train.system(), this.train.noise.sqrt().unsqueeze(-1)
        step = block_size(joint.shape[:-1].numel()) if joint.describe() else num_samples
        pieces = []
        for start in range(0, num_samples, step):
            draws = joint.zero_mean_mvn_samples(min(step, num_samples - start)).movedim(0, -1)
            draws, observed = draws.split([m, n], -2)
            observed = observed + noise * torch.randn_like(observed)
            pieces.append((draws - this.cross().product(system.solve(observed))).movedim(-1, 0))
        return torch.cat(pieces).contiguous().to(self.dtype)

    def _diagonal(self) -> Tensor:
        this = self.compact()
        with torch.no_grad():
            known = this._variance_by_factor() if this._has_many_queries() else None
        variance = this._in_blocks(PosteriorLinearOperator._variance_by_solves, known)
        return variance.to(self.dtype).expand(self.shape[:-1])

    def _has_many_queries(self) -> bool:
        if is_small(self.train.size(-1)) and not self.train.solver:
            return False
        members = self.train.compact().batch_shape.numel()
        return self.prior.is_symmetric and self.shape[:-1].numel() > FEW_QUERIES * members

    def _variance_by_factor(self) -> Tensor:
        """Ask the factor, with any batches of queries put end to end. This has no gradient."""
        train = self.train.compact()
        batch, factor = train.batch_shape, train.system().factor
        observed = train.prior if self.term is None else train.prior.terms[self.term]
        asked = observed.map_inputs(lambda _, own: [fold(own.x1.mT, batch)[0].mT], self.prior)

        def cross(rows: slice) -> Tensor:
            return observed.cross(asked.select(slice(None), rows)).to_dense()

        term = self.term
        if term is not None:  # A description counts features apart from its terms.
            term = sum(not isinstance(each, LowRankOperator) for each in train.prior.terms[:term])
        describe = partial(_describe_queries, asked, observed, self.term is None)
        variances = factor.variances(Queries(asked.diagonal(), cross, describe, term))
        unfold = fold(self.prior.terms[0].x1[..., :1].mT, batch)[1]
        return unfold(variances.unsqueeze(-2)).squeeze(-2)

    def _variance_by_solves(self, rows: slice) -> Tensor:
        block = self if rows == slice(None) else self._part(rows, rows)
        solve, cross = self.train.system().solve, block.cross().to_dense().mT
        if block.prior.is_symmetric:
            return block.prior._diagonal() - explained_variance(solve, cross)
        return block.prior._diagonal() - (cross * solve(block.mT.cross().to_dense().mT)).sum(-2)

    def _part(self, rows: Any, columns: Any = slice(None)) -> Self:
        return self._with(self.prior.select(rows, columns))

    def _with(self, prior: KernelOperator) -> Self:
        return type(self)(prior, self.train, self.term)

    def _blocks(self) -> Iterator[slice]:
        """Split the columns so that their cross-covariance with the training inputs stays small."""
        step = block_size(self.train.shape[:-1].numel())
        return (slice(start, start + step) for start in range(0, max(1, self.size(-1)), step))

    def product(self, rhs: Tensor) -> Tensor:
        this, rhs = self.compact(), rhs.double()
        weights = this.train.system().solve(this.mT.cross().mT.product(rhs))
        product = (this.prior.product(rhs) - this.cross().product(weights)).to(self.dtype)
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


def _describe_queries(
    asked: KernelOperator, observed: KernelOperator, is_whole: bool
) -> Covariance | None:
    """Describe queries with the observations' features, or return None if they need others."""
    if not any(isinstance(term, LowRankOperator) for term in asked.terms):
        return asked.describe()
    joint, own = asked.join(observed).describe(), observed.describe()
    if not (is_whole and joint and own and joint.features and own.features):
        return None
    if joint.features.rank != own.features.rank:
        return None
    rows = (slice(None),) * asked.batch_dim + (slice(asked.size(-1)),)
    tensors = joint.tensors().items()
    return joint.with_tensors({name: each[rows] for name, each in tensors if joint.is_by_row(name)})


class _Recomputed(torch.autograd.Function):
    """``method`` on each block of a posterior's columns, unless the result is ``known``.

    Nothing is saved but the arguments: the backward pass computes each block again.
    """

    @staticmethod
    def forward(
        ctx: Any, method: Any, known: Tensor | None, rebuild: Any, *tensors: Tensor
    ) -> Tensor:
        ctx.method, ctx.rebuild = method, rebuild
        ctx.save_for_backward(*tensors)
        if known is not None:
            return known.clone()
        posterior = rebuild(*tensors)
        first, *others = posterior._blocks()
        piece = method(posterior, first)
        # Small results that were kept between large temporaries would fragment the heap.
        result = piece.new_empty(*piece.shape[:-1], posterior.size(-1))
        result[..., first] = piece
        for block in others:
            result[..., block] = method(posterior, block)
        return result

    @staticmethod
    def backward(ctx: Any, by_result: Tensor) -> tuple[Tensor | None, ...]:
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            tensors = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            wanted = [tensor for tensor in tensors if tensor.requires_grad]
            totals = [torch.zeros_like(tensor) for tensor in wanted]
            for block in ctx.rebuild(*tensors)._blocks():
                slopes = torch.autograd.grad(
                    ctx.method(ctx.rebuild(*tensors), block),
                    wanted,
                    by_result[..., block],
                    create_graph=is_differentiated,
                    materialize_grads=True,
                )
                totals = [total + slope for total, slope in zip(totals, slopes, strict=True)]
        found = iter(totals)
        return None, None, None, *(next(found) if t.requires_grad else None for t in tensors)
