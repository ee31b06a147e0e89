"""How features enter a solver: by Woodbury's identity."""

from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor

from .._errors import require_memory
from .compact_product import compact_product
from .covariance import Covariance, Features
from .envelope import as_compact
from .factor import Factor, Gradients

_COPIES_OF_FEATURES = 8


class WeightPosterior:
    """The posterior covariance ``A = (I + P G)^-1 P`` of weights whose prior ``P`` may be singular.

    ``G = U^T S^-1 U`` is the Gram matrix of their features; ``logdet`` is ``log det(I + P G)``.
    """

    def __init__(self, prior: Tensor, gram: Tensor) -> None:
        self.logdet: Tensor | float = 0.0
        if not prior.numel():
            self.covariance = prior
            return
        # In units of the prior's deviations, pivoting does not depend on the features' units.
        self._unit = prior.diagonal(0, -2, -1).clamp_min(1e-200).sqrt().unsqueeze(-1)
        self._prior = prior.div(self._unit).div_(self._unit.mT)
        self._gram = gram.mul(self._unit).mul_(self._unit.mT)
        system = self._prior @ self._gram
        system.diagonal(0, -2, -1).add_(1)
        self._lu = torch.linalg.lu_factor_ex(system)[:2]
        self.logdet = self._lu[0].diagonal(0, -2, -1).abs().log().sum(-1)

    def apply(self, rows: Tensor) -> Tensor:
        """Multiply rows by ``A``; more accurate than a product with ``covariance``."""
        rhs = self._prior @ (self._unit * rows.mT)
        return (self._unit * torch.linalg.lu_solve(*self._lu, rhs)).mT

    @cached_property
    def covariance(self) -> Tensor:
        """``A`` itself."""
        solved = torch.linalg.lu_solve(*self._lu, self._prior)
        return (solved + solved.mT).mul_(self._unit / 2).mul_(self._unit.mT)

    def logdet_gradient(self) -> Tensor:
        """Return the derivative of ``logdet`` by ``P``."""
        solved = torch.linalg.lu_solve(*self._lu, self._gram, adjoint=True)
        return solved.div_(self._unit).div_(self._unit.mT)


def feature_gradients(
    features: Features,
    posterior: WeightPosterior,
    weight: Tensor | None,
    left: Tensor,
    right: Tensor,
) -> tuple[Tensor, Tensor]:
    """Differentiate ``tr(left^T U P U^T right)`` by the values of ``U``, and by ``P``.

    With a ``weight``, the second also gets that much of the log determinant's gradient.
    """
    loads = [features.contract(each) for each in (left, right)]
    by_covariance = loads[0] @ loads[1].mT
    if weight is not None:
        by_covariance.addcmul_(posterior.logdet_gradient(), weight[:, None, None])
    by_left, by_right = (
        (features.pick(features.covariance @ load) * other.unsqueeze(-2)).sum(-1)
        for load, other in zip(loads, (right, left), strict=True)
    )
    return by_left + by_right, by_covariance


class WoodburyFactor(Factor):
    """``C = S + U P U^T``, given a factor of the compact terms and the noise, ``S``.

    With ``V = S^-1 U``, the inverse is ``S^-1 - V A V^T``.
    """

    def __init__(self, covariance: Covariance, inner: Factor) -> None:
        assert covariance.features is not None
        self._terms, self._features, self._inner = covariance.terms, covariance.features, inner
        values, rank = self._features.values, self._features.rank
        what = f"Solving for {rank:,} features at {inner.size:,} observations"
        size = 8 * _COPIES_OF_FEATURES * rank * values.shape[:-1].numel()
        require_memory(size, values.device, what, "Use fewer features or knots.")
        dense = self._features.dense()
        self._solved = inner.solve(dense)
        self._weights = WeightPosterior(self._features.covariance, dense.mT @ self._solved)
        self.name, self.size = inner.name, inner.size
        self.solves_per_inversion = inner.solves_per_inversion
        self.logdet = inner.logdet + self._weights.logdet

    def solve(self, rhs: Tensor) -> Tensor:
        return self._inner.solve(rhs) - self._solved @ self._weights.apply(rhs.mT @ self._solved).mT

    def gradients(
        self, logdet_weight: Tensor | None, left: Tensor, right: Tensor, needed: Collection[str]
    ) -> Gradients:
        by_values, by_covariance = feature_gradients(
            self._features, self._weights, logdet_weight, left, right
        )
        if logdet_weight is not None:
            weighted = self._solved @ self._weights.covariance * logdet_weight[:, None, None]
            by_values = by_values + 2 * weighted.gather(-1, self._features.columns)
            left, right = torch.cat([left, -weighted], -1), torch.cat([right, self._solved], -1)
        others = [name for name in needed if not name.startswith("features.")]
        found = self._inner.gradients(logdet_weight, left, right, others)
        return found | {"features.values": by_values, "features.covariance": by_covariance}

    @property
    def can_invert_selectively(self) -> bool:
        return self._inner.can_invert_selectively

    @property
    def weight_covariance(self) -> Tensor:
        return self._weights.covariance

    def selected_variances(self, points: Covariance, term: int | None) -> Tensor:
        """Add ``g^T A g``, where ``g`` is what the terms cannot predict of a point's features."""
        rows = self._terms if term is None else self._terms[term : term + 1]
        pairs = zip(map(as_compact, points.terms), map(as_compact, rows), strict=True)
        predicted = [compact_product(asked, observed, self._solved) for asked, observed in pairs]
        remainder = -sum(predicted[1:], predicted[0])
        if points.features:
            remainder.scatter_add_(-1, points.features.columns, points.features.values)
        from_weights = ((remainder @ self._weights.covariance) * remainder).sum(-1)
        return self._inner.selected_variances(points, term) + from_weights
