"""Times as a zone's clocks show them."""

from datetime import tzinfo

import numpy as np
import pandas as pd
import torch
from torch import Tensor

_DAY = 86_400
_FIRST_DAY, _LAST_DAY = -25_000, 84_000  # From 1901 to 2199; outside, the offset stays as it is.
_changes_by_zone: dict[str, tuple[np.ndarray, np.ndarray]] = {}


def clock_phases(x: Tensor, period: float, origin: float, zone: tzinfo | str | None) -> Tensor:
    """Return how far each time is through a period of the wall clock, from 0 to 1."""
    start = wall_clock(x.new_full((), origin, dtype=torch.float64), zone)
    return (wall_clock(x.double(), zone) - start).remainder(period) / period


def wall_clock(seconds: Tensor, zone: tzinfo | str | None) -> Tensor:
    """Add the zone's offset from UTC at each moment."""
    if zone is None:
        return seconds
    moments, offsets = (
        torch.tensor(each, dtype=seconds.dtype, device=seconds.device)
        for each in clock_changes(zone)
    )
    return seconds + offsets[torch.bucketize(seconds.detach().contiguous(), moments, right=True)]


def clock_changes(zone: tzinfo | str) -> tuple[np.ndarray, np.ndarray]:
    """Return the moments at which the clocks change, and the offsets before, between and after."""
    if str(zone) not in _changes_by_zone:  # Not every kind of zone can be hashed.
        days = _DAY * np.arange(_FIRST_DAY, _LAST_DAY, dtype=np.int64)
        daily = _offsets(days, zone)
        before = np.flatnonzero(np.diff(daily))
        early, late = days[before], days[before + 1]
        while (late - early > 1).any():
            middle = (early + late) // 2
            has_changed = _offsets(middle, zone) != daily[before]
            early, late = np.where(has_changed, early, middle), np.where(has_changed, middle, late)
        _changes_by_zone[str(zone)] = late, np.append(daily[before], daily[-1])
    return _changes_by_zone[str(zone)]


def _offsets(seconds: np.ndarray, zone: tzinfo | str) -> np.ndarray:
    utc = pd.to_datetime(seconds, unit="s")
    local = utc.tz_localize("UTC").tz_convert(zone).tz_localize(None)
    return (local - utc).total_seconds().to_numpy()
