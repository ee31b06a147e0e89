"""The matrix of a product of kernels, which is compact if any of its factors is."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._solvers.covariance import CompactTerm, TaperedMatern
from .._tensors import broadcast, collapse
from .compact_support import CompactOperator
from .pointwise import PointwiseOperator, Support


class _Part(NamedTuple):
    """How to rebuild one operator from its share of a product's parameter and inputs."""

    kind: type[PointwiseOperator]
    options: dict[str, Any]
    parameter: slice
    inputs: slice
    scale: slice | None  # None if the product's own scale includes it.


class ProductOperator(CompactOperator):
    """A product of ``factors``, each a sum of parts.

    ``parameter`` and the inputs hold those of all parts, side by side.
    """

    copies_per_column = 10

    @classmethod
    def of(cls, factors: Sequence[Sequence[PointwiseOperator]]) -> Self:
        """Multiply sums of operators that all have the same shape."""
        operators = [operator for factor in factors for operator in factor]
        scale, columns, layout = operators[0].scale.new_ones(1, 1), 0, []
        pieces: list[Tensor] = []

        def place(tensor: Tensor) -> slice:
            start = sum(piece.size(-1) for piece in pieces)
            pieces.append(tensor)
            return slice(start, start + tensor.size(-1))

        for factor in factors:
            parts = []
            for operator in factor:
                if len(factor) == 1:
                    scale = scale * collapse(operator.scale, operator.batch_dim)
                own_scale = place(operator.scale) if len(factor) > 1 else None
                inputs = slice(columns, columns + operator.x1.size(-1))
                columns = inputs.stop
                parameter = place(operator.parameter)
                parts.append(_Part(type(operator), operator.options, parameter, inputs, own_scale))
            layout.append(tuple(parts))
        sides = zip(*(operator.inputs for operator in operators), strict=True)
        return cls(scale, _side_by_side(pieces), *map(_side_by_side, sides), factors=tuple(layout))

    @property
    def _factors(self) -> list[list[PointwiseOperator]]:
        return [[self._rebuild(part) for part in factor] for factor in self.options["factors"]]

    def _rebuild(self, part: _Part) -> PointwiseOperator:
        scale = self.parameter[..., part.scale] if part.scale else self.parameter.new_ones(1, 1)
        inputs = (x[..., part.inputs] for x in self.inputs)
        return part.kind(scale, self.parameter[..., part.parameter], *inputs, **part.options)

    def _combine(self, evaluate: Callable[[PointwiseOperator], Tensor]) -> Tensor:
        sums = (functools.reduce(torch.add, map(evaluate, factor)) for factor in self._factors)
        return functools.reduce(torch.mul, sums)

    def _values(self, a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
        pairs = self._like(
            parameter.new_ones(1, 1), parameter.unsqueeze(-2), a.unsqueeze(-2), b.unsqueeze(-2)
        )
        return pairs._matrix()[..., 0, 0]

    def _matrix(self) -> Tensor:
        def unscaled(factor: list[PointwiseOperator]) -> Tensor:
            if len(factor) == 1:
                return factor[0]._matrix()
            return functools.reduce(torch.add, (each.scale * each._matrix() for each in factor))

        return functools.reduce(torch.mul, map(unscaled, self._factors))

    def _diagonal(self) -> Tensor:
        return self.scale[..., 0] * self._combine(lambda each: each._diagonal()).to(self.dtype)

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Any) -> Tensor:
        values = self._combine(lambda each: each._get_indices(row_index, col_index, *batch_indices))
        return self.scale[(*batch_indices, 0, 0)] * values.to(self.dtype)

    def support(self) -> Support | None:
        widths: list[Tensor] = []
        groups: list[tuple[int, ...]] = []
        for parts, factor in zip(self.options["factors"], self._factors, strict=True):
            choices = []
            for part, operator in zip(parts, factor, strict=True):
                support = operator.support()
                unbounded = torch.full_like(operator.x1[..., :1, :], torch.inf)
                widths.append(support.widths if support else unbounded)
                own = support.groups if support else ()
                choices.append([tuple(part.inputs.start + k for k in group) for group in own])
            # A sum vanishes only where all its parts do.
            groups += [sum(choice, ()) for choice in itertools.product(*choices)]
        return Support(torch.cat(widths, -1), tuple(groups)) if groups else None

    def _compact_term(self, flat: bool = False) -> CompactTerm:
        term = super()._compact_term(flat)
        orders = [factor[0].order for factor in self._factors if len(factor) == 1]
        if len(orders) != 2 or self.x1.size(-1) != 2 or None in orders or orders.count(0) != 1:
            return term
        if not (self.x1.is_cpu and torch.equal(*self.x1.unbind(-1))):
            return term
        hat = orders.index(0)
        return replace(term, formula=TaperedMatern(max(filter(None, orders)), hat, 1 - hat))

    @property
    def takes_batches(self) -> bool:
        return all(each.takes_batches for factor in self._factors for each in factor)

    def check_batch_index(self, batch_indices: tuple[Any, ...]) -> None:
        for operator in itertools.chain(*self._factors):
            operator.check_batch_index(batch_indices)


def _side_by_side(tensors: Sequence[Tensor]) -> Tensor:
    tensors = [collapse(tensor, tensor.dim() - 2) for tensor in tensors]
    batch = broadcast(*(tensor.shape[:-2] for tensor in tensors))
    return torch.cat([tensor.expand(*batch, -1, -1) for tensor in tensors], -1)
