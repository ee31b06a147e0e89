"""What the solvers for compact terms share: they differ in the tiles that they store."""

from abc import abstractmethod
from collections.abc import Collection, Iterable
from functools import cached_property

import torch
from torch import Tensor

from .._tensors import from_order
from .covariance import Covariance
from .envelope import Terms, Windows, as_compact
from .factor import Factor, Gradients
from .tiles import TiledMatrix, Tiles, sort_points

MEMORY_ADVICE = "Its size grows with the observations in a support, so bound the lengthscale."
# Selected inversion subtracts terms as large as the inverse. It keeps eight digits if the noise or
# else every pivot has this share of the largest variance.
_LEAST_NOISE, _LEAST_PIVOT = 1e-6, 1e-4
# What a `TiledMatrix` calls the tensors of each kind of term.
_FIELDS = {
    "inputs": ("rows", "columns"),
    "x": ("rows", "columns"),
    "parameter": ("parameter",),
    "lengthscale": ("parameter",),
    "scale": ("scale",),
}


class TiledFactor(Factor):
    """A sum of hats and compact terms plus noise, for sorted rows and one batch dimension.

    Attributes:
        pivots: The squared diagonal of the Cholesky factor, ``(members, n)``.
        diagonal: The diagonal of the matrix, without the noise.
    """

    pivots: Tensor
    diagonal: Tensor

    def __init__(self, covariance: Covariance) -> None:
        assert covariance.noise is not None
        self._covariance, self._noise = covariance, covariance.noise
        self._terms, self.size = [as_compact(t) for t in covariance.terms], self._noise.size(1)

    @abstractmethod
    def draw(self, count: int) -> Tensor:
        """Return ``(members, n, count)`` values whose covariance is the matrix."""

    @abstractmethod
    def _slopes(
        self, weight: Tensor | None, left: Tensor, right: Tensor
    ) -> tuple[Tensor, Iterable[tuple[Tiles, Tensor]]]:
        """Return the gradient by the noise, and by tiles that hold each entry's value once."""

    @abstractmethod
    def _explained(self, points: Terms, rows: Terms, found: Windows) -> Tensor:
        """Return ``k^T C^-1 k`` for points that are sorted by their windows."""

    def gradients(
        self, logdet_weight: Tensor | None, left: Tensor, right: Tensor, needed: Collection[str]
    ) -> Gradients:
        by_noise, slopes = self._slopes(logdet_weight, left, right)
        keys = {}
        for name in set(needed) - {"noise"}:
            _, k, field = name.split(".")
            keys[name] = [(int(k), each) for each in _FIELDS[field]]
        matrix = TiledMatrix(self._terms, self._terms)
        for tiles, values in slopes:
            matrix.differentiate(tiles, values, [key for each in keys.values() for key in each])

        found, tensors = {"noise": by_noise}, self._covariance.tensors()
        for name, each in keys.items():
            if parts := [matrix.gradients[key] for key in each if key in matrix.gradients]:
                found[name] = sum(parts[1:], parts[0]).view(tensors[name].shape)
        return found

    @cached_property
    def can_invert_selectively(self) -> bool:
        largest = self.diagonal.amax(1)
        has_noise = self._noise.amin(1) > _LEAST_NOISE * largest
        return bool((has_noise | (self.pivots.amin(1) > _LEAST_PIVOT * largest)).all())

    def selected_variances(self, points: Covariance, term: int | None) -> Tensor:
        rows = self._terms if term is None else self._terms[term : term + 1]
        asked, found, order = sort_points([as_compact(each) for each in points.terms], rows)
        index = torch.arange(asked[0].inputs.size(1), device=self._noise.device).unsqueeze(-1)
        prior = TiledMatrix(asked, asked).values(Tiles(index, index))[..., 0, 0]
        return from_order(prior - self._explained(asked, rows, found), order)
