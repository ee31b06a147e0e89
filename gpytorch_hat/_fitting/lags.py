"""The lags at which a series looks most like a hat, from one Fourier transform of all of it."""

import math

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.linalg import solveh_banded
from torch import Tensor

from .._kernels.gaps import line_gaps
from .._tensors import sorting

_MOST_CELLS, _SPARE_CELLS = 1.5, 50_000  # For each observation however sparse they are, and more.
_BESIDE = 0.01


class Lags:
    """The autocorrelation of a series' increments, once its noise is smoothed away.

    The increments of a hat process are uncorrelated, except negatively at the lag ``l``. On a
    long series the likelihood has needles at the lags where the data behave so, far too narrow
    for a grid to hit. Smoothing as for Brownian motion makes this the score test for such a lag.
    """

    def __init__(self, inputs: Tensor, targets: Tensor) -> None:
        if (order := sorting(inputs)) is not None:
            inputs, targets = inputs[order], targets[order]
        x, y = inputs.cpu(), targets.numpy(force=True)
        x, y = x[~np.isnan(y)], y[~np.isnan(y)]
        line = line_gaps(x, True)
        # A gap that is longer than the rest of the series holds no lag, and is shortened.
        self.length = line.length.item()
        gaps = line.points.diff().numpy().clip(max=self.length)
        starts = x.numpy().searchsorted(line.points.numpy())
        counts = np.diff(starts, append=len(y))
        smooth = _smooth(gaps, np.add.reduceat(y - y.mean(), starts) / counts, counts)

        points = np.append(0, gaps.cumsum())
        most = min(8 * len(y), _MOST_CELLS * len(y) + _SPARE_CELLS)
        self.spacing = max(float(np.median(gaps)), points[-1] / most)
        self._is_grid = np.mean(np.abs(gaps / self.spacing - 1) < 1e-3) > 0.5
        grid = self.spacing * np.arange(round(points[-1] / self.spacing) + 1)
        steps = np.diff(np.interp(grid, points, smooth))
        steps = (steps / (steps.std() or 1)).astype(np.float32)
        size = next_fast_len(2 * len(steps), real=True)
        products = irfft(np.abs(rfft(steps, size)) ** 2, size)[: len(steps)]
        # Halfway between two lags: a whole multiple of a grid's spacing is often a deep trough.
        self._products = products[:-1] + products[1:]
        padded = np.pad(self._products, 1, constant_values=np.inf)
        is_trough = self._products <= np.minimum(padded[:-2], padded[2:])
        self._troughs = np.where(is_trough, self._products, np.inf)

    def best(self, low: float, high: float) -> float:
        """Return the most promising log lengthscale from ``low`` to ``high``."""
        first, stop = (math.ceil(math.exp(end) / self.spacing - 0.5) for end in (low, high))
        products = (self._troughs if stop - first > 2 else self._products)[first:stop]
        if not np.isfinite(products).any():
            return (low + high) / 2
        lag = first + int(products.argmin())
        return math.log((lag + 0.5) * self.spacing)

    def near_span(self, cells: int) -> list[float]:
        """Return promising log lengthscales at which only the series' two ends overlap."""
        count = len(self._products) + 1
        # The cells are even while the overlap is long, and then shrink with it.
        even = np.linspace(count / 2, count / 16, cells // 2, endpoint=False)
        overlaps = np.append(even, np.geomspace(count / 16, min(2, count / 16), cells // 2))
        ends = np.log(self.spacing * (count - overlaps))
        return sorted(set(map(self.best, ends[:-1], ends[1:])))

    def around(self, place: float) -> list[float]:
        """On a grid, return a log lengthscale's mirror image in the nearest whole lag.

        After it come the two ends of its own stretch between whole lags.
        """
        lag = math.exp(place) / self.spacing
        if not (self._is_grid and lag > 1):
            return []
        lags = 2 * round(lag) - lag, math.floor(lag) + _BESIDE, math.ceil(lag) - _BESIDE
        return [math.log(each * self.spacing) for each in lags]


def _smooth(gaps: np.ndarray, values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the posterior mean of Brownian motion in noise, with both from the variogram."""
    apart, first = 1, np.mean(np.diff(values) ** 2)
    rise = 0.0
    while rise < first / 2 and 4 * apart < len(values):
        apart *= 2
        rise = (
            np.mean((values[apart:] - values[:-apart])[:: 1 + len(values) // 50_000] ** 2) - first
        )
    # An outage must not count as the many gaps that it is long.
    gap = gaps.clip(max=np.quantile(gaps[:: 1 + len(gaps) // 50_000], 0.999)).mean()
    rate = max(rise, first / 10) / max(apart - 1, 1)
    if not first > rate:
        return values
    weights = counts / counts.mean()
    ties = np.minimum((first - rate) / 2 / rate * gap / gaps, 1e10)
    bands = [weights + np.append(ties, 0) + np.append(0, ties), np.append(-ties, 0)]
    return solveh_banded(bands, weights * values, lower=True, check_finite=False)
