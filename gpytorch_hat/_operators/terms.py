"""The matrices of the kernels that have structure."""

from abc import abstractmethod

import torch
from torch import Tensor

from .._linalg.batches import collapse
from .._linalg.circle import circular_hat, circular_matmul, distinct_phases, interpolate
from .._linalg.draws import gaussian_draws
from .._linalg.hat import hat, hat_draws, hat_matmul
from .._linalg.wiener import wiener, wiener_draws, wiener_matmul
from .._solvers.structure import Features, GraphTerm, Structure
from .exact import require_dense_memory
from .pointwise import PointwiseOperator

MOST_PHASES = 4096  # The largest rank at which a periodic hat still counts as features.


class HatLinearOperator(PointwiseOperator):
    """The product of hats; ``parameter`` is the lengthscale. Only ``d = 1`` has structure."""

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        return hat(a, b, parameter)

    def _fast_product(self, rhs: Tensor) -> Tensor | None:
        return hat_matmul(*_unexpanded(self), rhs) if self.x1.size(-1) == 1 else None

    def _draws(self, count: int) -> Tensor | None:
        return hat_draws(self.x1, self.parameter, count) if self.x1.size(-1) == 1 else None

    def _structure(self) -> Structure | None:
        return _graph_structure("hat", self) if self.x1.size(-1) == 1 else None


class WienerLinearOperator(PointwiseOperator):
    """Brownian motion; ``parameter`` is its origin."""

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        return wiener(a - parameter, b - parameter).squeeze(-1)

    def _fast_product(self, rhs: Tensor) -> Tensor:
        x1, x2, origin = _unexpanded(self)
        return wiener_matmul(x1 - origin, x2 - origin, rhs)

    def _draws(self, count: int) -> Tensor:
        return wiener_draws(self.x1 - self.parameter, count)

    def _structure(self) -> Structure:
        return _graph_structure("wiener", self)


class LowRankOperator(PointwiseOperator):
    """A kernel that may be a Gaussian combination of features."""

    @abstractmethod
    def _features(self, x: Tensor) -> Features | None:
        """Return the unscaled features at ``x``."""

    def features(self) -> Features | None:
        """Return the features of the rows, with the scale in their covariance."""
        found = self._features(self.x1)
        return found and found._replace(covariance=self.scale * found.covariance)

    def _structure(self) -> Structure | None:
        features = self.features()
        return features and Structure((), features)

    def _fast_product(self, rhs: Tensor) -> Tensor | None:
        rows, columns = (self._features(collapse(x, self.batch_dim)) for x in (self.x1, self.x2))
        assert rows
        assert columns
        weights = columns.covariance @ columns.contract(rhs)
        return rows.expand(weights)

    def _draws(self, count: int) -> Tensor | None:
        features = self._features(self.x1)
        if features is None:
            return None
        weights = gaussian_draws(features.covariance, self.batch_shape, count)
        return features.expand(weights.movedim(0, -1))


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


class PeriodicLinearOperator(LowRankOperator):
    """The hat on a circle. The inputs, and the lengthscale in ``parameter``, are in turns."""

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        return circular_hat(a, b, parameter).squeeze(-1)

    def _fast_product(self, rhs: Tensor) -> Tensor:
        return circular_matmul(*_unexpanded(self), rhs)

    def _features(self, x: Tensor) -> Features | None:
        phases, columns = distinct_phases(x)
        if len(phases) > MOST_PHASES or (x.requires_grad and torch.is_grad_enabled()):
            return None
        return Features(
            columns, torch.ones_like(x), circular_hat(phases.unsqueeze(-1), phases, self.parameter)
        )


class KnottedLinearOperator(LowRankOperator):
    """The hat on a circle at ``knots`` even phases, interpolated linearly between them."""

    copies_per_column = 8

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        knots = self._kwargs["knots"]
        (i, u), (j, v) = interpolate(a, knots), interpolate(b, knots)
        rows, columns = i.to(a.dtype).unsqueeze(-1), j.to(a.dtype).unsqueeze(-2)
        values = circular_hat(rows / knots, columns / knots, parameter.unsqueeze(-1))
        return (u.unsqueeze(-1) * values * v.unsqueeze(-2)).sum((-2, -1))

    def _matrix(self) -> Tensor:
        if self.shape[-2:].numel() < self._kwargs["knots"] ** 2:
            return super()._matrix()
        rows, columns = self._features(self.x1), self._features(self.x2)
        return rows.expand(columns.expand(columns.covariance).mT)

    def _features(self, x: Tensor) -> Features:
        knots = self._kwargs["knots"]
        shape = torch.Size([*self.batch_shape, knots, knots])
        require_dense_memory(shape, x.dtype, x.device, 8, "Give the season fewer `knots`.")
        # The covariance is circulant, so one row gives it all.
        steps = torch.arange(knots, device=x.device)
        row = circular_hat(steps.to(x.dtype) / knots, x.new_zeros(()), self.parameter[..., 0])
        covariance = torch.cat([row, row], -1)[..., 1:].unfold(-1, knots, 1).flip(-2)
        return Features(*interpolate(x, knots), covariance)


def _unexpanded(operator: PointwiseOperator) -> tuple[Tensor, Tensor, Tensor]:
    dims = operator.batch_dim
    return (
        collapse(operator.x1, dims),
        collapse(operator.x2, dims),
        collapse(operator.parameter, dims),
    )


def _graph_structure(kind: str, operator: PointwiseOperator) -> Structure:
    x, parameter, scale = (
        operator.x1[..., 0],
        operator.parameter[..., 0, 0],
        operator.scale[..., 0, 0],
    )
    return Structure((GraphTerm(kind, x, parameter, scale),), Features.none(x))
