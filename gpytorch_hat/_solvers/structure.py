"""The description of a covariance that the sparse solver takes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._linalg.prefix import align, take


class GraphTerm(NamedTuple):
    """A hat with its lengthscale, or Brownian motion with its origin, at ``x: (*batch, n)``."""

    kind: str  # "hat" or "wiener"
    x: Tensor
    parameter: Tensor
    scale: Tensor


class Features(NamedTuple):
    """``U covariance U^T``, where row ``k`` of ``U`` holds ``values[k]`` at ``columns[k]``.

    The shapes are ``(*batch, n, width)``, twice, and ``(*batch, rank, rank)``.
    """

    columns: Tensor
    values: Tensor
    covariance: Tensor

    @staticmethod
    def none(rows: Tensor) -> "Features":
        """Return features of rank zero for ``rows``, of shape ``(*batch, n)``."""
        values = rows.new_empty(*rows.shape, 0)
        return Features(values.long(), values, rows.new_empty(*rows.shape[:-1], 0, 0))

    @property
    def rank(self) -> int:
        """The number of features."""
        return self.covariance.size(-1)

    @property
    def width(self) -> int:
        """The number of them in a row."""
        return self.columns.size(-1)

    def pick(self, weights: Tensor) -> Tensor:
        """Return the rows of ``weights`` that ``columns`` names, as ``(*batch, n, width, c)``."""
        picked = take(*align(weights, self.columns.flatten(-2).unsqueeze(-1)))
        return picked.unflatten(-2, self.columns.shape[-2:])

    def expand(self, weights: Tensor) -> Tensor:
        """Return ``U @ weights``."""
        return (self.pick(weights) * self.values.unsqueeze(-1)).sum(-2)

    def variances(self, covariance: Tensor) -> Tensor:
        """Return the diagonal of ``U covariance U^T``."""
        entries = covariance.flatten(-2).unsqueeze(-1)
        total = self.values.new_zeros(self.values.shape[:-1])
        for column, value in zip(self.columns.unbind(-1), self.values.unbind(-1), strict=True):
            row = self._replace(columns=self.rank * column.unsqueeze(-1) + self.columns)
            total = total + value * row.expand(entries).squeeze(-1)
        return total.clamp_min(0)

    def contract(self, rhs: Tensor) -> Tensor:
        """Return ``U^T @ rhs``."""
        loads = (self.values.unsqueeze(-1) * rhs.unsqueeze(-2)).flatten(-3, -2)
        out = loads.new_zeros(*loads.shape[:-2], self.rank, loads.size(-1))
        return out.scatter_add(-2, self.columns.flatten(-2).unsqueeze(-1).expand_as(loads), loads)


class Structure(NamedTuple):
    """A sum of graph terms, which all have the same inputs, and features."""

    terms: tuple[GraphTerm, ...]
    features: Features

    @property
    def x(self) -> Tensor:
        """The inputs that order the observations; any order will do for features alone."""
        if self.terms:
            return self.terms[0].x
        rows = self.features.values[..., 0]
        return torch.arange(rows.size(-1), dtype=rows.dtype, device=rows.device).expand_as(rows)

    def sources(self, noise: Tensor) -> tuple[Tensor, ...]:
        """List the tensors that take gradients, in the order that the sparse factor gives them."""
        return noise, *self.features[1:], *(tensor for term in self.terms for tensor in term[1:])

    def rebuild(self, columns: Tensor, sources: Sequence[Tensor]) -> "Structure":
        """Return the same kind of structure, given new columns and the sources after the noise."""
        terms = (GraphTerm(t.kind, *sources[2 + 3 * k :][:3]) for k, t in enumerate(self.terms))
        return Structure(tuple(terms), Features(columns, *sources[:2]))


def add_structures(parts: Sequence[Structure]) -> Structure | None:
    """Return the structure of a sum, or None if its graph terms have different inputs."""
    terms = tuple(term for part in parts for term in part.terms)
    if not all(term.x is terms[0].x or torch.equal(term.x, terms[0].x) for term in terms):
        return None
    parts = [part for part in parts if not part.terms] or parts[:1]
    rank = sum(part.features.rank for part in parts)
    columns, blocks, first = [], [], 0
    for _, features in parts:
        stop = first + features.rank
        columns.append(features.columns + first)
        blocks.append(torch.nn.functional.pad(features.covariance, (first, rank - stop)))
        first = stop
    values = torch.cat([part.features.values for part in parts], -1)
    return Structure(terms, Features(torch.cat(columns, -1), values, torch.cat(blocks, -2)))
