"""Operators that vanish between distant inputs, and so take the band and block solvers."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._solvers.choose import compact_draws, is_small
from .._solvers.compact_product import compact_product
from .._solvers.covariance import CompactTerm, Covariance
from .._tensors import broadcast, collapse, fold
from .pointwise import PointwiseOperator, Support

_FEW_ROWS = 8  # Up to here, finding the zeros of a product costs more than it saves.
_GRADIENT_NUGGET = 1e-9  # As a share of the variance; it keeps the gradient of a draw finite.


class CompactOperator(PointwiseOperator):
    """A subclass says by ``support`` where it vanishes."""

    def _box(self, widths: Tensor) -> Support:
        """Return the support of a kernel that vanishes beyond a width in any one column."""
        d = self.x1.size(-1)
        return Support(
            widths.detach().expand(*self.batch_shape, 1, d), tuple((k,) for k in range(d))
        )

    def _fast_product(self, rhs: Tensor) -> Tensor | None:
        if self._shape[-2] <= _FEW_ROWS or not self._is_compact():
            return None
        _, columns, parameter = self._unexpanded()
        shapes = (
            each.shape[:-2]
            for each in (columns, parameter, rhs, collapse(self.scale, self.batch_dim))
        )
        batch = broadcast(*shapes)
        rows, unfold = fold(self.x1.mT, batch)  # Batches of rows share the sorted columns.
        one = parameter.new_ones(*batch, 1, 1)
        term = self._like(one, parameter, rows.mT, columns)._compact_term(flat=True)
        others = replace(term, inputs=_members(columns.expand(*batch, -1, -1)))
        product = compact_product(term, others, _members(rhs.expand(*batch, -1, -1)))
        return unfold(product.view(*batch, *product.shape[1:]).mT).mT

    def _draws(self, count: int) -> Tensor | None:
        if is_small(self.size(-1)) or not self._is_compact():
            return None
        unscaled = self._like(torch.ones_like(self.scale), self.parameter, self.x1)
        with torch.no_grad():
            variances = unscaled._diagonal().reshape(-1, self.size(-1))
            draws = compact_draws(unscaled._compact_term(flat=True), variances, count)
        draws = draws.view(*self.batch_shape, *draws.shape[1:])
        if not (unscaled.requires_grad and torch.is_grad_enabled()):
            return draws
        # To first order, draws for a matrix `K + dK` are `f + dK K^-1 f / 2`.
        with torch.no_grad():
            solved = (
                unscaled.detach().add_jitter(_GRADIENT_NUGGET * variances.max().item()).solve(draws)
            )
        change = unscaled.product(solved) / 2
        return draws + (change - change.detach())

    def _describe(self) -> Covariance | None:
        return Covariance((self._compact_term(),)) if self._is_compact() else None

    def _is_compact(self) -> bool:
        return self.support() is not None and self.takes_batches

    def _compact_term(self, flat: bool = False) -> CompactTerm:
        """Describe the rows; with ``flat``, in one batch dimension as the solvers hold them."""
        support = self.support()
        assert support is not None
        tensors = self.x1, self.parameter, self.scale, support.widths
        x, parameter, scale, widths = map(_members, tensors) if flat else tensors
        values = partial(_tile_values, type(self), self.options, self.batch_shape)
        return CompactTerm(x, parameter, scale, widths, support.groups, values)


def _members(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, *tensor.shape[-2:])


def _tile_values(
    kind: type[PointwiseOperator],
    options: dict[str, Any],
    batch: torch.Size,
    rows: Tensor,
    columns: Tensor,
    parameter: Tensor,
) -> Tensor:
    """Evaluate tiles as one more batch dimension, in front of any that the kernel has."""
    inputs = (x.transpose(0, 1).reshape(x.size(1), *batch, *x.shape[2:]) for x in (rows, columns))
    parameter = parameter.view(*batch, 1, -1)
    values = kind(parameter.new_ones(1, 1), parameter, *inputs, **options)._matrix()
    return values.reshape(rows.size(1), len(rows), *values.shape[-2:]).transpose(0, 1)
