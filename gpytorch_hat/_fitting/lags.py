"""Where, within a range of lengthscales, a hat is most likely to fit.

The increments of a hat process are uncorrelated, except negatively at the lag ``l``. On a
long series the likelihood has needles at the lags where the data behave so, far too narrow
for a grid to hit. One Fourier transform finds them all.
"""

import numpy as np
from scipy import fft

_MOST_CELLS = 8  # Grid cells for each observation, however sparse the series.


class Lags:
    """The autocorrelation of a series' increments, interpolated to its usual spacing."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        points, index, counts = np.unique(x, return_inverse=True, return_counts=True)
        span = points[-1] - points[0]
        self.spacing = max(np.median(np.diff(points)), span / (_MOST_CELLS * len(x)))
        grid = points[0] + self.spacing * np.arange(round(span / self.spacing) + 1)
        steps = np.diff(np.interp(grid, points, np.bincount(index, y) / counts))
        size = fft.next_fast_len(2 * len(steps), real=True)
        products = fft.irfft(np.abs(fft.rfft(steps, size)) ** 2, size)[: len(steps)]
        # Halfway between two lags: a whole multiple of a grid's spacing is often a deep trough.
        self._products = products[:-1] + products[1:]

    def best(self, low: float, high: float) -> float:
        """Return the most promising log lengthscale from ``low`` to ``high``."""
        first, stop = (int(np.ceil(np.exp(end) / self.spacing - 0.5)) for end in (low, high))
        products = self._products[first:stop]
        if not len(products):
            return (low + high) / 2
        return float(np.log((first + products.argmin() + 0.5) * self.spacing))
