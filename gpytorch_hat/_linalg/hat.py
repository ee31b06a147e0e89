"""The hat kernel on plain tensors: its values, and products and draws in linear time."""

import torch
from torch import Tensor

from .prefix import align, prefix_sums, random_walk, rank, take

_CACHED = 50_000  # Rows up to which their order does not affect the speed.


def hat(x1: Tensor, x2: Tensor, lengthscale: Tensor) -> Tensor:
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


def hat_matmul(rows: Tensor, columns: Tensor, lengthscale: Tensor, rhs: Tensor) -> Tensor:
    """Multiply the 1-D kernel matrix by ``rhs``, using prefix sums.

    Shapes are ``(*b, m, 1)``, ``(*b, n, 1)``, ``(*b, 1, 1)`` and ``(*b, n, c)``.
    """
    rows, x, lengthscale, rhs = align(rows, columns, lengthscale, rhs)
    if rows.size(-2) > _CACHED and not _ascending(rows):  # Look-ups in order stay in the cache.
        rows, order = rows.sort(-2)
        product = hat_matmul(rows, x, lengthscale, rhs)
        return torch.empty_like(product).scatter(-2, order.expand_as(product), product)
    if not _ascending(x):
        x, order = x.sort(-2)
        rhs = take(rhs, order)

    # First moments are taken about the start of a cell one lengthscale wide, since moments
    # about one origin would lose as many digits as the series has lengthscales.
    fixed, length = x.detach(), lengthscale.detach()
    cell = ((fixed - fixed[..., :1, :]) / (1.001 * length)).floor()
    opens = cell.diff(dim=-2, prepend=cell[..., :1, :] - 1) > 0
    count = torch.arange(x.size(-2), device=x.device).unsqueeze(-1)
    cell_start = (count * opens).cummax(-2).values
    origin = take(fixed, cell_start)
    mass, moment = prefix_sums(rhs), prefix_sums(rhs * (x - origin))

    def moments(start: Tensor, stop: Tensor) -> Tensor:
        """``sum v_j (x_j - row)`` over a range, which spans two cells at most."""
        first, last = start.clamp_max(x.size(-2) - 1), (stop - 1).clamp_min(0)
        split = take(mass, torch.maximum(start, take(cell_start, last)))
        early, late = split - take(mass, start), take(mass, stop) - split
        about_cells = take(moment, stop) - take(moment, start)
        shift = early * (take(origin, first) - rows) + late * (take(origin, last) - rows)
        return about_cells + shift

    centre = rows.detach()
    first, last = (
        rank(fixed, support_edge(centre, -length), False),
        rank(fixed, support_edge(centre, length), True),
    )
    below = moments(first, rank(fixed, centre, False))
    above = moments(rank(fixed, centre, True), last)
    return take(mass, last) - take(mass, first) + (below - above) / lengthscale


def hat_draws(x: Tensor, lengthscale: Tensor, count: int) -> Tensor:
    """Draw ``(W(x + l) - W(x)) / sqrt(l)`` for Brownian ``W``, as ``(*b, n, count)``."""
    start = (x - x.amin(-2, keepdim=True)) / lengthscale
    before, after = random_walk(torch.cat([start, start + 1], -2), count, 1.0).chunk(2, -2)
    return after - before


def _ascending(x: Tensor) -> bool:
    return bool((x[..., 1:, :] >= x[..., :-1, :]).all())


def support_edge(centre: Tensor, offset: Tensor) -> Tensor:
    """Return the furthest float from ``centre`` that is strictly nearer than ``offset``."""
    end = centre + offset
    return torch.where((end - centre).abs() < offset.abs(), end, end.nextafter(centre))
