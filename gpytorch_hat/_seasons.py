"""The terms that ``HatGP`` adds for seasons."""

import math
from datetime import tzinfo

import torch
from torch import Tensor

from ._kernels.constraints import LogInterval
from ._kernels.gap_bounds import lengthscale_bound
from ._kernels.hat import HatKernel
from ._kernels.periodic import SAME_PHASE, PeriodicHatKernel, distinct_phases
from ._numbers import Column, Series, read_table

_OFF_GRID_KNOTS = 256
_MOST_GRID_KNOTS = 2500  # A week of five-minute samples has 2,016 phases.
_FINER_THAN_SAMPLING = 2.5
_MOST_OFF_GRID = 0.1  # The share of the rows that may miss a grid.
_WORTH_A_FINER_GRID = 0.02  # The share of the rows that a finer grid must gain.


def read_periods(periods: Series | None, columns: tuple[Column, ...]) -> list[float]:
    """Convert periods to the unit of the inputs."""
    if periods is None:
        return []
    table = read_table(periods, "periods")
    lengths = table.values.flatten().tolist()
    if not lengths:
        return []
    if len(columns) > 1:
        raise ValueError(f"periods need one input column, but x has {len(columns)}.")
    if table.columns[0].kind != ("numbers" if columns[0].kind == "numbers" else "timedeltas"):
        raise TypeError(
            "periods must be timedeltas if x holds times, and numbers if it holds numbers; x "
            f"holds {columns[0]} and periods {table.columns[0]}."
        )
    if columns[0].has_mixed_zones:
        raise ValueError(
            "x mixes time zones or offsets, so it does not say which clock the seasons follow. "
            "Choose one: `pandas.to_datetime(x, utc=True)` and then `tz_convert`."
        )
    if not all(0 < length < math.inf for length in lengths):
        raise ValueError(f"periods must be positive and finite, but are {lengths}.")
    return lengths


def season(
    times: Tensor, period: float, knots: int | None, zone: tzinfo | None
) -> PeriodicHatKernel:
    """Return a periodic hat, by default with a knot at each phase of the times' grid."""
    kernel = PeriodicHatKernel(period, origin=times.min().item(), zone=zone)
    phases, which = distinct_phases(kernel.phases(times.unsqueeze(-1)).squeeze(-1))
    if len(phases) < 2:
        raise ValueError(
            f"All inputs have the same phase of the period {period:g}; check its unit."
        )
    # A grid far finer than the sampling, such as that of the minutes, is not worth its cost.
    samples = period / times.unique().diff().median().item()
    most = min(max(_OFF_GRID_KNOTS, round(_FINER_THAN_SAMPLING * samples)), _MOST_GRID_KNOTS)
    grid_knots, on_grid = _find_grid(phases.cpu(), which.bincount().cpu(), most)
    origin = times[on_grid.to(which.device)[which]].min().item()
    knots = grid_knots if knots is None else knots
    return PeriodicHatKernel(period, knots, origin, zone=zone).initialize_from_data(times)


def _find_grid(phases: Tensor, counts: Tensor, most: int) -> tuple[int, Tensor]:
    """Return the fewest even knots that nearly all rows lie on, and which phases do."""
    rows = int(counts.sum())
    common = counts.argsort(descending=True, stable=True)[:most]
    candidates = torch.arange(2, most + 1, device=phases.device)
    enough = (1 - _MOST_OFF_GRID) * rows
    is_possible = counts[common].sum() >= enough
    # Any one phase may be a stray row's, so the grid is laid through a few in turn.
    anchors = phases[common[[0, len(common) // 2, -1]]] if is_possible else ()
    for anchor in anchors:
        is_hit = _on_grid(phases[common] - anchor, candidates.unsqueeze(-1))
        hits = (is_hit * counts[common]).sum(-1)
        if hits.max() >= enough:
            needed = max(enough, int(hits.max()) - math.ceil(_WORTH_A_FINER_GRID * rows))
            knots = candidates[hits >= needed][0]
            return int(knots), _on_grid(phases - anchor, knots)
    return _OFF_GRID_KNOTS, torch.ones_like(phases, dtype=torch.bool)


def _on_grid(phases: Tensor, knots: Tensor) -> Tensor:
    places = phases * knots
    return (places - places.round()).abs() < SAME_PHASE * knots


def drift_hat(times: Tensor, periods: list[float]) -> HatKernel:
    """Return a hat that is slower than every season, and spans the shortest at least twice.

    Left free, the likelihood spends it on short fluctuations, and it bridges no missing day.
    """
    floor = max(*periods, 2 * min(periods), lengthscale_bound(times).item())
    lower = torch.full((1, 1), floor, dtype=torch.float64)
    upper = 1e3 * lower.clamp_min((times.max() - times.min()).item())
    return HatKernel(lengthscale_constraint=LogInterval(lower, upper, start=1.5 * lower))
