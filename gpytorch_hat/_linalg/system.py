"""Differentiable solves and likelihood terms from a factor."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .batches import fold
from .factors import Factor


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


def _source_gradients(ctx: Any, weight: Tensor, left: Tensor, right: Tensor) -> tuple[Any, ...]:
    needed = ctx.needs_input_grad[2:]
    return ctx.factor.gradients(weight, left, right) if any(needed) else (None,) * len(needed)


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
