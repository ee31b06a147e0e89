"""A product of rounded hats and its gradient, in memory that does not grow with the columns.

``parameter`` holds ``d`` lengthscales, the rounding and the interaction ``w``; each column
contributes ``1 - w + w * hat``. Five more numbers may follow, which scale that product and the four
terms of a quadratic trend. At a search's sizes, tensor operations for that would double the time.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._tensors import block_size, broadcast, collapse, rounded_hat

_WORTH_THREADS = 2**20  # Factors in a matrix.


def rounded_values(a: Tensor, b: Tensor, parameter: Tensor) -> Tensor:
    """Evaluate the function, broadcasting over all but the last dimension."""
    d = a.size(-1)
    rounding, interaction = parameter[..., d, None], parameter[..., d + 1, None]
    hats = rounded_hat((a - b).abs() / parameter[..., :d], rounding)
    factors = torch.addcmul(1 - interaction, interaction, hats)
    values = functools.reduce(torch.mul, factors.unbind(-1))
    if not _has_trend(a, parameter):
        return values
    variance, slope, square, bowl, product = parameter[..., d + 2 :].unbind(-1)
    inner, own, other = (a * b).sum(-1), a.square() - 1, b.square() - 1
    curvature = square * (own * other).sum(-1) + bowl * own.sum(-1) * other.sum(-1)
    return variance * values + slope * inner + curvature + product * inner.square()


def _has_trend(rows: Tensor, parameter: Tensor) -> bool:
    return parameter.size(-1) > rows.size(-1) + 2


def rounded_matrix(rows: Tensor, columns: Tensor, parameter: Tensor) -> Tensor:
    """Evaluate ``(*b, m, d)`` rows by ``(*b, n, d)`` columns, with a ``(*b, 1, p)`` parameter."""
    operands = rows, columns, parameter
    batch = broadcast(*(each.shape[:-2] for each in operands))
    matrix = _Matrix.apply(*(collapse(each, each.dim() - 2).double() for each in operands))
    return matrix if matrix.shape[:-2] == batch else matrix.expand(*batch, -1, -1)


class _Matrix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Tensor) -> Tensor:
        rows, columns, parameter = operands
        batch = broadcast(*(each.shape[:-2] for each in operands))
        matrix = rows.new_empty(*batch, rows.size(-2), columns.size(-2))
        ctx.loops = _Loops(operands, matrix.shape) if matrix.is_cpu else None
        hats = None
        if ctx.loops:
            hats = torch.empty_like(matrix) if _has_trend(rows, parameter) else matrix
            ctx.loops.fill(hats, matrix)
        else:
            for block in _blocks(matrix, rows):
                matrix[..., block, :] = _block_values(block, *operands)
        ctx.save_for_backward(hats, *operands)
        return matrix

    @staticmethod
    def backward(ctx: Any, by_matrix: Tensor) -> tuple[Tensor | None, ...]:
        hats, *operands = ctx.saved_tensors
        is_differentiated = torch.is_grad_enabled()
        if ctx.loops and not is_differentiated:
            return ctx.loops.gradients(hats, by_matrix)
        totals = [torch.zeros_like(each) for each in operands]
        with torch.enable_grad():
            views = [each.view_as(each).requires_grad_() for each in operands]
            for block in _blocks(by_matrix, operands[0]):
                values, weights = _block_values(block, *views), by_matrix[..., block, :]
                found = torch.autograd.grad(values, views, weights, create_graph=is_differentiated)
                totals = [total + each for total, each in zip(totals, found, strict=True)]
        return tuple(totals)


def _blocks(matrix: Tensor, rows: Tensor) -> list[slice]:
    m, d = rows.shape[-2:]
    step = block_size(1 + d * matrix[..., :1, :].numel())
    return [slice(start, start + step) for start in range(0, m, step)]


def _block_values(block: slice, rows: Tensor, columns: Tensor, parameter: Tensor) -> Tensor:
    return rounded_values(rows[..., block, None, :], columns.unsqueeze(-3), parameter.unsqueeze(-2))


class _Loops:
    """The operands as the compiled loops take them, and each thread's share of the rows."""

    def __init__(self, operands: tuple[Tensor, ...], shape: torch.Size) -> None:
        self._shapes = [each.shape for each in operands]
        rows, columns, parameter = operands
        self._arrays = _members(rows), _members(columns.mT), _members(parameter).squeeze(1)
        members = np.empty((*shape[:-2], 3), np.int64)
        for k, each in enumerate(self._shapes):
            members[..., k] = np.arange(each[:-2].numel()).reshape(each[:-2])
        self._members = members.reshape(-1, 3)
        is_large = shape.numel() * rows.size(-1) >= _WORTH_THREADS
        places = np.arange(shape[:-1].numel())
        self._parts = np.array_split(places, torch.get_num_threads()) if is_large else [places]

    def fill(self, hats: Tensor, matrix: Tensor) -> None:
        from .._elimination.jit import in_threads  # Only now is Numba needed.
        from .rounded_routines import fill

        def run(part: np.ndarray) -> None:
            work = np.empty((2, matrix.size(-1)))
            fill(self._arrays, self._members, part, _members(hats), _members(matrix), work)

        in_threads(run, len(self._parts), self._parts)

    def gradients(self, hats: Tensor, by_matrix: Tensor) -> tuple[Tensor, ...]:
        from .._elimination.jit import in_threads
        from .rounded_routines import add_gradients

        matrices = _members(hats), _members(by_matrix)

        def run(part: np.ndarray) -> tuple[np.ndarray, ...]:
            work = np.empty((2, hats.size(-1)))
            rows, columns, parameter = (np.zeros(each.shape) for each in self._arrays)
            totals = rows, columns, parameter
            add_gradients(self._arrays, self._members, part, *matrices, work, totals)
            return totals

        shares = in_threads(run, len(self._parts), self._parts)
        by_rows, by_columns, by_parameter = (
            functools.reduce(np.add, each) for each in zip(*shares, strict=True)
        )
        found = zip((by_rows, by_columns.swapaxes(1, 2), by_parameter), self._shapes, strict=True)
        return tuple(torch.from_numpy(each.reshape(shape)) for each, shape in found)


def _members(tensor: Tensor) -> np.ndarray:
    """Return a contiguous array with one batch dimension; a view, if the tensor is contiguous."""
    array = np.ascontiguousarray(tensor.detach().numpy())
    return array.reshape(tensor.shape[:-2].numel(), *tensor.shape[-2:])
