"""Where a sum of compact terms can be other than zero, once its rows are sorted.

Its *envelope* is given by ``reach``: column ``j`` is zero from row ``reach[j]`` on. Tensors have
one batch dimension, of members.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import hat_values, sorting, support_edge, to_order
from .covariance import CompactTerm, HatTerm

Terms = Sequence[CompactTerm]


class Windows(NamedTuple):
    """For each of some points, the range of sorted rows that it may covary with."""

    start: Tensor
    stop: Tensor


def as_compact(term: HatTerm | CompactTerm) -> CompactTerm:
    """Describe a hat as any other compact term. Its tensors are views of the hat's."""
    if isinstance(term, CompactTerm):
        return term
    length, scale = term.lengthscale[..., None, None], term.scale[..., None, None]
    return CompactTerm(term.x.unsqueeze(-1), length, scale, length.detach(), ((0,),), _hat_tiles)


def _hat_tiles(rows: Tensor, columns: Tensor, lengthscale: Tensor) -> Tensor:
    return hat_values(rows.unsqueeze(-2), columns.unsqueeze(-3), lengthscale[:, None, None])


def short_groups(term: CompactTerm, share: float = 1.0) -> tuple[tuple[int, ...], ...]:
    """Return the groups whose widths are all below a share of their column's span."""
    low, high = term.inputs.detach().aminmax(dim=-2, keepdim=True)
    is_short = (term.widths < share * (high - low)).flatten(0, -2).all(0).tolist()
    return tuple(group for group in term.groups if all(is_short[k] for k in group))


def best_order(terms: Terms) -> Tensor | None:
    """Return the order of the rows, by one compact column, that gives the narrowest envelope."""
    if _has_one_column(terms):
        return sorting(terms[0].inputs[..., terms[0].groups[0][0]])
    terms = [replace(term, groups=short_groups(term) or term.groups[:1]) for term in terms]
    keys: list[Tensor] = []
    for term in terms:
        for column in sorted(set().union(*term.groups)):
            if not any(torch.equal(term.inputs[..., column], key) for key in keys):
                keys.append(term.inputs[..., column])

    def cost(order: Tensor | None) -> float:
        reach = envelope([replace(term, inputs=to_order(term.inputs, order)) for term in terms])
        return (
            (reach - torch.arange(len(reach), device=reach.device)).double().square().sum().item()
        )

    return sorting(keys[0]) if len(keys) == 1 else min(map(sorting, keys), key=cost)


def envelope(terms: Terms) -> Tensor:
    """Return a ``reach`` that serves every member and never falls, for rows in ``best_order``."""
    if not _has_one_column(terms):
        return windows(terms, terms).stop.amax(0).cummax(0).values
    ((column,),) = terms[0].groups
    x, width = terms[0].inputs[..., column].contiguous(), terms[0].widths[..., column]
    return torch.searchsorted(x, support_edge(x, width), right=True).amax(0)


def windows(points: Terms, rows: Terms) -> Windows:
    """Find the windows of points among rows in any order; the better the order, the narrower."""

    def of_group(asked: CompactTerm, term: CompactTerm, group: tuple[int, ...]) -> Windows:
        return _union(
            _column_windows(asked.inputs[..., k], term.inputs[..., k], term.widths[..., k])
            for k in group
        )

    return _union(
        _intersection(of_group(asked, term, group) for group in term.groups)
        for asked, term in zip(points, rows, strict=True)
    )


def _has_one_column(terms: Terms) -> bool:
    return len(terms) == 1 and sum(map(len, terms[0].groups)) == 1


def _column_windows(points: Tensor, x: Tensor, width: Tensor) -> Windows:
    points, x = points.detach(), x.detach().contiguous()

    def search(points: Tensor, highest_before: Tensor, lowest_after: Tensor) -> Windows:
        start = torch.searchsorted(highest_before, support_edge(points, -width))
        stop = torch.searchsorted(lowest_after, support_edge(points, width), right=True)
        return Windows(start, stop)

    def if_rising(points: Tensor, x: Tensor) -> Windows:
        return search(points, x.cummax(-1).values, x.flip(-1).cummin(-1).values.flip(-1))

    if (x.diff() >= 0).all():
        return search(points, x, x)
    return _intersection([if_rising(points, x), if_rising(-points, -x)])


def _union(parts: Iterable[Windows]) -> Windows:
    starts, stops = zip(*parts, strict=True)
    return Windows(functools.reduce(torch.minimum, starts), functools.reduce(torch.maximum, stops))


def _intersection(parts: Iterable[Windows]) -> Windows:
    starts, stops = zip(*parts, strict=True)
    return Windows(functools.reduce(torch.maximum, starts), functools.reduce(torch.minimum, stops))
