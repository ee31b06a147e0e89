"""The two planar graphs of a hat process, for sorted inputs ``x``.

The process is a window on Brownian motion: ``f(x) = (W(x + l) - W(x)) / sqrt(l)``.
Sweeping along the axis, observation ``k`` enters the window at ``x[k]`` and leaves it at
``x[k] + l``. Between two events lies a segment that observations ``i`` to ``j - 1`` share.
Lengths come from differences of inputs, since ``x + l`` would round.
"""

import numpy as np

from .jit import Floats, Ints, routine, subroutine
from .laplacian import Graph

# Stands for an infinite conductance; the elimination never subtracts, so it does no harm.
SHORT_CIRCUIT = 1e100


def covariance_graph(x: Floats, length: float, scale: float, noise: Floats) -> tuple[Graph, Ints]:
    """Return the graph of ``B (scale K + diag(noise)) B^T``, and its noise edges.

    ``B`` takes first differences. Node ``k`` is the gap before observation ``k``. A segment
    is an edge ``(i, j)`` that weighs ``scale`` times its share of ``length``, and observation
    ``k`` is an edge ``(k, k + 1)`` that weighs ``noise[k]``.
    """
    ends, weight, window, observed = _allocate(len(x))
    count = _fill_covariance(x, length, scale, noise, ends, weight, window, observed)
    return Graph(len(x), ends[:count], weight[:count], window[:count]), observed


def precision_graph(x: Floats, length: float, scale: float, trust: Floats) -> tuple[Graph, Ints]:
    """Return the graph whose Laplacian is the posterior precision of ``W``, and its chords.

    It is the planar dual of the covariance graph. Observation ``k`` enters at node ``2 k`` and
    leaves at ``2 k + 1``; segments join consecutive events, and each observation is a chord
    whose conductance ``trust[k]`` is one over its noise. The resistance across a chord is the
    posterior variance of ``f`` there, so a point without trust is a query.
    """
    ends, weight, window, chords = _allocate(len(x))
    _fill_precision(x, length, scale, trust, ends, weight, window, chords)
    return Graph(2 * len(x) - 1, ends, weight, window), chords


def _allocate(n: int) -> tuple[Ints, Floats, Ints, Ints]:
    pairs = (3 * n - 1, 2)
    weight = np.empty(3 * n - 1)
    return np.empty(pairs, np.int32), weight, np.empty(pairs, np.int32), np.empty(n, np.int32)


@subroutine
def _enters(x: Floats, length: float, i: int, j: int) -> bool:
    """Whether ``j`` enters before ``i`` leaves. At a tie the exit comes first."""
    return j < len(x) and x[j] - x[i] < length


@subroutine
def _event(x: Floats, length: float, i: int, j: int) -> tuple[int, int]:
    """Return the next event's observation, and 1 if it leaves or 0 if it enters."""
    return (j, 0) if _enters(x, length, i, j) else (i, 1)


@subroutine
def _share(x: Floats, length: float, a: int, a_leaves: int, b: int, b_leaves: int) -> float:
    """Return the distance from one event to the next, in lengthscales; at most one."""
    return min(max((x[b] - x[a]) + (b_leaves - a_leaves) * length, 0.0) / length, 1.0)


@routine
def _fill_covariance(
    x: Floats,
    length: float,
    scale: float,
    noise: Floats,
    ends: Ints,
    weight: Floats,
    window: Ints,
    observed: Ints,
) -> int:
    i = j = e = a = a_leaves = 0
    for _ in range(2 * len(x) - 1):
        i, j = i + a_leaves, j + 1 - a_leaves
        if not a_leaves:
            ends[e, 0], ends[e, 1], window[e, 0], window[e, 1] = a, a + 1, i, j
            weight[e], observed[a] = noise[a], e
            e += 1
        b, b_leaves = _event(x, length, i, j)
        if i < j:
            ends[e, 0], ends[e, 1], window[e, 0], window[e, 1] = i, j, i, j
            weight[e] = scale * _share(x, length, a, a_leaves, b, b_leaves)
            e += 1
        a, a_leaves = b, b_leaves
    return e


@routine
def pull_back(x: Floats, length: float, by_weight: Floats, by_x: Floats) -> tuple[float, float]:
    """Turn derivatives by the covariance graph's weights into ones by the kernel's arguments.

    Adds those by ``x`` to ``by_x``, and returns those by ``length`` (at a kink, from the left)
    and by ``scale``. All but the last are still to be multiplied by ``scale``.
    """
    i = j = e = a = a_leaves = 0
    by_length = by_scale = 0.0
    for _ in range(2 * len(x) - 1):
        e += 1 - a_leaves
        i, j = i + a_leaves, j + 1 - a_leaves
        b, b_leaves = _event(x, length, i, j)
        if i < j:
            slope = by_weight[e] / length
            by_length -= slope * (x[b] - x[a]) / length
            by_scale += by_weight[e] * _share(x, length, a, a_leaves, b, b_leaves)
            by_x[b] += slope
            by_x[a] -= slope
            e += 1
        a, a_leaves = b, b_leaves
    return by_length, by_scale


@routine
def _fill_precision(
    x: Floats,
    length: float,
    scale: float,
    trust: Floats,
    ends: Ints,
    weight: Floats,
    window: Ints,
    chords: Ints,
) -> None:
    i = j = e = a = a_leaves = 0
    for _ in range(2 * len(x) - 1):
        i, j = i + a_leaves, j + 1 - a_leaves
        if not a_leaves:
            ends[e, 0], ends[e, 1], window[e, 0], window[e, 1] = 2 * a, 2 * a + 1, i, j
            weight[e], chords[a] = trust[a], e
            e += 1
        b, b_leaves = _event(x, length, i, j)
        ends[e, 0], ends[e, 1], window[e, 0], window[e, 1] = (
            2 * a + a_leaves,
            2 * b + b_leaves,
            i,
            j,
        )
        weight[e] = min(1.0 / (scale * _share(x, length, a, a_leaves, b, b_leaves)), SHORT_CIRCUIT)
        e += 1
        a, a_leaves = b, b_leaves
