"""Posterior variances at many points at once, as resistances in the precision graph.

An observation sees the sum of one chord of each Brownian motion, and the features. It adds the
square of that sum, times its precision, which is one over its noise. A query is an observation
whose precision is zero.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._elimination.graph import Edges, assemble, split
from .._elimination.laplacian import eliminate_graph
from .._tensors import whole_rows
from .brownian_edges import (
    HatEdges,
    Pair,
    WienerEdges,
    border_edges,
    indices,
    lay_out_terms,
    window_shape,
)
from .covariance import Covariance, Features

_LEAST_PASS = 1_000_000  # Queries at a time, or as many as there are observations.
# Stands for an infinite conductance; GTH elimination never subtracts, so it does no harm.
_SHORT_CIRCUIT = 1e100


def are_variances_accurate(terms: Sequence[Any], features: Features, noise: Tensor) -> bool:
    """Whether ``posterior_variances`` is good to about 1e-8.

    A lone motion has only positive weights. In a sum, weights of one over the noise cancel, and
    their rounding must stay small beside the slowest way in which two motions can trade off.
    """
    if len(terms) + bool(features.rank) == 1:
        return True
    steps = [term.step_variance() for term in lay_out_terms(terms)]
    first, second = torch.cat([*steps, 0 * steps[0]], 1).topk(2).values.T
    return bool(
        (noise.amin(1) > torch.maximum(1e-5 * first, 1e-12 * noise.size(1) ** 2 * second)).all()
    )


def posterior_variances(
    observed: Covariance, x: Tensor, features: Features, term: int | None
) -> Tensor:
    """Return the variance of the sum, or of one ``term``, at sorted queries ``x``.

    ``features`` are those of the queries, and carry the weights' posterior covariance.
    """
    out = features.variances(features.covariance) if term is None else torch.zeros_like(x)
    inputs, own, noise = observed.terms[0].x.contiguous(), observed.features, observed.noise
    assert own is not None
    assert noise is not None
    # Queries may lie off the knots, and so have more features in a row.
    wider = own.columns[..., -1:].expand(-1, -1, features.width - own.width)
    columns, values = torch.cat([own.columns, wider], -1), torch.cat([own.values, 0 * wider], -1)
    passes = math.ceil(x.size(1) / max(_LEAST_PASS, inputs.size(1)))
    for first in range(passes):
        chosen = slice(None), slice(first, None, passes)
        points = x[chosen].contiguous()
        asked = torch.searchsorted(inputs, points) + indices(points)
        seen = torch.searchsorted(points, inputs, right=True) + indices(inputs)
        merged = _merge(inputs, seen, points, asked)
        joint = Features(
            _merge(columns, seen, features.columns[chosen], asked),
            _merge(values, seen, features.values[chosen], asked),
            features.covariance,
        )
        terms = [replace(each, x=merged) for each in observed.terms]
        noises = _merge(noise, seen, torch.full_like(points, torch.inf), asked)
        out[chosen] += _variances_at_inputs(terms, joint, noises, term).gather(1, asked)
    return out


def _merge(first: Tensor, first_at: Tensor, second: Tensor, second_at: Tensor) -> Tensor:
    out = first.new_empty(len(first), first.size(1) + second.size(1), *first.shape[2:])
    for values, at in ((first, first_at), (second, second_at)):
        out.scatter_(1, whole_rows(at, values), values)
    return out


def _variances_at_inputs(
    described: Sequence[Any], features: Features, noise: Tensor, only: int | None
) -> Tensor:
    """Return the variance at every input, less that of the features alone."""
    terms, k = lay_out_terms(described), indices(noise)
    # Variances are taken in a unit near the terms' own, so that a short circuit is one.
    unit = torch.stack([term.scale for term in described], 1).amax(1, keepdim=True)
    precision = _conductance(noise, unit)

    chords: list[Pair] = []
    steps, nodes = [], 0
    for term in terms:
        path, chord = term.path(), [end.expand_as(precision) for end in term.chord]
        if not noise.is_cpu:
            path, chord = _merge_ties(term, path, chord)
        weight = _conductance(path.weight, unit)
        steps.append(Edges(path.head + nodes, path.tail + nodes, weight, path.event))
        chords.append((chord[0] + nodes, chord[1] + nodes))
        nodes += term.node_count
    loads = replace(features, values=features.values * precision.unsqueeze(-1))
    squares = [Edges(*chord, precision, k) for chord in chords]
    crossings = [_crossing(a, b, precision) for a, b in itertools.combinations(chords, 2)]
    borders = [border_edges(loads, chord, nodes - 1) for chord in chords if features.rank]
    parts = [*squares, *crossings, *borders, *steps]
    if len(terms) > 1:  # Only differences of a motion count, so one edge may tie it to the first.
        count = (precision > 0).cumsum(1)
        middle = torch.searchsorted(count, count[:, -1:] // 2 + 1)
        ends = torch.cat([chord[1].gather(1, middle) for chord in chords], 1)
        parts.append(
            Edges(ends[:, :1], ends[:, 1:], torch.ones_like(precision[:, 1 : len(terms)]), middle)
        )

    graph = assemble(parts, *window_shape(terms, noise), nodes - 1, features.rank)
    found = iter(
        split(eliminate_graph(graph).resistances(-features.covariance / unit[..., None]), parts)
    )
    alone = [next(found) for _ in squares]
    if only is not None:
        return unit * alone[only]
    total = sum(alone[1:], alone[0])
    for _ in crossings:
        block = next(found)
        total = total + block[:, 0, 1] + block[:, 1, 0] - block[:, 0, 0] - block[:, 1, 1]
    for _ in borders:
        block = next(found)
        total = total + ((block[:, 0] - block[:, 1]) * features.values).sum(-1)
    return unit * total


def _conductance(variance: Tensor, unit: Tensor) -> Tensor:
    """Return one over variances, measured in each member's ``unit``."""
    return (unit / variance.flatten(1)).clamp_max(_SHORT_CIRCUIT).view_as(variance)


def _merge_ties(
    term: HatEdges | WienerEdges, path: Edges, chord: list[Tensor]
) -> tuple[Edges, list[Tensor]]:
    """Join the values of a motion at coinciding times into one node, the last of them.

    A GPU's Cholesky factorisation subtracts, and would lose every digit to a short circuit.
    """
    shape, variance = path.weight.shape, path.weight.flatten(1)
    head, tail = (end.expand(shape).flatten(1).long() for end in (path.head, path.tail))
    is_tie = (path.weight <= term.rounding()).flatten(1)
    is_tie &= head < term.node_count - 1  # The last node may be the ground.
    joined = torch.arange(term.node_count, device=head.device).repeat(len(head), 1)
    joined.scatter_(1, head, tail.where(is_tie, head))
    while not torch.equal(joined, further := joined.gather(1, joined)):
        joined = further
    # Each run of ties passes its variance to the step after it, and keeps only loops.
    head, tail = joined.gather(1, head), joined.gather(1, tail)
    totals = variance.new_zeros(joined.shape).scatter_add_(1, head, variance)
    fields = head, tail, totals.gather(1, head).masked_fill_(is_tie, torch.inf)
    merged = Edges(*(each.view(shape) for each in fields), path.event)  # type: ignore[call-arg]
    return merged, [joined.gather(1, end.long()) for end in chord]


def _crossing(first: Pair, second: Pair, precision: Tensor) -> Edges:
    """Return the four cross terms in the square of a sum of two chords; two are negative."""
    weight = torch.stack([-precision, precision, precision, -precision], 1).unflatten(1, (2, 2))
    return Edges(
        torch.stack(first, 1)[:, :, None],
        torch.stack(second, 1)[:, None],
        weight,
        indices(precision),
    )
