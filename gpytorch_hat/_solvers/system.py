"""Differentiable solves and likelihood terms from a factor."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._linalg.batches import fold

SINGULAR = (
    "The covariance matrix is singular. Repeated inputs need noise, and variances must be "
    "positive: add noise, or merge the repeats."
)


class Factor(Protocol):
    """A factorised ``C`` of shape ``(*batch, n, n)``. Vectors have shape ``(*batch, n, c)``."""

    logdet: Tensor

    def solve(self, rhs: Tensor) -> Tensor:
        """Return ``C^-1 rhs``."""

    def gradients(
        self, logdet_weight: Tensor, left: Tensor, right: Tensor, needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """Differentiate ``logdet_weight * logdet + tr(left^T C right)`` by the needed sources."""


class System(NamedTuple):
    """A factor, and the tensors that it was made of, to which gradients flow."""

    factor: Factor
    sources: tuple[Tensor, ...]

    def solve(self, rhs: Tensor) -> Tensor:
        """Return ``C^-1 rhs`` in float64. Extra batch dimensions share the one factor."""
        columns, unfold = fold(rhs.double(), self.factor.logdet.shape)
        return unfold(_Solve.apply(self.factor, columns, *self.sources))

    def inv_quad_logdet(self, rhs: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``v^T C^-1 v`` for each column ``v``, and ``log det C``, in float64."""
        columns, unfold = fold(rhs.double(), self.factor.logdet.shape)
        inv_quad, logdet = _InvQuadLogdet.apply(self.factor, columns, *self.sources)
        return unfold(inv_quad).squeeze(-2), logdet


def _source_gradients(ctx: Any, weight: Tensor, left: Tensor, right: Tensor) -> list[Any]:
    needed = ctx.needs_input_grad[2:]
    return (
        ctx.factor.gradients(weight, left, right, needed) if any(needed) else [None] * len(needed)
    )


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, factor: Factor, rhs: Tensor, *sources: Tensor) -> Tensor:
        solution = factor.solve(rhs)
        ctx.factor = factor
        ctx.save_for_backward(solution)
        return solution

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_solution: Tensor) -> tuple[Any, ...]:
        by_rhs = ctx.factor.solve(by_solution)
        weight = torch.zeros_like(ctx.factor.logdet)
        return None, by_rhs, *_source_gradients(ctx, weight, -by_rhs, *ctx.saved_tensors)


class _InvQuadLogdet(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, factor: Factor, rhs: Tensor, *sources: Tensor) -> tuple[Tensor, Tensor]:
        solution = factor.solve(rhs)
        ctx.factor = factor
        ctx.save_for_backward(solution)
        return (solution * rhs).sum(-2, keepdim=True), factor.logdet.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_inv_quad: Tensor, by_logdet: Tensor) -> tuple[Any, ...]:
        (solution,) = ctx.saved_tensors
        weighted = solution * by_inv_quad
        return None, 2 * weighted, *_source_gradients(ctx, by_logdet, -weighted, solution)
