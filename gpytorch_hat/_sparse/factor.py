"""The factorised covariance of one series."""

import numpy as np
import torch

from . import graphs
from .jit import Floats, Ints, routine
from .laplacian import Graph, Laplacian
from .terms import Features, Hat, Term, extend, feature_edges
from .weights import WeightPosterior

_QUERIES_PER_PASS = 500_000  # Bounds the memory of a variance, whatever the number of queries.
_LEAST_NOISE = 1e-8  # For a variance with features, relative to the hat; less would cancel.


class SeriesFactor:
    """``C = sum(terms) + features + diag(noise)`` for inputs ``x`` in any order. Vectors are rows.

    With ``S`` the terms and noise, the features enter by Woodbury's identity:
    ``C^-1 = S^-1 - S^-1 U A U^T S^-1``, where ``A`` is the posterior covariance of their weights.
    """

    def __init__(self, x: Floats, terms: list[Term], features: Features, noise: Floats) -> None:
        self._order = None if (x[1:] >= x[:-1]).all() else np.argsort(x)
        self._x, self._noise, self._terms = self._sorted(x), self._sorted(noise), terms
        self._features = features._replace(
            index=self._sorted(features.index.T).T, values=self._sorted(features.values.T).T
        )
        graph = self._covariance_graph()
        self._ends = graph.ends
        self._laplacian = Laplacian(graph, torch.get_num_threads())
        self._weights = WeightPosterior(features.covariance, self._laplacian.gram)
        self.logdet = self._laplacian.logdet + self._weights.logdet

    def _covariance_graph(self) -> Graph:
        # The longest hat shapes the dissection; the other terms' edges are short beside it.
        x, terms, (index, values, covariance) = self._x, self._terms, self._features
        hats = [term for term in terms if isinstance(term, Hat)]
        self._lead = lead = max(hats, default=Hat(np.finfo(float).tiny, 0.0))
        graph, self._noise_edges = graphs.covariance_graph(x, *lead, self._noise)
        self._places: list[Ints | slice] = [slice(None)]
        if terms == [lead] and not len(covariance):
            return graph
        k = np.arange(len(x))
        extras = [term.edges(x) for term in terms if term is not lead]
        extras.append(feature_edges(index, values, k, k + 1, graph.ground))
        sizes = np.cumsum([len(part.ends) for part in (graph, *extras[:-1])])
        graph, place = extend(graph, self._noise_edges, extras, len(covariance))
        self._places, self._noise_edges = list(np.split(place, sizes)), place[self._noise_edges]
        return graph

    def solve(self, rhs: Floats) -> Floats:
        """Return ``C^-1 v`` for each row ``v``."""
        rhs, n = self._sorted(rhs), len(self._x)
        values = np.zeros((len(rhs), self._laplacian.node_count))
        values[:, :n] = rhs
        values[:, 1 : n + 1] -= rhs
        self._laplacian.solve(values, self._weights.apply)
        return self._unsorted(values[:, :n] - values[:, 1 : n + 1])

    def gradients(self, logdet_weight: float, left: Floats, right: Floats) -> list[Floats | float]:
        """Differentiate ``logdet_weight * logdet + sum_k left[k] C right[k]``.

        Returns the derivatives by the noise, by the features' values and covariance, and then
        for each term by ``x`` and its two fields.
        """
        left, right, n = self._sorted(left), self._sorted(right), len(self._x)
        by_weight = np.zeros(len(self._ends))
        if logdet_weight:
            by_weight = self._laplacian.resistances(self._weights.covariance)
            by_weight *= logdet_weight
        index, values, covariance = self._features
        by_values, by_covariance = np.zeros_like(values), np.zeros_like(covariance)
        if len(covariance) and logdet_weight:
            by_covariance = logdet_weight * self._weights.logdet_gradient()
            by_values = -np.diff(by_weight[self._places[-1]].reshape(n, 2, -1), axis=1)[:, 0]

        sums = np.zeros((self._laplacian.node_count, 2))
        for u, v in zip(left, right, strict=True):
            _add_products(self._ends, u, v, sums, by_weight)
            if len(covariance):
                loads = [np.bincount(index.ravel(), (values * w[:, None]).ravel(), len(covariance)) for w in (u, v)]
                by_covariance += np.outer(*loads)
                for w, load in zip((v, u), loads, strict=True):
                    by_values += w[:, None] * np.einsum("cd,d", covariance, load)[index]

        result: list[Floats | float] = [self._unsorted(by_weight[self._noise_edges])]
        result += [self._unsorted(by_values.T).T, by_covariance]
        others = iter(self._places[1:])
        for term in self._terms:
            place = self._places[0] if term is self._lead else next(others)
            by_x, *by_fields = term.pull_back(self._x, by_weight[place])
            result += [self._unsorted(by_x), *by_fields]
        return result

    def variances(self, queries: Floats, index: Ints, values: Floats) -> Floats:
        """Return the posterior variance of the only hat plus the features ``values`` at ``index``."""
        out = np.empty(len(queries))
        passes = -(-len(queries) // _QUERIES_PER_PASS)
        ranked = np.argsort(queries)
        for first in range(passes):
            chosen = ranked[first::passes]
            out[chosen] = self._sweep(queries[chosen], index[chosen], values[chosen])
        return out

    def _sweep(self, queries: Floats, index: Ints, values: Floats) -> Floats:
        (length, scale), weights = self._lead, self._weights.covariance
        at = np.searchsorted(self._x, queries)
        asked = at + np.arange(len(at))
        noise = np.maximum(self._noise / scale, _LEAST_NOISE if len(weights) else 0.0)
        noise = np.insert(noise, at, np.inf)
        graph, chords = graphs.precision_graph(np.insert(self._x, at, queries), length, noise)
        if not len(weights):
            return scale * Laplacian(graph, torch.get_num_threads()).resistances(weights)[chords[asked]]

        # An observation sees `W(exit) - W(entry) + U w`, which borders the precision of `W`.
        k, own = np.arange(len(noise)), self._features
        loads = np.insert(own.values, at, 0.0, axis=0) / noise[:, None]
        extra = feature_edges(np.insert(own.index, at, index, axis=0), loads, 2 * k, 2 * k + 1, graph.ground)
        bordered, place = extend(graph, chords, [extra], len(weights))
        found = Laplacian(bordered, torch.get_num_threads()).resistances(-weights / scale)[place]
        cross = -np.diff(found[len(graph.ends) :].reshape(len(k), 2, -1)[asked], axis=1)[:, 0]
        block = weights[index[:, :, None], index[:, None, :]]
        hat = scale * (found[chords[asked]] + (cross * values).sum(-1))
        return hat + np.einsum("ka,kab,kb->k", values, block, values)

    def _sorted(self, values: np.ndarray) -> np.ndarray:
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
def _add_products(ends: Ints, u: Floats, v: Floats, sums: Floats, out: Floats) -> None:
    """Add the derivative of ``u C v`` by each ordinary edge's weight to ``out``."""
    for k in range(len(u)):
        sums[k + 1, 0], sums[k + 1, 1] = sums[k, 0] + u[k], sums[k, 1] + v[k]
    for e in range(len(ends)):
        i, j = ends[e, 0], ends[e, 1]
        out[e] += (sums[j, 0] - sums[i, 0]) * (sums[j, 1] - sums[i, 1])
