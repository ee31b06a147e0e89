"""The hat kernel on plain tensors: its values, and products and draws in linear time."""

import math

import torch
from torch import Tensor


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

    Shapes are ``(*b, m, 1)``, ``(*b, n, 1)``, ``(*b, 1, 1)`` and ``(*b, n, c)``, broadcast over ``b``.
    """
    dims = max(tensor.dim() for tensor in (rows, columns, lengthscale, rhs))
    rows, x, lengthscale, rhs = (
        t[(None,) * (dims - t.dim())] for t in (rows, columns, lengthscale, rhs)
    )
    if not bool((x[..., 1:, :] >= x[..., :-1, :]).all()):
        x, order = x.sort(-2)
        rhs = _take(rhs, order)

    # First moments are taken about the start of a cell one lengthscale wide, since moments
    # about one origin would lose as many digits as the series has lengthscales.
    fixed, length = x.detach(), lengthscale.detach()
    cell = ((fixed - fixed[..., :1, :]) / (1.001 * length)).floor()
    opens = cell.diff(dim=-2, prepend=cell[..., :1, :] - 1) > 0
    count = torch.arange(x.size(-2), device=x.device).unsqueeze(-1)
    cell_start = (count * opens).cummax(-2).values
    origin = _take(fixed, cell_start)
    mass, moment = _prefix_sums(rhs), _prefix_sums(rhs * (x - origin))

    def moments(start: Tensor, stop: Tensor) -> Tensor:
        """``sum v_j (x_j - row)`` over a range, which spans two cells at most."""
        first, last = start.clamp_max(x.size(-2) - 1), (stop - 1).clamp_min(0)
        split = _take(mass, torch.maximum(start, _take(cell_start, last)))
        early, late = split - _take(mass, start), _take(mass, stop) - split
        about_cells = _take(moment, stop) - _take(moment, start)
        shift = early * (_take(origin, first) - rows) + late * (_take(origin, last) - rows)
        return about_cells + shift

    centre = rows.detach()
    first, last = (
        _rank(fixed, _reach(centre, -length), False),
        _rank(fixed, _reach(centre, length), True),
    )
    below = moments(first, _rank(fixed, centre, False))
    above = moments(_rank(fixed, centre, True), last)
    return _take(mass, last) - _take(mass, first) + (below - above) / lengthscale


def hat_draws(x: Tensor, lengthscale: Tensor, count: int) -> Tensor:
    """Draw ``(W(x + l) - W(x)) / sqrt(l)`` for Brownian ``W``: ``(*b, n, 1)`` to ``(*b, n, count)``."""
    start = (x - x.amin(-2, keepdim=True)) / lengthscale
    events, order = torch.cat([start, start + 1], -2).sort(-2)
    steps = events.diff(dim=-2).clamp(torch.finfo(x.dtype).tiny, 1).sqrt()
    noise = torch.randn(*steps.shape[:-1], count, dtype=x.dtype, device=x.device)
    path = _prefix_sums(steps * noise)
    before, after = torch.empty_like(path).scatter(-2, order.expand_as(path), path).chunk(2, -2)
    return after - before


def _reach(centre: Tensor, offset: Tensor) -> Tensor:
    """Return the furthest float from ``centre`` that is strictly nearer than ``offset``."""
    end = centre + offset
    return torch.where((end - centre).abs() < offset.abs(), end, end.nextafter(centre))


def _rank(x: Tensor, values: Tensor, right: bool) -> Tensor:
    if math.prod(x.shape[:-2]) == 1:
        return torch.searchsorted(x.flatten().contiguous(), values.contiguous(), right=right)
    batch = torch.broadcast_shapes(x.shape[:-2], values.shape[:-2])
    x, values = (t.squeeze(-1).expand(*batch, -1).contiguous() for t in (x, values))
    return torch.searchsorted(x, values, right=right).unsqueeze(-1)


def _take(values: Tensor, index: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(values.shape[:-2], index.shape[:-2])
    return values.expand(*batch, -1, -1).gather(-2, index.expand(*batch, -1, values.size(-1)))


def _prefix_sums(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, 0, 1, 0)).cumsum(-2)
