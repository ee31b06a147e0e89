"""Which solver a covariance gets. Every threshold that decides it is here.

All solvers are exact, so these numbers change the time and never the answer.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import require_memory, singular_error
from .._tensors import from_order, sorting, to_order
from .cholesky import CholeskyFactor
from .covariance import Covariance, HatTerm
from .factor import Factor, Gradients

# Up to this many observations a dense factor is about as quick, and needs no compiler.
DENSE_LIMIT = 300
# Up to this many queries a series, a solve for each beats a selected inversion.
FEW_QUERIES = 8
# The share of the observations beyond which features cost more than a dense factor.
_LARGEST_RANK = 0.5
# The observations in a hat, as a root mean square and at most, up to which a band beats the graph.
_BAND_TYPICAL_WIDTH, _BAND_WIDEST = 36, 500
# The graph's pivots lose no digits. The band's do, and must keep this share of the variance.
_LEAST_PIVOT = 1e-5
_BYTES_PER_ROW = 160  # For each term, before a solver knows the size of its factor.


class Choice(NamedTuple):
    """Solvers to try in turn, and the description that they take; None for the dense one."""

    solvers: tuple[str, ...]
    covariance: Covariance | None


def is_small(size: int) -> bool:
    """Whether a matrix of so many rows is always solved densely."""
    return size <= DENSE_LIMIT


def choose_solver(
    size: int, describe: Callable[[], Covariance | None], forced: str | None = None
) -> Choice:
    """Choose for a matrix of ``size`` rows, or take the ``forced`` solver if it applies.

    Raises:
        ValueError: If the forced solver cannot take this matrix.
    """
    covariance = None if forced == "dense" or (is_small(size) and not forced) else describe()
    solvers = _applicable(covariance) if covariance else ()
    if forced and forced not in (*solvers, "dense"):
        raise ValueError(f"The {forced} solver cannot take this covariance.")
    rank = covariance.features.rank if covariance and covariance.features else 0
    if not solvers or (rank > _LARGEST_RANK * size and not forced):
        return Choice(("dense",), None)
    return Choice((forced,) if forced else solvers, covariance)


def _applicable(covariance: Covariance) -> tuple[str, ...]:
    """List the sparse solvers that can take a covariance, quickest first."""
    terms = covariance.terms
    if not all(term.x is terms[0].x or torch.equal(term.x, terms[0].x) for term in terms):
        return ()
    is_lone_hat = [type(term) for term in terms] == [HatTerm] and not covariance.features
    return ("band", "graph") if is_lone_hat and terms[0].x.is_cpu else ("graph",)


def factorize(covariance: Covariance, solvers: Sequence[str]) -> Factor:
    """Factorise by the first of ``solvers`` that is quick and accurate here, or else the last."""
    if solvers[0] == "dense":
        return CholeskyFactor(covariance)
    assert covariance.noise is not None
    count, device = covariance.noise.numel(), covariance.noise.device
    size = _BYTES_PER_ROW * count * max(1, len(covariance.terms))
    require_memory(size, device, f"Solving for {count:,} observations", "Fit fewer at a time.")
    factor = SortedFactor(covariance, partial(_factorize_sorted, solvers=solvers))
    if not factor.logdet.isfinite().all():
        raise singular_error()
    return factor


def _factorize_sorted(covariance: Covariance, solvers: Sequence[str]) -> Factor:
    # Importing these imports Numba, which small problems do without.
    from .band import BandFactor, BandLimits
    from .graph import GraphFactor

    if "band" in solvers:
        limits = BandLimits(_BAND_TYPICAL_WIDTH, _BAND_WIDEST, _LEAST_PIVOT)
        factor = BandFactor.attempt(covariance, limits if len(solvers) > 1 else BandLimits())
        if factor:
            return factor
    return GraphFactor(covariance)


class SortedFactor(Factor):
    """Takes rows in any order and any batch, and gives ``factorize`` one batch of sorted rows."""

    def __init__(self, covariance: Covariance, factorize: Callable[[Covariance], Factor]) -> None:
        assert covariance.noise is not None
        self._batch, self.size = covariance.noise.shape[:-1], covariance.noise.size(-1)
        self._sorted, self._order = self._sort(covariance)
        self._inner = factorize(self._sorted)
        self.name, self.logdet = self._inner.name, self._inner.logdet.view(self._batch)

    def solve(self, rhs: Tensor) -> Tensor:
        solution = self._inner.solve(to_order(self._flat(rhs), self._order))
        return self._batched(from_order(solution, self._order))

    def gradients(
        self, logdet_weight: Tensor, left: Tensor, right: Tensor, needed: Collection[str]
    ) -> Gradients:
        left, right = (to_order(self._flat(each), self._order) for each in (left, right))
        found = self._inner.gradients(self._flat(logdet_weight), left, right, needed)
        orders = {name: self._order for name in found if self._sorted.is_by_row(name)}
        return {
            name: self._batched(from_order(each, orders.get(name))) for name, each in found.items()
        }

    @property
    def can_invert_selectively(self) -> bool:
        return self._inner.can_invert_selectively

    def selected_variances(self, points: Covariance, term: int | None) -> Tensor:
        points, order = self._sort(points)
        return self._batched(from_order(self._inner.selected_variances(points, term), order))

    def _sort(self, covariance: Covariance) -> tuple[Covariance, Tensor | None]:
        """Flatten the batch and sort the rows. Features alone may stay in any order."""
        order = sorting(self._flat(covariance.terms[0].x)) if covariance.terms else None
        tensors = {
            name: to_order(self._flat(tensor), order if covariance.is_by_row(name) else None)
            for name, tensor in covariance.tensors().items()
        }
        return covariance.with_tensors(tensors), order

    def _flat(self, tensor: Tensor) -> Tensor:
        return tensor.detach().reshape(self._batch.numel(), *tensor.shape[len(self._batch) :])

    def _batched(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self._batch + tensor.shape[1:])
