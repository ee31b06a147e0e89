"""The description of a covariance matrix that every solver takes.

Each tensor in it has a name, such as ``"noise"`` or ``"terms.0.lengthscale"``, and its gradient
comes back under that name. All tensors start with the same batch dimensions.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._tensors import align, take


@dataclass(frozen=True)
class Term:
    """One part of a sum. ``BY_ROW`` names the fields that have an entry for each observation."""

    BY_ROW: ClassVar[tuple[str, ...]] = ()


@dataclass(frozen=True)
class HatTerm(Term):
    """``scale * max(0, 1 - |x - x'| / lengthscale)``, for ``x`` of shape ``(*batch, n)``."""

    BY_ROW = ("x",)

    x: Tensor
    lengthscale: Tensor
    scale: Tensor


@dataclass(frozen=True)
class WienerTerm(Term):
    """Brownian motion from ``origin``, whose variance grows by ``scale`` in a unit of ``x``."""

    BY_ROW = ("x",)

    x: Tensor
    origin: Tensor
    scale: Tensor


class TaperedMatern(NamedTuple):
    """Says that a term is a hat times a Matern kernel of order ``nu``, in its first column.

    The other two fields are the places of their lengthscales in the term's parameter.
    """

    nu: float
    hat: int
    matern: int


@dataclass(frozen=True)
class CompactTerm(Term):
    """Any kernel that vanishes between inputs that are far apart.

    Attributes:
        inputs: ``(*batch, n, d)``.
        parameter: ``(*batch, 1, p)``, for ``values``.
        scale: ``(*batch, 1, 1)``.
        widths: ``(*batch, 1, d)``, without a gradient.
        groups: Sets of columns. The kernel vanishes if, in every column of any one set, two
            inputs are that column's width or more apart.
        values: Maps tiles of rows ``(members, c, p, d)`` and columns ``(members, c, q, d)``, and
            the parameter ``(members, 1, p)``, to the unscaled ``(members, c, p, q)``.
        formula: Set for the commonest product, which the band solver has compiled.
    """

    BY_ROW = ("inputs",)

    inputs: Tensor
    parameter: Tensor
    scale: Tensor
    widths: Tensor
    groups: tuple[tuple[int, ...], ...]
    values: Callable[[Tensor, Tensor, Tensor], Tensor]
    formula: TaperedMatern | None = None


@dataclass(frozen=True)
class DenseTerm(Term):
    """A matrix of shape ``(*batch, n, n)``."""

    matrix: Tensor


@dataclass(frozen=True)
class Features(Term):
    """``U covariance U^T``, where row ``k`` of ``U`` holds ``values[k]`` at ``columns[k]``.

    The shapes are ``(*batch, n, width)``, twice, and ``(*batch, rank, rank)``.
    """

    BY_ROW: ClassVar[tuple[str, ...]] = ("columns", "values")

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

    def dense(self) -> Tensor:
        """Return ``U``."""
        zeros = self.values.new_zeros(*self.values.shape[:-1], self.rank)
        return zeros.scatter_add_(-1, self.columns, self.values)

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
            row = replace(self, columns=self.rank * column.unsqueeze(-1) + self.columns)
            total = total + value * row.expand(entries).squeeze(-1)
        return total.clamp_min(0)

    def contract(self, rhs: Tensor) -> Tensor:
        """Return ``U^T @ rhs``."""
        loads = (self.values.unsqueeze(-1) * rhs.unsqueeze(-2)).flatten(-3, -2)
        out = loads.new_zeros(*loads.shape[:-2], self.rank, loads.size(-1))
        return out.scatter_add(-2, self.columns.flatten(-2).unsqueeze(-1).expand_as(loads), loads)


@dataclass(frozen=True)
class FadingTerm(Features):
    """Features whose weights change: each one's correlation is ``exp(-rate * |x - x'|)``.

    ``x`` has shape ``(*batch, n)``, and ``rates`` ``(*batch, rank)``. Only features of one rate
    may covary. Of the tensors, ``covariance`` alone gets a gradient.
    """

    BY_ROW = ("columns", "values", "x")

    x: Tensor
    rates: Tensor

    def member(self, index: int) -> "FadingTerm":
        """Return one series of a batch."""
        return FadingTerm(**{field: value[index] for field, value in vars(self).items()})

    def take(self, rows: Tensor | slice) -> "FadingTerm":
        """Return some rows of one series."""
        columns, values, x = self.columns[rows], self.values[rows], self.x[rows]
        return FadingTerm(columns, values, self.covariance, x, self.rates)


@dataclass(frozen=True)
class Covariance:
    """``sum(terms) + features + diag(noise)``."""

    terms: tuple[Any, ...]
    features: Features | None = None
    noise: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        """Return every tensor under its name."""
        found = {} if self.noise is None else {"noise": self.noise}
        for prefix, part in self._parts().items():
            for field, value in vars(part).items():
                if isinstance(value, Tensor):
                    found[f"{prefix}.{field}"] = value
        return found

    def is_by_row(self, name: str) -> bool:
        """Whether a tensor has an entry for each observation."""
        prefix, _, field = name.rpartition(".")
        return name == "noise" or field in self._parts()[prefix].BY_ROW

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Covariance":
        """Return the same kind of covariance, with some of its tensors replaced."""
        parts = {}
        for prefix, part in self._parts().items():
            fields = {f: tensors.get(f"{prefix}.{f}", value) for f, value in vars(part).items()}
            parts[prefix] = type(part)(**fields)
        features = parts.pop("features", None)
        assert features is None or isinstance(features, Features)
        return Covariance(tuple(parts.values()), features, tensors.get("noise", self.noise))

    def _parts(self) -> dict[str, Term]:
        parts = {f"terms.{k}": term for k, term in enumerate(self.terms)}
        return parts | ({"features": self.features} if self.features else {})


def add_covariances(parts: Sequence[Covariance]) -> Covariance:
    """Describe the sum of covariances without noise."""
    terms = tuple(term for part in parts for term in part.terms)
    features = [part.features for part in parts if part.features]
    return Covariance(terms, side_by_side(features) if features else None)


def side_by_side(features: Sequence[Features]) -> Features:
    """Join features whose weights are independent of one another's."""
    rank = sum(each.rank for each in features)
    columns, blocks, first = [], [], 0
    for each in features:
        stop = first + each.rank
        columns.append(each.columns + first)
        blocks.append(torch.nn.functional.pad(each.covariance, (first, rank - stop)))
        first = stop
    values = torch.cat([each.values for each in features], -1)
    return Features(torch.cat(columns, -1), values, torch.cat(blocks, -2))
