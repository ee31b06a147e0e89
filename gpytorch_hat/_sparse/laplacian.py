"""A multifrontal Cholesky factorisation of a grounded graph Laplacian."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._errors import require_memory
from . import sweeps
from .dissection import dissect
from .fronts import find_fronts
from .jit import Floats, Ints
from .simd import LANES

_EDGES_PER_THREAD = 12_000  # With fewer, starting a thread costs more than it saves.


class Graph(NamedTuple):
    """A weighted graph whose edges lie along a helix; see ``dissection``.

    Nodes before ``ground`` are the rows of ``M``. The ``border`` nodes after it are passive:
    the weight between node ``k`` and the ``c``-th of them is an entry ``Z[k, c]`` of a matrix
    whose columns sum to zero, the ground's row included.
    """

    ground: int
    ends: Ints
    weight: Floats
    window: Ints
    border: int = 0
    thickness: float = 1.0


class Laplacian:
    """The factorised Laplacian ``M`` of a graph, less the ground's row and column.

    ``gram`` is ``Z^T M^-1 Z``. No result depends on ``threads``, to the last bit.
    """

    def __init__(self, graph: Graph, threads: int) -> None:
        self._ground, self.node_count = graph.ground, graph.ground + 1 + graph.border
        self._tree = dissect(graph.window, graph.thickness)
        self._fronts = fronts = find_fronts(self._tree, graph.ends, graph.ground, self.node_count)
        self._threads = max(1, min(threads, len(graph.ends) // _EDGES_PER_THREAD))
        self._waves, self._forks = _schedule(self._tree.second, self._threads)
        self._ld = (fronts.size + LANES - 1) & -LANES

        pivots = fronts.size - fronts.kept
        lengths = pivots * self._ld
        require_memory(
            8 * (int(lengths.sum()) + 6 * int(self._ld.max()) ** 2),
            "The sparse factorisation",
            "Its size grows with the second-longest lengthscale of a sum, and with the rank of "
            "any features.",
        )
        self._pivots = sweeps.Pivots(
            factor=_aligned(lengths.sum()),
            factor_start=lengths.cumsum() - lengths,
            scale=np.empty(graph.ground),
            scale_start=pivots.cumsum() - pivots,
        )
        work, at = self._workspace(self._ld**2)
        self._sweep(sweeps.factorize, work, at, graph.weight, upward=True)

        self._columns = fronts.nodes[fronts.start[0] :][: fronts.passive[0]] - graph.ground - 1
        lower = np.tril(self._root(work))
        self.gram = np.zeros((graph.border, graph.border))
        self.gram[np.ix_(self._columns, self._columns)] = lower + np.tril(lower, -1).T

    @cached_property
    def logdet(self) -> float:
        """``log det M``; not finite if the edges of positive weight leave the graph in parts."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return -2.0 * float(np.log(self._pivots.scale).sum())

    def solve(self, values: Floats, shrink: Callable[[Floats], Floats]) -> None:
        """Overwrite each row ``z``, one entry a node, with ``(M^-1 - M^-1 Z A Z^T M^-1) z``.

        ``shrink`` multiplies rows by ``A``. The entries of passive nodes must start at zero.
        """
        up, down = self._workspace(self._ld * len(values)), self._workspace(self._ld)
        self._sweep(sweeps.substitute_up, *up, values, upward=True)
        values[:, self._ground] = 0.0
        border = values[:, self._ground + 1 :]
        if border.size:
            border[:] = -shrink(border)
        self._sweep(sweeps.substitute_down, *down, values, upward=False)

    def resistances(self, a: Floats) -> Floats:
        """Return a number for each edge, under the inverse that ``solve`` applies for ``A = a``.

        That is the effective resistance across an ordinary edge, and the entry of
        ``2 M^-1 Z A`` for an edge to a passive node. Both are derivatives by the edge's weight.
        """
        out = np.empty(len(self._tree.edges))
        work, at = self._workspace(self._ld**2)
        work[: self._ld[0] ** 2] = 0.0
        self._root(work)[:] = 2 * a[np.ix_(self._columns, self._columns)]
        self._sweep(sweeps.resistances, work, at, out, upward=False)
        return out

    def _root(self, work: Floats) -> Floats:
        """Return the block of the root's front that joins its passive nodes."""
        count = self._fronts.passive[0]
        return work[: count * self._ld[0]].reshape(count, self._ld[0])[:, :count]

    def _workspace(self, lengths: Ints) -> tuple[Floats, Ints]:
        need, at = np.empty((2, len(lengths)), np.int64)
        return _aligned(sweeps.stack_layout(self._tree.second, self._forks, lengths, need, at)), at

    def _sweep(
        self, sweep: Callable[..., None], work: Floats, at: Ints, data: Floats, upward: bool
    ) -> None:
        def run(span: tuple[int, int]) -> None:
            sweep(*span, self._tree, self._fronts, self._pivots, work, at, data)

        if self._threads == 1:
            return run((0, len(at)))
        with ThreadPoolExecutor(self._threads) as pool:
            for wave in reversed(self._waves) if upward else self._waves:
                list(pool.map(run, wave))


def _schedule(second: Ints, threads: int) -> tuple[list[list[tuple[int, int]]], Ints]:
    """Split the tree into waves of independent ranges of fronts, from the root down.

    Also marks the forks: the fronts whose two subtrees may run at the same time.
    """
    forks = np.zeros(len(second), np.int8)
    largest = 1.15 * len(second) / threads
    waves, subtrees, level = [], [], [(0, len(second))]
    while level:
        subtrees += [span for span in level if span[1] - span[0] <= largest]
        level = [span for span in level if span[1] - span[0] > largest]
        waves.append([(first, first + 1) for first, _ in level])
        forks[[first for first, _ in level]] = 1
        middles = [int(second[first]) for first, _ in level]
        level = [
            child
            for (first, stop), middle in zip(level, middles, strict=True)
            for child in ((first + 1, middle), (middle, stop))
        ]
    return [*waves, sorted(subtrees, key=lambda span: span[0] - span[1])], forks


def _aligned(length: int) -> Floats:
    """Allocate an array that starts on a cache line."""
    raw = np.empty(length + LANES)
    return raw[-(raw.ctypes.data // raw.itemsize) % LANES :][:length]
