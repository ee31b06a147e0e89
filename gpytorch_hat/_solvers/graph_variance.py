"""Posterior variances and covariances at many points at once, from the precision graph.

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
from .._elimination.laplacian import eliminate_graph, takes_routines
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


def posterior_variances(observed: Covariance, x: Tensor, features: Features) -> list[Tensor]:
    """Return the variance of each term at sorted queries ``x``, and last that of the sum.

    ``features`` are those of the queries, and carry the weights' posterior covariance.
    """
    out = [torch.zeros_like(x) for _ in observed.terms] + [features.variances(features.covariance)]
    passes = math.ceil(x.size(1) / max(_LEAST_PASS, observed.terms[0].x.size(1)))
    for first in range(passes):
        chosen = slice(None), slice(first, None, passes)
        some = replace(features, columns=features.columns[chosen], values=features.values[chosen])
        for total, part in zip(
            out, _PrecisionGraph(observed, x[chosen], some).variances(), strict=True
        ):
            total[chosen] += part
    return out


def posterior_covariance(observed: Covariance, x: Tensor, features: Features) -> Tensor:
    """Likewise return the covariance of the sum, for up to a few thousand queries."""
    return _PrecisionGraph(observed, x, features).covariance()


class _PrecisionGraph:
    """The observations and some queries, merged in order."""

    def __init__(self, observed: Covariance, x: Tensor, features: Features) -> None:
        inputs, own, noise = observed.terms[0].x.contiguous(), observed.features, observed.noise
        assert own is not None
        assert noise is not None
        self._asked = torch.searchsorted(inputs, x.contiguous()) + indices(x)
        self._seen = torch.searchsorted(x.contiguous(), inputs, right=True) + indices(inputs)
        # Queries may lie off the knots, and so have more features in a row.
        wider = own.columns[..., -1:].expand(-1, -1, features.width - own.width)
        columns = self._merge(torch.cat([own.columns, wider], -1), features.columns)
        values = self._merge(torch.cat([own.values, 0 * wider], -1), features.values)
        self._features, self._joint = features, Features(columns, values, features.covariance)
        merged = self._merge(inputs, x)
        # Variances are taken in a unit near the terms' own, so that a short circuit is one.
        self._unit = torch.stack([term.scale for term in observed.terms], 1).amax(1, keepdim=True)
        precision = _conductance(self._merge(noise, torch.full_like(x, torch.inf)), self._unit)
        self._lay_out(lay_out_terms([replace(t, x=merged) for t in observed.terms]), precision)

    def _merge(self, seen: Tensor, asked: Tensor) -> Tensor:
        out = seen.new_empty(len(seen), seen.size(1) + asked.size(1), *seen.shape[2:])
        for values, at in ((seen, self._seen), (asked, self._asked)):
            out.scatter_(1, whole_rows(at, values), values)
        return out

    def _lay_out(self, terms: list[HatEdges | WienerEdges], precision: Tensor) -> None:
        """List the edges: each chord's square, the crossings, the borders, and then the others."""
        chords: list[Pair] = []
        steps, nodes = [], 0
        for term in terms:
            path, chord = term.path(), [end.expand_as(precision) for end in term.chord]
            if not takes_routines(precision):
                path, chord = _merge_ties(term, path, chord)
            weight = _conductance(path.weight, self._unit)
            steps.append(Edges(path.head + nodes, path.tail + nodes, weight, path.event))
            chords.append((chord[0] + nodes, chord[1] + nodes))
            nodes += term.node_count
        loads = replace(self._joint, values=self._joint.values * precision.unsqueeze(-1))
        self._chords, self._ground, self._window = chords, nodes - 1, window_shape(terms, precision)
        self._parts = [Edges(*chord, precision, indices(precision)) for chord in chords]
        self._parts += [_crossing(a, b, precision) for a, b in itertools.combinations(chords, 2)]
        self._parts += [border_edges(loads, chord, nodes - 1) for chord in chords if loads.rank]
        self._parts += steps
        if (
            len(terms) > 1
        ):  # Only differences of a motion count, so an edge may tie it to the first.
            count = (precision > 0).cumsum(1)
            middle = torch.searchsorted(count, count[:, -1:] // 2 + 1)
            ends = torch.cat([chord[1].gather(1, middle) for chord in chords], 1)
            ones = torch.ones_like(precision[:, 1 : len(terms)])
            self._parts.append(Edges(ends[:, :1], ends[:, 1:], ones, middle))

    def variances(self) -> list[Tensor]:
        """Return each term's variance at the queries, and the sum's less that of the features."""
        features, count = self._joint, len(self._chords)
        laplacian = eliminate_graph(
            assemble(self._parts, *self._window, self._ground, features.rank)
        )
        resistances = laplacian.resistances(-features.covariance / self._unit[..., None])
        found = iter(split(resistances, self._parts))
        alone = [next(found) for _ in range(count)]
        total = sum(alone[1:], alone[0])
        for block in itertools.islice(found, math.comb(count, 2)):
            total = total + block[:, 0, 1] + block[:, 1, 0] - block[:, 0, 0] - block[:, 1, 1]
        for block in itertools.islice(found, count if features.rank else 0):
            total = total + ((block[:, 0] - block[:, 1]) * features.values).sum(-1)
        return [self._unit * each.gather(1, self._asked) for each in (*alone, total)]

    def covariance(self) -> Tensor:
        """Make each query a border node, so that the factorisation alone gives their covariance."""
        asked, own, rank = self._asked, self._features, self._features.rank
        columns = (rank + indices(asked)).expand_as(asked).unsqueeze(-1)
        queries, parts = (
            replace(own, columns=columns, values=own.values.new_ones(columns.shape)),
            [],
        )
        for head, tail in self._chords:
            chord = head.gather(1, asked), tail.gather(1, asked)
            parts.append(
                border_edges(queries, chord, self._ground)._replace(event=asked[:, None, :, None])
            )
        graph = assemble(self._parts + parts, *self._window, self._ground, rank + asked.size(1))
        gram = eliminate_graph(graph).gram[:, rank:]
        # What the terms cannot predict of each query's features.
        remainder = (-gram[..., :rank]).scatter_add_(-1, own.columns, own.values)
        return self._unit[..., None] * gram[..., rank:] + remainder @ own.covariance @ remainder.mT


def _conductance(variance: Tensor, unit: Tensor) -> Tensor:
    """Return one over variances, measured in each member's ``unit``."""
    return (unit / variance.flatten(1)).clamp_max(_SHORT_CIRCUIT).view_as(variance)


def _merge_ties(
    term: HatEdges | WienerEdges, path: Edges, chord: list[Tensor]
) -> tuple[Edges, list[Tensor]]:
    """Join the values of a motion at coinciding times into one node, the last of them.

    Plain torch's Cholesky factorisation subtracts, and would lose every digit to a short circuit.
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
