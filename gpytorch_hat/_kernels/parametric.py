"""Kernels with nothing to learn but a scale: Brownian motion and a user's own features."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._operators.pointwise import KernelOperator, PointwiseOperator
from .._operators.terms import LowRankOperator
from .._solvers.covariance import Covariance, Features, WienerTerm
from .._tensors import align, prefix_sums, random_walk, rank, take
from .base import ExactKernel, floating, require_one_column


class WienerKernel(ExactKernel):
    r"""Brownian motion in one input column, for a drift that does not return.

    .. math:: k(x, x') = \min(x, x') - \text{origin}

    for inputs after the origin. Before it, an independent motion runs backwards in time. In a
    ``ScaleKernel``, the outputscale is the variance that the drift gains in a unit of ``x``.

    Args:
        origin: The time at which the drift is zero; usually the start of the data.
        **kwargs: As for ``gpytorch.kernels.Kernel``.
    """

    _STRUCTURE = ("origin",)

    def __init__(self, origin: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.origin = float(origin)

    def operator(self, inputs: list[Tensor]) -> KernelOperator:
        require_one_column(self, inputs[0])
        one = self._one(inputs[0]).expand(*self.batch_shape, 1, 1)
        return WienerLinearOperator(one, one.double() * self.origin, *map(floating, inputs))


class FeatureKernel(ExactKernel):
    r"""A sum of given functions whose weights are independent and standard normal.

    .. math:: k(x, x') = \phi(x)^\top \phi(x')

    In a :class:`SumKernel` it keeps the sparse solver, and :func:`components` gives the
    posterior of the weights.

    Args:
        features: Maps ``(*batch, n, d)`` to ``(*batch, n, r)``. A module's parameters are learned.
        **kwargs: As for ``gpytorch.kernels.Kernel``.
    """

    def __init__(self, features: Callable[[Tensor], Tensor], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.features = features

    def operator(self, inputs: list[Tensor]) -> KernelOperator:
        one = self._one(inputs[0]).expand(*self.batch_shape, 1, 1)
        features = [self.features(x).to(one.dtype) for x in inputs]
        if features[0].dim() < 2 or features[0].size(-2) != inputs[0].size(-2):
            raise ValueError(
                f"features must map (..., n, d) to (..., n, r), but {tuple(inputs[0].shape)} "
                f"became {tuple(features[0].shape)}."
            )
        return DotLinearOperator(one, one, *features)


class WienerLinearOperator(PointwiseOperator):
    """Brownian motion; ``parameter`` is its origin."""

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        return wiener(a - parameter, b - parameter).squeeze(-1)

    def _fast_product(self, rhs: Tensor) -> Tensor:
        x1, x2, origin = self._unexpanded()
        return wiener_matmul(x1 - origin, x2 - origin, rhs)

    def _draws(self, count: int) -> Tensor:
        return wiener_draws(self.x1 - self.parameter, count)

    def _describe(self) -> Covariance:
        term = WienerTerm(self.x1[..., 0], self.parameter[..., 0, 0], self.scale[..., 0, 0])
        return Covariance((term,))


class DotLinearOperator(LowRankOperator):
    """The inputs are features; ``parameter`` holds the variances of their independent weights."""

    copies_per_column = 0

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        return (a * parameter * b).sum(-1)

    def _matrix(self) -> Tensor:
        weighted = self.x1 * self.parameter
        return weighted @ self.x2.mT.to(weighted.dtype)

    def _features(self, x: Tensor) -> Features:
        columns = torch.arange(x.size(-1), device=x.device).expand_as(x)
        variances = self.parameter.squeeze(-2).expand(*self.batch_shape, x.size(-1))
        return Features(columns, x, torch.diag_embed(variances))

    def _draws(self, count: int) -> Tensor:
        noise = self.x1.new_empty(*self.batch_shape, self.x1.size(-1), count).normal_()
        return (self.x1 * self.parameter.sqrt()) @ noise


def wiener(a: Tensor, b: Tensor) -> Tensor:
    """Return the length that the ways from zero to ``a`` and to ``b`` have in common."""
    return torch.minimum(a.relu(), b.relu()) + torch.minimum((-a).relu(), (-b).relu())


def wiener_matmul(rows: Tensor, columns: Tensor, rhs: Tensor) -> Tensor:
    """Multiply the kernel matrix by ``rhs``; the shapes are ``hat_matmul``'s."""
    rows, columns, rhs = align(rows, columns, rhs)

    def one_side(rows: Tensor, columns: Tensor) -> Tensor:
        x, order = columns.sort(-2)
        values, split = take(rhs, order), rank(x.detach(), rows.detach(), right=False)
        mass = prefix_sums(values)
        return take(prefix_sums(values * x), split) + rows * (mass[..., -1:, :] - take(mass, split))

    return one_side(rows.relu(), columns.relu()) + one_side((-rows).relu(), (-columns).relu())


def wiener_draws(x: Tensor, count: int) -> Tensor:
    """Draw paths at ``(*b, n, 1)`` times, as ``(*b, n, count)``."""
    path = random_walk(torch.nn.functional.pad(x, (0, 0, 1, 0)), count, torch.inf)
    return path[..., 1:, :] - path[..., :1, :]
