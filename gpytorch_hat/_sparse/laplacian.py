"""A multifrontal Cholesky factorisation of a grounded graph Laplacian."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np

from . import sweeps
from .dissection import dissect
from .fronts import find_fronts
from .jit import Floats, Ints
from .simd import LANES

_EDGES_PER_THREAD = 12_000  # With fewer, starting a thread costs more than it saves.


class Graph(NamedTuple):
    """A weighted graph whose edges lie along a helix; see ``dissection``."""

    node_count: int
    ends: Ints
    weight: Floats
    window: Ints


class Laplacian:
    """The factorised Laplacian ``M`` of a graph, less its last node's row and column.

    The results do not depend on ``threads``, to the last bit.
    """

    def __init__(self, graph: Graph, threads: int) -> None:
        self._tree = dissect(graph.window)
        self._fronts = fronts = find_fronts(self._tree, graph.ends, graph.node_count)
        self._threads = max(1, min(threads, len(graph.ends) // _EDGES_PER_THREAD))
        self._waves, self._forks = _schedule(self._tree.second, self._threads)
        self._ld = (fronts.size + LANES - 1) & -LANES

        pivots = fronts.size - fronts.kept
        lengths = pivots * self._ld
        self._pivots = sweeps.Pivots(
            factor=_aligned(lengths.sum()),
            factor_start=lengths.cumsum() - lengths,
            scale=np.empty(graph.node_count - 1),
            scale_start=pivots.cumsum() - pivots,
        )
        self._sweep(sweeps.factorize, self._ld**2, graph.weight, upward=True)

    @cached_property
    def logdet(self) -> float:
        """``log det M``; not finite if the edges of positive weight leave the graph in parts."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return -2.0 * float(np.log(self._pivots.scale).sum())

    def whiten(self, values: Floats) -> None:
        """Overwrite each row ``z`` (one entry a node) with ``L^-1 z``, where ``M = L L^T``."""
        self._sweep(sweeps.substitute_up, self._ld * len(values), values, upward=True)
        values[:, -1] = 0.0

    def potentials(self, values: Floats) -> None:
        """Overwrite each whitened row ``L^-1 z`` with ``M^-1 z``."""
        self._sweep(sweeps.substitute_down, self._ld, values, upward=False)

    def resistances(self) -> Floats:
        """Return the effective resistance across each edge, ``d logdet / d weight``."""
        out = np.empty(len(self._tree.edges))
        self._sweep(sweeps.resistances, self._ld**2, out, upward=False)
        return out

    def _sweep(self, sweep: Callable[..., None], lengths: Ints, data: Floats, upward: bool) -> None:
        need, at = np.empty((2, len(lengths)), np.int64)
        work = _aligned(sweeps.stack_layout(self._tree.second, self._forks, lengths, need, at))

        def run(span: tuple[int, int]) -> None:
            sweep(*span, self._tree, self._fronts, self._pivots, work, at, data)

        if self._threads == 1:
            return run((0, len(lengths)))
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
