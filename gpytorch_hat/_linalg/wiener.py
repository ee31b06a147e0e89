"""Two-sided Brownian motion from zero, on plain tensors."""

import torch
from torch import Tensor

from .prefix import align, prefix_sums, random_walk, rank, take


def wiener(a: Tensor, b: Tensor) -> Tensor:
    """Return the length that the ways from zero to ``a`` and to ``b`` have in common."""
    return torch.minimum(a.relu(), b.relu()) + torch.minimum((-a).relu(), (-b).relu())


def wiener_matmul(rows: Tensor, columns: Tensor, rhs: Tensor) -> Tensor:
    """Multiply the kernel matrix by ``rhs``; the shapes are ``hat_matmul``'s."""
    rows, columns, rhs = align(rows, columns, rhs)

    def one_side(rows: Tensor, columns: Tensor) -> Tensor:
        x, order = columns.sort(-2)
        values, split = take(rhs, order), rank(x.detach(), rows.detach(), right=False)
        mass = prefix_sums(values)
        return take(prefix_sums(values * x), split) + rows * (mass[..., -1:, :] - take(mass, split))

    return one_side(rows.relu(), columns.relu()) + one_side((-rows).relu(), (-columns).relu())


def wiener_draws(x: Tensor, count: int) -> Tensor:
    """Draw paths at ``(*b, n, 1)`` times, as ``(*b, n, count)``."""
    path = random_walk(torch.nn.functional.pad(x, (0, 0, 1, 0)), count, torch.inf)
    return path[..., 1:, :] - path[..., :1, :]
