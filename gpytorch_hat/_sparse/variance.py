"""Posterior variances at many points at once, as resistances in the dual graph.

The unknowns are each term's Brownian motion at its events. An observation sees the sum of
one difference from each motion, and the features; a query is an observation without trust.
"""

import itertools

import numpy as np
import torch

from . import graphs
from .jit import Floats, Ints
from .laplacian import Laplacian
from .terms import Edges, Features, Term, extend, split_lead

# The square of a sum of two differences has four cross terms, two of them negative.
_SIGNS = np.array([-1.0, 1.0, 1.0, -1.0])


def can_sweep(x: Floats, terms: list[Term], has_features: bool, noise: float) -> bool:
    """Whether ``posterior_variances`` is good to about 1e-8 when the least noise is ``noise``.

    A lone hat has only positive weights. In a sum, weights of one over the noise cancel, and
    their rounding must stay small beside the slowest way in which two motions can trade off.
    """
    if not split_lead(terms)[1] and not has_features:
        return True
    *_, second, first = [0.0, 0.0, *sorted(term.step_variance(x) for term in terms)]
    return noise > max(1e-5 * first, 1e-12 * len(x) ** 2 * second)


def posterior_variances(
    x: Floats, terms: list[Term], features: Features, noise: Floats, asked: Ints, only: Term | None
) -> Floats:
    """Return the variance of the sum, or of ``only`` one term, at the points ``asked``.

    ``x`` is sorted and includes those points, with infinite ``noise``. The features carry
    their posterior covariance.
    """
    lead, others = split_lead(terms)
    weights = features.covariance
    # Variances are taken in a unit near the terms' own, so that a short circuit is one.
    unit = max((term.scale for term in terms), default=noise.min())
    trust = 1 / np.maximum(noise / unit, 1 / graphs.SHORT_CIRCUIT)
    graph, anchors = graphs.precision_graph(x, lead.length, lead.scale / unit, trust)
    if not others and not len(weights):
        return unit * Laplacian(graph, torch.get_num_threads()).resistances(weights)[anchors[asked]]

    chords, pairs, extras, ties = [anchors], [graph.ends[anchors]], [], []
    observed = np.flatnonzero(trust)
    middle = observed[[len(observed) // 2]]
    for term in others:
        edges, own = term.precision(x, trust, unit)
        first = graph.ground + 1
        extras.append(edges._replace(ends=edges.ends + first))
        chords.append(own)
        pairs.append(extras[-1].ends[own])
        graph = graph._replace(
            ground=extras[-1].ends.max(), thickness=graph.thickness + term.thickness(x)
        )
        # Only differences of a motion count, so one edge may tie it to the first.
        ties.append(Edges(np.c_[pairs[0][middle, 1], pairs[-1][middle, 1]], np.ones(1), middle))

    crossings = [_cross_terms(a, b, trust) for a, b in itertools.combinations(pairs, 2)]
    loads = features._replace(values=features.values * trust[:, None])
    borders = [loads.edges(pair, graph.ground) for pair in pairs]
    graph, places = extend(
        graph._replace(border=len(weights)), anchors, extras + crossings + borders + ties
    )
    found = Laplacian(graph, torch.get_num_threads()).resistances(-weights / unit)

    parts = iter(found[place] for place in places)
    alone = [next(parts)[own[asked]] for own in chords]
    if only is not None:
        return unit * alone[[term is only for term in (lead, *others)].index(True)]
    columns, values = features.columns[asked], features.values[asked]
    total = np.sum(alone, 0)
    for _ in crossings:
        total += (next(parts).reshape(-1, 4)[asked] * _SIGNS).sum(-1)
    for _ in borders:
        total += (features.by_values(next(parts))[asked] * values).sum(-1)
    for column, value in zip(columns.T, values.T, strict=True):
        total += value * (weights[column[:, None], columns] * values).sum(-1) / unit
    return unit * total


def _cross_terms(first: Ints, second: Ints, trust: Floats) -> Edges:
    """Return the edges between two motions' chords, given the ends of each."""
    ends = np.stack([first.repeat(2, 1), np.tile(second, 2)], -1).reshape(-1, 2)
    return Edges(ends, np.outer(trust, _SIGNS).ravel(), np.arange(len(trust)).repeat(4))
