"""What every solver gives, and how autograd reaches through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._tensors import block_size, fold
from .covariance import Covariance

Gradients = dict[str, Tensor]


class Queries(NamedTuple):
    """The points at which posterior variances are wanted.

    Attributes:
        prior: Their prior variances, ``(*batch, m)``.
        cross: Gives the prior covariance of the observations with a slice of the points.
        describe: Gives the points' own covariance, with the terms and features of the observations'
            in the same order, or None if that cannot be done.
        term: The one term whose variance is wanted, or None for the sum.
    """

    prior: Tensor
    cross: Callable[[slice], Tensor]
    describe: Callable[[], Covariance | None]
    term: int | None = None


class Factor(ABC):
    """A factorised ``C`` of shape ``(*batch, n, n)``. Vectors have shape ``(*batch, n, c)``.

    Attributes:
        name: The solver's name.
        size: ``n``.
        logdet: ``log det C``, of shape ``batch``. It is not finite if ``C`` is singular.
        solves_per_inversion: How many vectors can be solved for the cost of a selected inversion.
    """

    name: str
    size: int
    logdet: Tensor
    solves_per_inversion = 0

    @abstractmethod
    def solve(self, rhs: Tensor) -> Tensor:
        """Return ``C^-1 rhs``."""

    @abstractmethod
    def gradients(
        self, logdet_weight: Tensor | None, left: Tensor, right: Tensor, needed: Collection[str]
    ) -> Gradients:
        """Differentiate ``logdet_weight * logdet + tr(left^T C right)`` by the needed tensors.

        Without a weight, no entry of the inverse is needed.
        """

    def inverse_diagonal(self) -> Tensor:
        """Return the diagonal of ``C^-1``, which is the gradient of ``logdet`` by the noise."""
        none = self.logdet.new_empty(*self.logdet.shape, self.size, 0)
        return self.gradients(torch.ones_like(self.logdet), none, none, ["noise"])["noise"]

    def variances(self, queries: Queries) -> Tensor:
        """Return posterior variances: by selected inversion if possible, else by a solve each."""
        has_many = queries.prior.size(-1) > self.solves_per_inversion
        if has_many and self.can_invert_selectively and (points := queries.describe()):
            return self.selected_variances(points, queries.term)
        result, step = queries.prior.clone(), block_size(self.logdet.numel() * self.size)
        for start in range(0, result.size(-1), step):
            cross = queries.cross(slice(start, start + step))
            result[..., start : start + step] -= explained_variance(self.solve, cross)
        return result

    @property
    def can_invert_selectively(self) -> bool:
        """Whether ``selected_variances`` exists, and is accurate for this matrix."""
        return False

    def selected_variances(self, points: Covariance, term: int | None) -> Tensor:
        """Return all posterior variances from one pass, which finds a few entries of ``C^-1``."""
        raise NotImplementedError

    def selected_covariance(self, points: Covariance) -> Tensor | None:
        """Return the points' posterior covariance from one pass too, if this solver can."""
        return None

    @property
    def weight_covariance(self) -> Tensor | None:
        """The posterior covariance of the features' weights, if this solver keeps them apart."""
        return None


def log_determinant(pivots: Tensor, diagonal: Tensor) -> Tensor:
    """Sum the logarithms of a matrix's pivots; the sum is NaN if one is lost in rounding."""
    rounding = 8 * torch.finfo(pivots.dtype).eps * diagonal
    return pivots.where(pivots > rounding, torch.nan).log().sum(-1)


def explained_variance(solve: Callable[[Tensor], Tensor], cross: Tensor) -> Tensor:
    """Return ``k^T C^-1 k`` for each column ``k`` of ``cross``."""
    return (cross * solve(cross)).sum(-2)


class System(NamedTuple):
    """A factor, and the named tensors that it was made of, to which gradients flow."""

    factor: Factor
    tensors: dict[str, Tensor]

    def solve(self, rhs: Tensor) -> Tensor:
        """Return ``C^-1 rhs`` in float64. Extra batch dimensions share the one factor."""
        columns, unfold = fold(rhs.double(), self.factor.logdet.shape)
        return unfold(_Solve.apply(self.factor, [*self.tensors], columns, *self.tensors.values()))

    def inv_quad_logdet(self, rhs: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``v^T C^-1 v`` for each column ``v``, and ``log det C``, in float64."""
        columns, unfold = fold(rhs.double(), self.factor.logdet.shape)
        arguments = self.factor, [*self.tensors], columns, *self.tensors.values()
        inv_quad, logdet = _InvQuadLogdet.apply(*arguments)
        return unfold(inv_quad).squeeze(-2), logdet


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, factor: Factor, names: list[str], rhs: Tensor, *tensors: Tensor
    ) -> Tensor:
        solution = factor.solve(rhs)
        ctx.factor, ctx.names = factor, names
        ctx.save_for_backward(solution, *tensors)
        return solution

    @staticmethod
    def backward(ctx: Any, by_solution: Tensor) -> tuple[Any, ...]:
        solution, *tensors = ctx.saved_tensors
        by_rhs = _Solve.apply(ctx.factor, ctx.names, by_solution, *tensors)
        return None, None, by_rhs, *_by_tensors(ctx, tensors, None, -by_rhs, solution)


class _InvQuadLogdet(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, factor: Factor, names: list[str], rhs: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        solution = factor.solve(rhs)
        ctx.factor, ctx.names = factor, names
        ctx.save_for_backward(rhs, solution, *tensors)
        ctx.set_materialize_grads(False)
        return (solution * rhs).sum(-2, keepdim=True), factor.logdet.clone()

    @staticmethod
    def backward(ctx: Any, by_inv_quad: Tensor | None, by_logdet: Tensor | None) -> tuple[Any, ...]:
        rhs, solution, *tensors = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative needs the solution's graph.
            solution = _Solve.apply(ctx.factor, ctx.names, rhs, *tensors)
        weighted = solution * (0 if by_inv_quad is None else by_inv_quad)
        return None, None, 2 * weighted, *_by_tensors(ctx, tensors, by_logdet, -weighted, solution)


def _by_tensors(
    ctx: Any, tensors: list[Tensor], weight: Tensor | None, left: Tensor, right: Tensor
) -> list[Tensor | None]:
    """Ask the factor for its gradients by name, and list them in the order of the arguments."""
    flags = zip(ctx.names, ctx.needs_input_grad[3:], strict=True)
    needed, found = [name for name, is_needed in flags if is_needed], {}
    if needed:
        with torch.no_grad():
            fixed = None if weight is None else weight.detach()
            found = ctx.factor.gradients(fixed, left.detach(), right.detach(), needed)
    if torch.is_grad_enabled():
        causes = weight, left, right, *tensors
        found = {name: FirstOrderOnly.apply(each, *causes) for name, each in found.items()}
    return [found.get(name) if name in needed else None for name in ctx.names]


class FirstOrderOnly(torch.autograd.Function):
    """Ties a gradient to all that it depends on, so that differentiating it cannot give zero."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *causes: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise NotImplementedError(
            "Second derivatives by the hyperparameters or the training inputs are not supported; "
            "take finite differences of the gradient. Those by the query points are."
        )
