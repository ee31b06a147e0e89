"""The product of a compact term's matrix with vectors, in linear time and memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._tensors import block_size, from_order, to_order
from .covariance import CompactTerm
from .envelope import best_order
from .factor import FirstOrderOnly
from .tiles import Strips, TiledMatrix, Tiles, is_first, pick_rows, sort_points


def compact_product(rows: CompactTerm, columns: CompactTerm, rhs: Tensor) -> Tensor:
    """Multiply one term's matrix by ``(members, n, c)``, with gradients, in any order."""
    by_column = best_order([columns])
    columns = replace(columns, inputs=to_order(columns.inputs, by_column))
    (rows,), found, order = sort_points([rows], [columns])
    strips, unit = Strips.covering(found, rhs.size(1)), torch.ones_like(rows.scale)
    tensors = rows.inputs, columns.inputs, rows.parameter, to_order(rhs, by_column)
    return rows.scale * from_order(
        _Product.apply(replace(rows, scale=unit), strips, *tensors), order
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: CompactTerm, strips: Strips, *tensors: Tensor) -> Tensor:
        ctx.term, ctx.strips = term, strips
        ctx.save_for_backward(*tensors)
        rows, columns, _, rhs = tensors
        matrix = TiledMatrix([term], [replace(term, inputs=columns)])
        out = rhs.new_empty(*rows.shape[:2], rhs.size(-1))
        for tiles in _pieces(strips, rhs):
            vectors = pick_rows(rhs, tiles.columns) * is_first(tiles.columns).unsqueeze(-1)
            out[:, tiles.rows] = matrix.values(tiles) @ vectors
        return out

    @staticmethod
    def backward(ctx: Any, by_out: Tensor) -> tuple[Tensor | None, ...]:
        _, columns, _, rhs = tensors = ctx.saved_tensors
        *flags, wants_rhs = ctx.needs_input_grad[2:]
        keys = [(0, field) for field in ("rows", "columns", "parameter")]
        needed = [key for key, flag in zip(keys, flags, strict=True) if flag]
        matrix = TiledMatrix([ctx.term], [replace(ctx.term, inputs=columns)])
        with torch.no_grad():
            by_rhs = rhs.new_zeros(rhs.shape) if wants_rhs else None
            for tiles in _pieces(ctx.strips, rhs):
                left = pick_rows(by_out, tiles.rows) * is_first(tiles.rows).unsqueeze(-1)
                is_real = is_first(tiles.columns).unsqueeze(-1)
                matrix.differentiate(
                    tiles, left @ (pick_rows(rhs, tiles.columns) * is_real).mT, needed
                )
                if by_rhs is not None:
                    parts = (matrix.values(tiles).mT @ left) * is_real
                    by_rhs.index_add_(1, tiles.columns.flatten(), parts.flatten(1, 2))
        found = [*map(matrix.gradients.get, keys), by_rhs]
        if torch.is_grad_enabled():
            found = [
                each if each is None else FirstOrderOnly.apply(each, by_out, *tensors)
                for each in found
            ]
        return None, None, *found


def _pieces(strips: Strips, rhs: Tensor) -> Iterator[Tiles]:
    """Yield so few strips at a time that their share of ``rhs`` stays small too."""
    for tiles, _ in strips:
        step = block_size(len(rhs) * tiles.columns.size(1) * max(rhs.size(-1), tiles.rows.size(1)))
        yield from map(Tiles, tiles.rows.split(step), tiles.columns.split(step))
