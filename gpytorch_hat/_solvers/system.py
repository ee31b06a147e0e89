"""Differentiable solves and likelihood terms from a factor."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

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


def _source_gradients(
    ctx: Any, sources: list[Tensor], weight: Tensor, left: Tensor, right: Tensor
) -> list[Any]:
    needed = ctx.needs_input_grad[2:]
    if not any(needed):
        return [None] * len(needed)
    with torch.no_grad():
        found = ctx.factor.gradients(weight.detach(), left.detach(), right.detach(), needed)
    if not torch.is_grad_enabled():
        return found
    causes = weight, left, right, *sources
    return [None if each is None else _FirstOrderOnly.apply(each, *causes) for each in found]


class _FirstOrderOnly(torch.autograd.Function):
    """Ties a gradient to all that it depends on, so that differentiating it cannot give zero."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *causes: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise NotImplementedError(
            "Second derivatives by the hyperparameters or the training inputs are not supported; "
            "take finite differences of the gradient. Those by the query points are."
        )


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, factor: Factor, rhs: Tensor, *sources: Tensor) -> Tensor:
        solution = factor.solve(rhs)
        ctx.factor = factor
        ctx.save_for_backward(solution, *sources)
        return solution

    @staticmethod
    def backward(ctx: Any, by_solution: Tensor) -> tuple[Any, ...]:
        solution, *sources = ctx.saved_tensors
        by_rhs = _Solve.apply(ctx.factor, by_solution, *sources)
        weight = torch.zeros_like(ctx.factor.logdet)
        return None, by_rhs, *_source_gradients(ctx, sources, weight, -by_rhs, solution)


class _InvQuadLogdet(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, factor: Factor, rhs: Tensor, *sources: Tensor) -> tuple[Tensor, Tensor]:
        solution = factor.solve(rhs)
        ctx.factor = factor
        ctx.save_for_backward(rhs, solution, *sources)
        return (solution * rhs).sum(-2, keepdim=True), factor.logdet.clone()

    @staticmethod
    def backward(ctx: Any, by_inv_quad: Tensor, by_logdet: Tensor) -> tuple[Any, ...]:
        rhs, solution, *sources = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative needs the solution's graph.
            solution = _Solve.apply(ctx.factor, rhs, *sources)
        weighted = solution * by_inv_quad
        return None, 2 * weighted, *_source_gradients(ctx, sources, by_logdet, -weighted, solution)
