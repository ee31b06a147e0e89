"""The periods of ``HatGP``'s seasons, and where their knots lie."""

import math
from collections.abc import Sequence
from datetime import tzinfo

import numpy as np
import torch
from torch import Tensor

from .._errors import require_knots
from .._kernels.spread import Season
from .._numbers import Column, Series, read_table
from .._operators.circle import SAME_PHASE, distinct_phases
from .rows import Rows

_MOST_KNOTS, _COARSE_KNOTS = 366, 168  # A grid with more than the first gets the second.
_MOST_GRID_KNOTS = 2500  # A week of five-minute samples has 2,016 phases.
_FINER_THAN_SAMPLING = 2.5
_MOST_OFF_GRID = 0.1  # The share of the rows that may miss a grid.
_WORTH_A_FINER_GRID = 0.02  # The share of the rows that a finer grid must gain.


def find_seasons(
    rows: Rows, periods: Series | None, knots: int | Sequence[int | None] | None
) -> tuple[Season, ...]:
    """Return a season for each period."""
    lengths = read_lengths(periods, "periods", rows.columns)
    if lengths and rows.columns[0].has_mixed_zones:
        raise ValueError(
            "x mixes time zones or offsets, so it does not say which clock the seasons follow. "
            "Choose one: `pandas.to_datetime(x, utc=True)` and then `tz_convert`."
        )
    counts = np.array(knots, object).reshape(-1)
    if len(counts) not in (1, len(lengths)):
        raise ValueError(f"There are {len(lengths)} periods, but {len(counts)} counts of knots.")
    pairs = zip(lengths, np.resize(counts, len(lengths)), strict=True)
    return tuple(_find_season(rows.inputs[:, 0], *pair, rows.columns[0].zone) for pair in pairs)


def read_lengths(values: Series | None, name: str, columns: tuple[Column, ...]) -> list[float]:
    """Convert lengths along the one input column, such as periods, to its unit."""
    if values is None:
        return []
    table = read_table(values, name)
    lengths = table.values.flatten().tolist()
    if not lengths:
        return []
    if len(columns) > 1:
        raise ValueError(f"With {name} there must be one input column, but x has {len(columns)}.")
    if table.columns[0].kind != ("numbers" if columns[0].kind == "numbers" else "timedeltas"):
        raise TypeError(
            f"{name} must be timedeltas if x holds times, and numbers if it holds numbers; x "
            f"holds {columns[0]} and {name} {table.columns[0]}."
        )
    if not all(0 < length < math.inf for length in lengths):
        raise ValueError(f"{name} must be positive and finite, but got {lengths}.")
    return lengths


def _find_season(times: Tensor, period: float, knots: int | None, zone: tzinfo | None) -> Season:
    """Place a season's knots: by default, one at each phase of the times' grid."""
    require_knots(knots)
    phases, which = distinct_phases(Season(period, 2, times.min().item(), zone).phases(times))
    if len(phases) < 2:
        raise ValueError(
            f"All inputs have the same phase of the period {period:g}; check its unit."
        )
    # A grid far finer than the sampling, such as that of the minutes, is not worth its cost.
    samples = period / times.unique().diff().median().item()
    most = min(max(_COARSE_KNOTS, round(_FINER_THAN_SAMPLING * samples)), _MOST_GRID_KNOTS)
    found, on_grid = _find_grid(phases.cpu(), which.bincount().cpu(), most)
    origin = times[on_grid.to(which.device)[which]].min().item()
    default = found if found <= _MOST_KNOTS else _COARSE_KNOTS
    return Season(period, int(knots or default), origin, zone)


def usual_step(times: Tensor) -> float:
    """Return the gap between distinct times that three in four do not exceed."""
    gaps = times.unique().diff()
    return gaps.kthvalue(math.ceil(0.75 * len(gaps))).values.item()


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
    return _off_grid_knots(phases), torch.ones_like(phases, dtype=torch.bool)


def _off_grid_knots(phases: Tensor) -> int:
    """Return about a knot for each cluster of phases, such as the months of a year."""
    gaps = phases.diff(append=phases[:1] + 1).sort().values
    gap = gaps[gaps.cumsum(0) >= 0.25][0].item()
    return min(max(round(1 / gap), 2), _COARSE_KNOTS)


def _on_grid(phases: Tensor, knots: Tensor) -> Tensor:
    places = phases * knots
    return (places - places.round()).abs() < SAME_PHASE * knots
