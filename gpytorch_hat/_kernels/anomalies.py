"""How large a series' departures from its seasons are, by phase and by spell, without a model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.interpolate import make_interp_spline

_LEAST_CYCLES = 3  # With fewer, a median would take every departure for the season.
_SPIKE = 4.0  # The multiple of the anomalies around it at which a reading is capped.
_LEAST_PROFILE = 0.02
_CHANCE_VARIANCE = 0.5  # Of a smoothed profile's logarithm, with one row in each bin.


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

    The times are sorted. Seasons and trend are medians, so that unusual days stay unusual. Lone
    spikes are taken out: they are outliers, and say nothing of the readings around them.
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
    return _despiked(own - others @ np.linalg.lstsq(others, winsorised(own), rcond=1e-8)[0])


def winsorised(values: np.ndarray) -> np.ndarray:
    """Pull in the few values that lie very far beyond all the others."""
    low, high = np.quantile(values, [0.05, 0.95])
    return values.clip(low - 5 * (high - low), high + 5 * (high - low)) if low < high else values


def _trend(times: np.ndarray, frame: pd.DataFrame, period: float) -> np.ndarray:
    cycles = np.floor((times - times[0]) / period + 1e-6)
    centres, levels = pd.Series(times).groupby(cycles).mean(), frame.groupby(cycles).median()
    # A last cycle that is far from whole would tilt the line.
    is_whole = centres.diff().fillna(period) > 0.75 * period
    if is_whole.sum() < 2:
        return np.zeros(frame.shape)
    return make_interp_spline(centres[is_whole], levels[is_whole], 1)(times)


def _despiked(values: np.ndarray) -> np.ndarray:
    """Cap a reading that is far larger than those around it, and drop one that is wild."""
    sizes = np.abs(values)
    around = pd.Series(sizes).rolling(5, center=True, min_periods=1).median().to_numpy()
    caps = _SPIKE * np.maximum(around, np.quantile(sizes, 0.9))
    return np.sign(values) * np.where(sizes > _SPIKE * caps, around, np.minimum(sizes, caps))


def squares(values: np.ndarray) -> np.ndarray:
    """Return squares with a mean of one."""
    return values**2 / np.mean(values**2) if np.any(values**2) else np.ones_like(values)


def profile(squares: np.ndarray, bins: np.ndarray, count: int) -> np.ndarray:
    """Return the root mean square in each of ``count`` bins round a circle, a little smoothed."""
    rows, sums = (np.bincount(bins, weights, count) for weights in (None, squares))
    logs = np.log(np.maximum(sums / np.maximum(rows, 1), _LEAST_PROFILE**2)) / 2
    weighted, weights = (
        2 * each + np.roll(each, 1) + np.roll(each, -1) for each in (rows * logs, rows)
    )
    logs = np.where(weights > 0, weighted / np.maximum(weights, 1), np.mean(logs[bins]))
    # Only what chance would not give is kept, as in James and Stein's estimate.
    chance = _CHANCE_VARIANCE * np.count_nonzero(rows) / len(bins)
    found = np.exp(logs * max(1 - chance / max(np.var(logs[bins]), 1e-12), 0))
    return found / np.sqrt(np.mean(found[bins] ** 2))


def local_means(times: np.ndarray, squares: np.ndarray, reach: float) -> np.ndarray:
    """Return the mean square around each sorted time, weighted by a hat of two box sums."""
    sums = np.stack([squares, np.ones_like(squares)], -1)
    half = reach * (0.5 + 1e-6)
    first, last = times.searchsorted(times - half), times.searchsorted(times + half, "right")
    for _ in range(2):
        totals = np.pad(sums, ((1, 0), (0, 0))).cumsum(0)
        sums = totals[last] - totals[first]
    return np.maximum(sums[:, 0] / sums[:, 1], 0)
