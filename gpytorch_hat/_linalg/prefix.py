"""Batched pieces for working along a sorted axis. Tensors have shape ``(*b, n, c)``."""

import math

import torch
from torch import Tensor

from .batches import broadcast


def align(*tensors: Tensor) -> list[Tensor]:
    """Give all tensors the same number of batch dimensions."""
    dims = max(tensor.dim() for tensor in tensors)
    return [tensor[(None,) * (dims - tensor.dim())] for tensor in tensors]


def sorting(values: Tensor) -> Tensor | None:
    """Return the order that sorts the last dimension, or None if it is sorted already."""
    values = values.detach()
    if (values[..., 1:] >= values[..., :-1]).all():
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
    return torch.nn.functional.pad(values, (0, 0, 1, 0)).cumsum(-2)


def random_walk(times: Tensor, count: int, longest_step: float) -> Tensor:
    """Draw ``count`` Brownian paths at times in any order, with longer steps cut short."""
    if (order := sorting(times.mT)) is not None:
        path = random_walk(take(times, order.mT), count, longest_step)
        return put(path, order.mT)
    steps = times.diff(dim=-2).clamp(torch.finfo(times.dtype).tiny, longest_step).sqrt()
    return prefix_sums(steps * steps.new_empty(*steps.shape[:-1], count).normal_())
