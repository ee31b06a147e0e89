"""How features enter a solver: by Woodbury's identity."""

from functools import cached_property

import torch
from torch import Tensor

from .covariance import Features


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
