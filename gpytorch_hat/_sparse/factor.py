"""The factorised covariance of one series."""

import numpy as np

from . import graphs
from .jit import Floats, Ints, routine
from .laplacian import Laplacian

_QUERIES_PER_PASS = 500_000  # Bounds the memory of a variance, whatever the number of queries.


class SeriesFactor:
    """``C = scale K + diag(noise)`` for inputs ``x`` in any order. Vectors are rows."""

    def __init__(self, x: Floats, length: float, scale: float, noise: Floats, threads: int) -> None:
        self._order = None if (x[1:] >= x[:-1]).all() else np.argsort(x)
        self._x, self._noise = self._sorted(x), self._sorted(noise)
        self._length, self._scale, self._threads = length, scale, threads
        graph, self._noise_edges = graphs.covariance_graph(self._x, length, scale, self._noise)
        self._ends = graph.ends
        self._laplacian = Laplacian(graph, threads)
        self.logdet = self._laplacian.logdet

    def solve(self, rhs: Floats) -> Floats:
        """Return ``C^-1 v`` for each row ``v``."""
        rhs = self._sorted(rhs)
        values = np.zeros((len(rhs), len(self._x) + 1))
        values[:, :-1] = rhs
        values[:, 1:] -= rhs
        self._laplacian.whiten(values)
        self._laplacian.potentials(values)
        return self._unsorted(values[:, :-1] - values[:, 1:])

    def gradients(
        self, logdet_weight: float, left: Floats, right: Floats
    ) -> tuple[Floats, float, float, Floats]:
        """Differentiate ``logdet_weight * logdet + sum_k left[k] C right[k]``.

        Returns the derivatives by ``x``, ``length``, ``scale`` and ``noise``.
        """
        if logdet_weight:
            by_weight = self._laplacian.resistances()
        else:
            by_weight = np.zeros(len(self._ends))
        sums = np.zeros((len(self._x) + 1, 2))
        for k, (u, v) in enumerate(zip(self._sorted(left), self._sorted(right), strict=True)):
            _add_products(self._ends, u, v, sums, 1.0 if k else logdet_weight, by_weight)
        by_x = np.zeros(len(self._x))
        by_length, by_scale = graphs.pull_back(self._x, self._length, by_weight, by_x)
        by_noise = self._unsorted(by_weight[self._noise_edges])
        return self._unsorted(by_x) * self._scale, by_length * self._scale, by_scale, by_noise

    def variances(self, queries: Floats) -> Floats:
        """Return the posterior variance at each query."""
        out = np.empty(len(queries))
        passes = -(-len(queries) // _QUERIES_PER_PASS)
        ranked = np.argsort(queries)
        for first in range(passes):
            chosen = ranked[first::passes]
            at = np.searchsorted(self._x, queries[chosen])
            x = np.insert(self._x, at, queries[chosen])
            noise = np.insert(self._noise / self._scale, at, np.inf)
            graph, chords = graphs.precision_graph(x, self._length, noise)
            resistances = Laplacian(graph, self._threads).resistances()
            out[chosen] = self._scale * resistances[chords[at + np.arange(len(at))]]
        return out

    def _sorted(self, values: Floats) -> Floats:
        if self._order is None:
            return np.ascontiguousarray(values)
        return values.take(self._order, axis=-1)

    def _unsorted(self, values: Floats) -> Floats:
        if self._order is None:
            return values
        out = np.empty_like(values)
        out[..., self._order] = values
        return out


@routine
def _add_products(ends: Ints, u: Floats, v: Floats, sums: Floats, keep: float, out: Floats) -> None:
    """Scale ``out`` by ``keep`` and add the derivative of ``u C v`` by each edge's weight."""
    for k in range(len(u)):
        sums[k + 1, 0], sums[k + 1, 1] = sums[k, 0] + u[k], sums[k, 1] + v[k]
    for e in range(len(ends)):
        i, j = ends[e, 0], ends[e, 1]
        out[e] = keep * out[e] + (sums[j, 0] - sums[i, 0]) * (sums[j, 1] - sums[i, 1])
