"""The dense part of Woodbury's identity. It uses torch, whose threads the user controls."""

from functools import cached_property

import torch

from .jit import Floats


class WeightPosterior:
    """The posterior covariance ``A = (I + P G)^-1 P`` of weights whose prior ``P`` may be singular.

    ``G = U^T S^-1 U`` is the Gram matrix of their features; ``logdet`` is ``log det(I + P G)``.
    """

    def __init__(self, prior: Floats, gram: Floats) -> None:
        self.logdet = 0.0
        if not len(prior):
            self.covariance = prior
            return
        # In units of the prior's deviations, pivoting does not depend on the features' units.
        covariance = torch.tensor(prior)
        self._unit = covariance.diagonal().clamp_min(1e-200).sqrt().unsqueeze(-1)
        self._prior = covariance.div_(self._unit).div_(self._unit.T)
        self._gram = torch.from_numpy(gram).mul(self._unit).mul_(self._unit.T)
        system = self._prior @ self._gram
        system.diagonal().add_(1)
        self._lu = torch.linalg.lu_factor_ex(system)[:2]
        self.logdet = float(self._lu[0].diagonal().abs().log().sum())

    def apply(self, rows: Floats) -> Floats:
        """Multiply rows by ``A``; more accurate than a product with ``covariance``."""
        rhs = self._prior @ (self._unit * torch.from_numpy(rows).T)
        return (self._unit * torch.linalg.lu_solve(*self._lu, rhs)).T.numpy()

    @cached_property
    def covariance(self) -> Floats:
        """``A`` itself."""
        solved = torch.linalg.lu_solve(*self._lu, self._prior)
        return (solved + solved.T).mul_(self._unit / 2).mul_(self._unit.T).numpy()

    def logdet_gradient(self) -> Floats:
        """Return the derivative of ``logdet`` by ``P``."""
        solved = torch.linalg.lu_solve(*self._lu, self._gram, adjoint=True)
        return solved.div_(self._unit).div_(self._unit.T).numpy()
