"""The factorised covariance of one series."""

from collections.abc import Sequence

import numpy as np
import torch

from . import graphs
from .jit import Floats, Ints, routine
from .laplacian import Graph, Laplacian
from .terms import Features, Term, extend, split_lead
from .variance import can_sweep, posterior_variances
from .weights import WeightPosterior

_QUERIES_PER_PASS = 500_000  # Bounds the memory of a variance, whatever the number of queries.


class SeriesFactor:
    """``C = sum(terms) + features + diag(noise)`` for inputs ``x`` in any order. Vectors are rows.

    With ``S`` the terms and noise, the features enter by Woodbury's identity:
    ``C^-1 = S^-1 - S^-1 U A U^T S^-1``, where ``A`` is the posterior covariance of their weights.
    """

    def __init__(self, x: Floats, terms: list[Term], features: Features, noise: Floats) -> None:
        self._order = None if (x[1:] >= x[:-1]).all() else np.argsort(x)
        self._x, self._noise, self._terms = self._sorted(x), self._sorted(noise), terms
        columns, values = (self._sorted(rows.T).T for rows in features[:2])
        self._features = Features(columns, values, features.covariance)
        graph = self._covariance_graph()
        self._ends = graph.ends
        self._laplacian = Laplacian(graph, torch.get_num_threads())
        self._weights = WeightPosterior(features.covariance, self._laplacian.gram)
        self.logdet = self._laplacian.logdet + self._weights.logdet

    def _covariance_graph(self) -> Graph:
        x, features = self._x, self._features
        self._lead, others = split_lead(self._terms)
        graph, self._noise_edges = graphs.covariance_graph(x, *self._lead, self._noise)
        self._places: Sequence[Ints | slice] = [slice(None)]
        if not others and not len(features.covariance):
            return graph
        extras = [term.covariance(x) for term in others]
        extras.append(features.edges(graph.ends[self._noise_edges], graph.ground))
        thickness = 1 + sum(term.thickness(x) for term in others)
        graph = graph._replace(border=len(features.covariance), thickness=thickness)
        graph, places = extend(graph, self._noise_edges, extras)
        self._places, self._noise_edges = places, places[0][self._noise_edges]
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
        left, right = self._sorted(left), self._sorted(right)
        by_weight = np.zeros(len(self._ends))
        if logdet_weight:
            by_weight = self._laplacian.resistances(self._weights.covariance)
            by_weight *= logdet_weight
        index, values, covariance = self._features
        by_values, by_covariance = np.zeros_like(values), np.zeros_like(covariance)
        if len(covariance) and logdet_weight:
            by_covariance = logdet_weight * self._weights.logdet_gradient()
            by_values = self._features.by_values(by_weight[self._places[-1]])

        sums = np.zeros((self._laplacian.node_count, 2))
        for u, v in zip(left, right, strict=True):
            _add_products(self._ends, u, v, sums, by_weight)
            if len(covariance):
                loads = [
                    np.bincount(index.ravel(), (values * w[:, None]).ravel(), len(covariance))
                    for w in (u, v)
                ]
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

    def can_sweep(self) -> bool:
        """Whether ``variances`` is accurate; a sum with next to no noise needs solves."""
        return can_sweep(
            self._x, self._terms, len(self._features.covariance) > 0, self._noise.min()
        )

    def variances(self, queries: Floats, columns: Ints, values: Floats, term: int | None) -> Floats:
        """Return posterior variances: of the sum, given the queries' features, or of one term."""
        own, only = self._features, None if term is None else self._terms[term]
        wider = (0, 0), (0, columns.shape[1] - own.columns.shape[1])  # Queries may lie off knots.
        out, ranked = np.empty(len(queries)), np.argsort(queries)
        passes = -(-len(queries) // _QUERIES_PER_PASS)
        for first in range(passes):
            chosen = ranked[first::passes]
            at = np.searchsorted(self._x, queries[chosen])
            features = Features(
                np.insert(np.pad(own.columns, wider, "edge"), at, columns[chosen], axis=0),
                np.insert(np.pad(own.values, wider), at, values[chosen], axis=0),
                self._weights.covariance,
            )
            x, noise = np.insert(self._x, at, queries[chosen]), np.insert(self._noise, at, np.inf)
            asked = at + np.arange(len(at))
            out[chosen] = posterior_variances(x, self._terms, features, noise, asked, only)
        return out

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
