"""Posterior variances at many points at once, as resistances in the precision graph.

An observation sees the sum of one chord of each motion, and the features. It adds the square of
that sum, times its *trust*, which is one over its noise. A query is an observation without trust.
"""

import itertools

import torch
from torch import Tensor

from .._linalg.batches import whole_rows
from .edges import Edges, Pair, assemble, border_edges, conductance, indices, split
from .laplacian import factorize
from .motions import motions, sweep_shape
from .structure import Features, Structure

_LEAST_PASS = 1_000_000  # Queries at a time, or as many as there are observations.


def can_sweep(structure: Structure, noise: Tensor) -> bool:
    """Whether ``posterior_variances`` is good to about 1e-8.

    A lone motion has only positive weights. In a sum, weights of one over the noise cancel, and
    their rounding must stay small beside the slowest way in which two motions can trade off.
    """
    if len(structure.terms) + bool(structure.features.rank) == 1:
        return True
    steps = [term.step_variance() for term in motions(structure.terms)]
    first, second = torch.cat([*steps, 0 * steps[0]], 1).topk(2).values.T
    return bool(
        (noise.amin(1) > torch.maximum(1e-5 * first, 1e-12 * noise.size(1) ** 2 * second)).all()
    )


def posterior_variances(
    structure: Structure, noise: Tensor, queries: Tensor, features: Features, term: int | None
) -> Tensor:
    """Return the variance of the sum, or of one ``term``, at sorted queries.

    ``features`` are those of the queries, and carry the weights' posterior covariance.
    """
    out = features.variances(features.covariance) if term is None else torch.zeros_like(queries)
    x, own = structure.x.contiguous(), structure.features
    # Queries may lie off the knots, and so have more features in a row.
    wider = own.columns[..., -1:].expand(-1, -1, features.width - own.width)
    columns, values = (
        torch.cat(pair, -1) for pair in ((own.columns, wider), (own.values, 0 * wider))
    )
    passes = -(-queries.size(1) // max(_LEAST_PASS, x.size(1)))
    for first in range(passes if structure.terms else 0):
        points, *rows = (t[:, first::passes].contiguous() for t in (queries, *features[:2]))
        asked = torch.searchsorted(x, points) + indices(points)
        seen = torch.searchsorted(points, x, right=True) + indices(x)
        merged = _merge(x, seen, points, asked)
        joint = Structure(
            tuple(each._replace(x=merged) for each in structure.terms),
            Features(
                _merge(columns, seen, rows[0], asked),
                _merge(values, seen, rows[1], asked),
                features.covariance,
            ),
        )
        noises = _merge(noise, seen, torch.full_like(points, torch.inf), asked)
        out[:, first::passes] += _sweep(joint, noises, term).gather(1, asked)
    return out


def _merge(first: Tensor, first_at: Tensor, second: Tensor, second_at: Tensor) -> Tensor:
    out = first.new_empty(len(first), first.size(1) + second.size(1), *first.shape[2:])
    for values, at in ((first, first_at), (second, second_at)):
        out.scatter_(1, whole_rows(at, values), values)
    return out


def _sweep(structure: Structure, noise: Tensor, only: int | None) -> Tensor:
    """Return the variance at every input, less that of the features alone."""
    terms, features, k = motions(structure.terms), structure.features, indices(noise)
    # Variances are taken in a unit near the terms' own, so that a short circuit is one.
    unit = torch.stack([term.scale for term in structure.terms], 1).amax(1, keepdim=True)
    trust = conductance(noise, unit)

    chords: list[Pair] = []
    steps, nodes = [], 0
    for term in terms:
        head, tail, weight, beside = term.precision(unit)
        steps.append(Edges(head + nodes, tail + nodes, weight, beside))
        chords.append(
            (term.chord[0].expand_as(trust) + nodes, term.chord[1].expand_as(trust) + nodes)
        )
        nodes += term.node_count
    loads = features._replace(values=features.values * trust.unsqueeze(-1))
    squares = [Edges(*chord, trust, k) for chord in chords]
    crossings = [_crossing(a, b, trust) for a, b in itertools.combinations(chords, 2)]
    borders = [border_edges(loads, chord, nodes - 1) for chord in chords if features.rank]
    parts = [*squares, *crossings, *borders, *steps]
    if len(terms) > 1:  # Only differences of a motion count, so one edge may tie it to the first.
        count = (trust > 0).cumsum(1)
        middle = torch.searchsorted(count, count[:, -1:] // 2 + 1)
        ends = torch.cat([chord[1].gather(1, middle) for chord in chords], 1)
        parts.append(
            Edges(ends[:, :1], ends[:, 1:], torch.ones_like(trust[:, 1 : len(terms)]), middle)
        )

    graph = assemble(parts, *sweep_shape(terms, noise), nodes - 1, features.rank)
    found = iter(split(factorize(graph).resistances(-features.covariance / unit[..., None]), parts))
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


def _crossing(first: Pair, second: Pair, trust: Tensor) -> Edges:
    """Return the four cross terms in the square of a sum of two chords; two are negative."""
    weight = torch.stack([-trust, trust, trust, -trust], 1).unflatten(1, (2, 2))
    return Edges(
        torch.stack(first, 1)[:, :, None], torch.stack(second, 1)[:, None], weight, indices(trust)
    )
