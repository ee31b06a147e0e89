"""Which solver a covariance gets. Every threshold that decides it is here.

All solvers are exact, so these numbers change the time and never the answer.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._errors import require_memory, singular_error
from .._tensors import from_order, sorting, to_order
from .block import BlockFactor
from .block_plan import BlockPlan
from .cholesky import CholeskyFactor
from .covariance import CompactTerm, Covariance, FadingTerm, HatTerm, WienerTerm
from .envelope import as_compact, best_order, envelope, short_groups
from .factor import Factor, Gradients
from .semiseparable import SemiseparableFactor
from .tiled_factor import TiledFactor
from .woodbury import WoodburyFactor

# Up to this many observations a dense factor is about as quick, and needs no compiler.
DENSE_LIMIT = 300
# Up to this many queries a series, a solve for each beats a selected inversion.
FEW_QUERIES = 8
# The points whose covariance comes quicker from one more factorisation than from a solve for each.
BORDER_QUERIES = range(32, 1500)
# The share of the observations beyond which features cost more than a dense factor.
_LARGEST_RANK = 0.5
# The observations in a hat, as a root mean square and at most, up to which a band beats the graph.
_BAND_TYPICAL_WIDTH, _BAND_WIDEST = 36, 1000
# From so many observations, in all and in a hat, one series' band is shared between two threads.
_SPLIT_ROWS, _SPLIT_WIDTH = 300_000, 10
# The graph's pivots lose no digits. The others' do, and must keep this share of the variance.
_LEAST_PIVOT = 1e-5
# The same two widths for other compact terms, up to which a band beats blocks.
_TILED_BAND_TYPICAL_WIDTH, _TILED_BAND_WIDEST = 250, 1000
# In plain torch, the widest hat for which blocks beat the graph and its plan.
_DEVICE_HAT_WIDEST = 160
# The widest support may size every block: up to so many typical ones, or else so many rows.
_EVEN_RATIO, _EVEN_WIDEST = 2.5, 32
# From this typical width on, the CPU is quickest with one block at a time.
_SEQUENCE_WIDTH = 128
# The share of the inputs' span from which a support leaves too few zeros.
_LONGEST_SUPPORT = 0.5
# The noise, as a share of the variance, that lets a prior with repeated inputs be factorised.
_DRAW_NUGGET, _FADING_NUGGET = 1e-11, 1e-9
_BATCH_ENTRIES = 2**18  # Rows, or dense entries, of the candidates that share a factorisation.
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
    solvers = _applicable(covariance, bool(forced)) if covariance else ()
    if forced and forced not in (*solvers, "dense"):
        raise ValueError(f"The {forced} solver cannot take this covariance.")
    rank = covariance.features.rank if covariance and covariance.features else 0
    if not solvers or (rank > _LARGEST_RANK * size and not forced):
        return Choice(("dense",), None)
    return Choice((forced,) if forced else solvers, covariance)


def _applicable(covariance: Covariance, is_forced: bool) -> tuple[str, ...]:
    """List the sparse solvers that can take a covariance, quickest first."""
    terms, is_graph = covariance.terms, _shares_column(covariance)
    if fading := [term for term in terms if isinstance(term, FadingTerm)]:
        return ("semiseparable",) if len(fading) == len(terms) else ()
    if not terms or any(isinstance(term, WienerTerm) for term in terms):
        return ("graph",) if is_graph else ()
    tiled = _tiled_solvers(terms[0])
    if is_forced:
        return (*tiled, "graph") if is_graph else tiled
    if is_graph:
        return (tiled[0], "graph") if _is_lone_hat(covariance) else ("graph",)
    if "band" not in tiled:  # A GPU would wait for the spans, and one block is a dense solver.
        return tiled
    is_short = all(short_groups(as_compact(term), _LONGEST_SUPPORT) for term in terms)
    return tiled if is_short else ()


def _tiled_solvers(term: HatTerm | CompactTerm) -> tuple[str, ...]:
    return ("band", "block") if term.scale.is_cpu else ("block",)


def _shares_column(covariance: Covariance) -> bool:
    """Whether all terms are functions of the same one column."""
    terms = covariance.terms
    if any(isinstance(term, CompactTerm) for term in terms):
        return False
    return all(term.x is terms[0].x or torch.equal(term.x, terms[0].x) for term in terms)


def _is_lone_hat(covariance: Covariance) -> bool:
    return [type(term) for term in covariance.terms] == [HatTerm] and not covariance.features


def factorize(covariance: Covariance, solvers: Sequence[str]) -> Factor:
    """Factorise by the first of ``solvers`` that is quick and accurate here, or else the last."""
    if solvers[0] == "dense":
        return CholeskyFactor(covariance)
    assert covariance.noise is not None
    count, device = covariance.noise.numel(), covariance.noise.device
    size = _BYTES_PER_ROW * count * max(1, len(covariance.terms))
    require_memory(size, device, f"Solving for {count:,} observations", "Fit fewer at a time.")
    return SortedFactor(covariance, partial(_factorize_sorted, solvers=solvers))


def _factorize_sorted(covariance: Covariance, solvers: Sequence[str]) -> Factor:
    if solvers[0] == "semiseparable":
        return SemiseparableFactor(covariance)
    # Importing the band and graph solvers imports Numba, which other problems do without.
    solvers = _without_compiling(covariance, solvers)
    if "band" in solvers and _is_lone_hat(covariance):
        from .band import BandLimits, HatBandFactor
        from .split_band import SplitBandFactor

        limits = BandLimits(_BAND_TYPICAL_WIDTH, _BAND_WIDEST, _LEAST_PIVOT)
        attempt = (
            SplitBandFactor if _is_worth_splitting(covariance.terms[0]) else HatBandFactor
        ).attempt
        if band := attempt(covariance, limits if len(solvers) > 1 else BandLimits()):
            return band
    elif solvers[0] != "graph" and (tiled := _factorize_tiled(covariance, solvers)):
        return WoodburyFactor(covariance, tiled) if covariance.features else tiled
    from .graph import GraphFactor

    return GraphFactor(covariance)


def _is_worth_splitting(hat: HatTerm) -> bool:
    members, n = hat.x.shape
    if members > 1 or n < _SPLIT_ROWS:
        return False
    return bool(n * hat.lengthscale >= _SPLIT_WIDTH * (hat.x[0, -1] - hat.x[0, 0]))


def _without_compiling(covariance: Covariance, solvers: Sequence[str]) -> Sequence[str]:
    """Put blocks in the place of a band, while that is not worth compiling."""
    if solvers[0] != "band" or len(solvers) == 1:
        return solvers
    from .._elimination.compiling import is_due, note_delay
    from . import band_routines

    assert covariance.noise is not None
    if is_due(band_routines.factorize, covariance.noise):
        return solvers
    note_delay(covariance.noise)
    return ("block", "graph") if "graph" in solvers else ("block",)


def _factorize_tiled(covariance: Covariance, solvers: Sequence[str]) -> TiledFactor | None:
    """Factorise all but the features, unless the graph solver may and would do better."""
    covariance = replace(covariance, features=None)
    reach = envelope([as_compact(term) for term in covariance.terms])
    widths = (reach - torch.arange(len(reach), device=reach.device)).double()
    assert covariance.noise is not None
    # No pivot is less than its noise. All three figures come in one wait for a GPU.
    least_pivot = (covariance.noise.amin(1) / covariance.terms[0].scale.flatten()).min()
    figures = torch.stack([widths.max(), widths.square().mean().sqrt(), least_pivot])
    widest, typical, least_pivot = figures.tolist()
    is_narrow = typical <= _TILED_BAND_TYPICAL_WIDTH and widest <= _TILED_BAND_WIDEST
    if "band" in solvers and (is_narrow or len(solvers) == 1):
        from .tiled_band import MaternBandFactor, TiledBandFactor

        first, *others = covariance.terms
        has_formula = isinstance(first, CompactTerm) and first.formula and not others
        kind = MaternBandFactor if has_formula else TiledBandFactor
        return kind(covariance, reach, int(widest))
    if "graph" in solvers and not (widest <= _DEVICE_HAT_WIDEST and least_pivot > _LEAST_PIVOT):
        return None
    even_up_to = _EVEN_WIDEST if reach.is_cpu else _DEVICE_HAT_WIDEST
    is_even = widest <= max(_EVEN_RATIO * typical, even_up_to)
    in_sequence = reach.is_cpu and typical >= _SEQUENCE_WIDTH
    return BlockFactor(covariance, BlockPlan(reach, int(widest) if is_even else None, in_sequence))


def hat_batches(x: Tensor, rows: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Group hats on some ``rows`` of sorted inputs, so that each batch suits one solver."""
    n = x.size(1)
    if is_small(n):
        groups, most = [np.arange(len(rows))], _BATCH_ENTRIES // n**2
    else:
        step, width = 1 + n // 50, _BAND_TYPICAL_WIDTH
        spans = (x[:, width::step] - x[:, :-width:step]).numpy(force=True)
        is_short = lengths < 0.85 * np.median(spans, 1)[rows]
        groups, most = [np.flatnonzero(is_short), np.flatnonzero(~is_short)], _BATCH_ENTRIES // n
    most = max(most, 1)
    return [group[k : k + most] for group in groups for k in range(0, len(group), most)]


def compact_draws(term: CompactTerm, variances: Tensor, count: int) -> Tensor:
    """Draw ``(members, n, count)`` values from a term, given its diagonal. This has no gradient."""
    nugget = _DRAW_NUGGET * variances.amax(-1, keepdim=True).expand_as(variances)
    order = best_order([term])
    covariance = Covariance((replace(term, inputs=to_order(term.inputs, order)),), None, nugget)
    factor = _factorize_tiled(covariance, _without_compiling(covariance, _tiled_solvers(term)))
    assert factor is not None
    if not factor.logdet.isfinite().all():
        raise singular_error()
    return from_order(factor.draw(count), order)


def fading_draws(term: FadingTerm, count: int) -> Tensor:
    """Draw ``(members, n, count)`` values from a term. This has no gradient."""
    order = sorting(term.x)
    term = replace(term, **{field: to_order(getattr(term, field), order) for field in term.BY_ROW})
    nugget = _FADING_NUGGET * term.variances(term.covariance)
    factor = SemiseparableFactor(Covariance((term,), None, nugget))
    if not factor.logdet.isfinite().all():
        raise singular_error()
    return from_order(factor.draw(count), order)


class SortedFactor(Factor):
    """Takes rows in any order and any batch, and gives ``factorize`` one batch of sorted rows."""

    def __init__(self, covariance: Covariance, factorize: Callable[[Covariance], Factor]) -> None:
        assert covariance.noise is not None
        self._batch, self.size = covariance.noise.shape[:-1], covariance.noise.size(-1)
        self._sorted, self._order = self._sort(covariance, _order_of_rows)
        self._inner = factorize(self._sorted)
        self.name, self.logdet = self._inner.name, self._inner.logdet.view(self._batch)
        self.solves_per_inversion = self._inner.solves_per_inversion

    def solve(self, rhs: Tensor) -> Tensor:
        solution = self._inner.solve(to_order(self._flat(rhs), self._order))
        return self._batched(from_order(solution, self._order))

    def gradients(
        self, logdet_weight: Tensor | None, left: Tensor, right: Tensor, needed: Collection[str]
    ) -> Gradients:
        left, right = (to_order(self._flat(each), self._order) for each in (left, right))
        weight = None if logdet_weight is None else self._flat(logdet_weight)
        found = self._inner.gradients(weight, left, right, needed)
        orders = {name: self._order for name in found if self._sorted.is_by_row(name)}
        return {
            name: self._batched(from_order(each, orders.get(name))) for name, each in found.items()
        }

    def inverse_diagonal(self) -> Tensor:
        return self._batched(from_order(self._inner.inverse_diagonal(), self._order))

    @property
    def can_invert_selectively(self) -> bool:
        return self._inner.can_invert_selectively

    def selected_variances(self, points: Covariance, term: int | None) -> Tensor:
        points, order = self._sort(points, _order_of_points)
        return self._batched(from_order(self._inner.selected_variances(points, term), order))

    def selected_covariance(self, points: Covariance) -> Tensor | None:
        points, order = self._sort(points, _order_of_points)
        found = self._inner.selected_covariance(points)
        return (
            None if found is None else self._batched(from_order(from_order(found, order).mT, order))
        )

    @property
    def weight_covariance(self) -> Tensor | None:
        found = self._inner.weight_covariance
        return None if found is None else self._batched(found)

    def _sort(
        self, covariance: Covariance, find_order: Callable[[Covariance], Tensor | None]
    ) -> tuple[Covariance, Tensor | None]:
        """Flatten the batch and sort the rows."""
        tensors = {name: self._flat(tensor) for name, tensor in covariance.tensors().items()}
        order = find_order(covariance.with_tensors(tensors))
        for name in filter(covariance.is_by_row, tensors):
            tensors[name] = to_order(tensors[name], order)
        return covariance.with_tensors(tensors), order

    def _flat(self, tensor: Tensor) -> Tensor:
        return tensor.detach().reshape(self._batch.numel(), *tensor.shape[len(self._batch) :])

    def _batched(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self._batch + tensor.shape[1:])


def _order_of_rows(covariance: Covariance) -> Tensor | None:
    if _shares_column(covariance):
        return _order_of_points(covariance)
    return best_order([as_compact(term) for term in covariance.terms])


def _order_of_points(covariance: Covariance) -> Tensor | None:
    """Sort by the first term's one column, if it has that. Tiled solvers sort for themselves."""
    first = next(iter(covariance.terms), None)
    return sorting(first.x) if isinstance(first, HatTerm | WienerTerm | FadingTerm) else None
