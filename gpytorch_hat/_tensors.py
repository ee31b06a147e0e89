"""Routines on plain tensors: batches, sorted axes and random draws.

Unless a function says otherwise, tensors have shape ``(*batch, n, c)``.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_BLOCK = 2**22  # Entries of a dense block that is worked on at one time.


def block_size(length: int) -> int:
    """Return how many vectors of ``length`` entries to take at a time."""
    return max(1, _BLOCK // length)


def broadcast(*shapes: torch.Size) -> torch.Size:
    """Broadcast shapes, much more quickly than torch's function."""
    longest = max(shapes, key=len)
    return longest if set(shapes) <= {longest, ()} else torch.Size(np.broadcast_shapes(*shapes))


def whole_rows(index: Tensor, values: Tensor) -> Tensor:
    """Widen ``(members, n)`` indices to gather or scatter rows of ``(members, n[, c])`` values."""
    return index if values.dim() == 2 else index.unsqueeze(-1).expand_as(values)


def collapse(tensor: Tensor, batch_dims: int) -> Tensor:
    """Undo ``expand``: shrink each repeated batch dimension to size one."""
    for dim in range(batch_dims):
        if tensor.stride(dim) == 0 and tensor.size(dim) > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def fold(tensor: Tensor, batch: torch.Size) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Turn ``(*b, n, c)`` into ``(*batch, n, c')``: dimensions beyond ``batch`` join the columns.

    Also returns the function that undoes this, for a result with any number of rows.
    """
    if tensor.shape[:-2] == batch:
        return tensor, lambda result: result
    full = broadcast(tensor.shape[:-2], batch)
    own = (1,) * (len(full) - len(batch)) + tuple(batch)
    extra = tuple(dim for dim, size in enumerate(own) if size == 1)
    ends = tuple(range(-len(extra), 0))
    moved = tensor.expand(*full, -1, -1).movedim(extra, ends)
    rows = len(full) - len(extra)

    def unfold(result: Tensor) -> Tensor:
        shape = (*moved.shape[:rows], result.size(-2), *moved.shape[rows + 1 :])
        return result.reshape(shape).movedim(ends, extra)

    return moved.reshape(*batch, tensor.size(-2), moved.shape[rows + 1 :].numel()), unfold


def first_members(batch: torch.Size, target: torch.Size) -> tuple[int | slice, ...]:
    """Return the index that undoes broadcasting ``target`` to ``batch``, even after a copy."""
    sizes = ((0,) * len(batch) + tuple(target))[len(target) :]
    return tuple(slice(size) if size else 0 for size in sizes)


def chunk_size(rows: Tensor) -> int:
    """Return how many entries of all rows to take at a time; the CPU's should stay in its cache."""
    return max(1, (2**17 if rows.is_cpu else 2**26) // rows.shape[:-1].numel())


def align(*tensors: Tensor) -> list[Tensor]:
    """Give all tensors the same number of batch dimensions."""
    dims = max(tensor.dim() for tensor in tensors)
    return [tensor[(None,) * (dims - tensor.dim())] for tensor in tensors]


def sorting(values: Tensor) -> Tensor | None:
    """Return the order that sorts the last dimension, or None if it is sorted already.

    A GPU always sorts, which is quicker than waiting to hear whether it must.
    """
    values = values.detach()
    if values.is_cpu and (values[..., 1:] >= values[..., :-1]).all():
        return None
    # As one vector of integers in the same order, torch sorts them by radix, four times as fast.
    bits = values.double().view(torch.int64).squeeze()
    return torch.where(bits < 0, bits ^ (2**63 - 1), bits).argsort().view(values.shape)


def ascending(values: Tensor) -> Tensor:
    """Sort along the last dimension."""
    return values if (order := sorting(values)) is None else values.gather(-1, order)


def rank(x: Tensor, values: Tensor, right: bool) -> Tensor:
    """Count the sorted ``x`` below each value, or with ``right`` at or below it."""
    if math.prod(x.shape[:-2]) == 1:
        return torch.searchsorted(x.flatten().contiguous(), values.contiguous(), right=right)
    batch = broadcast(x.shape[:-2], values.shape[:-2])
    x, values = (t.squeeze(-1).expand(*batch, -1).contiguous() for t in (x, values))
    return torch.searchsorted(x, values, right=right).unsqueeze(-1)


def take(values: Tensor, index: Tensor) -> Tensor:
    """Pick the rows that a column of indices names."""
    if values.numel() == values.size(-2):  # Twice as quick for one column of one series.
        return values.flatten().index_select(0, index.flatten()).view_as(index)
    batch = broadcast(values.shape[:-2], index.shape[:-2])
    return values.expand(*batch, -1, -1).gather(-2, index.expand(*batch, -1, values.size(-1)))


def put(values: Tensor, order: Tensor) -> Tensor:
    """Undo ``take`` for a permutation."""
    return torch.empty_like(values).scatter_(-2, order.expand_as(values), values)


def prefix_sums(values: Tensor) -> Tensor:
    """Return the ``n + 1`` sums of the first rows, from none to all."""
    # A GPU scans any dimension but the last with one thread for each column.
    return torch.nn.functional.pad(values.mT, (1, 0)).cumsum(-1).mT


def random_walk(times: Tensor, count: int, longest_step: float) -> Tensor:
    """Draw ``count`` Brownian paths at times in any order, with longer steps cut short."""
    order = sorting(times.mT)
    times = times if order is None else take(times, order.mT)
    steps = times.diff(dim=-2).clamp(torch.finfo(times.dtype).tiny, longest_step).sqrt()
    path = prefix_sums(steps * steps.new_empty(*steps.shape[:-1], count).normal_())
    return path if order is None else put(path, order.mT)


def gaussian_draws(covariance: Tensor, batch: torch.Size, count: int) -> Tensor:
    """Draw ``(count, *batch, n)`` values without jitter; gradients reach the covariance."""
    root, failed = torch.linalg.cholesky_ex(covariance)
    if failed.any():
        root = _semidefinite_root(covariance)
    noise = root.new_empty(*batch, root.size(-1), count).normal_()
    return (root @ noise).movedim(-1, 0).contiguous()


def _semidefinite_root(covariance: Tensor) -> Tensor:
    fixed = covariance.detach()
    values, vectors = torch.linalg.eigh(fixed)
    is_positive = values > 1e-14 * values[..., -1:]
    roots = values.where(is_positive, 0).sqrt().unsqueeze(-2)
    if not covariance.requires_grad:
        return vectors * roots
    # Repeated eigenvalues have no derivative. This term is zero, and has the right one.
    inverse_roots = torch.where(roots > 0, 1 / roots, 0)
    return vectors * roots + (covariance - fixed) @ (vectors * inverse_roots) / 2


def support_edge(centre: Tensor, offset: Tensor) -> Tensor:
    """Return the furthest float from ``centre`` that is strictly nearer than ``offset``."""
    end = centre + offset
    return torch.where((end - centre).abs() < offset.abs(), end, end.nextafter(centre))


def to_order(values: Tensor, order: Tensor | None) -> Tensor:
    """Arrange the rows of ``(members, n[, c])`` values; None is the order that they are in."""
    return values if order is None else values.gather(1, whole_rows(order, values))


def from_order(values: Tensor, order: Tensor | None) -> Tensor:
    """Undo ``to_order``."""
    if order is None:
        return values
    return torch.empty_like(values).scatter_(1, whole_rows(order, values), values)


def hat_values(x1: Tensor, x2: Tensor, lengthscale: Tensor) -> Tensor:
    """Return ``prod_k max(0, 1 - |x1_k - x2_k| / l_k)`` over the last, broadcast dimension.

    Subtracting before dividing keeps Unix timestamps exact.
    """
    lengths = lengthscale.expand(*lengthscale.shape[:-1], x1.size(-1)).unbind(-1)
    values = None
    for a, b, length in zip(x1.unbind(-1), x2.unbind(-1), lengths, strict=True):
        factor = torch.relu(1 - (a - b).abs().to(length.dtype) / length)
        values = factor if values is None else values * factor
    assert values is not None
    return values


def rounded_hat[Number: (Tensor, float)](apart: Number, rounding: Number) -> Number:
    """Return the rounded hat at a distance in lengthscales, for tensors or compiled numbers."""
    left, sharpness = 1 - apart, 1 / rounding
    foot, peak = 1 - abs(left) * sharpness, 1 - apart * sharpness
    left, foot, peak = left + abs(left), foot + abs(foot), peak + abs(peak)  # Twice each, or zero.
    corners = foot * foot * foot - 2 * (peak * peak * peak)
    return (left + corners * (rounding / 24)) * (1.5 / (3 - rounding))


def solve_lower(lower: Tensor, rhs: Tensor) -> Tensor:
    """Solve by a lower triangular matrix."""
    return torch.linalg.solve_triangular(lower, rhs, upper=False)


def solve_upper(lower: Tensor, rhs: Tensor) -> Tensor:
    """Solve by the transpose of a lower triangular matrix."""
    return torch.linalg.solve_triangular(lower.mT, rhs, upper=True)
