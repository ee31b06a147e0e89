"""The base of the matrices that are made of features."""

from abc import abstractmethod
from dataclasses import replace
from types import SimpleNamespace

from torch import Tensor

from .._solvers.covariance import Covariance, Features
from .._tensors import collapse, gaussian_draws
from .pointwise import PointwiseOperator


class LowRankOperator(PointwiseOperator):
    """A kernel that may be a Gaussian combination of features."""

    @abstractmethod
    def _features(self, x: Tensor) -> Features | None:
        """Return the unscaled features at ``x``."""

    def features(self) -> Features | None:
        """Return the features of the rows, with the scale in their covariance."""
        found = self._features(self.x1)
        if found is None:
            return None
        return replace(found, covariance=self.scale * found.covariance)

    def _describe(self) -> Covariance | None:
        features = self.features()
        return None if features is None else Covariance((), features)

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


def __getattr__(name: str) -> type:
    """Open pickles of format 1, whose caches name matrices that were here. They are never read."""
    if name in [
        f"{kind}LinearOperator" for kind in ("Dot", "Hat", "Knotted", "Periodic", "Wiener")
    ]:
        return SimpleNamespace
    raise AttributeError(name)
