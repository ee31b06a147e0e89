"""Where, within a range of lengthscales, a hat is most likely to fit.

The increments of a hat process are uncorrelated, except negatively at the lag ``l``. On a
long series the likelihood has needles at the lags where the data behave so, far too narrow
for a grid to hit. One Fourier transform finds them all.
"""

import math

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from .._kernels.gaps import line_gaps
from .._linalg.prefix import sorting

_MOST_CELLS = 8  # Grid cells for each observation, however sparse the series.


class Lags:
    """The autocorrelation of a series' increments, interpolated to its usual spacing."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        x, y = x[~y.isnan()], y[~y.isnan()]
        if (order := sorting(x)) is not None:
            x, y = x[order], y[order]
        points, index, counts = x.unique_consecutive(return_inverse=True, return_counts=True)
        means, gaps = torch.zeros_like(points).index_add_(0, index, y) / counts, points.diff()
        # A gap that is longer than the rest of the series holds no lag, and is shortened.
        self.length = line_gaps(points, True).length.item()
        gaps = gaps.clamp_max(self.length)
        points, span = torch.nn.functional.pad(gaps.cumsum(0), (1, 0)), gaps.sum().item()
        self.spacing = max(gaps.median().item(), span / (_MOST_CELLS * len(x)))
        cells = torch.arange(round(span / self.spacing) + 1, dtype=x.dtype, device=x.device)
        grid = points[0] + self.spacing * cells
        at = torch.searchsorted(points[1:-1], grid)
        steps = means[at].lerp(means[at + 1], ((grid - points[at]) / gaps[at]).clamp(0, 1)).diff()
        size = next_fast_len(2 * len(steps), real=True)
        products = torch.fft.irfft(torch.fft.rfft(steps, size).abs() ** 2, size)[: len(steps)]
        # Halfway between two lags: a whole multiple of a grid's spacing is often a deep trough.
        self._products = products[:-1] + products[1:]

    def best(self, low: float, high: float) -> float:
        """Return the most promising log lengthscale from ``low`` to ``high``."""
        first, stop = (math.ceil(math.exp(end) / self.spacing - 0.5) for end in (low, high))
        products = self._products[first:stop]
        if not len(products):
            return (low + high) / 2
        return math.log((first + products.argmin().item() + 0.5) * self.spacing)
