"""The terms of a covariance as parts of one graph, for sorted inputs ``x``."""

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
    """A process made of the increments of one Brownian motion ``W``."""

    @property
    def scale(self) -> float:
        """The outputscale."""

    def covariance(self, x: Floats) -> Edges:
        """Return the edges whose Laplacian is the covariance of the first differences."""

    def pull_back(self, x: Floats, by_weight: Floats) -> tuple[Floats, float, float]:
        """Turn derivatives by those edges' weights into ones by ``x`` and the two fields."""

    def precision(self, x: Floats, trust: Floats, unit: float) -> tuple[Edges, Ints]:
        """Return the edges of ``W``'s posterior precision in ``unit``, and which are chords."""

    def thickness(self, x: Floats) -> float:
        """Return how many nodes a cut through the term's graph severs, roughly."""

    def step_variance(self, x: Floats) -> float:
        """Return the variance that ``W`` gains from one observation to the next, roughly."""


class Hat(NamedTuple):
    """A scaled hat; see ``graphs``."""

    length: float
    scale: float

    def covariance(self, x: Floats) -> Edges:
        return _edges(graphs.covariance_graph(x, self.length, self.scale, np.zeros(len(x)))[0])

    def pull_back(self, x: Floats, by_weight: Floats) -> tuple[Floats, float, float]:
        by_x = np.zeros(len(x))
        by_length, by_scale = graphs.pull_back(x, self.length, by_weight, by_x)
        by_x *= self.scale
        return by_x, by_length * self.scale, by_scale

    def precision(self, x: Floats, trust: Floats, unit: float) -> tuple[Edges, Ints]:
        graph, chords = graphs.precision_graph(x, self.length, self.scale / unit, trust)
        return _edges(graph), chords

    def thickness(self, x: Floats) -> float:
        sample = np.arange(0, len(x), 1 + len(x) // 1000)
        return float(np.mean(np.searchsorted(x, x[sample] + self.length) - sample))

    def step_variance(self, x: Floats) -> float:
        return self.scale / max(self.thickness(x), 1)


class Wiener(NamedTuple):
    """Brownian motion from an origin. Each step is shared by the observations beyond it."""

    origin: float
    scale: float

    def covariance(self, x: Floats) -> Edges:
        k, before = np.arange(len(x)), x < self.origin
        ends = np.column_stack([np.where(before, 0, k), np.where(before, k + 1, len(x))])
        return Edges(ends, self.scale * self._steps(x), k)

    def pull_back(self, x: Floats, by_weight: Floats) -> tuple[Floats, float, float]:
        by_point = -self.scale * np.diff(by_weight, prepend=0, append=0)
        at = np.searchsorted(x, self.origin)
        return np.delete(by_point, at), by_point[at], (by_weight * self._steps(x)).sum()

    def precision(self, x: Floats, trust: Floats, unit: float) -> tuple[Edges, Ints]:
        k, at = np.arange(len(x)), np.searchsorted(x, self.origin)
        chords = np.column_stack([np.full_like(k, at), k + (k >= at)])
        steps = 1 / np.maximum(self.scale / unit * self._steps(x), 1 / graphs.SHORT_CIRCUIT)
        ends = np.concatenate([chords, np.column_stack([k, k + 1])])
        return Edges(ends, np.concatenate([trust, steps]), np.tile(k, 2)), k

    def thickness(self, x: Floats) -> float:
        return 0.0

    def step_variance(self, x: Floats) -> float:
        return self.scale * (x[-1] - x[0]) / len(x)

    def _steps(self, x: Floats) -> Floats:
        """Return the stretches between the inputs and the origin, in order."""
        return np.diff(np.insert(x, np.searchsorted(x, self.origin), self.origin))


class Features(NamedTuple):
    """The term ``U covariance U^T``, where ``U[k, columns[k]] = values[k]``."""

    columns: Ints
    values: Floats
    covariance: Floats

    def edges(self, pairs: Ints, ground: int) -> Edges:
        """Return border edges: row ``k`` at node ``pairs[k, 0]``, negated at ``pairs[k, 1]``."""
        rows, width = self.columns.shape
        ends = np.empty((rows, 2, width, 2), np.int32)
        ends[..., 0], ends[..., 1] = pairs[..., None], ground + 1 + self.columns[:, None]
        weight = np.stack([self.values, -self.values], 1).ravel()
        return Edges(ends.reshape(-1, 2), weight, np.arange(rows).repeat(2 * width))

    def by_values(self, by_weight: Floats) -> Floats:
        """Turn derivatives by those edges' weights into ones by ``values``."""
        by_weight = by_weight.reshape(len(self.values), 2, -1)
        return by_weight[:, 0] - by_weight[:, 1]


def split_lead(terms: list[Term]) -> tuple[Hat, list[Term]]:
    """Set apart the longest hat, which shapes the dissection; failing that, a hat of nothing."""
    hats = [term for term in terms if isinstance(term, Hat)]
    lead = max(hats, default=Hat(float(np.finfo(float).tiny), 0.0))
    return lead, [term for term in terms if term is not lead]


def extend(graph: Graph, anchors: Ints, extras: list[Edges]) -> tuple[Graph, list[Ints]]:
    """Add edges to a graph, each just after the edge ``anchors[beside]``.

    Also returns the new places of the graph's own edges, and of each of ``extras``.
    """
    keys = np.concatenate([np.arange(len(graph.ends)), *(anchors[part.beside] for part in extras)])
    order = np.argsort(keys, kind="stable")
    place = np.empty_like(order)
    place[order] = np.arange(len(order))
    parts: list[Graph | Edges] = [graph, *extras]
    extended = graph._replace(
        ends=np.concatenate([part.ends for part in parts], dtype=np.int32).take(order, 0),
        weight=np.concatenate([part.weight for part in parts])[order],
        window=graph.window.take(keys[order], 0),
    )
    return extended, np.split(place, np.cumsum([len(part.ends) for part in parts[:-1]]))


def _edges(graph: Graph) -> Edges:
    return Edges(graph.ends, graph.weight, graph.window[:, 1] - 1)
