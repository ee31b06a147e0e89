"""Levels and seasonal shapes that fade exponentially, and the matrix of a mixture of them.

The matrix's inputs have the columns ``time, phase, *scales``. Each group of its terms is multiplied
by one of the scales, at the row and at the column.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import FEWER_KNOTS, require_dense_memory
from .._solvers.choose import fading_draws, is_small
from .._solvers.covariance import Covariance, FadingTerm, Features, side_by_side
from .._solvers.fading_product import fading_product
from .._tensors import broadcast, collapse, fold
from .circle import circulant_hat, interpolate, knotted_hat
from .pointwise import PointwiseOperator

_FIRST_SCALE = 2
# The variance and the life of the level about a trend. In a unit it then moves as far as the line.
_WANDER, _WANDER_UNITS = 8.0, 16.0


class Levels(NamedTuple):
    """``exp(-lag / time)`` for each of some rising ``times``.

    If ``is_smooth``, each two neighbours also give a differentiable level: the one that their
    weighted difference makes, which needs no feature of its own.
    """

    scale: int
    times: tuple[float, ...]
    is_smooth: bool = False

    @property
    def size(self) -> int:
        """The number of variances."""
        return len(self.times) + self.is_smooth * (len(self.times) - 1)

    def rates(self) -> list[float]:
        """Return the rate at which each feature fades."""
        return [1 / time for time in self.times]

    def features(self, x: Tensor, variances: Tensor) -> Features:
        """Return the features at ``x``."""
        values = x[..., _FIRST_SCALE + self.scale, None].expand(*x.shape[:-1], len(self.times))
        columns = torch.arange(len(self.times), device=x.device).expand_as(values)
        return Features(columns, values, torch.diag_embed(self._weights(variances)))

    def values(self, a: Tensor, b: Tensor, variances: Tensor) -> Tensor:
        """Return the covariance between points, without their scales."""
        lags, weights = (a[..., 0] - b[..., 0]).abs(), self._weights(variances).unbind(-1)
        parts = (w * torch.exp(-lags / time) for w, time in zip(weights, self.times, strict=True))
        return sum(parts, lags.new_zeros(()))

    def _weights(self, variances: Tensor) -> Tensor:
        """Return the weight of each exponential, which may be negative."""
        weights, smooth = variances.tensor_split([len(self.times)], -1)
        if not self.is_smooth:
            return weights
        shares = smooth.new_tensor([b / (b - a) for a, b in itertools.pairwise(self.times)])
        pad = torch.nn.functional.pad
        return weights + pad(smooth * shares, (1, 0)) + pad(smooth * (1 - shares), (0, 1))


class Shapes(NamedTuple):
    """Periodic hats of some ``widths``, in turns, on ``knots``; times ``exp(-lag / time)``."""

    scale: int
    time: float
    knots: int
    widths: tuple[float, ...]

    @property
    def size(self) -> int:
        """The number of variances."""
        return len(self.widths)

    def rates(self) -> list[float]:
        """Return the rate at which each feature fades."""
        return [1 / self.time] * self.knots

    def features(self, x: Tensor, variances: Tensor) -> Features:
        """Return the features at ``x``."""
        shape = torch.Size([self.knots, self.knots])
        require_dense_memory(shape, x.dtype, x.device, self.size + 8, FEWER_KNOTS)
        columns, values = interpolate(x[..., 1:2], self.knots)
        hats = circulant_hat(x.new_tensor(self.widths).unsqueeze(-1), self.knots)
        covariance = torch.tensordot(variances, hats, 1)
        return Features(columns, values * x[..., _FIRST_SCALE + self.scale, None], covariance)

    def values(self, a: Tensor, b: Tensor, variances: Tensor) -> Tensor:
        """Return the covariance between points, without their scales."""
        hats = knotted_hat(a[..., 1:2], b[..., 1:2], a.new_tensor(self.widths), self.knots)
        return (hats * variances).sum(-1) * torch.exp(-(a[..., 0] - b[..., 0]).abs() / self.time)


class Trend(NamedTuple):
    """A straight line through zero at ``centre``, and a level that wanders about it.

    The one variance is that of the line's rise in a ``unit`` of time. The level's is tied to it:
    left free, it often falls to nothing, and the bands then trust the line for ever.
    """

    scale: int
    centre: float
    unit: float

    @property
    def size(self) -> int:
        """The number of variances."""
        return 1

    def rates(self) -> list[float]:
        """Return the rate at which each feature fades."""
        return [0.0, 1 / (_WANDER_UNITS * self.unit)]

    def features(self, x: Tensor, variances: Tensor) -> Features:
        """Return the features at ``x``."""
        loads = torch.stack([self._run(x), torch.ones_like(x[..., 0])], -1)
        values = loads * x[..., _FIRST_SCALE + self.scale, None]
        weights = variances * variances.new_tensor([1, _WANDER])
        columns = torch.arange(2, device=x.device).expand_as(values)
        return Features(columns, values, torch.diag_embed(weights))

    def values(self, a: Tensor, b: Tensor, variances: Tensor) -> Tensor:
        """Return the covariance between points, without their scales."""
        wander = _WANDER * torch.exp(-(a[..., 0] - b[..., 0]).abs() * self.rates()[1])
        return variances[..., 0] * (self._run(a) * self._run(b) + wander)

    def _run(self, x: Tensor) -> Tensor:
        return (x[..., 0] - self.centre) / self.unit


Group = Levels | Shapes | Trend


class FadingOperator(PointwiseOperator):
    """The sum of some ``groups``; ``parameter`` holds their variances, end to end."""

    copies_per_column = 6

    def _groups(self, parameter: Tensor) -> Iterator[tuple[Group, Tensor]]:
        groups = self.options["groups"]
        return zip(groups, parameter.split([group.size for group in groups], -1), strict=True)

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        total = a.new_zeros(())
        for group, variances in self._groups(parameter):
            column = _FIRST_SCALE + group.scale
            total = total + a[..., column] * b[..., column] * group.values(a, b, variances)
        return total

    def _matrix(self) -> Tensor:
        """Take the shapes from their features, which is far quicker than corner by corner."""
        a, b, total = self.x1.unsqueeze(-2), self.x2.unsqueeze(-3), self.x1.new_zeros(())
        for group, variances in self._groups(self.parameter):
            if isinstance(group, Shapes):
                rows, columns = (
                    group.features(x, variances[..., 0, :]) for x in (self.x1, self.x2)
                )
                fading = torch.exp(-(a[..., 0] - b[..., 0]).abs() / group.time)
                total = total + rows.dense() @ rows.covariance @ columns.dense().mT * fading
            else:
                scales = a[..., _FIRST_SCALE + group.scale] * b[..., _FIRST_SCALE + group.scale]
                total = total + scales * group.values(a, b, variances.unsqueeze(-2))
        return total

    def _term(self, x: Tensor, parameter: Tensor) -> FadingTerm:
        return _fading_term(x, [*self._groups(parameter[..., 0, :])])

    def _describe(self) -> Covariance | None:
        if self.x1.requires_grad and torch.is_grad_enabled():
            return None
        return Covariance((self._term(self.x1, self.scale * self.parameter),))

    def _fast_product(self, rhs: Tensor) -> Tensor:
        _, columns, parameter = self._unexpanded()
        batch = broadcast(*(each.shape[:-2] for each in (columns, parameter, rhs)))
        rows, unfold = fold(collapse(self.x1, self.batch_dim).mT, batch)
        tensors = (each.expand(*batch, -1, -1) for each in (rows.mT, columns, parameter, rhs))
        members = zip(*(each.reshape(-1, *each.shape[-2:]) for each in tensors), strict=True)
        products = [fading_product(self._term(a, p), self._term(b, p), v) for a, b, p, v in members]
        return unfold(torch.stack(products).view(*batch, *products[0].shape).mT).mT

    def _draws(self, count: int) -> Tensor | None:
        if is_small(self.size(-1)) or (self.x1.requires_grad and torch.is_grad_enabled()):
            return None
        x, parameter = (
            each.detach().reshape(-1, *each.shape[-2:]) for each in (self.x1, self.parameter)
        )
        draws = fading_draws(self._term(x, parameter), count)
        return draws.view(*self.batch_shape, *draws.shape[1:])

    def products_by_variance(self, vector: Tensor) -> Tensor:
        """Multiply a vector by a symmetric matrix's slope by each variance, as ``(n, p)``."""
        products = []
        for group in self.options["groups"]:
            each = torch.eye(group.size, dtype=vector.dtype, device=vector.device)
            term = _fading_term(self.x1, [(group, each)])
            products.append(fading_product(term, term, vector.unsqueeze(-1)).squeeze(-1))
        return torch.cat(products).mT * self.scale


def _fading_term(x: Tensor, groups: list[tuple[Group, Tensor]]) -> FadingTerm:
    features = side_by_side([group.features(x, variances) for group, variances in groups])
    rates = x.new_tensor([rate for group, _ in groups for rate in group.rates()])
    return FadingTerm(**vars(features), x=x[..., 0], rates=rates.expand(*x.shape[:-2], -1))
