"""Batched pieces for working along a sorted axis. Tensors have shape ``(*b, n, c)``."""

import math

import torch
from torch import Tensor


def align(*tensors: Tensor) -> list[Tensor]:
    """Give all tensors the same number of batch dimensions."""
    dims = max(tensor.dim() for tensor in tensors)
    return [tensor[(None,) * (dims - tensor.dim())] for tensor in tensors]


def rank(x: Tensor, values: Tensor, right: bool) -> Tensor:
    """Count the sorted ``x`` below each value, or with ``right`` at or below it."""
    if math.prod(x.shape[:-2]) == 1:
        return torch.searchsorted(x.flatten().contiguous(), values.contiguous(), right=right)
    batch = torch.broadcast_shapes(x.shape[:-2], values.shape[:-2])
    x, values = (t.squeeze(-1).expand(*batch, -1).contiguous() for t in (x, values))
    return torch.searchsorted(x, values, right=right).unsqueeze(-1)


def take(values: Tensor, index: Tensor) -> Tensor:
    """Pick the rows that a column of indices names."""
    batch = torch.broadcast_shapes(values.shape[:-2], index.shape[:-2])
    return values.expand(*batch, -1, -1).gather(-2, index.expand(*batch, -1, values.size(-1)))


def prefix_sums(values: Tensor) -> Tensor:
    """Return the ``n + 1`` sums of the first rows, from none to all."""
    return torch.nn.functional.pad(values, (0, 0, 1, 0)).cumsum(-2)


def random_walk(times: Tensor, count: int, longest_step: float) -> Tensor:
    """Draw ``count`` Brownian paths at times in any order, with longer steps cut short."""
    times, order = times.sort(-2)
    steps = times.diff(dim=-2).clamp(torch.finfo(times.dtype).tiny, longest_step).sqrt()
    path = prefix_sums(steps * steps.new_empty(*steps.shape[:-1], count).normal_())
    return torch.empty_like(path).scatter(-2, order.expand_as(path), path)
