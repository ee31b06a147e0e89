"""The terms of a covariance as edges on the same nodes, the gaps between sorted inputs."""

from typing import NamedTuple, Protocol

import numpy as np

from . import graphs
from .jit import Floats, Ints
from .laplacian import Graph


class Edges(NamedTuple):
    """Edges to add to a graph, each near the observation ``beside``."""

    ends: Ints
    weight: Floats
    beside: Ints


class Term(Protocol):
    """A kernel whose first differences have a graph Laplacian for their covariance."""

    def edges(self, x: Floats) -> Edges:
        """Return the term's edges."""

    def pull_back(self, x: Floats, by_weight: Floats) -> tuple[Floats, float, float]:
        """Turn derivatives by those edges' weights into ones by ``x`` and the two fields."""


class Hat(NamedTuple):
    """A scaled hat; see ``graphs``."""

    length: float
    scale: float

    def edges(self, x: Floats) -> Edges:
        graph, _ = graphs.covariance_graph(x, self.length, self.scale, np.zeros(len(x)))
        return Edges(graph.ends, graph.weight, graph.window[:, 1] - 1)

    def pull_back(self, x: Floats, by_weight: Floats) -> tuple[Floats, float, float]:
        by_x = np.zeros(len(x))
        by_length, by_scale = graphs.pull_back(x, self.length, by_weight, by_x)
        by_x *= self.scale
        return by_x, by_length * self.scale, by_scale


class Wiener(NamedTuple):
    """Brownian motion from an origin. Each step is shared by the observations beyond it."""

    origin: float
    scale: float

    def edges(self, x: Floats) -> Edges:
        k, before = np.arange(len(x), dtype=np.int32), x < self.origin
        ends = np.column_stack([np.where(before, 0, k), np.where(before, k + 1, len(x))])
        return Edges(ends, self.scale * self._steps(x), k)

    def pull_back(self, x: Floats, by_weight: Floats) -> tuple[Floats, float, float]:
        # The stretches between the inputs and the origin, in order, are the edges.
        by_point = -self.scale * np.diff(by_weight, prepend=0, append=0)
        at = np.searchsorted(x, self.origin)
        return np.delete(by_point, at), by_point[at], (by_weight * self._steps(x)).sum()

    def _steps(self, x: Floats) -> Floats:
        return np.diff(np.insert(x, np.searchsorted(x, self.origin), self.origin))


class Features(NamedTuple):
    """The term ``U covariance U^T``, where ``U[k, index[k]] = values[k]``."""

    index: Ints
    values: Floats
    covariance: Floats


def feature_edges(index: Ints, values: Floats, first: Ints, second: Ints, ground: int) -> Edges:
    """Return edges to the border: row ``k`` of ``U`` at node ``first[k]``, negated at ``second[k]``."""
    rows, width = index.shape
    ends = np.empty((rows, 2, width, 2), np.int32)
    ends[:, 0, :, 0], ends[:, 1, :, 0] = first[:, None], second[:, None]
    ends[..., 1] = ground + 1 + index[:, None]
    weight = np.stack([values, -values], 1).ravel()
    return Edges(ends.reshape(-1, 2), weight, np.arange(rows).repeat(2 * width))


def extend(graph: Graph, anchors: Ints, extras: list[Edges], border: int) -> tuple[Graph, Ints]:
    """Add edges to a graph, each just after the edge ``anchors[beside]``.

    Also returns the new place of every edge: the graph's own, then each of ``extras`` in turn.
    """
    keys = np.concatenate([np.arange(len(graph.ends)), *(anchors[part.beside] for part in extras)])
    order = np.argsort(keys, kind="stable")
    place = np.empty_like(order)
    place[order] = np.arange(len(order))
    ends = np.concatenate([graph.ends, *(part.ends for part in extras)], dtype=np.int32)
    weight = np.concatenate([graph.weight, *(part.weight for part in extras)])
    window = graph.window.take(keys[order], 0)
    return Graph(graph.ground, ends.take(order, 0), weight[order], window, border), place
