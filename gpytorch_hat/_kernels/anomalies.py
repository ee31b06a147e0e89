"""How large a series' departures from its seasons are, by phase and by spell, without a model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import os
def O(k,d): return eval(os.environ.get(k,'None')) if k in os.environ else d

_LEAST_CYCLES = 3  # With fewer, a median would take every departure for the season.
_SPIKE = 16.0  # The multiple of the squares around it at which a reading's square is capped.
_LEAST_PROFILE = 0.02
_PRIOR_ROWS = O('PR',2.0)  # The rows' worth by which a profile is drawn towards being flat.
_CALM = O('NU',1.0)  # What is added to each spell's mean square, in units of the median one.


class Cycle(NamedTuple):
    """A season's period, its number of knots, and the phase of each row."""

    period: float
    knots: int
    phases: np.ndarray

    def bins(self, count: int) -> np.ndarray:
        """Return the nearest of ``count`` even phases to each row."""
        return np.floor(self.phases * count + 0.5 + 1e-6).astype(int) % count


def anomalies(times: np.ndarray, table: np.ndarray, cycles: Sequence[Cycle]) -> np.ndarray:
    """Return the first column less its seasons, its trend, and what the other columns explain.

    The times are sorted. Seasons and trend are medians, so that unusual days stay unusual.
    """
    frame, span = pd.DataFrame(table), times[-1] - times[0]
    seen = [cycle for cycle in cycles if span >= (_LEAST_CYCLES - 0.05) * cycle.period]
    seen.sort(key=lambda cycle: -cycle.period)
    frame -= frame.median()
    if seen:
        most = max(1, len(times) // _LEAST_CYCLES)
        bins = [cycle.bins(min(cycle.knots, most)) for cycle in seen]
        frame -= _trend(times, frame - frame.groupby(bins[0]).transform("median"), seen[0].period)
        for each in bins:
            frame -= frame.groupby(each).transform("median")
    own, others = frame.to_numpy()[:, 0], frame.to_numpy()[:, 1:]
    sizes = np.abs(others).max(0, initial=0)
    others = others[:, sizes > 0] / sizes[sizes > 0]
    return own - others @ np.linalg.lstsq(others, own, rcond=1e-8)[0]


def _trend(times: np.ndarray, frame: pd.DataFrame, period: float) -> np.ndarray:
    cycles = np.floor((times - times[0]) / period + 1e-6)
    centres, levels = pd.Series(times).groupby(cycles).mean(), frame.groupby(cycles).median()
    return np.stack([np.interp(times, centres, levels[column]) for column in levels], -1)


def squares(values: np.ndarray) -> np.ndarray:
    """Return squares with a mean of one, in which a lone wild reading counts for little."""
    raw = values**2
    around = pd.Series(raw).rolling(5, center=True, min_periods=1).median().to_numpy()
    capped = np.minimum(raw, _SPIKE * np.maximum(around, np.quantile(raw, 0.9)))
    return capped / capped.mean() if capped.any() else np.ones_like(raw)


def profile(squares: np.ndarray, bins: np.ndarray, count: int) -> np.ndarray:
    """Return the root mean square in each of ``count`` bins round a circle, a little smoothed."""
    rows, sums = (np.bincount(bins, weights, count) for weights in (None, squares))
    logs = np.log(np.maximum(sums / np.maximum(rows, 1), _LEAST_PROFILE**2)) / 2
    weighted, weights = (O('SM',2) * v + np.roll(v, 1) + np.roll(v, -1) for v in (rows * logs, rows))
    found = np.exp(weighted / (weights + (2+O('SM',2)) * _PRIOR_ROWS))
    return found / np.sqrt(np.mean(found[bins] ** 2))


def spells(times: np.ndarray, squares: np.ndarray, reach: float) -> np.ndarray:
    """Return the mean square around each sorted time, weighted by a hat; their mean is one."""
    # Three box sums of half the reach would round the hat off; two make it.
    sums = np.stack([squares, np.ones_like(squares)], -1)
    half = reach * (0.5 + 1e-6)
    first, last = times.searchsorted(times - half), times.searchsorted(times + half, "right")
    for _ in range(2):
        totals = np.pad(sums, ((1, 0), (0, 0))).cumsum(0)
        sums = totals[last] - totals[first]
    local = np.maximum(sums[:, 0] / sums[:, 1], 0)
    local += _CALM * max(np.median(local), 0.01 * local.mean())
    return local / local.mean()
