"""The bounded lengthscales of a model: the range to search for each, and where in it to look."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.models import ExactGP
from scipy.fft import next_fast_len
from torch import Tensor

from .._kernels.compact import CompactKernel, Extent, InputHistory
from .._kernels.gaps import line_gaps
from .._kernels.hat import HatKernel
from .._kernels.sum import evaluate
from .._tensors import sorting
from .._training_data import prior
from .objective import Objective
from .tapers import Tapered, followers

_MOST_CELLS = 8  # Grid cells for each observation, however sparse the series.


class Lags:
    """The autocorrelation of a series' increments, interpolated to its usual spacing.

    The increments of a hat process are uncorrelated, except negatively at the lag ``l``. On a
    long series the likelihood has needles at the lags where the data behave so, far too narrow
    for a grid to hit. One Fourier transform finds them all.
    """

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


class MeasuredKernel(NamedTuple):
    """A kernel, the training inputs in its own coordinates, and what they say."""

    kernel: CompactKernel
    x: Tensor
    extent: Extent


class Lengthscale(NamedTuple):
    """A column of the coordinates, with each series' range in logarithms.

    The range ends at ``high``, and would end at ``usual_high`` but for stray inputs. If the cost
    grows with the square of the lengthscale, ``spacing`` is the mean gap between the inputs. The
    ``followers`` are columns that a scan moves along, each with its distance.
    """

    column: int
    low: np.ndarray
    high: np.ndarray
    usual_high: np.ndarray
    spacing: np.ndarray | None
    followers: dict[int, float]
    lags: list[Lags]


def measure_kernels(model: ExactGP) -> list[MeasuredKernel]:
    """Measure the training inputs as each bounded kernel sees them, changing nothing."""
    kernels = [module for module in model.modules() if isinstance(module, CompactKernel)]
    seen: dict[CompactKernel, list[Tensor]] = {kernel: [] for kernel in kernels}
    try:
        for kernel in kernels:
            kernel._recorded = seen[kernel]
        with torch.no_grad():
            evaluate(prior(model).lazy_covariance_matrix)
    finally:
        for kernel in kernels:
            kernel._recorded = None
    return [
        MeasuredKernel(kernel, xs[0], kernel._measure(xs[0])) for kernel, xs in seen.items() if xs
    ]


def bind_kernels(model: ExactGP) -> list[MeasuredKernel]:
    """Set the bounds from the training inputs: for all kernels or, on bad data, for none."""
    bounds = measure_kernels(model)
    for kernel, x, extent in bounds:
        kernel._place(extent, keep_if_below=not kernel.raw_lengthscale.requires_grad)
        kernel._history = InputHistory(x)
    return bounds


def free_lengthscales(
    bounds: list[MeasuredKernel], objective: Objective, tapered: Sequence[Tapered] = ()
) -> list[Lengthscale]:
    """List the lengthscales to search, from the bound to a little past the span of the inputs."""
    coordinates, targets = objective.coordinates, objective.targets
    found = []
    for kernel, x, extent in bounds:
        bound, span = (t.reshape(coordinates.rows, -1).numpy(force=True) for t in extent[:2])
        lags = []
        if (
            isinstance(kernel, HatKernel)
            and x.size(-1) == 1
            and x.numel() in (targets.shape[-1], targets.numel())
            and x.size(-2) == targets.shape[-1]
        ):
            rows = x.reshape(-1, x.size(-2)).double().expand_as(targets)
            lags = [Lags(*pair) for pair in zip(rows, targets, strict=True)]
        for k, column in enumerate(coordinates.columns(kernel.raw_lengthscale)):
            if not (bound[:, k] > 0).all():
                continue  # A constant column has no lengthscale to find.
            # A user's own constraint may reach below the gaps, or lie wholly apart from them.
            lower, upper = coordinates.lower[:, column], coordinates.upper[:, column]
            low = np.clip(np.log(bound[:, k] / 4), lower, np.maximum(lower, upper - 1))
            length = span[:, k]
            if lags:
                length = np.array([each.length for each in lags])
            high, usual_high = (
                np.clip(np.log(end * (2 if x.size(-1) == 1 else 20)), low + 1, upper)
                for end in (span[:, k], length)
            )
            spacing = length / x.size(-2) if objective.has_compact_terms else None
            tied = followers(tapered, kernel, x[..., k : k + 1])
            found.append(Lengthscale(column, low, high, usual_high, spacing, tied, lags))
    return found
